"""Taking some examples out of a batch, and adding a branch's output back to them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import torch_private

_LONG_ROW = 16384  # With this many elements in a row, a CPU is faster on runs of neighbouring rows.


def _order(x: Tensor) -> list[int] | None:
    """Return the dimensions in memory's order, examples first, or None if that is the usual one."""
    if x.is_contiguous():
        return None
    strides = x.stride()
    return [0, *sorted(range(1, x.dim()), key=lambda dim: -strides[dim])]


class Rows:
    """The examples that a branch runs on. Any after the first ``live`` only fill up the batch."""

    def __init__(self, indices: Sequence[int], live: int, x: Tensor) -> None:
        self.live, self.whole = live, x
        self.index = torch.tensor(indices, device="cpu").to(x.device, non_blocking=True)

    def take(self) -> Tensor:
        x = self.whole
        if (order := _order(x)) is None:
            return x.index_select(0, self.index)
        return x.permute(order).index_select(0, self.index).movedim([*range(x.dim())], order)

    def put(self, part: Tensor, scale: float, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the batch with ``scale * part`` added to these rows, laid out as ``like``."""
        x, index, order = self.whole, self.index, _order(like)
        if self.live < len(index):
            index, part = index[: self.live], part[: self.live]
        if order is not None:
            x, part = x.permute(order), part.permute(order)
        y = _index_add(x.to(dtype).contiguous(), part.to(dtype), index, scale)
        return y if order is None else y.movedim([*range(y.dim())], order)


class Runs(Rows):
    """Rows that are taken and put back in runs of neighbours.

    Each of the two is one sweep over memory, and is the other's backward.
    """

    def __init__(self, indices: Sequence[int], live: int, x: Tensor) -> None:
        groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
        runs = [list(group) for _, group in groups]
        # Each run's rows in the batch, and in the part.
        self.runs = [[slice(run[0][i], run[-1][i] + 1) for i in (1, 0)] for run in runs]
        self.whole = x

    def take(self) -> Tensor:
        self.whole, part = _take(self.whole, self.runs, 1.0, self.whole.dtype)
        return part

    def put(self, part: Tensor, scale: float, like: Tensor, dtype: torch.dtype) -> Tensor:
        return _put(self.whole, part, self.runs, scale, _order(like), dtype)


def rows_of(indices: Sequence[int], live: int, x: Tensor) -> Rows:
    long = x.is_cpu and x.numel() >= _LONG_ROW * len(x) and live == len(indices)
    return (Runs if long else Rows)(indices, live, x)


def _empty(x: Tensor, rows: int, order: list[int] | None, dtype: torch.dtype) -> Tensor:
    shape, order = (rows, *x.shape[1:]), order or [*range(x.dim())]
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


class _IndexAdd(Function):
    """torch's own would save the part, only to know its shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Tensor, index: Tensor, scale: float) -> Tensor:
        ctx.rest = index, scale
        return x.index_add(0, index, part, alpha=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        index, scale = ctx.rest
        return gradient, gradient.index_select(0, index).mul_(scale), None, None


class _Take(Function):
    """Returns the batch too, so that backward gets both gradients and adds them in one sweep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, runs: Any, scale: float, dtype: torch.dtype) -> Any:
        part = _empty(x, runs[-1][1].stop, _order(x), dtype)
        ctx.rest = runs, scale, _order(x), x.dtype
        for rows, own in runs:
            torch.mul(x[rows], scale, out=part[own])
        return x.view_as(x), part

    @staticmethod
    def backward(ctx: Any, whole: Tensor, part: Tensor) -> Any:
        return _Put.apply(whole, part, *ctx.rest), None, None, None


class _Put(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Tensor, runs: Any, scale: float, *form: Any) -> Tensor:
        y, done, ctx.rest = _empty(x, len(x), *form), 0, (runs, scale, part.dtype)
        for rows, own in runs:
            if rows.start > done:
                y[done : rows.start] = x[done : rows.start]
            torch.add(x[rows], part[own], alpha=scale, out=y[rows])
            done = rows.stop
        if done < len(x):
            y[done:] = x[done:]
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *_Take.apply(gradient, *ctx.rest), None, None, None, None


_index_add, _take, _put = map(torch_private.bare_apply, (_IndexAdd, _Take, _Put))
