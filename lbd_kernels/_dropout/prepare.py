"""The way into dropout: choose a route, pass the gate, and draw the key."""

from typing import Any

from torch import Tensor

from lbd_kernels import _gate, _noise
from lbd_kernels._backends import choice
from lbd_kernels._dropout import composed
from lbd_kernels._dropout.autograd import DirectCall, RegisteredCall
from lbd_kernels._dropout.call import Call
from lbd_kernels._dropout.form import Form, Fused, make_form
from lbd_kernels._dropout.plan import plan_for
from lbd_kernels._gate import DIRECT, admit, fits, has_memory, make_plain, route
from lbd_kernels._layout import to_memory_order
from lbd_kernels._noise import Key


def prepare(
    x: Tensor,
    keep_logit: Any,
    logit_shape: tuple[int, ...] | None,
    channels: bool = False,
    fused: Fused | None = None,
    estimator: str = "one-pass",
    batch_dim: int = 0,
    key: Key | None = None,
) -> Call:
    """Return a call on ``x``, which has passed ``check_input``.

    Args:
        x: The input.
        keep_logit: A tensor, or a float for a frozen rate.
        logit_shape: The shape in which the tensor broadcasts to ``x``. None goes with a float.
        channels: Mask whole channels of an ``(N, C, ...)`` input.
        fused: What goes around the mask. The caller has checked that it fits ``x``.
        estimator: The one that gives the logits their gradient.
        batch_dim: The dimension that holds the examples, counted from the front.
        key: An earlier call's key, to use its noise again.
    """
    if fused is None:
        bias = residual = None
        way = route(x, keep_logit)
        description: Any = x.shape, x.stride(), x.dtype, x.device, logit_shape, channels, batch_dim
    else:
        activation, bias, bias_dim, residual = fused
        way = route(x, keep_logit, bias, residual)
        description = (
            *(x.shape, x.stride(), x.dtype, x.device, logit_shape, channels, batch_dim, activation),
            None if bias is None else bias_dim,
            None if residual is None else residual.dtype,
        )

    if way == DIRECT:
        plan, dense = plan_for(choice.chosen, *description)
        logit = keep_logit
        try:
            if logit_shape is not None and not fits(logit, plan.logit):
                logit = make_plain(_flat_logits(logit, logit_shape, plan.form), plan.logit)
            call = DirectCall(
                plan,
                logit,
                x if dense and has_memory(x, plan.x.nbytes) else make_plain(x, plan.x),
                None if bias is None else admit(bias, plan.bias),
                None if residual is None else admit(residual, plan.residual),
                estimator,
                key,
            )
        except _gate.Wrapped:
            way = _gate.COMPOSED
        else:
            return call

    form = make_form(*description)
    for operand, name in ((x, "input"), (bias, "bias"), (residual, "residual")):
        _gate.require_memory(operand, f"a dropout's {name}")
    if logit_shape is not None:
        keep_logit = _flat_logits(keep_logit, logit_shape, form)
    operands = keep_logit, x, bias, residual, estimator
    if way == _gate.COMPOSED:
        return composed.new_call(form, key, *operands)
    return RegisteredCall(
        form, _noise.draw_visible_key(x.device) if key is None else key, *operands
    )


def _flat_logits(keep_logit: Tensor, logit_shape: tuple[int, ...], form: Form) -> Tensor:
    """Return a logit for each of the layout's features."""
    if keep_logit.device != form.device:
        raise ValueError(
            f"The input is on {form.device} but the dropout's logits are on {keep_logit.device}. "
            "Move the model and its input to one device with .to(device)."
        )
    count, layout = 1, form.layout
    for size in logit_shape:
        count *= size
    if keep_logit.numel() != count:
        raise RuntimeError(
            f"keep_logit should hold {count} logits, but holds {keep_logit.numel()}. "
            "Build a new layer for another number of features."
        )
    _gate.require_memory(keep_logit, "keep_logit")
    if len([size for size in layout.logit_sizes if size != 1]) > 1:
        return to_memory_order(keep_logit.reshape(logit_shape).expand(layout.logit_sizes), layout)
    return keep_logit if keep_logit.dim() == 1 else keep_logit.reshape(layout.features)
