"""A program walks down ``ROWS`` rows of x, and holds each whole, as a ``[GROUPS, 8]`` tile.

If the width is a multiple of 8, a group takes exactly one Philox call. In any other row a group
straddles two, and each element makes its own. Forward leaves only the sum behind: backward draws
the mask again, and works out the row's statistics.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.dropout.triton.formulas import (
    ONE_PASS,
    logit_gradient,
    mask,
    store_grid_sum,
)
from lbd_kernels._runtime.triton.noise import load_keep, load_key, uniform

_UNSPECIALISED = ["key", "device_key", "rates", "grad_logit", "rows", "outer", "programs"]


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1), 0)


@triton.jit
def _load(pointer: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _tile(WIDTH: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the groups [GROUPS, 1], their lanes [1, 8], the columns, and which of those exist."""
    group, lane = tl.arange(0, GROUPS)[:, None], tl.arange(0, 8)[None, :]
    column = group * 8 + lane
    return group, lane, column, column < WIDTH


@triton.jit
def _partner(own: tl.tensor, rows: tl.tensor, outer: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Return the row of the other tensors that goes with a row of x."""
    return own % outer * (rows // outer) + own // outer if SWAP else own


@triton.jit
def _uniforms(
    seed: tl.tensor, own: tl.tensor, group: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if WIDTH % 8 == 0:
        u = uniform(seed, own * (WIDTH // 8) + group, lane, SHARED=True)
    else:
        position = own * WIDTH + group * 8 + lane
        u = uniform(seed, position // 8, position % 8, SHARED=True)
    return u


@triton.jit
def _normed(
    total: tl.tensor,
    inside: tl.tensor,
    exists: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the normalised row, and what it was multiplied by. Both rows are 0 outside."""
    if CENTRED:
        total = tl.where(inside, total - _row_sum(total) * (1.0 / WIDTH), 0.0)
    # A row past the end is all zeros, which an eps of 0 would turn to NaN.
    scale = tl.rsqrt(_row_sum(total * total) * (1.0 / WIDTH) + tl.where(exists, eps, 1.0))
    return total * scale, scale


@triton.jit(do_not_specialize=_UNSPECIALISED)
def add_norm_forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    boundaries: tl.tensor,
    rows: tl.tensor,
    outer: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    CENTRED: tl.constexpr,
    SWAP: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    group, lane, column, inside = _tile(WIDTH, GROUPS)
    keep, scale = load_keep(rates, boundaries, 0, False)
    seed, first = load_key(key, device_key), tl.program_id(0).to(INDEX) * ROWS
    biases = None if bias is None else _load(bias, column, inside)
    weights = None if weight is None else _load(weight, column, inside)
    shifts = None if shift is None else _load(shift, column, inside)
    for step in range(ROWS):
        own = first + step
        real = column < tl.where(own < rows, WIDTH, 0)
        at = _partner(own, rows, outer, SWAP) * WIDTH + column
        value = _load(x, own * WIDTH + column, real)
        if bias is not None:
            value += biases
        value *= mask(_uniforms(seed, own, group, lane, WIDTH), keep, scale)
        if residual is not None:
            value += _load(residual, at, real)
        rounded = value.to(total.dtype.element_ty)  # The norm sees what backward will.
        tl.store(total + at, rounded, mask=real)
        value, _ = _normed(rounded.to(tl.float32), inside, own < rows, eps, WIDTH, CENTRED)
        if weight is not None:
            value *= weights
        if shift is not None:
            value += shifts
        tl.store(y + at, value, mask=real)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def add_norm_backward_kernel(
    grad_y: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    shares: tl.tensor,
    tally: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rates: tl.tensor,
    grad_logit: tl.tensor,
    boundaries: tl.tensor,
    rows: tl.tensor,
    outer: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    CENTRED: tl.constexpr,
    SWAP: tl.constexpr,
    INDEX: tl.constexpr,
    BIAS: tl.constexpr,
    WEIGHT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    """Write the gradients of x and the residual, and this program's shares of the vectors'.

    The shares lie as [programs, vectors, WIDTH], for those of BIAS, WEIGHT and SHIFT that are 1.
    Atomic sums would make the result depend on scheduling.
    """
    group, lane, column, inside = _tile(WIDTH, GROUPS)
    keep, scale = load_keep(rates, boundaries, 0, False)
    seed, first = load_key(key, device_key), tl.program_id(0).to(INDEX) * ROWS
    biases = None if bias is None else _load(bias, column, inside)
    weights = None if weight is None else _load(weight, column, inside)
    by_bias, by_logit = tl.zeros((GROUPS, 8), tl.float32), tl.zeros((GROUPS, 8), tl.float32)
    by_weight, by_shift = tl.zeros((GROUPS, 8), tl.float32), tl.zeros((GROUPS, 8), tl.float32)
    for step in range(ROWS):
        own = first + step
        real = column < tl.where(own < rows, WIDTH, 0)
        at = _partner(own, rows, outer, SWAP) * WIDTH + column
        g = _load(grad_y, at, real)
        normed, factor = _normed(_load(total, at, real), inside, own < rows, eps, WIDTH, CENTRED)
        by_weight += g * normed
        by_shift += g
        if weight is not None:
            g *= weights
        removed = normed * (_row_sum(g * normed) * (1.0 / WIDTH))
        if CENTRED:
            removed += _row_sum(g) * (1.0 / WIDTH)
        g = (g - removed) * factor
        if grad_residual is not None:
            tl.store(grad_residual + at, g, mask=real)
        u = _uniforms(seed, own, group, lane, WIDTH)
        m = mask(u, keep, scale)
        if grad_x is not None:
            tl.store(grad_x + own * WIDTH + column, g * m, mask=real)
        by_bias += g * m
        if grad_logit is not None:
            value = _load(x, own * WIDTH + column, real)
            if bias is not None:
                value += biases
            by_logit += logit_gradient(u, keep, m, g * value, None, ONE_PASS)
    share = tl.program_id(0).to(INDEX) * ((BIAS + WEIGHT + SHIFT) * WIDTH) + column
    if BIAS:
        tl.store(shares + share, by_bias, mask=inside)
    if WEIGHT:
        tl.store(shares + share + BIAS * WIDTH, by_weight, mask=inside)
    if SHIFT:
        tl.store(shares + share + (BIAS + WEIGHT) * WIDTH, by_shift, mask=inside)
    if grad_logit is not None:
        store_grid_sum(_row_sum(by_logit), tally, grad_logit)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def add_norm_totals_kernel(
    shares: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    programs: tl.tensor,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add up the shares of SPAN columns of one vector, and write them in that vector's dtype."""
    column, vector = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.program_id(1)
    sums, start = tl.zeros((DEPTH, SPAN), tl.float32), tl.zeros((), tl.int64)
    while start < programs:
        program = start + tl.arange(0, DEPTH)[:, None]
        at = (program * VECTORS + vector) * WIDTH + column[None, :]
        sums += _load(shares, at, (program < programs) & (column[None, :] < WIDTH))
        start += DEPTH
    result = tl.sum(sums, 0)
    tl.store(first + column, result, mask=column < tl.where(vector == 0, WIDTH, 0))
    if VECTORS > 1:
        tl.store(second + column, result, mask=column < tl.where(vector == 1, WIDTH, 0))
    if VECTORS > 2:
        tl.store(third + column, result, mask=column < tl.where(vector == 2, WIDTH, 0))
