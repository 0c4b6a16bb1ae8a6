"""Making a tape compute only the rows that its later steps read.

A classifier reads one token of its last layer, and a language model's caller often one row of its
logits. Back to the last step that mixes rows, such as attention, the other rows are wasted work.
A row is a run of values along the last dimension.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd._prediction.noise import scale
from lbd._prediction.operations import replaced, traits_of
from lbd._prediction.tape import Slot, Step, Tape

_Rows = tuple[range, ...]  # The indices in each dimension but the last.
_ALL = slice(None)


def _functions(names: str) -> set[Any]:
    owners = torch, Tensor, F
    return {getattr(own, name) for own in owners for name in names.split() if hasattr(own, name)}


_ELEMENTWISE = _functions(
    "__pow__ __rsub__ add div erf float gelu mul neg pow relu rsqrt sigmoid silu sqrt sub tanh to "
    "type_as"
)
_ALONG_A_DIMENSION = _functions("log_softmax mean softmax sum")


def _argument(step: Step, name: str) -> Any:
    """Return a call's second argument, which has that name."""
    return step.args[1] if len(step.args) > 1 else step.kwargs.get(name)


def _keeps_rows_apart(step: Step) -> bool:
    """Whether each row of the output depends only on that row of the noisy inputs."""
    if len(step.outputs) != 1 or step.kwargs.get("inplace") or "out" in step.kwargs:
        return False
    shape, function, slots = step.outputs[0].shape, step.function, list[Slot]()
    replaced((step.args, step.kwargs), Slot, slots.append)
    if function is F.linear:
        slots.remove(weight := _argument(step, "weight"))
        if weight.constant is None:
            return False
    for slot in slots:
        if slot.shape[:-1] != (shape[:-1] if slot.constant is None else ()):
            return False
    if function in _ELEMENTWISE:
        return True
    if function in _ALONG_A_DIMENSION:
        return _argument(step, "dim") in (-1, len(shape) - 1)
    if function in (F.layer_norm, F.rms_norm):
        return len(_argument(step, "normalized_shape")) == 1
    return function is F.linear or (function is scale and len(step.args[2].logit_shape) < 2)


def _plain_index(step: Step) -> list[int | slice] | None:
    """Return an integer or a slice for each dimension, if the step picks by those alone."""
    if step.function is not Tensor.__getitem__ or len(step.inputs) != 1:
        return None
    x, index = step.args
    parts = [*index] if type(index) is tuple else [index]
    ends = [n for part in parts if type(part) is slice for n in (part.start, part.stop, part.step)]
    others = [part for part in parts if type(part) not in (int, slice)]
    if (
        len(others) > 1
        or any(x is not ... for x in others)
        or {*map(type, ends)} - {int, type(None)}
    ):
        return None
    at = parts.index(...) if others else len(parts)
    parts[at : at + 1] = [_ALL] * (len(x.shape) - len(parts) + len(others))
    return parts


def _rows_picked(index: list[int | slice], shape: torch.Size) -> _Rows | None:
    pairs = zip(index[:-1], shape, strict=False)
    rows = tuple(range(n)[i] if isinstance(i, slice) else range(i % n, i % n + 1) for i, n in pairs)
    return rows if 0 < math.prod(map(len, rows)) < math.prod(shape[:-1]) else None


def _shrunk(slot: Slot, rows: _Rows) -> Slot:
    part = copy.copy(slot)
    part.shape = torch.Size([*map(len, rows), slot.shape[-1]])
    part.size = part.shape.numel() * part.dtype.itemsize
    return part


def _rows_of_steps(tape: Tape) -> list[_Rows | None]:
    """Return the rows that each step must read, or None for all of them."""
    wanted: dict[Slot, _Rows | None] = {tape.output: None}
    found = []
    for step in reversed(tape.steps):
        if (index := _plain_index(step)) is not None:
            rows = _rows_picked(index, step.args[0].shape)
        else:
            rows = wanted.get(step.outputs[0]) if step.outputs else None
            rows = rows if rows and _keeps_rows_apart(step) else None
        for slot in step.inputs:
            wanted[slot] = rows if wanted.get(slot, rows) == rows else None
        found.append(rows)
    return found[::-1]


def narrowed(tape: Tape) -> Tape:
    """Return a tape whose output has the same distribution. It takes over the given one's steps."""
    # Their strides were worked out for whole tensors.
    if any(traits_of(step.function).name.startswith("as_strided") for step in tape.steps):
        return tape
    steps, parts = list[Step](), dict[Slot, Slot]()
    for step, rows in zip(tape.steps, _rows_of_steps(tape), strict=True):
        if rows and (index := _plain_index(step)) is not None:
            if (part := parts.get(step.args[0])) is not None:
                rest = (0 if type(i) is int else _ALL for i in index[:-1])
                step.args, step.inputs = (part, (*rest, index[-1])), [part]
        elif rows:
            own = {x: parts.get(x) or _shrunk(x, rows) for x in step.inputs}
            slices = tuple(slice(r.start, r.stop, r.step) for r in rows)
            steps += [
                Step(Tensor.__getitem__, (x, slices), {}, [x], [own[x]], False, None)
                for x in step.inputs
                if x not in parts
            ]
            arguments = step.args, step.kwargs
            step.args, step.kwargs = replaced(arguments, Slot, lambda x, own=own: own.get(x, x))  # type: ignore[misc]
            output = parts[step.outputs[0]] = _shrunk(step.outputs[0], rows)
            step.inputs, step.outputs = [*own.values()], [output]
            if step.function is scale:
                x, shape, factors = step.args
                step.args = x, tuple(map(min, shape, x.shape)), factors
        steps.append(step)
    return Tape(steps, tape.output, tape.constant_bytes)
