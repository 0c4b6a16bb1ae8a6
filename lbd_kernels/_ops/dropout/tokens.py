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

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._ops.dropout.form import SecondPass

_SPLIT = 2**24


class Recipient(NamedTuple):
    token: Tensor
    shared: bool = False  # Each mask entry is credited with the whole batch's loss.


def token_shape(rows: int, estimator: str, compiled: bool) -> tuple[int, ...]:
    return (4, rows) if estimator == "flip" else (2, rows) if compiled else (rows,)


def is_token(token: object) -> bool:
    """Whether this can be a token. One that needs no gradient passes: it does no harm."""
    if not isinstance(token, Tensor) or token.dim() != 1:
        return False
    node, output = token.grad_fn, token.output_nr
    while node is not None and node.name() == "AliasBackward0":  # From a tensor subclass.
        node, output = node.next_functions[0]
    return node is None or getattr(node, "token_output", None) == output


def write_flips(flips: Tensor, weight: Tensor) -> Tensor:
    """Return the rows of a token's gradient that follow the gap."""
    return torch.stack([weight, (flips // _SPLIT).float(), (flips % _SPLIT).float()])


def read(grad_token: Tensor) -> SecondPass:
    if grad_token.dim() == 1:
        return SecondPass(grad_token)
    if len(grad_token) == 2:
        return SecondPass(grad_token[0])
    upper, lower = grad_token[2:].long().unbind()
    return SecondPass(grad_token[0], torch.add(lower, upper, alpha=_SPLIT), grad_token[1])


def was_delivered(grad_token: Tensor) -> Tensor:
    """Whether the gradient of a token of several rows is real, and not the compiler's zeros."""
    return grad_token[1, :1].sum() != 0


def _spread(gap: Tensor, rows: int, shared: bool) -> Tensor:
    """Return, for each row of a mask, the change in the loss that it is credited with."""
    if not shared:
        if gap.shape == (rows,):
            return gap
        if gap.dim() and rows > len(gap) > 0:  # A run of rows for each example.
            return gap[:, None].expand(-1, rows // len(gap)).flatten()
    return gap.sum().expand(rows).contiguous()


class _AttachGap(Function):
    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, gap: Tensor, notes: Tensor | None, addresses: Any, *tokens: Tensor
    ) -> Tensor:
        # Kept on ctx, where no saved-tensor hook can round them.
        ctx.gap, ctx.notes, ctx.addresses = gap, notes, addresses
        return loss.clone()  # Not a view, so that the caller may write `loss += ...`.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gap, notes = ctx.gap * grad, ctx.notes

        @functools.cache  # Most calls want the same, so the launches do not grow with their number.
        def gradient(shape: torch.Size, device: torch.device, shared: bool) -> Tensor:
            row = _spread(gap, shape[-1], shared).to(device)
            if len(shape) == 1:
                return row
            unflipped = row.new_full((shape[0] - 1, shape[1]), -1)
            unflipped[0] = 1
            return torch.cat([row[None], unflipped])

        if notes is None:
            return grad, None, None, None, *[gradient(*address) for address in ctx.addresses]
        rows = [gradient(shape[1:], notes.device, shared) for shape, _, shared in ctx.addresses]
        parts = torch.cat([torch.cat(rows)[None], notes]).split([*map(len, rows)], dim=1)
        placed = [part.to(address[1]) for part, address in zip(parts, ctx.addresses, strict=True)]
        return grad, None, None, None, *placed


def attach_gap(
    losses: Tensor,
    other_losses: Tensor,
    recipients: Sequence[Recipient],
    scale: float = 1,
    picks: Sequence[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    """Return ``losses.mean()``, whose backward also hands out ``scale`` times its gaps.

    For flip, ``picks`` has the result of ``Call.pick_flips`` for each recipient.
    """
    dtype = torch.promote_types(losses.dtype, torch.float32)
    gap = (other_losses.detach().to(dtype) - losses.detach()) / (losses.numel() / scale)
    addresses, notes = [(token.shape, token.device, shared) for token, shared in recipients], None
    if picks:
        columns = zip(*picks, strict=True)
        notes = write_flips(*[torch.cat([t.to(gap.device) for t in column]) for column in columns])
    return _AttachGap.apply(losses.mean(), gap, notes, addresses, *(r.token for r in recipients))
