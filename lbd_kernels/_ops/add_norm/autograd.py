"""One node for autograd.

It saves the sum and the weight, as torch's norm does, and for a rate's gradient also x and the
bias. The sum is a second output, so that a gradient of a gradient can pass through it.

Under a dispatch mode, forward runs dropout's registered op and the reference's norm, and saves the
same tensors: checkpointing may recompute by one route what went by the other.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from lbd_kernels._ops.add_norm.plan import Plan
from lbd_kernels._ops.dropout.autograd import RegisteredCall, one_pass_gradients
from lbd_kernels._runtime import gate, keys
from lbd_kernels._runtime.gate import savable
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.rates import require_unchanged
from lbd_kernels._runtime.routes import dispatcher
from lbd_kernels._runtime.torch_private import bare_apply, version_of
from lbd_kernels.reference.add_norm import norm_backward, norm_forward

# The plan, the gradients that are wanted, and the gradient of the sum as an output.
_Request = tuple[Plan, tuple[bool, ...], Tensor | None]


def _direct_gradients(request: _Request, operands: Any) -> tuple[Tensor | None, ...]:
    if request[2] is not None:
        return _composed_gradients(request, operands)
    return request[0].backward(request[1], operands)


def _composed_gradients(request: _Request, operands: Any) -> tuple[Tensor | None, ...]:
    """The norm's part in torch's operations. Dropout's part chooses its own route."""
    grad_y, total, weight, x, bias, logit, key = operands
    (plan, wanted, grad_total), form = request, request[0].form
    through, *vectors = norm_backward(gate.densified(grad_y), total, weight, form.eps, form.centred)
    through = (through if grad_total is None else through + grad_total).to(form.sum_dtype)
    grad_x, grad_logit = one_pass_gradients(plan.dropout, key, logit, through, x, bias, wanted[1])
    grad_bias = grad_x.float().sum_to_size(form.width) if wanted[2] else None
    every = zip((grad_x, grad_logit, grad_bias, through, *vectors), wanted, strict=True)
    return tuple(gradient if on else None for gradient, on in every)


_NAMES = "gradient", "sum", "weight", "input", "bias", "logit", "key"
_gradients = dispatcher(
    [f"a dropout and norm's {name}" for name in _NAMES],
    _direct_gradients,
    _composed_gradients,
    _composed_gradients,
    with_graph=_composed_gradients,
)


def _run(
    x: Tensor,
    logit: Any,
    bias: Any,
    residual: Any,
    weight: Any,
    shift: Any,
    plan: Plan,
    direct: bool,
) -> tuple[Tensor, Tensor, Key]:
    """Return the output, the sum and the key."""
    if direct:
        key = plan.draw_key()
        return *plan.forward(key, logit, x, residual, bias, weight, shift), key
    form, key = plan.form, keys.draw_visible_key(plan.form.device)
    call = RegisteredCall(plan.dropout, key, logit, x, bias, residual, "one-pass")
    total = call.masked().contiguous()
    y = norm_forward(total, weight, shift, form.eps, form.centred)
    return y.to(form.output_dtype), total, key


class _AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        logit: Any,
        bias: Any,
        residual: Any,
        weight: Any,
        shift: Any,
        plan: Plan,
        direct: bool,
    ) -> tuple[Tensor, Tensor]:
        y, total, key = _run(x, logit, bias, residual, weight, shift, plan, direct)
        version = None
        if not plan.form.frozen:
            logit = savable(logit)
            version = version_of(logit)
        weight = None if weight is None else savable(weight)
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(
                total, weight, savable(x), None if bias is None else savable(bias)
            )
        else:
            ctx.save_for_backward(total, weight, None, None)
        ctx.call = plan, key, logit, version
        ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(ctx: Any, grad_y: Any, grad_total: Any) -> tuple[Tensor | None, ...]:
        plan, key, logit, version = ctx.call
        if version is not None:
            require_unchanged(logit, version)
        if grad_y is None:
            if grad_total is None:
                return (None,) * 8
            grad_y = grad_total.new_zeros(plan.y.shape)
        request = plan, ctx.needs_input_grad[:6], grad_total
        return *_gradients((grad_y, *ctx.saved_tensors, logit, key), request), None, None


_apply = bare_apply(_AddNorm)


def apply(operands: Any, plan: Plan, direct: bool = True) -> Tensor:
    """The operands are in the order of ``Wanted``. If ``direct``, they have passed the gate."""
    run: Any = _apply if is_grad_enabled() else _run
    return run(*operands, plan, direct)[0]
