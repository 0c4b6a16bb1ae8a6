"""The baseline without custom kernels: ARM dropout as fast as we can write it in eager PyTorch.

It cuts each 64-bit draw into four uniforms, since drawing is what costs most on a CPU, reduces
the gap's term with a matrix product, and keeps to one dtype in each large operation.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _mask(draws: Tensor, keep: Tensor, dtype: torch.dtype, antithetic: bool) -> Tensor:
    """``draws`` is 65,536 (u - 1/2) - 1/2."""
    threshold = (keep - 0.5) * 65536 - 0.5
    mask = torch.empty_like(draws, dtype=dtype)
    torch.gt(draws, -1 - threshold, out=mask) if antithetic else torch.lt(
        draws, threshold, out=mask
    )
    return mask.mul_((1 / keep).to(dtype))


class _Arm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_logit: Tensor, layer: "EagerDropout") -> Tensor:
        keep = keep_logit.sigmoid()
        mask = _mask(layer.draws, keep, x.dtype, antithetic=False)
        ctx.layer = layer
        ctx.save_for_backward(x, mask, layer.draws, keep)
        return x * mask

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, mask, draws, keep = ctx.saved_tensors
        grad_x = grad_y * mask
        gap = ctx.layer.gap
        order = [0, *(d for d in draws.dim_order() if d)]  # Merges without a copy, if any does.
        by_example = draws.permute(order)
        weighted = (gap @ by_example.flatten(1) + gap.sum() / 2).view(1, *by_example.shape[1:])
        weighted = weighted.permute([order.index(d) for d in range(len(order))])
        through_mask = weighted.sum_to_size(keep.shape) / 65536
        return grad_x, through_mask - (1 - keep) * (grad_x * x).sum_to_size(keep.shape), None


class EagerDropout(nn.Module):
    """Call it with ``antithetic`` set, then without; set ``gap`` before backward."""

    draws: Tensor
    gap: Tensor

    def __init__(
        self, p: float, logit_shape: tuple[int, ...] = (1,), channels: bool = False
    ) -> None:
        super().__init__()
        self.keep_logit = nn.Parameter(torch.full(logit_shape, math.log((1 - p) / p)))
        self.channels, self.antithetic = channels, False

    def forward(self, x: Tensor) -> Tensor:
        if not self.antithetic:
            return _Arm.apply(x, self.keep_logit, self)
        like = x.new_empty(x.shape[:2] + (1,) * (x.dim() - 2)) if self.channels else x
        words = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=x.device)
        bits = words.random_(-(2**63), None).view(torch.int16)
        self.draws = bits.as_strided(like.shape, like.stride()).float()
        with torch.no_grad():
            mask = _mask(self.draws, self.keep_logit.sigmoid(), x.dtype, antithetic=True)
            return x * mask if self.channels else mask.mul_(x)


def eager_arm_loss(layers: list[EagerDropout], closure: Callable[[], Tensor]) -> Tensor:
    for layer in layers:
        layer.antithetic = True
    with torch.no_grad():
        antithetic_losses = closure()
    for layer in layers:
        layer.antithetic = False
    losses = closure()
    gap = (antithetic_losses - losses.detach()) / len(losses)
    for layer in layers:
        layer.gap = gap
    return losses.mean()
