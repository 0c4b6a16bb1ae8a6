"""How both GPU backends cut up a sweep, and add up its partial sums."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._dropout.options import Fused
from lbd_kernels._layout import Layout

# A thread takes 8 elements: one Philox call, and one 128-bit access in a 16-bit dtype. These sizes
# come from that count, not from timings.
GROUP, THREADS = 8, 128
TILE = GROUP * THREADS
FEWEST_BLOCKS = 1024
UNFUSED = Fused(None, None, 0, None)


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
    for steps in (32, 16, 4):
        if available >= steps and tiles >= steps * FEWEST_BLOCKS:
            return steps
    return 1


def fold(layout: Layout, biases: int, bias_stride: int) -> Fold:
    logits = layout.features * layout.inner if layout.features > 1 else 1
    period = math.lcm(logits, biases * bias_stride, GROUP)
    width = period * max(min(4 * TILE // period, cdiv(layout.numel, period)), 1)
    rows = cdiv(layout.numel, width)
    steps = steps_for(rows, rows * cdiv(width, TILE))
    return Fold(width // GROUP, steps, cdiv(rows, steps))


@functools.lru_cache(maxsize=256)
def frozen_keep(keep_logit: float) -> float:
    return reference.keep_prob(torch.tensor(keep_logit, dtype=torch.float32, device="cpu")).item()


def partial_sums(out: Tensor | None, size: int) -> Tensor | None:
    """Return where a kernel writes its shares of ``out``: there itself, if each sum has one."""
    if out is None or size == out.numel():
        return out
    return out.new_empty(size)


def add_up(partial: Tensor | None, inner: int, out: Tensor | None) -> None:
    """``partial`` is ``[shares, len(out), inner]``."""
    if partial is not None and out is not None and partial is not out:
        torch.sum(partial.view(-1, out.numel(), inner), dim=(0, 2), out=out.view(-1))
