"""Running a tape for many samples at once.

Each noisy tensor gets a new first dimension for the samples, which no call can reach across. So
nothing need be known about where the model keeps its examples, or whether it mixes them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd._prediction.noise import NOISE, attend, sample_layer, scale
from lbd._prediction.operations import RECURRENT, replaced, storage_of, tensors_of
from lbd._prediction.products import linear
from lbd._prediction.tape import Slot, Step, Tape, is_view, own_copy
from lbd_kernels import torch_private

# The most bytes that a batch's noisy tensors take at once, unless one sample needs more. A CPU
# gains nothing from batches that have left its cache.
_CPU_BYTES, _GPU_BYTES = 2**24, 2**29
# A large batch has more page faults, which are worth it only if it saves reading large weights
# again. With 16 MiB, a small MLP on 3,000 rows took 1.5 times as long as with this.
_CPU_BYTES_WITH_FEW_WEIGHTS = 2**22
_Values = dict[Slot, Tensor]


class NotRepeatable(Exception):
    """The tape cannot give more samples, so the model must."""


def _arguments(step: Step, values: _Values) -> tuple[Any, Any]:
    def value(slot: Slot) -> Any:
        return values[slot] if slot.constant is None else slot.constant

    return replaced(step.args, Slot, value), replaced(step.kwargs, Slot, value)


def _call(step: Step, values: _Values) -> list[Tensor]:
    args, kwargs = _arguments(step, values)
    function = linear if step.function is F.linear else step.function
    return tensors_of([function(*args, **kwargs)])


def _spread(slot: Slot, values: _Values, count: int) -> Tensor:
    return values[slot] if slot.constant is None else slot.constant.expand(count, *slot.shape)


def _only_first_is_noisy(step: Step) -> bool:
    return bool(step.args) and step.inputs == [step.args[0]] and step.args.count(step.args[0]) == 1


# Each of these returns a step's results for a batch of samples, or None to decline.
def _on_last_dimensions(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    return _call(step, values) if _only_first_is_noisy(step) and step.args[0].shape else None


def _on_examples(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    """For a function that takes a batch of images or sequences, and treats each alone."""
    if not _only_first_is_noisy(step) or step.kwargs.get("training"):
        return None
    x = step.args[0]
    results = _call(step, {x: values[x].flatten(0, 1)})
    return [y.unflatten(0, (count, x.shape[0])) for y in results]


def _own_copy(step: Step, values: _Values, count: int) -> list[Tensor]:
    return [torch.stack([step.args[0].constant] * count)]


def _scale(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    x, shape, factors = step.args
    if factors.keep_logit in step.inputs:  # The rates depend on earlier noise.
        return None
    factors = replaced(factors, Slot, lambda slot: slot.constant)
    return [scale(_spread(x, values, count), (count, *shape), factors)]


def _sample_layer(step: Step, values: _Values, count: int) -> list[Tensor]:
    x, layer = _spread(step.args[0], values, count), step.args[1]
    if isinstance(layer, torch_private.AnyConv) and x.dim() > layer.weight.dim():
        return [sample_layer(x.flatten(0, 1), layer).unflatten(0, x.shape[:2])]
    return [sample_layer(x, layer)]


def _attention(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    slots, (args, kwargs) = step.args[:3], _arguments(step, values)
    if len(slots) < 3 or any(len(s.shape) != 4 or s.shape[0] != slots[0].shape[0] for s in slots):
        return None
    if step.function is attend and args[-1]._shared:
        return None
    batch, args = slots[0].shape[0], [*args]
    args[:3] = [_spread(slot, values, count).flatten(0, 1) for slot in slots]
    mask = step.args[3] if len(args) > 3 else step.kwargs.get("attn_mask")
    if mask is not None and (mask.constant is None or (len(mask.shape) == 4 and mask.shape[0] > 1)):
        sizes = (1,) * (4 - len(mask.shape)) + mask.shape
        whole = _spread(mask, values, count).reshape(count, *sizes).expand(-1, batch, -1, -1, -1)
        held: Any = args if len(args) > 3 else kwargs
        held[3 if held is args else "attn_mask"] = whole.flatten(0, 1)
    return [step.function(*args, **kwargs).unflatten(0, (count, batch))]


def _recurrent(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    x, hidden, weights, *options = step.args
    if type(options[1]) is bool or any(weight.constant is None for weight in weights):
        return None  # The input is a packed sequence, or the weights are noisy.

    def folded(slot: Slot, dim: int) -> Tensor:
        return _spread(slot, values, count).movedim(0, dim).flatten(dim, dim + 1)

    dim, states = 0 if options[-1] else 1, replaced(hidden, Slot, lambda slot: folded(slot, 1))
    y, *finals = step.function(folded(x, dim), states, [w.constant for w in weights], *options)
    pairs = (y, dim), *((final, 1) for final in finals)
    return [tensor.unflatten(d, (count, -1)).movedim(d, 0) for tensor, d in pairs]


def _vmapped(step: Step, values: _Values, count: int) -> list[Tensor] | None:
    if step.draws or step.function in NOISE or step.function in RECURRENT:
        return None

    def call(*tensors: Tensor) -> list[Tensor]:
        return _call(step, dict(zip(step.inputs, tensors, strict=True)))

    try:
        return torch_private.vmapped(call, [values[slot] for slot in step.inputs])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None


def _one_by_one(step: Step, values: _Values, count: int) -> list[Tensor]:
    samples = [_call(step, {slot: values[slot][i] for slot in step.inputs}) for i in range(count)]
    own = {storage_of(values[slot]): values[slot] for slot in step.inputs}
    results = []
    for column in zip(*samples, strict=True):
        first, whole = column[0], own.get(storage_of(column[0]))
        if whole is None:
            results.append(torch.stack(column))
        else:  # A view must stay one, since a later step may write to it.
            gap = column[1].storage_offset() - first.storage_offset()
            if any(storage_of(part) is not storage_of(first) for part in column):
                raise NotRepeatable
            results.append(first.as_strided((count, *first.shape), (gap, *first.stride())))
    return results


_RULES: dict[Any, Callable[[Step, _Values, int], list[Tensor] | None]] = {
    own_copy: _own_copy,
    scale: _scale,
    sample_layer: _sample_layer,
    attend: _attention,
    F.scaled_dot_product_attention: _attention,
    **dict.fromkeys(RECURRENT, _recurrent),
    # vmap could batch these too, but would make more copies.
    **dict.fromkeys(
        [F.linear, F.layer_norm, F.rms_norm, F.gelu, F.relu, F.silu], _on_last_dimensions
    ),
    **dict.fromkeys([F.batch_norm, F.group_norm], _on_examples),
}


def _batched(step: Step, values: _Values, count: int) -> list[Tensor]:
    results = rule(step, values, count) if (rule := _RULES.get(step.function)) else None
    if results is None:
        results = _vmapped(step, values, count)
    return _one_by_one(step, values, count) if results is None else results


def _run(tape: Tape, count: int) -> Tensor:
    values: _Values = {}
    for step in tape.steps:
        with nullcontext() if step.autocast is None else torch.autocast(*step.autocast):
            results = _call(step, values) if count == 1 else _batched(step, values, count)
        if (
            step.is_written_through
            and is_view(results, map(values.get, step.inputs)) != step.is_view
        ):
            raise NotRepeatable
        for slot, result in zip(step.outputs, results, strict=True):
            # The model's code may have chosen its later steps by the recorded shapes and dtypes.
            if result.shape[count > 1 :] != slot.shape or result.dtype != slot.dtype:
                raise NotRepeatable
            values[slot] = result
        for slot in step.last_reads:
            del values[slot]
    return values[tape.output] if count > 1 else values[tape.output][None]


def bytes_per_sample(tape: Tape) -> int:
    """Return a bound on what one sample's tensors take at once. Views count as copies."""
    held, most = 0, 4 * tape.output.size  # Summarising the outputs takes a few more of their size.
    for step in tape.steps:
        held += sum(slot.size for slot in step.outputs)
        spare = 0
        if _RULES.get(step.function) is _attention and len(step.args) > 2:
            query, key, value = step.args[:3]  # torch may store the weights.
            spare = query.size // max(query.shape[-1], 1) * key.shape[-2] + key.size + value.size
        most = max(most, held + spare)
        held -= sum(slot.size for slot in step.last_reads)
    return most


def batches(tape: Tape, count: int, device: torch.device) -> Iterator[Tensor]:
    """Yield up to that many samples of the output, in batches. It stops if the tape fails."""
    on_cpu = min(_CPU_BYTES, max(_CPU_BYTES_WITH_FEW_WEIGHTS, tape.constant_bytes))
    bound = on_cpu if device.type == "cpu" else _GPU_BYTES
    most = max(bound // max(bytes_per_sample(tape), 1), 1)
    while count:
        size = math.ceil(count / math.ceil(count / most))  # Batches of nearly equal size.
        try:
            batch = _run(tape, size)
        except (NotRepeatable, RuntimeError, TypeError, ValueError, IndexError):
            if size == 1:  # If the fault is the model's, its own run will raise it.
                return
            most = 1
        else:
            count -= size
            yield batch
            del batch
