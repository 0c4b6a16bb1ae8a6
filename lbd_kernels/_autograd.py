"""Autograd for the masks, and the route by which ARM's loss gap reaches their backward.

The gap exists only after the whole network has run twice. So a call that wants it also returns a
*token*, one zero per example. :func:`attach_gap` ties the tokens to the loss and gives each the
gap as its gradient, already scaled as the loss is. A call whose token gets no gradient, or that
has none, uses the one-pass estimator. Nothing is kept outside the graph, so a block that
checkpointing recomputes needs no state.

A compiled backward gets zeros in place of a missing gradient, which would pass for a gap of zero.
So a compiled call's token has a second row, whose gradient is 1 if the gap came.

The functions take ``ctx`` in ``forward``: the ``setup_context`` form is much slower to call.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _ops
from lbd_kernels._call import Call


def _save(ctx: Any, x: Tensor, keep_logit: Tensor | float, call: Call) -> None:
    ctx.plan = call.layout, call.backend, keep_logit if isinstance(keep_logit, float) else None
    if ctx.needs_input_grad[1]:
        ctx.save_for_backward(call.key, keep_logit, x)
    elif isinstance(keep_logit, float):
        ctx.save_for_backward(call.key)
    else:
        ctx.save_for_backward(call.key, keep_logit)


def _gradients(
    ctx: Any, grad_y: Tensor | None, gap: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    layout, backend, fixed_logit = ctx.plan
    key, keep_logit = saved[0], saved[1] if fixed_logit is None else fixed_logit
    wants_x = ctx.needs_input_grad[0] and grad_y is not None
    if grad_y is None:  # The loss depends on the mask, but through no differentiable path.
        if len(saved) < 3:
            return None, None, None
        grad_y = torch.zeros_like(saved[2])
    if backend is not None and _ops.is_traced(grad_y, keep_logit):
        backend = None

    if torch.is_grad_enabled():  # create_graph: grad_x is grad_y under the same mask.
        grad_x = dropout(grad_y, Call(keep_logit, key, layout, backend)) if wants_x else None
        if len(saved) < 3:
            return grad_x, None, None
        operands = backend, grad_y, saved[2], keep_logit, key, layout, gap
        return grad_x, _FinalLogitGradient.apply(*operands), None
    if len(saved) < 3:
        (grad_x,) = _ops.dropout_forward(backend, grad_y, keep_logit, key, layout, (False,))
        return grad_x, None, None
    both = _ops.dropout_backward(backend, grad_y, saved[2], keep_logit, key, layout, gap, wants_x)
    return both[1] if wants_x else None, both[0], None


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_logit: Tensor | float, call: Call) -> Tensor:
        _save(ctx, x, keep_logit, call)
        return _ops.dropout_forward(call.backend, x, keep_logit, call.key, call.layout, (False,))[0]

    backward = staticmethod(_gradients)  # type: ignore[assignment]


class _DropoutWithToken(Function):
    """Returns the output and a token; with ``pair``, the antithetic output comes between them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, keep_logit: Tensor, call: Call, pair: bool
    ) -> tuple[Tensor, ...]:
        _save(ctx, x, keep_logit, call)
        ctx.set_materialize_grads(False)
        flips = (False, True) if pair else (False,)
        outputs = _ops.dropout_forward(call.backend, x, keep_logit, call.key, call.layout, flips)
        if pair:
            ctx.mark_non_differentiable(outputs[1])
        return *outputs, keep_logit.new_zeros(call.layout.examples)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, gradients[0], gradients[-1]), None


class _CompiledDropoutWithToken(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_logit: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        _save(ctx, x, keep_logit, call)
        (y,) = _ops.dropout_forward(None, x, keep_logit, call.key, call.layout, (False,))
        return y, keep_logit.new_zeros(2, call.layout.examples)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_token: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad_y, _ops.delivered_gap(grad_token))


class _FinalLogitGradient(Function):
    """The logits' gradient under ``create_graph``: usable, but an error to differentiate."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        return _ops.dropout_backward(*operands, False)[0]  # type: ignore[call-arg]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "The gradient of a dropout's logits cannot itself be differentiated. "
            "Detach it, or leave the rates out of the second-order term."
        )


def _spread(gap: Tensor, rows: int) -> Tensor:
    """Return the gap that each of a mask's rows answers for."""
    if gap.shape == (rows,):
        return gap
    if gap.dim() and rows > len(gap) > 0:  # A run of rows for each example.
        return gap.repeat_interleave(rows // len(gap))
    return gap.sum().expand(rows)


class _AttachGap(Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gap: Tensor, *tokens: Tensor) -> Tensor:
        ctx.save_for_backward(gap)
        ctx.tokens = [(token.shape, token.device) for token in tokens]
        return loss.clone()  # Not a view, so that the caller may write `loss += ...`.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gap = ctx.saved_tensors[0] * grad
        gaps = []
        for shape, device in ctx.tokens:
            row = _spread(gap, shape[-1]).to(device)
            gaps.append(row if len(shape) == 1 else torch.stack([row, torch.ones_like(row)]))
        return grad, None, *gaps


# Function.apply is a Python wrapper for the sake of torch.func, which prepare() has ruled out.
# Skipping it saves a tenth of a small call.
_apply_dropout = super(Function, _Dropout).apply  # type: ignore[misc]
_apply_with_token = super(Function, _DropoutWithToken).apply  # type: ignore[misc]


def dropout(x: Tensor, call: Call) -> Tensor:
    if call.backend is None:
        return _Dropout.apply(x, call.keep_logit, call)
    return _apply_dropout(x, call.keep_logit, call)


def dropout_with_token(x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_dynamo_compiling():
        return _CompiledDropoutWithToken.apply(x, call.keep_logit, call)
    return _apply_with_token(x, call.keep_logit, call, False)


def dropout_pair(x: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the antithetic output and a token, from one read of ``x``."""
    return _apply_with_token(x, call.keep_logit, call, True)


def is_token(token: object) -> bool:
    """Whether this can be a token. One that needs no gradient passes: it does no harm."""
    if not isinstance(token, Tensor) or token.dim() != 1:
        return False
    return token.grad_fn is None or (
        token.grad_fn.name() == "_DropoutWithTokenBackward" and token.output_nr > 0
    )


def antithetic_dropout(x: Tensor, call: Call) -> Tensor:
    """Return ``x`` under the antithetic mask, without a gradient."""
    return _ops.dropout_forward(call.backend, x, call.keep_logit, call.key, call.layout, (True,))[0]


def attach_gap(losses: Tensor, antithetic_losses: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """Return ``losses.mean()``, whose backward also hands each token the mean loss's gaps."""
    dtype = torch.promote_types(losses.dtype, torch.float32)
    gap = (antithetic_losses.detach().to(dtype) - losses.detach()) / losses.numel()
    return _AttachGap.apply(losses.mean(), gap, *tokens)
