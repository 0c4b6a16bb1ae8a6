"""Attention's race on a GPU, between Triton's tilings and torch's function.

A learned rate has no race against torch, whose function would need a second forward pass and a
wait for the device. Its tilings race only each other.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd_kernels._ops.attention.autograd import attend
from lbd_kernels._ops.attention.form import BY_ROWS, TILINGS
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name

# The sizes of a class are the heads of all examples, the queries and the keys.
LARGEST = 2**10, 2**12, 2**12
_MOST_SCORES = 2**29  # The most scores that a race computes.
_HEADS = 8


@dataclass(frozen=True)
class AttentionContest(Contest):
    """Nothing here may depend on ``requires_grad``, which a recomputation can change."""

    width: int
    value_width: int
    causal: bool
    mask: torch.dtype | None
    mask_per_head: bool
    grouped: bool
    learned: bool
    heads: int
    queries: int
    keys: int

    def __str__(self) -> str:
        parts = [
            f"attention, {short_name(self.dtype)}, widths {self.width} and {self.value_width}",
            f"from {self.heads:,} heads of {self.queries:,} x {self.keys:,}",
            self.causal and "causal",
            self.mask and f"{short_name(self.mask)} mask{' for each head' * self.mask_per_head}",
            self.grouped and "grouped",
            self.learned and "learned rate",
        ]
        return ", ".join(map(str, filter(None, parts)))

    def _mask(self, batch: int, heads: int) -> Tensor | None:
        """It hides something in every block and no block whole, which is our slowest case."""
        if self.mask is None:
            return None
        shape = batch, heads if self.mask_per_head else 1, self.queries, self.keys
        mask = torch.ones(shape, dtype=self.mask, device=self.device)
        mask[..., 1::32] = 0
        return mask.requires_grad_(self.mask_per_head and mask.is_floating_point())

    def entrants(self) -> dict[str, Step]:
        total = min(self.heads, _MOST_SCORES // (self.queries * self.keys))
        heads = min(total, _HEADS)
        shared = max(heads // 4, 1) if self.grouped else heads
        sizes = (self.queries, heads, self.width), (self.keys, shared, self.width)
        # Not constants: a GPU's clock, and so its speed, depends on the data.
        *leaves, upstream = (
            torch.randn(total // heads, *own, dtype=self.dtype, device=self.device).transpose(1, 2)
            for own in (
                *sizes,
                (*sizes[1][:2], self.value_width),
                (*sizes[0][:2], self.value_width),
            )
        )
        operands: Any = *(t.requires_grad_() for t in leaves), self._mask(total // heads, heads)
        logit = self.ones(1, dtype=torch.float32) if self.learned else math.log(9)
        leaves += [t for t in (operands[3], logit) if isinstance(t, Tensor) and t.requires_grad]

        def ours(tiling: str) -> object:
            output = attend(
                (*operands, logit), (self.causal, self.width**-0.5, BY_ROWS, tiling, None)
            )
            return torch.autograd.grad(output, leaves, upstream)

        def stock() -> object:
            run: Any = F.scaled_dot_product_attention
            output = run(*operands, 0.1, self.causal, enable_gqa=self.grouped)
            return torch.autograd.grad(output, leaves, upstream)

        steps: dict[str, Step] = {} if self.learned else {TORCH: stock}
        return steps | {tiling: functools.partial(ours, tiling) for tiling in TILINGS}
