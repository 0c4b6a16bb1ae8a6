"""Autograd for the masks. :mod:`lbd_kernels._dropout.tokens` says how the loss gap reaches it.

A call whose token gets no gradient uses the one-pass estimator. One without a token uses the part
of its estimator that needs no second pass.

The functions take ``ctx`` in ``forward``: the ``setup_context`` form is much slower to call.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._backends import Backend
from lbd_kernels._dropout import registered as _ops
from lbd_kernels._dropout import tokens as _tokens
from lbd_kernels._dropout.call import Call
from lbd_kernels._dropout.options import WITHOUT_GAP, Evidence, Fused
from lbd_kernels._layout import Layout

# For x, the logits, the bias and the residual: the inputs that lead each function.
_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Saved(NamedTuple):
    """What backward needs besides the saved tensors: the key, the logits, x and the bias."""

    layout: Layout
    backend: Backend | None
    fixed_logit: float | None
    estimator: str
    dtype: torch.dtype
    activation: str | None
    bias_dim: int


def _forward(
    ctx: Any,
    x: Tensor,
    keep_logit: Tensor | float,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    sides: tuple[bool, ...],
) -> list[Tensor]:
    _, key, layout, backend, estimator, fused = call
    activation, bias_dim = (None, 0) if fused is None else (fused.activation, fused.bias_dim)
    fixed_logit = keep_logit if isinstance(keep_logit, float) else None
    needs_x = activation is not None or ctx.needs_input_grad[1]
    ctx.save_for_backward(
        key, keep_logit if fixed_logit is None else None, x if needs_x else None, bias
    )
    ctx.plan = Saved(layout, backend, fixed_logit, estimator, x.dtype, activation, bias_dim)
    if fused is not None:
        fused = Fused(activation, bias, bias_dim, residual)
    return _ops.dropout_forward(backend, x, keep_logit, key, layout, sides, fused)


def backward(ctx: Any, saved: Any, grad_y: Tensor | None, evidence: Evidence | None) -> _Gradients:
    """Without ``evidence``, the call had no token."""
    key, keep_logit, x, bias = saved
    layout, backend, fixed_logit, estimator, dtype, activation, bias_dim = ctx.plan
    needs = *ctx.needs_input_grad, False  # The shortcut has no bias or residual.
    wanted = needs[0], needs[1], needs[2]
    grad_residual = grad_y if needs[3] else None
    if keep_logit is None:
        keep_logit = fixed_logit
    if grad_y is None:  # The loss depends on the mask, but through no differentiable path.
        grad_y, wanted = torch.zeros_like(x) if needs[1] else None, (False, needs[1], False)
    if grad_y is None or not (wanted[0] or wanted[1] or wanted[2]):
        return None, None, None, grad_residual
    if backend is not None and _ops.is_traced(grad_y, keep_logit):
        backend = None
    if x is not None and x.dtype != dtype:  # A saved-tensor hook may have compressed it.
        x = x.to(dtype)
    plain = activation is None and bias is None
    fused = None if plain else Fused(activation, bias, bias_dim, None)
    if evidence is None:
        evidence = WITHOUT_GAP[estimator]

    if torch.is_grad_enabled():
        call = Call(keep_logit, key, layout, backend, estimator, fused)
        return *_differentiable_backward(grad_y, x, call, evidence, wanted), grad_residual
    if x is None:
        if not wanted[2]:  # grad_x is grad_y under the same mask.
            (grad_x,) = _ops.dropout_forward(backend, grad_y, keep_logit, key, layout, (False,))
            return grad_x, None, None, grad_residual
        x = grad_y  # Nothing that is wanted depends on it.
    operands = backend, grad_y, x, keep_logit, key, layout, evidence, wanted, fused
    return *_ops.dropout_backward(*operands), grad_residual


def _differentiable_backward(
    grad_y: Tensor, x: Any, call: Call, evidence: Evidence, wanted: tuple[bool, bool, bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The backward under ``create_graph``."""
    keep_logit, key, layout, backend, _, fused = call
    grad_x = grad_logit = grad_bias = None
    if wanted[0] or wanted[2]:
        grad_x = dropout(grad_y, Call(keep_logit, key, layout, backend))
    if grad_x is not None and fused is not None:
        bias = fused.bias
        if bias is not None:
            bias = bias.view([-1 if d == fused.bias_dim else 1 for d in range(grad_y.dim())])
        if fused.activation is not None:
            h = (x if bias is None else x + bias).to(grad_x.dtype)
            relu = fused.activation == "relu"
            grad_x = grad_x.masked_fill(h <= 0, 0) if relu else _gelu_backward(grad_x, h)
        if bias is not None and wanted[2]:
            grad_bias = grad_x.to(bias.dtype).sum_to_size(bias.shape).flatten()
    if wanted[1]:
        operands = backend, grad_y, x, keep_logit, key, layout, evidence
        grad_logit = _FinalLogitGradient.apply(*operands, (False, True, False), fused)
    return grad_x if wanted[0] else None, grad_logit, grad_bias


_gelu_backward = torch.ops.aten.gelu_backward


class _FinalLogitGradient(Function):
    """The logits' gradient under ``create_graph``: usable, but an error to differentiate."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor | None:
        return _ops.dropout_backward(*operands)[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "The gradient of a dropout's logits cannot itself be differentiated. "
            "Detach it, or leave the rates out of the second-order term."
        )


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logit: Any, bias: Any, residual: Any, call: Call) -> Tensor:
        return _forward(ctx, x, logit, bias, residual, call, (False,))[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(ctx, ctx.saved_tensors, grad_y, None), None


class _DropoutWithToken(Function):
    """Returns the output and a token; with ``pair``, the antithetic output comes between them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, logit: Tensor, bias: Any, residual: Any, call: Call, pair: bool
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        outputs = _forward(ctx, x, logit, bias, residual, call, (False, True) if pair else (False,))
        if pair:
            ctx.mark_non_differentiable(outputs[1])
        return *outputs, _tokens.new_token(logit, call.layout.examples, call.estimator, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        token = gradients[-1]
        evidence = (
            WITHOUT_GAP["one-pass"] if token is None else _tokens.read(token, ctx.plan.estimator)
        )
        return *backward(ctx, ctx.saved_tensors, gradients[0], evidence), None, None


class _CompiledDropoutWithToken(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, logit: Tensor, bias: Any, residual: Any, call: Call
    ) -> tuple[Tensor, Tensor]:
        (y,) = _forward(ctx, x, logit, bias, residual, call, (False,))
        return y, _tokens.new_token(logit, call.layout.examples, call.estimator, True)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_token: Tensor) -> tuple[Tensor | None, ...]:
        evidence = _tokens.read(_tokens.delivered(grad_token), ctx.plan.estimator)
        return *backward(ctx, ctx.saved_tensors, grad_y, evidence), None


# Function.apply is a Python wrapper for the sake of torch.func, which prepare() has ruled out.
# Skipping it saves a tenth of a small call.
_apply_dropout = super(Function, _Dropout).apply  # type: ignore[misc]
_apply_with_token = super(Function, _DropoutWithToken).apply  # type: ignore[misc]


def _inputs(x: Tensor, call: Call) -> tuple[Any, ...]:
    fused = call.fused
    if fused is None:
        return x, call.keep_logit, None, None, call
    return x, call.keep_logit, fused.bias, fused.residual, call


def dropout(x: Tensor, call: Call) -> Tensor:
    if call.backend is None:
        return _Dropout.apply(*_inputs(x, call))
    return _apply_dropout(*_inputs(x, call))


def dropout_with_token(x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_dynamo_compiling():
        return _CompiledDropoutWithToken.apply(*_inputs(x, call))
    return _apply_with_token(*_inputs(x, call), False)


def dropout_pair(x: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the antithetic output and a token, from one read of ``x``."""
    return _apply_with_token(*_inputs(x, call), True)


def is_token(token: object) -> bool:
    """Whether this can be a token. One that needs no gradient passes: it does no harm."""
    if not isinstance(token, Tensor) or token.dim() != 1:
        return False
    return token.grad_fn is None or (
        token.grad_fn.name() == "_DropoutWithTokenBackward" and token.output_nr > 0
    )


def antithetic_dropout(x: Tensor, call: Call) -> Tensor:
    """Return ``x`` under the antithetic mask, without a gradient."""
    keep_logit, key, layout, backend, _, fused = call
    return _ops.dropout_forward(backend, x, keep_logit, key, layout, (True,), fused)[0]


def flipped_dropout(x: Tensor, call: Call, flips: Tensor | None) -> Tensor:
    """Return ``x`` under the mask with these entries inverted, without a gradient."""
    keep_logit, key, layout, backend, _, fused = call
    return _ops.dropout_forward(backend, x, keep_logit, key, layout, (False,), fused, flips)[0]
