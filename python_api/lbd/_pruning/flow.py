"""Following units through a real run of a model.

Beside each tensor that has units go two more, which broadcast against it: each element's label, and
its value if that is the same for every input, or else NaN. A function that moves elements is simply
run on both. One that mixes elements joins their labels, and an unknown one pins them.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lbd._common.libraries import generators, is_transposed_linear
from lbd._pruning import functions
from lbd._pruning.branches import Branches
from lbd._pruning.functions import mapped, tensors_in
from lbd._pruning.surgery import is_table, products
from lbd._pruning.units import FIXED, Product, Units


class Known(NamedTuple):
    labels: Tensor
    constants: Tensor


_UNKNOWN = Known(torch.tensor(FIXED, device="cpu"), torch.tensor(math.nan, device="cpu"))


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


def _shared(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a`` where ``b`` agrees. A kernel may round its last few elements differently."""
    return a.where(a.isclose(b.to(a), max(2 * torch.finfo(a.dtype).eps, 1e-5), 0), math.nan)


def _steady(constants: Tensor, dims: Iterable[int]) -> Tensor:
    """Keep only the constants that are the same all along these dimensions."""
    for dim in dims:
        first = constants.narrow(dim, 0, 1)
        constants = _shared(first, constants).amax(dim, keepdim=True)  # NaN if any is.
    return constants


def _only_zeros(constants: Tensor) -> Tensor:
    return constants.where(constants == 0, math.nan)


class Flow(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.units, self._model = Units(any(generators(model))), model
        self._known = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()  # A weight's transposes and casts, a buffer's copies.
        self._buffers = dict(model.named_buffers(remove_duplicate=False))
        self._misused: dict[int, str] = {}
        self._branches = Branches(model, self._labels_in)
        self._layers = {(id(m.weight), is_table(m)): m for m in products(model).values()}
        self._weights = {weight for weight, _ in self._layers}
        self._vectors = {
            id(x)
            for x in model.state_dict(keep_vars=True).values()
            if isinstance(x, Tensor) and x.is_floating_point() and id(x) not in self._weights
            if x.numel() > 1 and x.numel() in x.shape
        }

    def call(self, args: Any, kwargs: Any, invented: str | None, counted: bool) -> None:
        """Run the model, and add what that shows. Its buffers may be copies by now."""
        self._counted = counted
        for name, own in self._model.named_buffers(remove_duplicate=False):
            if name in self._buffers and own not in self._known:
                self._aliases[own] = self._buffers[name]
        if invented is not None:
            labels = self.units.axis(kwargs[invented], 0).labels
            self.units.pin(labels, f"they meet {invented}, which no example gave")
            self._set(kwargs[invented], labels, None)
        with self._branches.watching(), self:
            outputs = self._model(*args, **kwargs)
        for labels in self._labels_in([*tensors_in(outputs, objects=True)]):
            self.units.pin(labels, "they are the model's outputs")

    def finish(self) -> Units:
        for (owner, dim), axis in self.units.axes.items():
            if owner in self._misused:
                self.units.pin(axis.labels, f"{self._misused[owner]} also reads the weight")
            if (owner, True) in self._layers and dim == 0:
                self.units.pin(axis.labels, "an embedding has a row for each")
        for labels, why in self._branches.pins():
            self.units.pin(labels, why)
        self.units.finish()
        return self.units

    def _find(self, x: Any) -> Known | None:
        if not isinstance(x, Tensor):
            return None
        if x not in self._known and id(stored := self._aliases.get(x, x)) in self._vectors:
            labels = self.units.axis(stored, x.shape.index(x.numel())).labels
            self._known[x] = Known(labels.view(x.shape), x.detach().clone())
        return self._known.get(x)

    def _labels_in(self, value: Any) -> list[Tensor]:
        return [self._known[x].labels for x in tensors_in(value) if x in self._known]

    def _set(self, y: Tensor, labels: Tensor, constants: Tensor | None) -> None:
        if constants is None or not y.is_floating_point():
            constants = torch.full((), math.nan, device=y.device)
        padded = (x[(None,) * (y.dim() - x.dim())] for x in (labels, constants))
        self._known[y] = Known(*map(_compact, padded))

    def _constants(self, x: Tensor) -> Tensor:
        """Return them in the tensor's own shape and type, to run a function on."""
        if not x.is_floating_point():
            return x
        return torch.empty_like(x).copy_((self._find(x) or _UNKNOWN).constants)

    def _labels(self, x: Tensor) -> Tensor:
        return (self._find(x) or _UNKNOWN).labels.expand(x.shape)

    def _mix(self, labels: Tensor, dims: Iterable[int], name: str) -> Tensor:
        """Join the labels along these dimensions, and return them without those."""
        for dim in dims:
            first = labels.narrow(dim, 0, 1)
            if labels.shape[dim] > 1:
                self.units.join(labels, first, name)
            labels = first
        return labels

    def _meet(self, operands: Sequence[tuple[Tensor, Tensor | None]], name: str) -> Tensor:
        """Join the operands' labels where broadcasting makes them meet.

        An operand without labels cannot be cut, so each dimension along which it varies stays
        whole.
        """
        labels, *others = [own for _, own in operands if own is not None]
        for other in others:
            self.units.join(labels, other)
            labels = torch.maximum(labels, other)
        for x, own in operands:
            if own is None:
                dims = [d for d in range(-min(x.dim(), labels.dim()), 0) if x.shape[d] > 1]
                labels = self._mix(labels, filter(x.stride, dims), name)
        return labels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, functions.name_of(func)
        result = func(*args, **kwargs)
        operands = [*tensors_in([args, kwargs])]
        if name in functions.READS:
            if any(x.numel() and not isinstance(x, nn.Parameter) for x in operands):
                self._branches.read_in_python(sys._getframe(1))
        elif name in functions.BLIND or not (name == "__setitem__" or [*tensors_in(result)]):
            return result
        self._branches.used.update(id(self._aliases.get(x, x)) for x in operands)
        self._branches.hold(operands)
        if any(x.layout != torch.strided or x.is_nested for x in operands):
            followed = False
        elif self._through_layer(name, args, kwargs, result):
            return result
        else:
            tracked = any(map(self._find, operands))
            followed = tracked and args and self._follow(func, name, args, kwargs, result)
        self._branches.hold(result)
        for x in operands:
            if id(weight := self._aliases.get(x, x)) in self._weights:
                self._misused.setdefault(id(weight), f"{name}()")
            if not followed and (known := self._find(x)) is not None:
                self.units.pin(known.labels, f"they reach {name}(), which may need them all")
        return result

    def _through_layer(self, name: str, args: Any, kwargs: Any, y: Any) -> bool:
        if name in ("t", *functions.SAME) and args and isinstance(args[0], Tensor):
            if id(weight := self._aliases.get(args[0], args[0])) in self._weights:
                self._aliases[y] = weight
            return id(weight) in self._weights
        if name == "addmm" and len(args) == 3 and not kwargs:
            bias, x, weight = args
        elif name != "addmm" and name in functions.LAYERS | functions.TABLES and len(args) > 1:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
        else:
            return False
        weight = self._aliases.get(weight, weight)
        layer = self._layers.get((id(weight), name in functions.TABLES))
        if layer is None or getattr(layer, "max_norm", None) is not None:
            return False
        if is_table(layer):
            for labels in self._labels_in([args, kwargs]):
                self.units.pin(labels, f"they reach {name}(), which may need them all")
            rows = self.units.axis(weight, 1)
            self.units.products.setdefault(layer, Product(layer, rows, None))
            self._set(y, rows.labels, _only_zeros(weight.any(0).to(y.dtype)))
            return True
        flipped, rank = is_transposed_linear(layer), y.dim()
        channel, groups = 1 - weight.dim(), getattr(layer, "groups", 1)
        if y.shape[channel] != weight.shape[int(flipped)]:
            return False
        rows = self.units.axis(weight, int(flipped))
        columns = self.units.axis(weight, int(not flipped)) if groups == 1 else None
        product = self.units.products.setdefault(layer, Product(layer, rows, columns))
        product.positions += self._counted * y.numel() // len(rows.labels)
        labels, known = _along(rows.labels, channel, rank), self._find(x)
        inputs = (known or _UNKNOWN).labels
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
        known, layer = self._find(x) or _UNKNOWN, product.layer
        others = (d for d in range(known.constants.dim()) if d != channel % x.dim())
        found = _steady(known.constants, others).flatten().expand(x.shape[channel]).to(x.device)
        padding = getattr(layer, "_reversed_padding_repeated_twice", ())
        # With zero padding, a constant channel differs at the border.
        if any(padding) and layer.padding_mode == "zeros":
            found = _only_zeros(found)
        before = found if product.constants is None else product.constants
        product.constants = _shared(found, before)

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
        if name == "glu":
            call = self.__torch_function__
            value, gate = call(torch.chunk, (), (x, 2, *args[1:]), kwargs)
            gate = call(torch.sigmoid, (), [gate])
            self._known[y] = self._known[call(torch.mul, (), (value, gate))]
            return True
        if name in ("batch_norm", "prelu"):
            for vector in tensors_in([args[1:], kwargs]):
                if vector.numel() > 1:
                    own = _along(self._labels(vector).contiguous(), 1, x.dim())
                    self.units.join(known.labels, own)
            if not kwargs.get("training"):
                self._set(y, known.labels, func(self._constants(x), *args[1:], **kwargs))
                return True
        return self._gather(func, name, args, kwargs, y)

    def _gather(self, func: Any, name: str, args: Any, kwargs: Any, y: Tensor) -> bool:
        """Follow a function that combines the elements along some dimensions."""
        x, (labels, constants) = args[0], self._known[args[0]]
        dims: Any = None
        if name == "batch_norm":
            dims = 0, *range(2, x.dim())
        elif "_pool" in name and name in functions.SPATIAL:
            dims = range(-int(name[-2]), 0)
        elif name in functions.SPATIAL and x.dim() > 2 and y.shape[:2] == x.shape[:2]:
            dims = range(2, x.dim())
        elif name in functions.REDUCTIONS | functions.SOFTMAXES:
            dims = args[1] if len(args) > 1 else kwargs.get("dim")
        if not (dims := (dims,) if isinstance(dims, int) else tuple(dims or ())):
            return False
        labels, constants = self._mix(labels, dims, f"{name}()"), _steady(constants, dims)
        if y.dim() < x.dim():
            labels, constants = labels.squeeze(dims), constants.squeeze(dims)
        # A constant stays known only if the function returns it unchanged, whatever the size of
        # those dimensions.
        if name == "batch_norm" or name in functions.SOFTMAXES or not x.is_floating_point():
            constants = None
        else:
            if name == "sum" or (name == "pad" and kwargs.get("mode", "constant") == "constant"):
                constants = _only_zeros(constants)
            constants = _shared(constants, func(self._constants(x), *args[1:], **kwargs))
            constants = _steady(constants, dims if y.dim() == x.dim() else ())
        self._set(y, labels, constants)
        return True

    def _move(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        moved, rest = args[0], args[1:]
        if any(isinstance(x, torch.dtype) for x in rest):
            return False
        rest, named = mapped(lambda x: x.cpu(), (rest, kwargs))
        labels = func(mapped(lambda x: self._labels(x).int(), moved), *rest, **named)
        constants = func(mapped(self._constants, moved), *args[1:], **kwargs)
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
            constants = func(*mapped(self._constants, args), **mapped(self._constants, kwargs))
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
            # Only attention's rows add up to 1, and a mask or dropout can spoil that too.
            if not attends or len(operands) > 3 or any(args[4:5]) or kwargs.get("dropout_p"):
                constants = _only_zeros(constants)
            if attends and y.dim() > 2 and 1 < constants.shape[-3] < y.shape[-3]:
                constants = constants.repeat_interleave(y.shape[-3] // constants.shape[-3], -3)
        self._set(y, self._meet(pairs, call), constants)
        return True
