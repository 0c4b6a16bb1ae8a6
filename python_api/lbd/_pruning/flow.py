"""Following units through a real run of a model.

Beside each tensor that has units go two more, which broadcast against it: each element's label, and
its value if that is the same for every input, or else NaN. A function that moves elements is simply
run on both. One that mixes elements joins their labels, and an unknown one pins them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lbd._common.libraries import is_transposed_linear
from lbd._pruning import functions
from lbd._pruning.units import FIXED, Product, Units


class Known(NamedTuple):
    labels: Tensor
    constants: Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return (
        type(value)(_mapped(function, x) for x in value) if type(value) in (list, tuple) else value
    )


def _compact(x: Tensor) -> Tensor:
    """Shrink to 1 each dimension along which nothing changes."""
    for dim in range(x.dim()):
        if x.shape[dim] > 1:
            first = x.narrow(dim, 0, 1)
            if not x.stride(dim) or ((x == first) | ((x != x) & (first != first))).all():
                x = first
    return x.clone()


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    return vector.view([-1 if d == dim % rank else 1 for d in range(rank)])


def _steady(constants: Tensor, dims: Iterable[int]) -> Tensor:
    """Keep only the constants that are the same all along these dimensions."""
    for dim in dims:
        first = constants.narrow(dim, 0, 1)
        constants = first.where((constants == first).all(dim, keepdim=True), math.nan)
    return constants


def is_product(module: nn.Module) -> bool:
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    return isinstance(module, kinds) or is_transposed_linear(module)


class Flow(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.units = Units()
        self._known = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()  # A weight's transposes and casts.
        self._misused: dict[int, str] = {}
        self._layers = {
            id(weight): module
            for module in model.modules()
            if is_product(module) and (weight := module._parameters.get("weight")) is not None
        }
        stored = model.state_dict(keep_vars=True).values()
        self._vectors = {
            id(x)
            for x in stored
            if isinstance(x, Tensor) and x.is_floating_point() and id(x) not in self._layers
            if x.numel() > 1 and x.numel() in x.shape
        }

    def finish(self, outputs: Any) -> Units:
        for known in filter(None, map(self._find, tensors_in(outputs))):
            self.units.pin(known.labels, "they are the model's outputs")
        for (owner, _), axis in self.units.axes.items():
            if owner in self._misused:
                self.units.pin(axis.labels, f"{self._misused[owner]} also reads the weight")
        self.units.finish()
        return self.units

    def _find(self, x: Any) -> Known | None:
        if not isinstance(x, Tensor):
            return None
        if id(x) in self._vectors and x not in self._known:
            dim = x.shape.index(x.numel())
            self._known[x] = Known(self.units.axis(x, dim).labels.view(x.shape), x.detach().clone())
        return self._known.get(x)

    def _set(self, y: Tensor, labels: Tensor, constants: Tensor | None) -> None:
        if constants is None or not y.is_floating_point():
            constants = torch.full((), math.nan, device=y.device)
        padded = (x[(None,) * (y.dim() - x.dim())] for x in (labels, constants))
        self._known[y] = Known(*map(_compact, padded))

    def _constants(self, x: Tensor) -> Tensor:
        """Return them in the tensor's own shape and type, to run a function on."""
        if not x.is_floating_point():
            return x
        known = self._find(x)
        return (
            torch.full_like(x, math.nan) if known is None else torch.empty_like(x).copy_(known[1])
        )

    def _labels(self, x: Tensor) -> Tensor:
        known = self._find(x)
        return (torch.full((), FIXED, device="cpu") if known is None else known[0]).expand(x.shape)

    def _mix(self, labels: Tensor, dims: Iterable[int], name: str) -> Tensor:
        """Join the labels along these dimensions, and return them without those."""
        for dim in dims:
            first = labels.narrow(dim, 0, 1)
            if labels.shape[dim] > 1:
                self.units.join(labels, first, name)
            labels = first
        return labels

    def _meet(self, operands: Sequence[tuple[Tensor, Tensor | None]], name: str) -> Tensor:
        """Join operands' labels by broadcasting. One with none cannot lose part of a dimension."""
        labels, *others = [own for _, own in operands if own is not None]
        for other in others:
            self.units.join(labels, other)
            labels = torch.maximum(labels, other)
        for x, own in operands:
            if own is None:
                dims = range(-min(x.dim(), labels.dim()), 0)
                labels = self._mix(
                    labels, [d for d in dims if x.shape[d] > 1 and x.stride(d)], name
                )
        return labels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, functions.name_of(func)
        result = func(*args, **kwargs)
        operands = [*tensors_in([args, kwargs])]
        if name in functions.BLIND or not (name in functions.ESCAPES or [*tensors_in(result)]):
            return result
        if any(x.layout != torch.strided or x.is_nested for x in operands):
            followed = False
        elif self._through_layer(name, args, kwargs, result):
            return result
        else:
            tracked = any(map(self._find, operands))
            followed = tracked and args and self._follow(func, name, args, kwargs, result)
        for x in operands:
            if id(weight := self._aliases.get(x, x)) in self._layers:
                self._misused.setdefault(id(weight), f"{name}()")
            if not followed and (known := self._find(x)) is not None:
                self.units.pin(known.labels, f"they reach {name}(), which may need them all")
        return result

    def _through_layer(self, name: str, args: Any, kwargs: Any, y: Any) -> bool:
        if name in ("t", *functions.SAME) and args and isinstance(args[0], Tensor):
            if id(weight := self._aliases.get(args[0], args[0])) in self._layers:
                self._aliases[y] = weight
            return id(weight) in self._layers
        if name == "addmm" and len(args) == 3 and not kwargs:
            bias, x, weight = args
        elif name in ("linear", "conv1d", "conv2d", "conv3d") and len(args) > 1:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
        else:
            return False
        weight = self._aliases.get(weight, weight)
        if (layer := self._layers.get(id(weight))) is None or not weight.numel():
            return False
        flipped, rank = is_transposed_linear(layer), y.dim()
        channel, groups = 1 - weight.dim(), getattr(layer, "groups", 1)
        if y.shape[channel] != weight.shape[int(flipped)]:
            return False
        rows = self.units.axis(weight, int(flipped))
        columns = self.units.axis(weight, int(not flipped)) if groups == 1 else None
        product = self.units.products.setdefault(id(weight), Product(layer, rows, columns))
        product.positions += y.numel() // len(rows.labels)
        labels, known = _along(rows.labels, channel, rank), self._find(x)
        inputs = torch.full((), FIXED, device="cpu") if known is None else known.labels
        if columns is not None:
            self.units.join(_along(columns.labels, channel, rank), inputs)
            self._note_constants(product, x, channel)
        elif weight.shape[1] == 1:  # Depthwise.
            self.units.join(_along(rows.labels.view(groups, -1)[:, 0], channel, rank), inputs)
            self.units.join(rows.labels.view(groups, -1), rows.labels.view(groups, -1)[:, :1])
        else:
            self.units.pin(torch.cat([rows.labels, inputs.flatten()]), "a convolution groups them")

        silent = ~(weight.t() if flipped else weight).flatten(1).any(1)
        if columns is None and known is not None and weight.shape[1] == 1:
            zero = _steady(known.constants, (d for d in range(rank) if d != channel % rank)) == 0
            silent |= zero.flatten().expand(groups).repeat_interleave(len(weight) // groups)
        start = weight.new_zeros(len(silent)) if bias is None else self._constants(bias)
        if bias is not None and len(silent) > 1:
            self.units.join(rows.labels, self._labels(bias))
        self._set(y, labels, _along(start.where(silent, math.nan), channel, rank))
        return True

    def _note_constants(self, product: Product, x: Tensor, channel: int) -> None:
        known, layer = self._find(x), product.layer
        found = torch.full((), math.nan, device=x.device)
        if known is not None:
            found = _steady(known.constants, (d for d in range(x.dim()) if d != channel % x.dim()))
        found = found.flatten().expand(x.shape[channel])
        padding = getattr(layer, "_reversed_padding_repeated_twice", ())
        # With zero padding, a constant channel differs at the border.
        if any(padding) and layer.padding_mode == "zeros":
            found = found.where(found == 0, math.nan)
        before = found if product.constants is None else product.constants
        product.constants = found.where(found == before, math.nan)

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any, y: Any) -> bool:
        """Give the result its labels, and return whether the function is understood."""
        x, known = args[0], self._find(args[0])
        if name in functions.MOVES:
            return self._move(functions.RESHAPES.get(name, func), args, kwargs, y)
        if not isinstance(y, Tensor) or "out" in kwargs:
            return False
        if name in functions.SAME:
            if known is not None and y is not x:
                noisy = "dropout" in name and kwargs.get("training", True)
                self._set(y, known.labels, None if noisy else known.constants)
            return True
        if functions.is_pointwise(name):
            return self._pointwise(func, name, args, kwargs, y)
        if name in functions.PRODUCTS or name == "scaled_dot_product_attention":
            return self._multiply(name, args, kwargs, y)
        if known is None:
            return False
        labels, call = known.labels, f"{name}()"
        if name in ("batch_norm", "prelu") and not kwargs.get("training"):
            for vector in tensors_in([args[1:], kwargs]):
                if vector.numel() > 1:
                    self.units.join(labels, _along(self._labels(vector).contiguous(), 1, x.dim()))
        elif name in functions.SPATIAL and y.shape[:2] == x.shape[:2]:
            labels = self._mix(labels, range(2, x.dim()), call)
        elif name in functions.REDUCTIONS | functions.SOFTMAXES:
            dims = args[1] if len(args) > 1 else kwargs.get("dim")
            if dims is None or dims == ():
                return False
            dims = tuple(dims) if isinstance(dims, Sequence) else (dims,)
            labels = self._mix(labels, dims, call)
            labels = labels if y.dim() == x.dim() else labels.squeeze(dims)
        else:
            return False
        self._set(y, labels, func(self._constants(x), *args[1:], **kwargs))
        return True

    def _move(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        moved, rest = args[0], args[1:]
        if any(isinstance(x, torch.dtype) for x in rest):
            return False
        rest, named = _mapped(lambda x: x.cpu(), (rest, kwargs))
        labels = func(_mapped(lambda x: self._labels(x).int(), moved), *rest, **named)
        constants = func(_mapped(self._constants, moved), *args[1:], **kwargs)
        for own in zip(*map(tensors_in, (result, labels, constants)), strict=True):
            if own[0].numel():
                self._set(*own)
        return True

    def _pointwise(self, func: Any, name: str, args: Any, kwargs: Any, y: Tensor) -> bool:
        operands = [*tensors_in([args, kwargs])]
        found = [self._find(x) for x in operands]
        pairs = [(x, own and own.labels) for x, own in zip(operands, found, strict=True)]
        constants = None
        if all(x.is_floating_point() for x in operands):  # A mask may depend on the input.
            constants = func(*_mapped(self._constants, args), **_mapped(self._constants, kwargs))
            if name in functions.MULTIPLICATIONS:
                for own in filter(None, found):
                    constants = constants.masked_fill(own.constants == 0, 0)
        self._set(y, self._meet(pairs, f"{name.strip('_')}()"), constants)
        return True

    def _multiply(self, name: str, args: Any, kwargs: Any, y: Tensor) -> bool:
        """Each matrix of a batched product, such as a head's, becomes one unit."""
        operands, call = [*tensors_in([args, kwargs])], f"{name.strip('_')}()"
        attends = name not in functions.PRODUCTS
        if len(args) < 2 + attends or min(x.dim() for x in operands) < 2:
            return False
        if not attends and self._find(args[0]) is None:  # As when a graph's matrix mixes rows.
            labels = self._mix(self._labels(args[1]), [-2], call)
            self._set(y, self._meet([(args[0][..., :1, :1], None), (y, labels)], call), None)
            return True
        pairs = []
        for x in operands:
            known = self._find(x)
            own = None if known is None else self._mix(known.labels, [-1, -2], call)
            if own is not None and x.dim() > 2 and 1 < own.shape[-3] < y.shape[-3]:
                own = own.repeat_interleave(y.shape[-3] // x.shape[-3], -3)  # Heads share keys.
            pairs.append((x[..., :1, :1], own))
        values, constants = self._find(args[1 + attends]), None
        if values is not None:
            constants = _steady(values.constants, [-2])
            if not attends:  # Only attention's rows add up to 1.
                constants = constants.where(constants == 0, math.nan)
            elif y.dim() > 2 and 1 < constants.shape[-3] < y.shape[-3]:
                constants = constants.repeat_interleave(y.shape[-3] // constants.shape[-3], -3)
        self._set(y, self._meet(pairs, call), constants)
        return True
