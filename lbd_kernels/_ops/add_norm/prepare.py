"""The way in. A call that the kernels do not take is left to the caller, with nothing drawn."""

from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, strided
from torch.compiler import is_dynamo_compiling

from lbd_kernels._ops.add_norm.autograd import apply
from lbd_kernels._ops.add_norm.contest import contest_of
from lbd_kernels._ops.add_norm.form import Norm
from lbd_kernels._ops.add_norm.plan import Plan, plan_for, stock_norm
from lbd_kernels._ops.dropout.form import Fused
from lbd_kernels._ops.dropout.stock import torch_drops
from lbd_kernels._runtime import choice, race
from lbd_kernels._runtime.choice import left_to_torch
from lbd_kernels._runtime.gate import PLAIN, admit, fits, has_memory
from lbd_kernels._runtime.routes import dispatcher


def add_norm(
    x: Tensor, keep_logit: Any, p: float, bias: Tensor | None, residual: Tensor | None, norm: Norm
) -> Tensor | None:
    """Return ``norm(dropout(x + bias) + residual)``, or None if the unfused form is to run.

    ``keep_logit`` is a tensor of one logit, or a float for a frozen rate of ``p``. The kernels draw
    the mask that dropout's own would. Operands that do not fit ``x`` also give None, so that the
    unfused form can say what is wrong. So does a call that is being compiled.
    """
    centred, eps, weight, shift = norm
    operands = x, keep_logit, bias, residual, weight, shift
    if is_dynamo_compiling() or not PLAIN.issuperset(map(type, operands)):
        return None
    try:
        plan = plan_for(
            choice.chosen,
            x.shape,
            x.stride(),
            x.device,
            is_autocast_enabled("cpu" if x.is_cpu else "cuda"),
            type(keep_logit) is float,
            centred,
            eps,
            x.dtype,
            None if bias is None else bias.dtype,
            None if residual is None else residual.dtype,
            None if weight is None else weight.dtype,
            None if shift is None else shift.dtype,
        )
    except (AttributeError, RuntimeError):  # A number in place of a tensor, or no strides.
        return None
    if plan is None:
        return None
    if plan not in left_to_torch:
        y = _dispatch(operands, plan)
        # If torch has just won the race, this very call takes the faster way below.
        if y is not None or plan not in left_to_torch:
            return y
    if plan.all_lost and residual is not None and residual.shape == plan.x.shape:
        return stock_norm(residual + torch.dropout(x, p, True), plan.vector.shape, norm)
    return None


def _is_chosen(plan: Plan, operands: Any) -> bool:
    if plan.races and race.torch_wins(contest_of(form := plan.form)):
        if form.frozen and form.residual and not form.bias:
            plan.all_lost = torch_drops(operands[0], False, Fused(None, None, 0, operands[3]))
        race.leave_to_torch(plan)
        return False
    return plan.can_run


def _match(plan: Plan, operands: Any) -> bool:
    """Whether the operands are right, but for their layout in memory and their dtypes."""
    return all(
        not isinstance(t, Tensor)
        or (t.layout is strided and not t.is_nested and (t.shape, t.device) == (s.shape, s.device))
        for t, s in zip(operands, plan.slots, strict=True)
    )


def _direct(plan: Plan, operands: Any) -> Tensor | None:
    x, logit, bias, residual, weight, shift = operands
    ready = (
        plan.dense
        and has_memory(x, plan.x.nbytes)
        and (type(logit) is float or fits(logit, plan.logit))
        and (bias is None or fits(bias, plan.bias))
        and (residual is None or (not residual.is_nested and fits(residual, plan.sum)))
        and (weight is None or fits(weight, plan.vector))
        and (shift is None or fits(shift, plan.vector))
    )
    if not ((ready or _match(plan, operands)) and _is_chosen(plan, operands)):
        return None
    if not ready:
        pairs = zip(operands, plan.slots, strict=True)
        operands = [admit(t, slot) if isinstance(t, Tensor) else t for t, slot in pairs]
    return apply(operands, plan)


def _intercepted(plan: Plan, operands: Any) -> Tensor | None:
    takes = _match(plan, operands) and _is_chosen(plan, operands)
    return apply(operands, plan, False) if takes else None


_NAMES = "a dropout's input", "keep_logit", "a dropout's bias", "a dropout's residual"
_dispatch = dispatcher(
    (*_NAMES, "a norm's weight or bias"), _direct, _intercepted, lambda plan, operands: None
)
