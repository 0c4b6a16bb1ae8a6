"""A mask entry per example and channel.

One kernel draws the entries into a table of two rows, and a second sweeps the tensor. In one
kernel, each thread would run Philox again for every channel that it touches.

An example is ``[channels, area]``, with either dimension innermost. A program of the sweep walks
``STEPS`` tiles of ``[CHANNELS, AREA]``: one slab of the area. ``UNIT`` divides the innermost size.
Triton itself notices only multiples of 16.
"""

import triton
import triton.language as tl

from lbd_kernels._backends.triton.formulas import (
    flip,
    flip_correction,
    load_keep,
    logit_gradient,
    mask,
    store_input_gradient,
    store_masked,
    uniform,
)


@triton.jit
def entry_kernel(
    table: tl.tensor,
    gaps: tl.tensor,
    flips: tl.tensor,
    weights: tl.tensor,
    partial: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    entries: tl.tensor,
    features: tl.tensor,
    channels: tl.tensor,
    ESTIMATOR: tl.constexpr,
    RATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without an ESTIMATOR, the table gets both masks.

    The logit's gradient is linear in g and the gap. So with one, the table gets the mask and the
    factor on g, and the first row of `partial` gets the gap's term.
    """
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, example = entry < entries, entry // channels
    keep, scale = load_keep(rates, entry % features, RATES)
    u = uniform(tl.load(key), entry // 8, entry % 8)
    flipped = None if flips is None else entry == tl.load(flips + example, mask=real)
    if ESTIMATOR is None:
        second = mask(1.0 - u, keep, scale)
        m = mask(u if flips is None else flip(u, keep, flipped), keep, scale)
    else:
        m, gap = mask(u, keep, scale), 0.0 if gaps is None else tl.load(gaps + example, mask=real)
        second = logit_gradient(u, keep, m, 1.0, 0.0, ESTIMATOR)
        term = logit_gradient(u, keep, m, 0.0, gap, ESTIMATOR)
        if flips is not None:
            weight = tl.load(weights + example, mask=real)
            second += tl.where(flipped, flip_correction(u, keep, 1.0, 0.0, weight), 0.0)
            term += tl.where(flipped, flip_correction(u, keep, 0.0, gap, weight), 0.0)
        if partial is not None:
            tl.store(partial + entry, term, mask=real)
    tl.store(table + entry, m, mask=real)
    tl.store(table + entries + entry, second, mask=real)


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
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if LAST:
        channels = channels // UNIT * UNIT
        offset = (example * area + spot) * channels + channel
    else:
        area = area // UNIT * UNIT
        offset = (example * channels + channel) * area + spot
    return offset, (channel < channels) & (spot < area)


@triton.jit
def channel_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    ACTIVATION: tl.constexpr,
    LAST: tl.constexpr,
    UNIT: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    row, real = table + example * channels + channel, channel < channels
    m, other = tl.load(row, mask=real), tl.load(row + entries, mask=real)
    shift = None if bias is None else tl.load(bias + channel, mask=real)
    for step in range(STEPS):
        spot = (slab * STEPS + step) * AREA + tl.arange(0, AREA)[None, :]
        offset, inside = _offsets(example, channel, spot, channels, area, LAST, UNIT)
        store_masked(x, shift, residual, y, antithetic, offset, inside, m, other, ACTIVATION)


@triton.jit
def channel_backward_kernel(
    grad_y: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    bias_partial: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    slabs: tl.tensor,
    ACTIVATION: tl.constexpr,
    LAST: tl.constexpr,
    UNIT: tl.constexpr,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write grad_x, and this slab's share of each entry's sums. `partial` is [1 + slabs, entries],
    and `bias_partial` is [slabs, entries].
    """
    example, slab, channel = _tile(channels, slabs, CHANNELS, INDEX)
    entry, real = example * channels + channel, channel < channels
    m = tl.load(table + entry, mask=real)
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
        factor = tl.load(table + entries + entry, mask=real)
        share = factor * tl.sum(products, axis=1, keep_dims=True)
        tl.store(partial + entries + place, share, mask=real)
