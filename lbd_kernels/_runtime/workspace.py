"""The few small tensors that both GPU backends keep on each device."""

import functools
import math

import torch
from torch import Tensor

from lbd_kernels.reference.philox import LEVELS

_TALLY = 2**14  # The most blocks that a tally has room for, which covers 2^29 elements.


def level_boundaries() -> Tensor:
    """Return, for each ``n``, the least float32 logit whose keep probability is above ``n`` levels.

    With it, a kernel gets ``reference.keep_prob`` exactly from a rough sigmoid in float32.
    """
    exact = ((torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS).logit()
    nearest = exact.float()
    return torch.where(nearest < exact, nearest.nextafter(nearest.new_tensor(math.inf)), nearest)


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Copies from the host are complete on return, so any stream may read them.
        self.boundaries = level_boundaries().to(device)
        self.zero_key = torch.zeros((), dtype=torch.int64, device="cpu").to(device)
        self._tallies: dict[int, Tensor] = {}

    def tally(self, stream: int, blocks: int, shared: bool) -> Tensor:
        """Return a count of zero, and room after it for each block's share of a sum.

        Kernels leave the count at zero, so those of one stream can share a tally. A CUDA graph may
        not, because it can be replayed on any stream.
        """
        if not shared or blocks > _TALLY:
            return torch.zeros(1 + blocks, dtype=torch.float32, device=self.device)
        if stream not in self._tallies:
            self._tallies[stream] = torch.zeros(1 + _TALLY, dtype=torch.float32, device=self.device)
        return self._tallies[stream]


workspace = functools.cache(Workspace)
