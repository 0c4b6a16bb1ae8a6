"""How both GPU backends cut up a sweep, and add up its partial sums."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._dropout.form import Form

# A thread takes 8 elements: one Philox call, and one 128-bit access in a 16-bit dtype. These sizes
# come from counts of instructions, not from timings.
GROUP, THREADS = 8, 128
TILE = GROUP * THREADS
# A block takes this many steps if that leaves at least so many blocks.
STEPS = ((32, 1024), (16, 1024), (8, 256), (4, 256))
_STEPS_WITH_COLUMN_SUMS = 8  # A float32 for each column is then a quarter of a 16-bit tensor.
KL_TENSORS = 32  # In one launch, as in csrc/cuda/variational.cu.


class Fold(NamedTuple):
    """Memory as bands of ``steps`` rows, each a whole number of periods of the logits and bias."""

    groups: int  # In a row.
    steps: int
    bands: int


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def steps_for(available: int, tiles: int) -> int:
    """How many tiles a block walks: more amortise its set-up, fewer fill the GPU."""
    return next((n for n, blocks in STEPS if available >= n and tiles >= n * blocks), 1)


def fold(form: Form, sums_columns: bool = False) -> Fold:
    layout = form.layout
    logits = layout.features * layout.inner if layout.features > 1 else 1
    period = math.lcm(logits, math.prod(form.bias_axis), GROUP)
    width = period * max(min(4 * TILE // period, cdiv(layout.numel, period)), 1)
    rows = cdiv(layout.numel, width)
    steps = steps_for(rows, rows * cdiv(width, TILE))
    if sums_columns:
        steps = max(steps, min(power_of_two(rows), _STEPS_WITH_COLUMN_SUMS))
    return Fold(width // GROUP, steps, cdiv(rows, steps))


@functools.lru_cache(maxsize=256)
def frozen_keep(keep_logit: float) -> float:
    return reference.keep_prob(torch.tensor(keep_logit, dtype=torch.float32, device="cpu")).item()


class Sums:
    """A gradient of ``count`` values, for which a kernel writes ``size`` shares.

    They lie as ``[any, count, inner]``.
    """

    def __init__(self, size: int, count: int, inner: int = 1) -> None:
        self.shape = (size // (count * inner), count, inner) if size > count else None

    def shares(self, out: Tensor | None) -> Any:
        """Return where the kernel writes them: in ``out`` itself, if each value has one."""
        return out if out is None or self.shape is None else out.new_empty(self.shape)

    @staticmethod
    def add_up(shares: Any, out: Tensor | None) -> None:
        if shares is not out:
            torch.sum(shares, (0, 2), out=out)
