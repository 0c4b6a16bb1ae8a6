"""The way into dropout: choose a route, pass the gate, and draw the key."""

from typing import Any

from torch import Tensor

from lbd_kernels._ops.dropout import composed
from lbd_kernels._ops.dropout.autograd import DirectCall, RegisteredCall
from lbd_kernels._ops.dropout.call import Call
from lbd_kernels._ops.dropout.form import Form, Fused, make_form
from lbd_kernels._ops.dropout.plan import plan_for
from lbd_kernels._runtime import choice, gate, keys
from lbd_kernels._runtime.gate import admit, fits, has_memory, make_plain
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import to_memory_order
from lbd_kernels._runtime.routes import dispatcher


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
    description: Any = x.shape, x.stride(), x.dtype, x.device, logit_shape, channels, batch_dim
    if fused is None:
        return _dispatch((x, keep_logit, None, None), (description, estimator, key))
    activation, bias, bias_dim, residual = fused
    residual_dtype = None if residual is None else residual.dtype
    description += activation, None if bias is None else bias_dim, residual_dtype
    return _dispatch((x, keep_logit, bias, residual), (description, estimator, key))


# The arguments of make_form, the estimator, and a key to use again.
_Request = tuple[tuple[Any, ...], str, Key | None]


def _direct(request: _Request, operands: Any) -> Call:
    x, logit, bias, residual = operands
    description, estimator, key = request
    plan, dense = plan_for(choice.chosen, *description)
    if type(logit) is not float and not fits(logit, plan.logit):
        logit = make_plain(_flat_logits(logit, description[4], plan.form), plan.logit)
    return DirectCall(
        plan,
        logit,
        x if dense and has_memory(x, plan.x.nbytes) else make_plain(x, plan.x),
        None if bias is None else admit(bias, plan.bias),
        None if residual is None else admit(residual, plan.residual),
        estimator,
        key,
    )


def _form_and_logit(description: tuple[Any, ...], logit: Any) -> tuple[Form, Any]:
    form = make_form(*description)
    return form, logit if form.frozen else _flat_logits(logit, description[4], form)


def _registered(request: _Request, operands: Any) -> Call:
    x, logit, bias, residual = operands
    description, estimator, key = request
    form, logit = _form_and_logit(description, logit)
    key = keys.draw_visible_key(x.device) if key is None else key
    return RegisteredCall(form, key, logit, x, bias, residual, estimator)


def _composed(request: _Request, operands: Any) -> Call:
    x, logit, bias, residual = operands
    description, estimator, key = request
    form, logit = _form_and_logit(description, logit)
    return composed.new_call(form, key, logit, x, bias, residual, estimator)


_NAMES = "a dropout's input", "keep_logit", "a dropout's bias", "a dropout's residual"
_dispatch = dispatcher(_NAMES, _direct, _registered, _composed)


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
    gate.require_memory(keep_logit, "keep_logit")
    if len([size for size in layout.logit_sizes if size != 1]) > 1:
        return to_memory_order(keep_logit.reshape(logit_shape).expand(layout.logit_sizes), layout)
    return keep_logit if keep_logit.dim() == 1 else keep_logit.reshape(layout.features)
