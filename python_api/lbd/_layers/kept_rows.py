"""Taking some examples out of a batch, and adding a branch's output back to them.

Each is the other's backward, so a skipped branch costs one sweep more than an addition, each way.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

_LONG_ROW = 8192  # Elements. A CPU goes over longer rows a run at a time, without an index.


class Rows:
    """The examples that a branch runs on. Any after the first ``live`` only fill up the batch."""

    def __init__(self, indices: Sequence[int], live: int, batch: int, x: Tensor) -> None:
        self.count, self.live, self.batch = len(indices), live, batch
        self.index: Tensor | None = None
        self.runs: list[tuple[int, int, int]] = []  # A start in the batch, in the part, a length.
        if x.is_cpu and x.numel() >= _LONG_ROW * batch and live == len(indices):
            for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
                run = list(group)
                self.runs.append((run[0][1], run[0][0], len(run)))
        else:
            self.index = torch.tensor(indices, device="cpu").to(x.device, non_blocking=True)


def _order(x: Tensor) -> list[int]:
    """Return the dimensions in memory's order, such as channels last, with the examples first."""
    strides = x.stride()
    return [0, *sorted(range(1, x.dim()), key=lambda dim: -strides[dim])]


def _empty(like: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    order = _order(like)
    return torch.empty_permuted((rows, *like.shape[1:]), order, dtype=dtype, device=like.device)


def _take(x: Tensor, rows: Rows, scale: float | None, dtype: torch.dtype) -> Tensor:
    """With a scale, the rows that only fill up the batch are zeros."""
    if rows.index is None:
        part = _empty(x, rows.count, dtype)
        for start, at, length in rows.runs:
            torch.mul(x[start : start + length], scale or 1, out=part[at : at + length])
        return part
    order = _order(x)
    part = x.permute(order).index_select(0, rows.index).movedim([*range(x.dim())], order)
    if scale is not None and rows.live < rows.count:
        part[rows.live :] = 0
    return (part if scale in (None, 1) else part.mul_(scale)).to(dtype)


def _put(
    x: Tensor, part: Tensor, rows: Rows, scale: float | None, like: Tensor, dtype: Any
) -> Tensor:
    y, done = _empty(like, rows.batch, dtype), 0
    if rows.index is not None:
        used = rows.count if scale is None else rows.live
        return y.copy_(x).index_add_(0, rows.index[:used], part[:used].to(dtype), alpha=scale or 1)
    for start, at, length in rows.runs:
        if start > done:
            y[done:start] = x[done:start]
        done = start + length
        torch.add(x[start:done], part[at : at + length], alpha=scale or 1, out=y[start:done])
    if done < rows.batch:
        y[done:] = x[done:]
    return y


class Take(Function):
    """Returns the batch too, so that backward gets both gradients and adds them in one sweep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, scale: float | None, dtype: Any) -> Any:
        ctx.rest = rows, scale, x.dtype
        return x.view_as(x), _take(x, rows, scale, dtype)

    @staticmethod
    def backward(ctx: Any, whole: Tensor, part: Tensor) -> Any:
        rows, scale, dtype = ctx.rest
        return Put.apply(whole, part, rows, scale, False, dtype, None), None, None, None


class Put(Function):
    """``x`` with ``scale * part`` added to those rows. It lies in memory as one of them does.

    The last argument is None, or a parameter that is to get a gradient of zero.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Tensor, rows: Rows, scale: Any, *rest: Any) -> Tensor:
        like_part, dtype, ctx.idle = rest
        ctx.rest = rows, scale, part.dtype
        return _put(x, part, rows, scale, part if like_part else x, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        zero = torch.zeros_like(ctx.idle) if ctx.needs_input_grad[-1] else None
        return *Take.apply(gradient, *ctx.rest), None, None, None, None, zero
