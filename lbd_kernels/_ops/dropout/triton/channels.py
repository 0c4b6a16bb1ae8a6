"""A mask entry per example and channel.

An example is ``[channels, area]``, with either dimension innermost. A program draws the entries of
``CHANNELS`` channels, and walks ``STEPS`` tiles of ``[CHANNELS, AREA]``: one slab of the area.
``UNIT`` divides the innermost size. Triton itself notices only multiples of 16.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.dropout.triton.formulas import (
    UNSPECIALISED,
    flip,
    flip_correction,
    logit_gradient,
    mask,
    store_input_gradient,
    store_masked,
)
from lbd_kernels._runtime.triton.noise import load_keep, load_key, uniform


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
def _draw(key: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The loop runs once. Triton 3.6 would otherwise redo the draw in the data's layout, where a
    thread may have eight channels. It never redoes a while loop.
    """
    u, left = tl.zeros(entry.shape, tl.float32), tl.num_programs(1)
    while left > 0:
        u, left = uniform(key, entry // 8, entry % 8), left - 1
    return u


@triton.jit
def _offsets(
    example: tl.tensor,
    channel: tl.tensor,
    spot: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    LAST: tl.constexpr,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if LAST:
        channels = channels // UNIT * UNIT
        offset = (example * area + spot) * channels + channel
    else:
        area = area // UNIT * UNIT
        offset = (example * channels + channel) * area + spot
    return offset, (channel < channels) & (spot < area)


@triton.jit(do_not_specialize=UNSPECIALISED)
def channel_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    residual: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    bias: tl.tensor,
    flips: tl.tensor,
    boundaries: tl.tensor,
    features: tl.tensor,
    entries: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    ACTIVATION: tl.constexpr,
    EACH: tl.constexpr,
    LAST: tl.constexpr,
    UNIT: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    entry, real = example * channels + channel, channel < channels
    keep, scale = load_keep(rates, boundaries, entry % features, EACH)
    u = _draw(load_key(key, device_key), entry)
    other = mask(1.0 - u, keep, scale)
    if flips is not None:
        u = flip(u, keep, entry == tl.load(flips + example))
    m = mask(u, keep, scale)
    shift = None if bias is None else tl.load(bias + channel, mask=real)
    for step in range(STEPS):
        spot = (slab * STEPS + step) * AREA + tl.arange(0, AREA)[None, :]
        offset, inside = _offsets(example, channel, spot, channels, area, LAST, UNIT)
        store_masked(x, shift, residual, y, antithetic, offset, inside, m, other, ACTIVATION)


@triton.jit(do_not_specialize=UNSPECIALISED)
def channel_backward_kernel(
    grad_y: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    bias_partial: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    bias: tl.tensor,
    gaps: tl.tensor,
    flips: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    boundaries: tl.tensor,
    features: tl.tensor,
    entries: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    ESTIMATOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EACH: tl.constexpr,
    LAST: tl.constexpr,
    UNIT: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write grad_x, and this slab's share of each entry's sums to the partials, [slabs, entries].

    A logit's gradient is linear in g and the gap, so only the first slab adds the gap's term.
    `total` is None: it is for element masks.
    """
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    entry, real = example * channels + channel, channel < channels
    keep, scale = load_keep(rates, boundaries, entry % features, EACH)
    u = _draw(load_key(key, device_key), entry)
    m = mask(u, keep, scale)
    shift = None if bias is None else tl.load(bias + channel, mask=real)
    products = tl.zeros((CHANNELS, AREA), tl.float32)
    bias_sums = tl.zeros((CHANNELS, AREA), tl.float32)
    for step in range(STEPS):
        spot = (slab * STEPS + step) * AREA + tl.arange(0, AREA)[None, :]
        offset, inside = _offsets(example, channel, spot, channels, area, LAST, UNIT)
        g, gradient = store_input_gradient(grad_y, x, shift, grad_x, offset, inside, m, ACTIVATION)
        products += g
        bias_sums += gradient
    place = slab * entries + entry
    if bias_partial is not None:
        tl.store(bias_partial + place, tl.sum(bias_sums, axis=1, keep_dims=True), mask=real)
    if partial is not None:
        g = tl.sum(products, axis=1, keep_dims=True)
        gap = None if gaps is None else tl.where(slab == 0, tl.load(gaps + example), 0.0)
        share = logit_gradient(u, keep, m, g, gap, ESTIMATOR)
        if flips is not None:
            correction = flip_correction(u, keep, g, gap, tl.load(weights + example))
            share += tl.where(entry == tl.load(flips + example), correction, 0.0)
        tl.store(partial + place, share, mask=real)
