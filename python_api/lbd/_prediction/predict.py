"""``mc_predict``: running a model many times with its noise on."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modes import eagerly, modes, no_fast_path
from lbd._common.modules import name_in
from lbd._common.replay import rng_states
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.fusion import without_noise
from lbd._layers.inner import InnerDropout
from lbd._layers.variational import VariationalLayer
from lbd._prediction.summary import Accumulator, Prediction
from lbd_kernels import torch_private

_USUAL_OUTPUTS = ("logits", "out", "last_hidden_state")


def is_noisy(module: nn.Module) -> bool:
    return isinstance(module, VariationalLayer) or (
        isinstance(module, torch_private.AnyDropout) and module.p > 0
    )


def _pick(result: Any, output: str | int | Callable[[Any], Tensor] | None) -> Tensor:
    picked = result
    if callable(output):
        picked = output(result)
    elif output is not None or not isinstance(result, Tensor):
        for key in _USUAL_OUTPUTS if output is None else [output]:
            if isinstance(result, Mapping) and key in result:
                picked = result[key]
            elif isinstance(key, str):
                picked = None if isinstance(result, Tensor) else getattr(result, key, None)
            else:
                items = list(result.values()) if isinstance(result, Mapping) else result
                fits = isinstance(items, Sequence) and -len(items) <= key < len(items)
                picked = items[key] if fits else None
            if picked is not None:
                break
    if not isinstance(picked, Tensor) or not picked.is_floating_point():
        kind = f"{result.dtype} tensor" if isinstance(result, Tensor) else type(result).__name__
        keys = f" with {', '.join(map(repr, result))}" if isinstance(result, Mapping) else ""
        raise TypeError(
            f"mc_predict needs one floating-point tensor, but the model returned a {kind}{keys}"
            f"{'' if output is None else f', and output={output!r} did not give one'}. "
            "Pass output= a key, an index, or a function of the result."
        )
    return picked


def _copy(value: Any) -> Any:
    """A model may edit its input in place, as a first nn.Dropout(inplace=True) does."""
    return value.clone() if isinstance(value, Tensor) else value


def _one_draw_of_the_weights(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    mean, std = layer._mean_weight(layer.prune_in_training), (layer.log_sigma2 / 2).exp()
    weight = torch.addcmul(mean, std, torch.randn_like(std)).to(mean.dtype)
    return layer._map((*args, *kwargs.values())[0], weight, layer.bias)


@contextmanager
def _shared_noise(model: nn.Module, layers: Sequence[nn.Module]) -> Iterator[dict[Any, int]]:
    """Give layers in ``eval()`` one draw for all examples. Yields each dropout's batch size."""
    tree, batch_dims, sizes = Tree(model), dict[nn.Module, int](), dict[nn.Module, int]()

    def one_mask(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        dim = batch_dims[layer]
        sizes[layer] = output.shape[dim]
        ones = torch.ones_like(output.narrow(dim, 0, min(sizes[layer], 1)))
        if isinstance(layer, BernoulliDropout) and (layer.activation or layer._takes_operands):
            x = args[0] if args else kwargs["input"]
            fused = layer._fuse(x, kwargs.get("bias"), kwargs.get("residual"))
            return without_noise(x, fused, layer._drop(ones, layer.p, None))
        with modes({layer: True}):
            return output * layer.forward(ones)

    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, InnerDropout):
                stack.enter_context(modes({layer: True}))
                stack.callback(delattr, layer, "_shared")
                layer._shared = True
                continue
            hook: Any = _one_draw_of_the_weights
            if isinstance(layer, torch_private.AnyDropout):
                dim = getattr(layer, "batch_dim", tree.default_batch_dim(tree.names[layer][0]))
                if dim is None or isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout):
                    raise ValueError(
                        f"{name_in(model, layer)} has no batch dimension, or is not a plain mask, "
                        "so it cannot be shared. Leave out share_masks."
                    )
                hook, batch_dims[layer] = one_mask, dim
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        stack.enter_context(eagerly())
        yield sizes


def _nothing_random(model: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"Nothing random ran in this {type(model).__name__}, so its uncertainty would be zero. "
        "mc_predict samples dropout modules and variational layers. If the model calls F.dropout, "
        'run lbd.convert(model, "frozen") first; if its rates are 0, give that p; if it has no '
        "dropout, give it insert."
    )


def mc_predict(
    model: nn.Module,
    /,
    *args: Any,
    samples: int = 30,
    output: str | int | Callable[[Any], Tensor] | None = None,
    class_dim: int | None = None,
    share_masks: bool = False,
    keep_samples: bool = True,
    model_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Prediction:
    """Run ``model(*args, **kwargs)`` many times with its noise on, and summarise the outputs.

    Dropout modules, lbd's and stock ones, and variational layers are sampled. All else runs as in
    ``eval()``, so BatchNorm is frozen. Gradients are off, and every flag is put back afterwards,
    also after an error. It raises if nothing random ran.

    Args:
        model: Any module.
        samples: The number of runs.
        output: Picks the tensor from the model's result: a key, an index or a function. By default
            the result itself, or its ``logits``, ``out`` or ``last_hidden_state``.
        class_dim: The output's dimension of classes. By default the last, or 1 if there are four
            or more dimensions, as in segmentation.
        share_masks: Give all examples the same masks or weights in a run, so that each sample is
            one function of the input.
        keep_samples: If False, keep only the summaries, so that memory does not grow with
            ``samples``.
        model_kwargs: Arguments for the model whose names are taken here.

    Returns:
        A result with ``samples``, shaped ``[samples, batch, ...]``, and their ``mean`` and
        ``variance``. For classes it also has the mean ``probs``, their ``predictive_entropy`` and
        the ``mutual_information``, both in nats. These read the outputs as logits, or as
        probabilities if they are non-negative and sum to 1. A single logit is binary.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        >>> result = mc_predict(model, torch.randn(5, 4), samples=20)
        >>> result.samples.shape, result.probs.shape, result.mutual_information.shape
        (torch.Size([20, 5, 3]), torch.Size([5, 3]), torch.Size([5]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"mc_predict needs a module, but got {type(model).__name__}. "
            "Call it as mc_predict(model, x)."
        )
    if not isinstance(samples, numbers.Integral) or samples < 2:
        raise ValueError(f"samples must be an integer of 2 or more, but got {samples!r}. Try 30.")
    kwargs.update(model_kwargs or {})
    modules = list(model.modules())
    noisy = [module for module in modules if is_noisy(module)]
    flags = dict.fromkeys(modules, False) | dict.fromkeys(noisy, not share_masks)
    totals = Accumulator(samples if keep_samples else 0, class_dim)

    with ExitStack() as stack:
        for context in (torch.no_grad(), modes(flags), no_fast_path()):
            stack.enter_context(context)
        sizes = stack.enter_context(_shared_noise(model, noisy)) if share_masks else {}
        before = rng_states(modules)
        for i in range(samples):
            keywords = {name: _copy(value) for name, value in kwargs.items()}
            sample = _pick(model(*map(_copy, args), **keywords), output)
            totals.add(sample)
            if i == 0:
                after = rng_states(modules)
                if all(torch.equal(before[device], after[device]) for device in before):
                    raise _nothing_random(model)
                for layer, size in sizes.items():
                    if size not in (1, *sample.shape):
                        raise ValueError(
                            f"{name_in(model, layer)} has {size} in its batch dimension, but the "
                            f"output has shape {tuple(sample.shape)}. Convert the model with the "
                            "right batch_dim, or leave out share_masks."
                        )
    result = totals.result()
    if not noisy and not result.variance.any():  # It drew random numbers, but to no effect.
        raise _nothing_random(model)
    return result
