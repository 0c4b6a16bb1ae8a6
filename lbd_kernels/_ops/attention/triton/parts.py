"""Tiles of queries, keys and values, and their products.

Triton's tiles have powers of two for sides. So a width such as 80 is held in two *parts*, of 64 and
16 columns, and no product is spent on padding.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

# Triton specialises on each integer in a tuple. Strides come multiplied by this, so that all are
# alike to it.
STRIDE_FACTOR = 16
_FACTOR = tl.constexpr(STRIDE_FACTOR)
_HAS_TF32 = tl.constexpr(not torch.version.hip)
# The interpreter has no arithmetic in bfloat16, and truncates to it.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_steps(first: Any, stop: Any, step: Any) -> Iterator[Any]:
    """Under a recent NumPy, the interpreter of Triton 3.6 cannot take a tensor as a bound."""
    while first < stop:
        yield first
        first += step


steps = _interpreted_steps if _INTERPRETED else tl.range


def parts_of(width: int, most: int) -> tuple[int, ...]:
    """Return the columns of each part. All but the last are equal."""
    first = min(max(triton.next_power_of_2(width + 1) // 2, 16), most)
    whole, rest = divmod(width, first)
    return (first,) * whole + (max(triton.next_power_of_2(rest), 16),) * (rest > 0)


@triton.jit
def head_of(
    tensor: tl.tensor, strides: tl.tuple, example: tl.tensor, head: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """Return a head's address and its rows' stride. UNIT divides every stride.

    After the three strides comes the head's span, whose type is wide enough for any offset in it.
    """
    start = example.to(tl.int64) * (strides[0] // _FACTOR)
    start += head.to(tl.int64) * (strides[1] // _FACTOR)
    stride = (strides[2] // (_FACTOR * UNIT)).to(strides[3].dtype) * UNIT
    return tensor + start // UNIT * UNIT, stride


@triton.jit
def _place(
    head: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    row, column = tl.arange(0, ROWS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    inside = column < WIDTH
    if count is not None:
        inside = inside & (row < count - first)
    return head[0] + (first * head[1] + (row * head[1] + column)), inside


@triton.jit
def load(
    head: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """Return rows from `first` on, and zeros from `count` on. That is None if none can be."""
    parts = ()
    for i in tl.static_range(len(PARTS)):
        at, inside = _place(head, first, count, ROWS, WIDTH, i * PARTS[0], PARTS[i])
        parts += (tl.load(at, mask=inside, other=0.0),)
    return parts


@triton.jit
def gather(head: tl.tuple, rows: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    parts, starts = (), head[0] + rows[:, None] * head[1]
    for i in tl.static_range(len(PARTS)):
        column = i * PARTS[0] + tl.arange(0, PARTS[i])[None, :]
        parts += (tl.load(starts + column, mask=column < WIDTH, other=0.0),)
    return parts


@triton.jit
def store(
    head: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    parts: tl.tuple,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    for i in tl.static_range(len(parts)):
        at, inside = _place(
            head, first, count, parts[i].shape[0], WIDTH, i * parts[0].shape[1], parts[i].shape[1]
        )
        tl.store(at, narrow(parts[i] * factor, at.dtype.element_ty), mask=inside)


@triton.jit
def zeros(ROWS: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    parts = ()
    for i in tl.static_range(len(PARTS)):
        parts += (tl.full((ROWS, PARTS[i]), 0.0, tl.float32),)
    return parts


@triton.jit
def scaled(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(parts)):
        result += (parts[i] * factor,)
    return result


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16) % 2, 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Return the bits that TF32 holds, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """float32 takes three products in TF32, as in torch's own kernel.

    Triton's "tf32x3" does the same, but into a second accumulator, which spills.
    """
    if a.dtype == tl.float32 and _HAS_TF32:
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        total = tl.dot(a_low, b_high, total, input_precision="tf32")
        total = tl.dot(a_high, b_low, total, input_precision="tf32")
        return tl.dot(a_high, b_high, total, input_precision="tf32")
    elif _INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def inner_products(rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """Return `rows @ columns.T`."""
    total = dot(rows[0], columns[0].T, None)
    for i in tl.static_range(1, len(rows)):
        total = dot(rows[i], columns[i].T, total)
    return total


@triton.jit
def streamed_products(
    rows: tl.tuple,
    columns: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The same from memory, for float32, whose operands take four times the registers.

    Each side is a head, its first row, and its number of rows.
    """
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Adding zero hides the count of steps from the compiler, which would unroll them and spill.
    for start in steps(0, WIDTH + (rows[2] >> 31), 32):
        at, inside = _place(*rows, ROWS, WIDTH, start, 32)
        a = tl.load(at, mask=inside, other=0.0)
        at, inside = _place(*columns, COLUMNS, WIDTH, start, 32)
        total = dot(a, tl.load(at, mask=inside, other=0.0).T, total)
    return total


@triton.jit
def add_product(totals: tl.tuple, weights: tl.tensor, parts: tl.tuple) -> tl.tuple:
    """Return `totals + weights @ parts`."""
    result = ()
    for i in tl.static_range(len(parts)):
        result += (dot(weights, parts[i], totals[i]),)
    return result
