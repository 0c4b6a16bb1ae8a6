"""A mask entry per example and channel.

An example is ``[channels, area]``, with either dimension innermost. A program draws the entries of
``CHANNELS`` channels once, and walks ``STEPS`` tiles of ``[CHANNELS, AREA]``: one slab of the area.
"""

import triton
import triton.language as tl

from lbd_kernels._triton.formulas import (
    arm_gradient,
    load_keep,
    mask,
    one_pass_gradient,
    store_input_gradient,
    store_masked,
    uniform,
)


@triton.jit
def _tile(
    channels: tl.tensor, slabs: tl.tensor, CHANNELS: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's example, its slab and its channels [CHANNELS, 1]."""
    tiles = tl.cdiv(channels, CHANNELS)
    program = tl.program_id(0).to(INDEX)
    channel = program % tiles * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return program // tiles // slabs, program // tiles % slabs, channel


@triton.jit
def _offsets(
    example: tl.tensor,
    channel: tl.tensor,
    spot: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if LAST:
        offset = (example * area + spot) * channels + channel
    else:
        offset = (example * channels + channel) * area + spot
    return offset, (channel < channels) & (spot < area)


@triton.jit
def channel_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    features: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    RATES: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    entry = example * channels + channel
    keep, scale = load_keep(rates, entry % features, RATES)
    u = uniform(tl.load(key), entry // 8, entry % 8)
    for step in range(STEPS):
        spot = (slab * STEPS + step) * AREA + tl.arange(0, AREA)[None, :]
        offset, inside = _offsets(example, channel, spot, channels, area, LAST)
        store_masked(x, y, antithetic, offset, inside, u, keep, scale)


@triton.jit
def channel_backward_kernel(
    grad_y: tl.tensor,
    x: tl.tensor,
    gaps: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    features: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    examples: tl.tensor,
    RATES: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write grad_x, and this slab's share of each entry's gradient to `partial`: [slabs, entries].

    The gradient is linear in g, so the shares add up if only slab 0 counts the gap.
    """
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    entry = example * channels + channel
    keep, scale = load_keep(rates, entry % features, RATES)
    u = uniform(tl.load(key), entry // 8, entry % 8)
    m = mask(u, keep, scale)
    products = tl.zeros((CHANNELS, AREA), tl.float32)
    for step in range(STEPS):
        spot = (slab * STEPS + step) * AREA + tl.arange(0, AREA)[None, :]
        offset, inside = _offsets(example, channel, spot, channels, area, LAST)
        products += store_input_gradient(grad_y, x, grad_x, offset, inside, m)
    g = tl.sum(products, axis=1, keep_dims=True)
    if gaps is None:
        share = one_pass_gradient(m, g)
    else:
        share = arm_gradient(u, keep, m, g, tl.where(slab == 0, tl.load(gaps + example), 0.0))
    tl.store(partial + slab * examples * channels + entry, share, mask=channel < channels)
