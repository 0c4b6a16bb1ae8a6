"""The three products that have a side as narrow as the rank. Each may mask its wide operand.

    down      low[rows, rank]   = scaling * (wide * m) @ weight
    up        wide[rows, width] = (low @ weight.T) * m + bias
    across    weight's gradient = (wide * m).T @ low

``weight`` is ``[width, rank]``, and with ``TURNED`` it lies as its transpose. It is cast to the
dtype of ``low`` as it is read. Without ``rates`` there is no mask. A row has ``units * UNIT``
elements. Where ``UNIT`` is 8, one Philox call serves 8 of them, and otherwise each makes its own.
A tile is ``HEIGHT`` by ``WIDTH``, and the rank is taken ``DEPTH`` at a time.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.attention.triton.parts import dot, steps
from lbd_kernels._ops.dropout.triton.formulas import ONE_PASS, logit_gradient, mask, store_grid_sum
from lbd_kernels._runtime.triton.noise import load_keep, load_key, philox, uniform, unit_interval

_UNSPECIALISED = ["key", "device_key", "rates", "scaling", "total", "rows", "units", "tiles_down"]


@triton.jit
def _noise(
    key: tl.tensor, device_key: tl.tensor, rates: tl.tensor, boundaries: tl.tensor
) -> tl.tuple:
    keep, scale = load_keep(rates, boundaries, 0, False)
    return load_key(key, device_key), keep, scale


@triton.jit
def _mask(
    noise: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the mask of a tile, whose columns start at `first`."""
    seed, keep, scale = noise
    unit = row[:, None] * units + first // UNIT + tl.arange(0, WIDTH // UNIT)[None, :]
    # This repeats `uniform`. If it called that, Triton 3.6 would run Philox again in the product's
    # layout.
    if UNIT == 8:
        w0, w1, w2, w3 = philox(seed, unit)
        words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
        u = unit_interval(tl.interleave(words & 0xFFFF, words >> 16))
    else:
        u = uniform(seed, unit >> 3, unit & 7)
    return mask(u, keep, scale)


@triton.jit
def _place(row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Return a tile's offsets in a contiguous matrix, and which of them are inside it."""
    inside = (row < rows)[:, None] & (column < width)[None, :]
    return row[:, None] * width + column[None, :], inside


@triton.jit
def _load(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    offset, inside = _place(row, column, rows, width)
    return tl.load(matrix + offset, mask=inside, other=0.0)


@triton.jit
def _weights(
    weight: tl.tensor,
    column: tl.tensor,
    r: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    if TURNED:
        return _load(weight, r, column, RANK, width).T
    else:
        return _load(weight, column, r, width, RANK)


@triton.jit
def _narrowed(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(like.dtype.element_ty)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def down_kernel(
    wide: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    scaling: tl.float32,
    boundaries: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(INDEX) * HEIGHT + tl.arange(0, HEIGHT)
    r, width = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH), units * UNIT
    if rates is not None:
        noise = _noise(key, device_key, rates, boundaries)
    sums = tl.zeros((HEIGHT, DEPTH), tl.float32)
    for first in steps(0, width, WIDTH):
        column = first + tl.arange(0, WIDTH)
        x = _load(wide, row, column, rows, width)
        if rates is not None:
            x = x.to(tl.float32) * _mask(noise, row, first, units, UNIT, WIDTH)
        w = _weights(weight, column, r, width, RANK, TURNED)
        sums = dot(_narrowed(x, low), _narrowed(w, low), sums)
    offset, inside = _place(row, r, rows, RANK)
    tl.store(low + offset, sums * scaling, mask=inside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def up_kernel(
    wide: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    tally: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    total: tl.tensor,
    boundaries: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    tiles_down: tl.tensor,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program walks down a band of rows. With `total`, it sums the logit's one-pass gradient."""
    width = units * UNIT
    tiles = tl.cdiv(width, WIDTH)
    band, first = (tl.program_id(0) // tiles).to(INDEX), tl.program_id(0) % tiles * WIDTH
    column = first + tl.arange(0, WIDTH)
    if rates is not None:
        noise = _noise(key, device_key, rates, boundaries)
    sums = tl.zeros((HEIGHT,), tl.float32)
    for step in steps(0, tiles_down, 1):
        row = (band * tiles_down + step) * HEIGHT + tl.arange(0, HEIGHT)
        y = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, RANK, DEPTH):
            r = start + tl.arange(0, DEPTH)
            w = _weights(weight, column, r, width, RANK, TURNED)
            y = dot(_load(low, row, r, rows, RANK), _narrowed(w, low).T, y)
        if bias is not None:
            y += tl.load(bias + column, mask=column < width).to(tl.float32)[None, :]
        if rates is not None:
            m = _mask(noise, row, first, units, UNIT, WIDTH)
            if total is not None:
                g = y * _load(x, row, column, rows, width).to(tl.float32)
                sums += tl.sum(logit_gradient(None, noise[1], m, g, None, ONE_PASS), 1)
            y *= m
        if wide is not None:
            offset, inside = _place(row, column, rows, width)
            tl.store(wide + offset, y, mask=inside)
    if total is not None:
        store_grid_sum(tl.sum(sums), tally, total)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def across_kernel(
    wide: tl.tensor,
    shares: tl.tensor,
    low: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    boundaries: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    tiles_down: tl.tensor,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each band of rows writes its own share: atomic sums would depend on scheduling."""
    first, band, width = tl.program_id(0) * WIDTH, tl.program_id(1).to(INDEX), units * UNIT
    column, r = first + tl.arange(0, WIDTH), tl.program_id(2) * DEPTH + tl.arange(0, DEPTH)
    if rates is not None:
        noise = _noise(key, device_key, rates, boundaries)
    sums = tl.zeros((WIDTH, DEPTH), tl.float32)
    for step in steps(0, tiles_down, 1):
        row = (band * tiles_down + step) * HEIGHT + tl.arange(0, HEIGHT)
        x = _load(wide, row, column, rows, width)
        if rates is not None:
            x = x.to(tl.float32) * _mask(noise, row, first, units, UNIT, WIDTH)
        sums = dot(_narrowed(x, low).T, _load(low, row, r, rows, RANK), sums)
    shares += band.to(tl.int64) * width * RANK
    if TURNED:
        offset, inside = _place(r, column, RANK, width)
        tl.store(shares + offset, sums.T, mask=inside)
    else:
        offset, inside = _place(column, r, width, RANK)
        tl.store(shares + offset, sums, mask=inside)
