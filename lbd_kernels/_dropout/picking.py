"""Picking the entry of a mask's row that the flip estimator inverts.

An entry whose input is large is worth more tests than one whose input is small, and one whose
input is zero has no effect at all. So the pick is among a window of entries that starts at a
random place, in proportion to their inputs' sizes. After a ReLU that cuts the variance of flip's
correction to under a half. Channel masks take the place that they are given.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._dropout.call import Call
from lbd_kernels._dropout.options import Fused
from lbd_kernels._dropout.registered import pack, unpack
from lbd_kernels._layout import Layout, conform
from lbd_kernels.reference.bernoulli import mask_input

LEVELS = 2**24
_WINDOW = 32


def row_length(layout: Layout) -> int:
    return layout.numel and (layout.channels or layout.numel // layout.examples)


def _sizes(x: Tensor, positions: Tensor, layout: Layout, fused: Fused) -> Tensor:
    values, bias = conform(x, layout).as_strided((layout.numel,), (1,))[positions], fused.bias
    if bias is not None:
        count, stride = fused.bias_axis(layout)
        bias = bias[positions // stride % count]
    sizes = mask_input(values, bias, fused.activation)[1].abs().float()
    # The floor bounds the weights, which multiply the loss's rounding error too.
    return torch.addcmul(sizes, sizes.sign(), sizes.mean(1, keepdim=True), value=0.1)


def _pick(x: Tensor, draws: Tensor, layout: Layout, fused: Fused) -> tuple[Tensor, Tensor]:
    starts, levels = draws
    rows, length = torch.arange(layout.examples, device=x.device), row_length(layout)
    if layout.channels or not length:
        entries = torch.where(starts < 0, -1, rows * length + starts)
        return entries, torch.ones_like(rows, dtype=torch.float32)
    places = (starts[:, None] + torch.arange(min(length, _WINDOW), device=x.device)) % length
    stride = layout.example_stride
    positions = places + rows[:, None] * stride
    if stride < length:  # The examples are not outermost in memory.
        positions += places // stride * (stride * (layout.examples - 1))
    sizes = _sizes(x, positions, layout, fused)
    totals = sizes.cumsum(1)
    below = totals[:, :-1] <= totals[:, -1:] * (levels[:, None].float() / LEVELS)
    chosen = below.sum(1, keepdim=True)
    factors = sizes.mean(1) / sizes.gather(1, chosen).squeeze(1)
    idle = (starts < 0) | ~factors.isfinite()
    return positions.gather(1, chosen).squeeze(1).masked_fill(idle, -1), factors.masked_fill(
        idle, 1
    )


@torch.library.custom_op("lbd::pick_flips", mutates_args=())
def _pick_op(
    x: Tensor,
    draws: Tensor,
    layout: list[int],
    activation: str | None,
    bias: Tensor | None,
    bias_dim: int,
) -> tuple[Tensor, Tensor]:
    return _pick(x, draws, unpack(layout), Fused(activation, bias, bias_dim, None))


@_pick_op.register_fake
def _fake_pick(x: Tensor, draws: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return draws.new_empty(draws.shape[1]), draws.new_empty(draws.shape[1], dtype=torch.float32)


def pick_flips(x: Tensor, call: Call, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's flipped entry or -1, and the factor on its weight for not being uniform.

    ``draws`` is int64, ``[2, rows]``: a uniform place in each row, or -1 to flip nothing there,
    and a uniform number below ``LEVELS``.
    """
    fused = Fused(None, None, 0, None) if call.fused is None else call.fused
    if call.backend is None:
        return _pick_op(x, draws, pack(call.layout), fused.activation, fused.bias, fused.bias_dim)
    return _pick(x, draws, call.layout, fused)
