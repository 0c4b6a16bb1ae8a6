"""The way in. A call that the kernels do not take is left to the caller, with nothing drawn."""

from typing import Any

from torch import Tensor, is_autocast_enabled, strided

from lbd_kernels._ops.add_norm.autograd import apply
from lbd_kernels._ops.add_norm.contest import contest_of
from lbd_kernels._ops.add_norm.form import Norm
from lbd_kernels._ops.add_norm.plan import Plan, plan_for
from lbd_kernels._runtime import choice, race
from lbd_kernels._runtime.choice import left_to_torch
from lbd_kernels._runtime.gate import PLAIN, admit, fits, has_memory
from lbd_kernels._runtime.routes import dispatcher


def add_norm(
    x: Tensor, keep_logit: Any, bias: Tensor | None, residual: Tensor | None, norm: Norm
) -> Tensor | None:
    """Return ``norm(dropout(x + bias) + residual)``, or None if the unfused form is to run.

    ``keep_logit`` is a float for a frozen rate, or a tensor of one logit. The mask is the one that
    dropout's own kernels would draw. Operands that do not fit ``x`` also give None, so that the
    unfused form can say what is wrong. torch.compile cannot trace this.
    """
    centred, eps, weight, shift = norm
    operands = x, keep_logit, bias, residual, weight, shift
    if not PLAIN.issuperset(map(type, operands)):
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
    return None if plan is None or plan in left_to_torch else _dispatch(operands, plan)


def _is_chosen(plan: Plan) -> bool:
    if plan.races and race.torch_wins(contest_of(plan.form)):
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
    if not ((ready or _match(plan, operands)) and _is_chosen(plan)):
        return None
    if not ready:
        pairs = zip(operands, plan.slots, strict=True)
        operands = [admit(t, slot) if isinstance(t, Tensor) else t for t, slot in pairs]
    return apply(*operands, plan, True)[0]


def _intercepted(plan: Plan, operands: Any) -> Tensor | None:
    return apply(*operands, plan, False)[0] if _match(plan, operands) and _is_chosen(plan) else None


_NAMES = "a dropout's input", "keep_logit", "a dropout's bias", "a dropout's residual"
_dispatch = dispatcher(
    (*_NAMES, "a norm's weight or bias"), _direct, _intercepted, lambda plan, operands: None
)
