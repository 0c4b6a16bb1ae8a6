"""The node. It saves its operands and the first product, but no masked copy of the input.

Each direction runs the kernels on plain tensors, and otherwise torch's products around dropout's
own op. That also serves ``create_graph`` and the unbiased estimators. Every way saves the same
tensors: checkpointing may recompute by one what went by another.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._ops.dropout import tokens
from lbd_kernels._ops.dropout.autograd import gradients_again, masked_again
from lbd_kernels._ops.dropout.call import Call
from lbd_kernels._ops.lora.plan import Plan
from lbd_kernels._runtime import gate
from lbd_kernels._runtime.gate import savable
from lbd_kernels._runtime.rates import require_unchanged
from lbd_kernels._runtime.routes import dispatcher
from lbd_kernels._runtime.torch_private import bare_apply, version_of
from lbd_kernels.reference.lora import products, through_products


def _factors(plan: Plan, x: Tensor, a: Tensor, b: Tensor) -> tuple[Any, ...]:
    """Return the dropout's form, and the three as matrices, all in the products' dtype."""
    form, dtype = plan.form, plan.form.product_dtype
    x = x.reshape(form.rows, form.inputs)
    return form.dropout().mask_only(), x.to(dtype), a.to(dtype), b.to(dtype)


# A request is the plan, the key, the scaling, and the masked input if it has been drawn.
def _direct(request: Any, operands: Any) -> tuple[Tensor, Tensor]:
    plan, key, scaling, masked = request
    return plan.forward(key, scaling, operands, masked)


def _composed(request: Any, operands: Any) -> tuple[Tensor, Tensor]:
    (plan, key, scaling, masked), (x, logit, weight, bias, a, b) = request, operands
    masks, flat, a, b = _factors(plan, x, a, b)
    masked = masked_again(masks, key, logit, flat) if masked is None else masked.reshape_as(flat)
    low, update = products(masked, a, b, scaling)
    return (F.linear(x, weight, bias) + update.view(plan.y.shape)).to(x.dtype), low


_NAMES = "an adapter's input", "keep_logit", "a LoRA layer's weights"
_outputs = dispatcher(_NAMES, _direct, _composed, _composed)


# A request is the plan, the key, the scaling, the two that are wanted, the estimator, and the
# layout, which says where the examples are.
def _direct_gradients(request: Any, operands: Any) -> tuple[Any, ...]:
    plan, key, scaling, wants_x, wants_logit, estimator, _ = request
    if wants_logit and estimator != "one-pass":
        return _composed_gradients(request, operands)
    return plan.backward(key, scaling, operands, wants_x, wants_logit)


def _composed_gradients(request: Any, operands: Any) -> tuple[Any, ...]:
    plan, key, scaling, wants_x, wants_logit, estimator, layout = request
    grad_y, x, logit, weight, a, b, _, grad_token = operands
    masks, flat, a, b = _factors(plan, x, a, b)
    grad_y = gate.densified(grad_y).reshape(-1, plan.form.outputs)
    masked = masked_again(masks, key, logit, flat)
    grad_masked, grad_a, grad_b = through_products(grad_y.to(a.dtype), masked, a, b, scaling)
    grad_x = grad_logit = None
    if wants_x or wants_logit:
        operands = grad_masked.view(x.shape), flat.view(x.shape), grad_token, logit, key
        masks = masks._replace(layout=layout)
        grad_x, grad_logit = gradients_again(masks, operands, wants_x, wants_logit, estimator)
    if grad_x is not None:
        grad_x = grad_x + (grad_y @ weight).view(x.shape)
    return grad_x, grad_logit, grad_a, grad_b


_gradients = dispatcher(
    ("the gradient of an adapter's output", *_NAMES),
    _direct_gradients,
    _composed_gradients,
    _composed_gradients,
    with_graph=_composed_gradients,
)


def _forward(ctx: Any, *given: Any) -> Tensor:
    x, logit, weight, _, a, b, call = given
    plan, key, scaling = call.plan, call.key, call.scaling
    y, low = _outputs(given[:6], (plan, key, scaling, None))
    version = None if plan.form.frozen else version_of(logit := savable(logit))
    ctx.save_for_backward(savable(x), savable(weight), savable(a), savable(b), low)
    ctx.call = plan, key, scaling, logit, version, call.estimator, call.form.layout
    return y


def _backward(
    ctx: Any, grad_y: Any, grad_token: Tensor | None = None, has_token: bool = False
) -> tuple[Tensor | None, ...]:
    plan, key, scaling, logit, version, estimator, layout = ctx.call
    if torch.is_autocast_enabled(plan.device_type):  # Forward has settled the dtypes.
        with torch.autocast(plan.device_type, enabled=False):
            return _backward(ctx, grad_y, grad_token, has_token)
    x, weight, a, b, low = ctx.saved_tensors
    wants_x, wants_logit, wants_weight, wants_bias = ctx.needs_input_grad[:4]
    require_unchanged(logit, version)
    if has_token and grad_token is None:
        estimator = "one-pass"
    reached = grad_y is not None  # If not, the loss depends on the mask by no differentiable path.
    if not reached:
        grad_y = x.new_zeros(plan.y.shape)
    request = plan, key, scaling, wants_x, wants_logit, estimator, layout
    operands = grad_y, x, logit, weight, a, b, low, grad_token
    grad_x, grad_logit, grad_a, grad_b = _gradients(operands, request)
    if not reached:
        return None, grad_logit, *[None] * 5
    grad_weight = grad_bias = None
    if wants_weight or wants_bias:
        grad_y = gate.densified(grad_y).reshape(-1, plan.form.outputs)
        grad_weight = grad_y.T @ x.reshape(-1, plan.form.inputs) if wants_weight else None
        grad_bias = grad_y.sum(0) if wants_bias else None
    return grad_x, grad_logit, grad_weight, grad_bias, grad_a, grad_b, None


class _Lora(Function):
    forward = staticmethod(_forward)
    backward = staticmethod(_backward)  # type: ignore[assignment]


class _LoraWithToken(Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        call = given[-1]
        ctx.set_materialize_grads(False)
        ctx.token_output = 1
        shape = tokens.token_shape(call.form.layout.examples, call.estimator, False)
        return _forward(ctx, *given), call.keep_logit.new_zeros(shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, gradients[0], gradients[1], True)


_apply, _apply_with_token = bare_apply(_Lora), bare_apply(_LoraWithToken)


class Adapter:
    """One call of a LoRA layer, before its mask is drawn. ``x`` is in the base layer's dtype."""

    def __init__(self, plan: Plan, x: Tensor, weights: tuple[Any, ...], scaling: float) -> None:
        self.plan, self.x, self.weights, self.scaling = plan, x, weights, scaling

    def around(self, dropout: Call) -> Call:
        """Take a dropout's call on ``x`` or a copy. The result returns the whole layer's output."""
        return _AdapterCall(self, dropout)

    def after(self, drop: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the output, without a gradient, under the mask that a function applies.

        It rounds as the node does, so two passes differ by their masks alone.
        """
        masked = drop(self.x.to(self.plan.form.product_dtype))
        operands = self.x, None, *self.weights
        return _outputs(operands, (self.plan, 0, self.scaling, masked))[0]


class _AdapterCall(Call):
    can_redraw = False

    def __init__(self, adapter: Adapter, dropout: Call) -> None:
        self.form, self.key, self.estimator = dropout.form, dropout.key, dropout.estimator
        self.plan, self.scaling, self.keep_logit = adapter.plan, adapter.scaling, dropout.keep_logit
        self.operands = dropout.x, dropout.keep_logit, *adapter.weights

    def masked(self) -> Tensor:
        if torch.is_grad_enabled():
            return _apply(*self.operands, self)
        return _outputs(self.operands, (self.plan, self.key, self.scaling, None))[0]

    def with_token(self) -> tuple[Tensor, Tensor]:
        return _apply_with_token(*self.operands, self)
