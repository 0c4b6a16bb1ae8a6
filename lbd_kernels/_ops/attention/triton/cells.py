"""Which parts of a head's scores can be skipped, and which need no mask.

The scores are cut into at most 32 x 32 *cells*, whose sides are powers of two from 64 up. A set of
cells along one side is an integer with a bit for each. A program takes the *clean* cells, where
nothing is hidden, in one loop, and the *dirty* ones in another that reads the mask. It skips the
rest.

The survey of a mask has a row for each of its heads. That holds the live cells of each row of
cells, then the dirty ones, and then for each query an *anchor*: a key that the query sees.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.attention import form
from lbd_kernels._ops.attention.triton.parts import head_of, steps

MASK_UNIT = 16  # It divides a mask's strides, and its rows can be read up to a multiple of it.
_UNIT, _CELLS, _BLOCK = map(tl.constexpr, (MASK_UNIT, form.CELLS, form.BLOCK))
# Models hide a key by adding the lowest float. It then has no weight, unless the query has no score
# above FAINT.
_HIDDEN, _FAINT = tl.constexpr(-1e30), tl.constexpr(-1e20)


@triton.jit
def mask_tile(
    head: tl.tuple, query: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tuple:
    """Return the addresses of a tile of the mask, or of its gradient, and which are real."""
    at = head[0] + (query * head[1] + key)
    return at, (query < queries) & (key < tl.cdiv(keys, _UNIT) * _UNIT)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "query_shift", "key_shift"])
def survey_kernel(
    mask: tl.tensor,
    survey: tl.tensor,
    mask_strides: tl.tuple,
    survey_strides: tl.tuple,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    query_shift: tl.int32,
    key_shift: tl.int32,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
) -> None:
    """A program takes one row of cells, of one of the mask's heads."""
    rows = tl.cdiv(queries, 1 << query_shift)
    cell, head = tl.program_id(0) % rows, tl.program_id(0) // rows
    own = head_of(mask, mask_strides, head // heads, head % heads, _UNIT)
    record = head_of(survey, survey_strides, head // heads, head % heads, 1)[0]
    live, finite, dirty, faint = cell * 0, cell * 0, cell * 0, cell * 0
    for start in steps(cell << query_shift, tl.minimum((cell + 1) << query_shift, queries), 64):
        query = start + tl.arange(0, 64)
        top, anchor = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.int32)
        for first in steps(0, tl.minimum(keys, start + 64) if CAUSAL else keys, 64):
            key = first + tl.arange(0, 64)[None, :]
            seen = (query[:, None] < queries) & (key < keys)
            seen = seen & (key <= query[:, None]) if CAUSAL else seen
            at, inside = mask_tile(own, query[:, None], key, queries, keys)
            bias = tl.load(at, mask=inside, other=0).to(tl.float32)
            if not ADDITIVE:
                bias = tl.where(bias != 0.0, 0.0, -float("inf"))
            bit = 1 << (first >> key_shift)
            dirty |= bit * tl.max(tl.where(seen & (bias != 0.0), 1, 0))
            bias = tl.where(seen, tl.where(bias != bias, 0.0, bias), -float("inf"))
            best, place = tl.max(bias, 1, return_indices=True)
            anchor, top = tl.where(best > top, first + place, anchor), tl.maximum(top, best)
            live |= tl.where(tl.max(best) > _HIDDEN, bit, 0)
            finite |= tl.where(tl.max(best) > -float("inf"), bit, 0)
        faint |= tl.max(tl.where((top <= _FAINT) & (top > -float("inf")), 1, 0))
        tl.store(record + 2 * _CELLS + query, anchor)
    tl.store(record + cell, tl.where(faint != 0, finite, live))
    tl.store(record + _CELLS + cell, dirty)


@triton.jit
def load_anchors(record: tl.tensor, query: tl.tensor, queries: tl.tensor) -> tl.tensor:
    if record is None:
        return tl.zeros_like(query)
    else:
        return tl.load(record + 2 * _CELLS + query, mask=query < queries, other=0)


@triton.jit
def _below(count: tl.tensor) -> tl.tensor:
    return (tl.full((), 1, tl.int64) << tl.minimum(count, _CELLS).to(tl.int64)) - 1


@triton.jit
def _for_queries(
    cells: tl.tensor, first: tl.tensor, queries: tl.tensor, shift: tl.tensor, QUERIES: tl.constexpr
) -> tl.tensor:
    """Join the survey's sets for a tile of queries, which lies in at most two rows of cells."""
    upper = tl.load(cells + (tl.minimum(first, queries - 1) >> shift))
    return upper | tl.load(cells + (tl.minimum(first + QUERIES - 1, queries - 1) >> shift))


@triton.jit
def _holding(first: tl.tensor, last: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (1 << (first >> shift)) | (1 << (last >> shift))


@triton.jit
def is_hidden(
    record: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    queries: tl.tensor,
    query_shift: tl.tensor,
    key_shift: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Whether no weight is needed in the block that starts here."""
    hidden = key > query if CAUSAL else key < 0
    if record is not None:
        live = _for_queries(record, query, queries, query_shift, _BLOCK)
        hidden |= live & _holding(key, key + _BLOCK - 1, key_shift) == 0
    return hidden


@triton.jit
def cells_for_queries(
    record: tl.tensor,
    first: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_shift: tl.tensor,
    key_shift: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Return the clean and the dirty cells of keys for a tile of queries, and where those end."""
    end = tl.minimum(keys, first + QUERIES) if CAUSAL else keys
    live = _below(tl.where(first < queries, ((end - 1) >> key_shift) + 1, 0))
    clean = _below((tl.minimum(keys, first + 1) if CAUSAL else keys) >> key_shift)
    if record is not None:
        live &= _for_queries(record, first, queries, query_shift, QUERIES).to(tl.int64)
        clean &= ~_for_queries(record + _CELLS, first, queries, query_shift, QUERIES).to(tl.int64)
    clean &= live
    if KEYS > 64:  # The smallest cells are then clean only in pairs.
        clean = tl.where(key_shift == 6, (clean & clean >> 1 & 0x55555555) * 3, clean)
    return clean, live & ~clean, end


@triton.jit
def cells_for_keys(
    record: tl.tensor,
    first: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_shift: tl.tensor,
    key_shift: tl.tensor,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Return the clean and the dirty cells of queries for a tile of keys."""
    rows, last = ((queries - 1) >> query_shift) + 1, tl.minimum(first + KEYS, keys) - 1
    live, clean = _below(rows), _below(queries >> query_shift)
    if CAUSAL:
        live &= ~_below(first >> query_shift)
        clean &= ~_below(tl.cdiv(last, 1 << query_shift))
    if record is not None:
        row = tl.arange(0, _CELLS)
        own = _holding(first, last, key_shift)
        is_live = (tl.load(record + row, mask=row < rows, other=0) & own) != 0
        is_dirty = (tl.load(record + _CELLS + row, mask=row < rows, other=0) & own) != 0
        # Summed in 32 bits, these are known to be alike for all threads, which shortens the loops.
        live &= tl.sum(tl.where(is_live, 1 << row, 0)).to(tl.int64)
        clean &= tl.sum(tl.where(is_dirty, 0, 1 << row)).to(tl.int64)
    return clean & live, live & ~clean


@triton.jit
def _index(bit: tl.tensor) -> tl.tensor:
    return (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def next_run(cells: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """Return where the first run of cells starts and stops, and the cells after it."""
    lowest = cells & -cells
    carried = cells + lowest
    return _index(lowest) << shift, _index(carried & -carried) << shift, cells & carried
