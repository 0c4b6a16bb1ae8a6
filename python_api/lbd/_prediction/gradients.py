"""The covariance of a model's outputs, to first order in its noise.

Each random number is independent, and moves an output by its deviation times the output's gradient
with respect to it. Call that product its *effect*. A covariance is the sum of the products of two
outputs' effects. One backward pass gives an output's effects for every example, as long as each
random number is known to reach one example alone.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import debug_unwrap

from lbd._prediction.noise import NOISE, Factors, attend, scale
from lbd._prediction.operations import Traits, is_drawing, replaced, tensors_of
from lbd._prediction.products import linear
from lbd_kernels import torch_private

MOST_PASSES, _MOST_BYTES = 128, 2**32
_SAMPLE = "leave out linearise=True"
CUT_OFF = (
    "linearise=True cannot follow the noise through checkpointing, torch.inference_mode or a "
    f"custom autograd function that drops. Turn that off in eval(), or {_SAMPLE}."
)
_MOVING = {"__getitem__", "__setitem__", "select", "narrow", "roll", "flip", "permute", "transpose"}
_INDEXING = "index", "gather", "scatter", "take", "embedding", "_pack", "_pad", "masked_scatter"
_QUANTISING = {"quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel"}
_NO_GRADIENT = {"item", "tolist", "numpy", "__array__", "__float__", "grad", *_QUANTISING}


class _Layout(NamedTuple):
    """Where a site has its examples."""

    dim: int
    # It is "" if the dimension holds only the examples. If it is merged with another, the examples
    # are its "outer" or "inner" part.
    run: str

    def split(self, shape: Sequence[int], batch: int) -> tuple[int, int, int] | None:
        """Return a shape of three dimensions, whose second holds the examples."""
        rest, odd = divmod(shape[self.dim], batch)
        if odd or (rest != 1 and not self.run):
            return None
        before = math.prod(shape[: self.dim]) * (rest if self.run == "inner" else 1)
        return before, batch, math.prod(shape) // max(before * batch, 1)


# For each model, the kind of call that was last proved, and its sites' layouts.
_proved: weakref.WeakKeyDictionary[nn.Module, tuple[object, list[_Layout]]]
_proved = weakref.WeakKeyDictionary()


def own_noise(function: str) -> RuntimeError:
    return RuntimeError(
        f"The model draws noise of its own, by {function}(), whose variance mc_predict cannot "
        f"know. Use torch's dropout or attention there, or {_SAMPLE}."
    )


def _no_gradient(function: str) -> RuntimeError:
    return RuntimeError(
        f"The noise passes through {function}(), which leaves no gradient to follow. Use a model "
        f"that could be trained as it is, or {_SAMPLE}."
    )


def _needs_stand_in(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or (type(tensor) is Tensor and tensor.is_inference())


def _stand_in(tensor: Tensor) -> Tensor:
    """A weight needs no graph. Autograd cannot save one that was made in inference mode."""
    if not _needs_stand_in(tensor):
        return tensor
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def _moments(factors: Factors, device: torch.device) -> tuple[Tensor | None, Tensor | float]:
    """Return the factors' mean, or None if it is 1, and their standard deviation."""
    if factors.p == 1:
        return torch.zeros((), device=device), 0.0
    temperature = getattr(factors.smooth, "temperature", None)
    if temperature is None and factors.keep_logit is None:
        return None, math.sqrt(factors.p / (1 - factors.p))
    logit = factors.logit(device)
    if temperature is None:
        return None, torch.exp(-logit / 2)
    # Concrete dropout's have no closed form, so integrate over its logistic noise.
    noise = torch.linspace(-20, 20, 4001, device=device)
    weights = (noise.sigmoid() * noise.neg().sigmoid()).log().softmax(0)
    values = ((logit[..., None] + noise) / temperature).sigmoid() / logit[..., None].sigmoid()
    mean = (values * weights).sum(-1)
    return mean, ((values - mean[..., None]).square() * weights).sum(-1).sqrt()


def _attention_weights(query: Tensor, key: Tensor, mask: Any, causal: bool, factor: Any) -> Tensor:
    if mask is not None and type(mask) is not Tensor:  # Only torch can read its CausalBias.
        eye = torch.eye(key.shape[-2]).to(key).expand(*key.shape[:-1], -1)
        return F.scaled_dot_product_attention(query, key, eye, mask, scale=factor)
    scores = (query * (query.shape[-1] ** -0.5 if factor is None else factor)) @ key.mT
    least = torch.finfo(scores.dtype).min
    if causal:
        hidden = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(hidden, least)
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype is torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
    weights = (scores + mask.to(scores.dtype).clamp(min=least)).softmax(-1)
    return weights * (mask > -math.inf).any(-1, keepdim=True)  # torch gives a hidden row zeros.


class Lineariser:
    """A listener for one run, which puts each random number's mean in its place."""

    def __init__(self) -> None:
        # A zero for each device. Every site adds it, so a backward pass to it reaches every site.
        self._anchors: dict[torch.device, Tensor] = {}
        self._shapes: list[Sequence[int]] = []
        self._effects: dict[int, Tensor] = {}  # By site, in the present backward pass.
        self._drawn: dict[int, tuple[Tensor, str]] = {}
        self._tolerance = 0.02
        # What the noise has passed through, as far as that decides which example it ends up in.
        self._program: list[object] = []
        # Whether a tensor has indexed the noisy values, which may reorder the examples.
        self._is_indexed = False
        self._pieces: set[int] = set()  # The numbers of parts that it has been split into.

    def _site(self, mean: Tensor, deviation: Tensor, shape: Sequence[int]) -> Tensor:
        """Return ``mean + deviation * noise``, for noise of that shape which is zero."""
        if not torch_private.outside_custom_forward():
            raise RuntimeError(CUT_OFF)
        if mean.device not in self._anchors:
            self._anchors[mean.device] = mean.new_zeros((), requires_grad=True)
        index, effects, anchor = len(self._shapes), self._effects, self._anchors[mean.device]
        self._shapes.append(shape)
        self._tolerance = max(self._tolerance, 8 * torch.finfo(mean.dtype).eps)
        wide = torch.promote_types(mean.dtype, torch.float32)

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                effects[index] = (gradient.to(wide) * deviation).sum_to_size(shape)

        y = mean + anchor.to(mean.dtype)
        y.register_hook(note)
        return y

    def _scale(self, x: Tensor, shape: Sequence[int], factors: Factors) -> Tensor:
        mean, deviation = _moments(factors, x.device)
        centre = x if mean is None else x * mean.to(x.dtype)
        return self._site(centre, x.detach() * deviation, shape)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, options: Any) -> Tensor:
        causal, keywords = options
        if keywords.get("enable_gqa"):
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        weights = _attention_weights(q, k, mask, causal, keywords.get("scale"))
        return self._scale(weights, weights.shape, Factors(p)) @ v

    def _variational(self, x: Tensor, layer: Any) -> Tensor:
        with torch.no_grad():
            weight = _stand_in(layer._mean_weight(layer.prune_in_training))
        mean = layer._map(x, weight, None if layer.bias is None else layer.bias.detach())
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            squares = x.to(torch.promote_types(x.dtype, torch.float32)).square()
            if layer.group_sparsity:
                variance = layer._group_variance(squares, mean)
            else:
                variance = layer._map(squares, layer.log_sigma2.exp().to(squares.dtype), None)
        return self._site(mean, variance.clamp(min=0).sqrt(), mean.shape)

    def __call__(self, function: Any, traits: Traits, args: Any, kwargs: Any, targets: Any) -> Any:
        tensors = tensors_of((*args, *kwargs.values()) if kwargs else args)
        if targets and isinstance(targets[0], nn.Parameter):  # A lazy layer's first call.
            return function(*args, **kwargs)
        if torch_private.is_transforming():
            tensors = [*map(debug_unwrap, tensors)]
            if function in NOISE or is_drawing(traits, kwargs) or any(x.grad_fn for x in tensors):
                raise RuntimeError(
                    "linearise=True cannot follow the noise through torch.vmap or torch.func. "
                    f"Keep the noise outside them, or {_SAMPLE}."
                )
        elif tensors and not torch.is_grad_enabled():  # Noise passes through a frozen part too.
            if torch.is_inference_mode_enabled() and any(x.grad_fn for x in tensors):
                raise RuntimeError(CUT_OFF)
            with torch.enable_grad():
                return self(function, traits, args, kwargs, targets)
        if self._drawn:
            self.refuse_draws(tensors)
        is_noisy, given = any(tensor.grad_fn for tensor in tensors), args
        if traits.name in _NO_GRADIENT and is_noisy:
            raise _no_gradient(traits.name)
        if any(map(_needs_stand_in, tensors)) and not targets:
            args, kwargs = (replaced(own, Tensor, _stand_in) for own in (args, kwargs))
        if function in NOISE:
            if function is scale:
                return self._scale(*args)
            return self._attend(*args[:6]) if function is attend else self._variational(*args)
        if is_noisy and traits.name in ("detach", "data", "detach_"):
            return args[0] if traits.writes else args[0].view_as(args[0])
        result = (linear if function is F.linear else function)(*args, **kwargs)
        # weight.to() may return the stand-in, and its caller needs the parameter.
        if args and result is args[0]:
            result = given[0]
        if is_noisy:
            if traits.is_foreign and torch_private.outside_custom_forward():
                floats = (y for y in tensors_of([result]) if y.is_floating_point())
                if any(y.grad_fn is None or "NotImplemented" in y.grad_fn.name() for y in floats):
                    raise _no_gradient(str(function))
            self._note(traits.name, (*args, *kwargs.values()), tensors, result)
        if is_drawing(traits, kwargs):
            self._drawn |= {id(tensor): (tensor, traits.name) for tensor in tensors_of([result])}
        return result

    def _note(self, name: str, arguments: Any, tensors: list[Tensor], result: Any) -> None:
        if name in _MOVING:
            self._program.append((name, replaced(arguments, Tensor, Tensor.dim)))
        else:
            self._program.append(name)
        if name in _MOVING or name.startswith(_INDEXING):
            self._is_indexed |= not all(tensor.is_floating_point() for tensor in tensors)
        if isinstance(result, tuple | list):
            self._pieces.add(len(result))

    def refuse_draws(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self._drawn:
                raise own_noise(self._drawn[id(tensor)][1])

    def _backward(self, output: Tensor, direction: Tensor) -> dict[int, Tensor]:
        try:
            anchors = [*self._anchors.values()]
            torch.autograd.grad(output, anchors, direction, retain_graph=True, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"linearise=True needs a backward pass, which failed: {error} "
                f"Mend that, or {_SAMPLE}."
            ) from error
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _prove(self, output: Tensor, directions: Tensor, effects: list[dict[int, Tensor]]) -> Any:
        """Find each site's layout by one more pass, in which each example has a weight of its own.

        Return them and whether they are certain, or None if some noise reaches several examples.
        """
        batch, generator = len(output), torch.Generator().manual_seed(0)
        weights = 2 ** (4 * torch.rand(batch, generator=generator, device="cpu") - 2)
        weights[::2] *= -1
        weights, mix = weights.to(output), [1 / (k + 1) for k in range(len(effects))]
        direction = sum(share * own for share, own in zip(mix, directions, strict=True))
        found = self._backward(output, direction * weights[:, None])
        layouts, certain = [], True
        for site, shape in enumerate(self._shapes):
            candidates = [
                _Layout(d, run) for run in ("", "outer", "inner") for d in range(len(shape))
            ]
            if site not in found:  # It does not reach the output.
                layouts.append(_Layout(0, ""))
                continue
            parts = (share * own[site] for share, own in zip(mix, effects, strict=True))
            expected, actual = (x.nan_to_num(0, 0, 0) for x in (sum(parts), found[site]))  # type: ignore[union-attr]
            limit = self._tolerance * expected.norm()
            for layout in candidates:
                if (sizes := layout.split(shape, batch)) is not None:
                    unweighted = actual.reshape(sizes) / weights.to(actual)[:, None]
                    if (unweighted - expected.reshape(sizes)).norm() <= limit:
                        layouts.append(layout)
                        break
            else:
                return None
            certain &= bool(limit > 0)
        return layouts, certain

    def _gram(
        self, effects: list[dict[int, Tensor]], splits: dict[int, Any], like: Tensor
    ) -> Tensor:
        total = like.new_zeros(())
        for site, sizes in splits.items():
            own = torch.stack([each[site].reshape(sizes) for each in effects])
            own = own.permute(2, 0, 1, 3).flatten(2)  # [examples, outputs, the site's numbers]
            total = total + (own @ own.mT).to(like)
        return total.expand(len(like), len(effects), len(effects))

    def covariance(self, model: nn.Module, output: Tensor, directions: Tensor) -> Tensor:
        """Return ``[examples, K, K]``: that of ``(output * direction).sum(1)``, for K directions.

        Args:
            model: The model, for which the proof of its layouts is remembered.
            output: Shaped ``[examples, outputs]``.
            directions: Shaped ``[K, examples, outputs]``.
        """
        if output.grad_fn is None:
            raise RuntimeError(
                "No gradient leads from the model's dropout to this output. Pick another with "
                f"output=, or {_SAMPLE}."
            )
        batch, count = len(output), len(directions)
        like = output.new_empty(batch, dtype=torch.promote_types(output.dtype, torch.float32))
        if (size := 4 * (count - 1) * sum(map(math.prod, self._shapes))) > _MOST_BYTES:
            raise ValueError(
                f"linearise=True would hold {size / 2**30:.0f} GiB of gradients for {count} "
                "outputs. Pass fewer examples at a time, pick fewer outputs with output=, or "
                f"{_SAMPLE}."
            )
        effects = [self._backward(output, direction) for direction in directions]
        whole = dict.fromkeys(effects[0], (1, 1, -1))
        if batch == 1:
            return self._gram(effects, whole, like)

        kind = repr(self._program), [*map(len, self._shapes)], [*whole]
        known, layouts = _proved.get(model, (None, []))
        is_known = known == kind and not (self._is_indexed or batch in self._pieces)
        if not (is_known and all(layouts[s].split(self._shapes[s], batch) for s in whole)):
            layouts, certain = self._prove(output, directions, effects) or ([], False)
            if certain:
                _proved[model] = kind, layouts
        if layouts:
            return self._gram(
                effects, {s: layouts[s].split(self._shapes[s], batch) for s in whole}, like
            )

        if batch * count > MOST_PASSES:
            raise ValueError(
                f"Some of this model's noise reaches several rows of its output, so linearise=True "
                f"needs a backward pass for each of {batch * count:,} outputs, and takes at most "
                f"{MOST_PASSES}. Pass fewer examples at a time, put them first with output=, "
                f"or {_SAMPLE}."
            )
        rows = torch.eye(batch, dtype=output.dtype, device=output.device)[:, :, None]
        each = ([self._backward(output, own * row) for own in directions] for row in rows)
        return torch.cat([self._gram(effects, whole, like[:1]) for effects in each])
