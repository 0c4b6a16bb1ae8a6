"""The way into LoRA: whether the node takes a call, and its operands under autocast."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.lora.autograd import Adapter
from lbd_kernels._ops.lora.contest import LoraContest, contest_of
from lbd_kernels._ops.lora.form import Form
from lbd_kernels._ops.lora.plan import Plan
from lbd_kernels._runtime import choice, keys, race
from lbd_kernels._runtime.backend import KERNEL_DTYPES, supports
from lbd_kernels._runtime.choice import left_to_torch
from lbd_kernels._runtime.gate import PLAIN
from lbd_kernels._runtime.torch_private import is_transforming


def _autocast(x: Tensor) -> torch.dtype | None:
    kind = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@functools.lru_cache(maxsize=4096)
def plan_for(
    chosen: str | None, autocast: torch.dtype | None, frozen: bool, *tensors: Any
) -> tuple[Plan, LoraContest] | None:
    """Take the shape, dtype and device of ``x``, the weight, ``a``, ``b`` and any bias."""
    shapes, dtypes, (device, *others) = zip(*tensors, strict=True)
    if not (shapes[0] and len(shapes[3]) == 2 and all(map(math.prod, shapes))):
        return None
    (*batch, inputs), (outputs, rank), bias = shapes[0], shapes[3], len(tensors) > 4
    dtype, adapter = autocast or dtypes[0], dtypes[2]
    fits = (
        shapes[1:] == ((outputs, inputs), (rank, inputs), (outputs, rank), *[(outputs,)] * bias)
        and {*dtypes, dtype} <= {*KERNEL_DTYPES}
        and dtypes[3] == adapter
        and (autocast or ({dtypes[1], *dtypes[4:]} == {dtype} and adapter in (dtype, torch.float)))
        and {*others} == {device}
        and (device.type == "cpu" or keys.is_gpu(device))
        and (chosen is None or supports("lora", chosen))
    )
    if not fits:
        return None
    sizes = math.prod(batch), inputs, outputs, rank
    form = Form(*sizes, device, dtype, adapter, autocast or adapter, frozen, bias)
    return Plan(form, tuple(batch), chosen), contest_of(form)


def _call(x: Tensor, a: Tensor, b: Tensor, frozen: bool) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, b.shape, a.dtype, frozen, _autocast(x)


def is_left_to_torch(x: Tensor, a: Tensor, b: Tensor, frozen: bool) -> bool:
    """A quick "no" to :func:`prepare`, from an earlier call."""
    return len(left_to_torch) > 0 and not x.is_nested and _call(x, a, b, frozen) in left_to_torch


def prepare(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    scaling: float,
    frozen: bool,
) -> Adapter | None:
    """Prepare ``linear(x, weight, bias) + scaling * dropout(x) @ a.T @ b.T``, with one rate.

    As in peft, a float32 adapter on a narrower layer works in float32, unless autocast is on.
    Return None if the caller should use torch's products: under ``torch.func``, for unusual tensors
    or ones that do not fit together, and where torch won the race. The compiler must not call this.
    """
    tensors = (x, weight, a, b) if bias is None else (x, weight, a, b, bias)
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            return None
    # A dropout's mask follows the order of memory.
    if is_transforming() or torch.jit.is_tracing() or not x.is_contiguous():
        return None
    autocast = _autocast(x)
    found = plan_for(
        choice.chosen, autocast, frozen, *[(t.shape, t.dtype, t.device) for t in tensors]
    )
    if found is None:
        return None
    plan, contest = found
    if keys.is_gpu(contest.device) and not choice.chosen and race.torch_wins(contest):
        race.leave_to_torch(_call(x, a, b, frozen))
        return None
    if autocast:
        x, weight, bias = (
            x.to(autocast),
            weight.to(autocast),
            bias if bias is None else bias.to(autocast),
        )
    return Adapter(plan, x, (weight, bias, a, b), scaling)
