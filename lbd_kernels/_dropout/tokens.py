"""The route by which a second pass's findings reach the masks' backward.

The loss gap exists only after the whole network has run twice. So a call that wants it also returns
a *token*, of zeros. :func:`attach_gap` ties the tokens to the loss and gives each the findings as
its gradient, with the gap already scaled as the loss is. Nothing is kept outside the graph, so a
block that checkpointing recomputes needs no state.

A token has a column for each row of its mask. Its rows are:

0. The gap. An eager call with antithetic masks needs no more, and its token is a vector.
1. Flip's weight, or 1. A compiled backward gets zeros in place of a missing gradient, which would
   pass for a gap of zero. This row shows that the gap came.
2. For flip, the flipped entry's upper bits, and in row 3 its lower 24: float32 holds each exactly.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._dropout.options import Evidence

_SPLIT = 2**24


class Recipient(NamedTuple):
    token: Tensor
    shared: bool = False  # Each entry answers for the whole batch's loss.
    notes: Tensor | None = None  # For flip, from write_flips.


def new_token(like: Tensor, rows: int, estimator: str, compiled: bool) -> Tensor:
    if estimator == "flip":
        return like.new_zeros(4, rows)
    return like.new_zeros(2, rows) if compiled else like.new_zeros(rows)


def write_flips(flips: Tensor, weight: Tensor) -> Tensor:
    """Return the rows of a token's gradient that follow the gap."""
    return torch.stack([weight, (flips // _SPLIT).float(), (flips % _SPLIT).float()])


def read(grad_token: Tensor, estimator: str) -> Evidence:
    if grad_token.dim() == 1:
        return Evidence(estimator, grad_token)
    if estimator != "flip":
        return Evidence(estimator, grad_token[0])
    gap, weight, upper, lower = grad_token.unbind()
    return Evidence(estimator, gap, torch.add(lower.long(), upper.long(), alpha=_SPLIT), weight)


@torch.library.custom_op("lbd::delivered", mutates_args=())
def delivered(grad_token: Tensor) -> Tensor:
    """Return the gradient of a compiled call's token, or fail if it got none."""
    torch._assert_async(
        grad_token[1].all(),
        "A backward pass reached a compiled dropout that ran inside arm_loss, but did not start "
        "from arm_loss's result. Add your other terms to that result, and call backward() once.",
    )
    return grad_token.clone(memory_format=torch.contiguous_format)


@delivered.register_fake
def _fake_delivered(grad_token: Tensor) -> Tensor:
    return grad_token.new_empty(grad_token.shape)


def _spread(gap: Tensor, rows: int, shared: bool) -> Tensor:
    """Return the gap that each of a mask's rows answers for."""
    if not shared:
        if gap.shape == (rows,):
            return gap
        if gap.dim() and rows > len(gap) > 0:  # A run of rows for each example.
            return gap.repeat_interleave(rows // len(gap))
    return gap.sum().expand(rows)


class _AttachGap(Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gap: Tensor, addresses: Any, *tokens: Tensor) -> Tensor:
        ctx.save_for_backward(gap)
        ctx.addresses = addresses
        return loss.clone()  # Not a view, so that the caller may write `loss += ...`.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gap = ctx.saved_tensors[0] * grad
        gradients = []
        for shape, device, shared, notes in ctx.addresses:
            row = _spread(gap, shape[-1], shared).to(device)
            if len(shape) == 1:
                gradients.append(row)
                continue
            if notes is None:
                notes = row.new_ones(shape[0] - 1, shape[1])
                notes[1:] = -1  # Nothing was flipped.
            gradients.append(torch.cat([row[None], notes]))
        return grad, None, None, *gradients


def attach_gap(
    losses: Tensor, other_losses: Tensor, recipients: Sequence[Recipient], scale: float = 1
) -> Tensor:
    """Return ``losses.mean()``, whose backward also hands out ``scale`` times its gaps."""
    dtype = torch.promote_types(losses.dtype, torch.float32)
    gap = (other_losses.detach().to(dtype) - losses.detach()) / (losses.numel() / scale)
    addresses = [(token.shape, token.device, shared, notes) for token, shared, notes in recipients]
    return _AttachGap.apply(losses.mean(), gap, addresses, *(r.token for r in recipients))
