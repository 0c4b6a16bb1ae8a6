"""How both GPU backends cut up a sweep, and add up its partial sums."""

import functools
from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference

# A thread takes 8 elements: one Philox call, and one 128-bit access in a 16-bit dtype. These sizes
# come from counts of instructions, not from timings.
GROUP, THREADS = 8, 128
TILE = GROUP * THREADS
# A block takes this many steps if that leaves at least so many blocks.
STEPS = ((32, 1024), (16, 1024), (8, 256), (4, 256))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def steps_for(available: int, tiles: int) -> int:
    """How many tiles a block walks: more amortise its set-up, fewer fill the GPU."""
    return next((n for n, blocks in STEPS if available >= n and tiles >= n * blocks), 1)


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
