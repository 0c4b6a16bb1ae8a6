"""Autograd for the masks, and the route by which ARM's loss gap reaches their backward.

The gap exists only after the whole network has run twice. So a call that wants it also returns a
*token*, one zero per example. :func:`attach_gap` ties the tokens to the loss and gives each the
gap as its gradient, already scaled as the loss is. A call whose token gets no gradient, or that
has none, uses the one-pass estimator. Nothing is kept outside the graph, so a block that
checkpointing recomputes needs no state.

The functions take ``ctx`` in ``forward``: the ``setup_context`` form is several times slower to call.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _ops
from lbd_kernels._backends import Backend
from lbd_kernels._call import Call
from lbd_kernels._layout import Layout


def _save(
    ctx: Any,
    x: Tensor,
    keep_logit: Tensor | float,
    key: Tensor,
    layout: Layout,
    backend: Backend | None,
) -> None:
    ctx.layout, ctx.backend = layout, backend
    if not isinstance(keep_logit, Tensor):
        ctx.fixed_logit = keep_logit
        ctx.save_for_backward(key)
    elif ctx.needs_input_grad[1]:
        ctx.save_for_backward(key, keep_logit, x)
    else:
        ctx.save_for_backward(key, keep_logit)


def _gradients(ctx: Any, grad_y: Tensor | None, gap: Tensor | None) -> tuple[Tensor | None, ...]:
    key, *saved = ctx.saved_tensors
    keep_logit = saved[0] if saved else ctx.fixed_logit
    layout, backend = ctx.layout, ctx.backend
    if backend is not None and grad_y is not None and _ops.is_traced(grad_y, keep_logit):
        backend = None
    wants_x = ctx.needs_input_grad[0] and grad_y is not None
    create_graph = torch.is_grad_enabled()
    grad_x = grad_logit = None

    if len(saved) == 2:
        x = saved[1]
        if grad_y is None:  # The loss depends on the mask, but through no differentiable path.
            grad_y = torch.zeros_like(x)
        operands = (backend, grad_y, x, keep_logit, key, layout, gap)
        if create_graph:
            grad_logit = _FinalLogitGradient.apply(*operands)
        else:
            gradients = _ops.dropout_backward(*operands, wants_x)
            return gradients[1] if wants_x else None, gradients[0], None, None, None

    if wants_x and grad_y is not None:  # grad_x is grad_y under the same mask.
        if create_graph:
            grad_x = _Dropout.apply(grad_y, keep_logit, key, layout, backend)
        else:
            (grad_x,) = _ops.dropout_forward(backend, grad_y, keep_logit, key, layout, (False,))
    return grad_x, grad_logit, None, None, None


class _Dropout(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        backend: Backend | None,
    ) -> Tensor:
        _save(ctx, x, keep_logit, key, layout, backend)
        return _ops.dropout_forward(backend, x, keep_logit, key, layout, (False,))[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad_y, None)


class _DropoutWithToken(Function):
    """Returns the output and a token; with ``pair``, the antithetic output comes between them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        keep_logit: Tensor,
        key: Tensor,
        layout: Layout,
        backend: Backend | None,
        pair: bool,
    ) -> tuple[Tensor, ...]:
        _save(ctx, x, keep_logit, key, layout, backend)
        ctx.set_materialize_grads(False)
        flips = (False, True) if pair else (False,)
        outputs = _ops.dropout_forward(backend, x, keep_logit, key, layout, flips)
        if pair:
            ctx.mark_non_differentiable(outputs[1])
        return *outputs, keep_logit.new_zeros(layout.examples)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, gradients[0], gradients[-1]), None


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


class _AttachGap(Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gap: Tensor, *tokens: Tensor) -> Tensor:
        ctx.save_for_backward(gap)
        ctx.lengths = [token.shape[0] for token in tokens]
        return loss.clone()  # Not a view, so that the caller may write `loss += ...`.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gap = ctx.saved_tensors[0] * grad
        # A mask that the whole batch shares answers for every example's gap.
        gaps = [gap if gap.shape == (n,) else gap.sum().expand(n) for n in ctx.lengths]
        return grad, None, *gaps


def dropout(x: Tensor, call: Call) -> Tensor:
    return _Dropout.apply(x, *call)


def dropout_with_token(x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    return _DropoutWithToken.apply(x, *call, False)


def dropout_pair(x: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the antithetic output and a token, from one read of ``x``."""
    return _DropoutWithToken.apply(x, *call, True)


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
