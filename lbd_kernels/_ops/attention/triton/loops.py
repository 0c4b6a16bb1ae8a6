"""Attention's three loops: forward, the queries' gradient, and the keys' and values' gradients.

A program holds ``ROWS`` rows of one head, and walks the other side: ``COLUMNS[0]`` at a time in
clean cells, and ``COLUMNS[1]`` in dirty ones, where the mask needs registers too. No two programs
add to one value, so results do not depend on scheduling.

``strides`` has those of the query, key, value, mask and survey, and then of the kernel's own
tensors. For each query, ``softmax`` has the base-2 logarithm of its weights' sum. With an additive
mask, that is relative to the query's largest score, which follows. One number would not do, because
that score may be the lowest float.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.attention.triton import cells, parts
from lbd_kernels._ops.attention.triton.bits import SIZES, drop, padded, words_of_head
from lbd_kernels._runtime.triton.noise import load_keep

_UNSPECIALISED = ["rate", *SIZES]
_MASK_UNIT, _LOG2_E = tl.constexpr(cells.MASK_UNIT), tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _inputs(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    strides: tl.tuple,
    example: tl.tensor,
    head: tl.tensor,
    group: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    return (
        parts.head_of(query, strides[0], example, head, UNIT),
        parts.head_of(key, strides[1], example, head // group, UNIT),
        parts.head_of(value, strides[2], example, head // group, UNIT),
    )


@triton.jit
def _masked(
    products: tl.tensor,
    mask: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Return a dirty tile's products with -inf where they are hidden, or its ADDITIVE scores.

    RAGGED says that keys past the last would do harm.
    """
    if mask is not None:
        at, inside = cells.mask_tile(mask, query, key, queries, keys)
        given = tl.load(at, mask=inside, other=0)
        if ADDITIVE:
            products = products * scale + given.to(tl.float32)
        else:
            products = tl.where(given != 0, products, -float("inf"))
    if CAUSAL:
        last = tl.minimum(query, keys - 1) if RAGGED else query
        products = tl.where(key <= last, products, -float("inf"))
    elif RAGGED:
        products = tl.where(key < keys, products, -float("inf"))
    return products


@triton.jit
def _weights(
    x: tl.tensor, top: tl.tensor, total: tl.tensor, scale: tl.tensor, SCORES: tl.constexpr
) -> tl.tensor:
    """Redo the softmax of products, or of SCORES. `top` is None without an additive mask."""
    if SCORES:
        return tl.exp2((x - top) * _LOG2_E - total)
    elif top is None:
        return tl.exp2(x * (scale * _LOG2_E) - total)
    else:
        return tl.exp2(x * (scale * _LOG2_E) - (top * _LOG2_E + total))


@triton.jit
def _pairs(index: tl.tensor) -> tl.tensor:
    return index[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    survey: tl.tensor,
    softmax: tl.tensor,
    bits: tl.tensor,
    output: tl.tensor,
    rate: tl.tensor,
    boundaries: tl.tensor,
    strides: tl.tuple,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    query_shift: tl.int32,
    key_shift: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    STREAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # With a causal mask the last rows take longest, so they start first.
    start, index = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, first_head + tl.program_id(1)
    example, head, row = index // heads, index % heads, start + tl.arange(0, ROWS)
    own_q, own_k, own_v = _inputs(query, key, value, strides, example, head, group, UNIT)
    own_mask, record = None, None
    if mask is not None:
        own_mask = parts.head_of(mask, strides[3], example, head, _MASK_UNIT)
        record = parts.head_of(survey, strides[4], example, head, 1)[0]
    words = words_of_head(bits, tl.program_id(1), queries, keys, 0)
    q = parts.load(own_q, start, queries, ROWS, WIDTH, PARTS)
    found = cells.cells_for_queries(
        record, start, queries, keys, query_shift, key_shift, ROWS, COLUMNS[0], CAUSAL
    )

    top = tl.full((ROWS,), _LOWEST if ADDITIVE else -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = parts.zeros(ROWS, VALUE_PARTS)
    for DIRTY in tl.static_range(2):
        left = found[DIRTY]
        while left != 0:
            begin, stop, left = cells.next_run(left, key_shift)
            begin, stop = begin // COLUMNS[DIRTY] * COLUMNS[DIRTY], tl.minimum(stop, found[2])
            for first in parts.steps(begin, stop, COLUMNS[DIRTY]):
                k = parts.load(own_k, first, keys if DIRTY else None, COLUMNS[DIRTY], WIDTH, PARTS)
                if STREAM:
                    sides = (own_q, start, queries), (own_k, first, keys)
                    products = parts.streamed_products(*sides, ROWS, COLUMNS[DIRTY], WIDTH)
                else:
                    products = parts.inner_products(q, k)
                if DIRTY:
                    column = first + tl.arange(0, COLUMNS[DIRTY])[None, :]
                    place = row[:, None], column, queries, keys
                    products = _masked(products, own_mask, *place, scale, CAUSAL, ADDITIVE, True)
                if DIRTY * ADDITIVE:
                    higher = tl.maximum(top, tl.max(products, 1))
                    weights = tl.exp2((products - higher[:, None]) * _LOG2_E)
                else:
                    higher = tl.maximum(top, tl.max(products, 1) * scale)
                    weights = tl.exp2(products * (scale * _LOG2_E) - higher[:, None] * _LOG2_E)
                shrink = tl.exp2((top - higher) * _LOG2_E)
                top, total = higher, total * shrink + tl.sum(weights, 1)
                weights = drop(weights, words, row, queries, first, ASSEMBLY)
                v = parts.load(
                    own_v, first, keys if DIRTY else None, COLUMNS[DIRTY], VALUE_WIDTH, VALUE_PARTS
                )
                sums = parts.scaled(sums, shrink[:, None])
                sums = parts.add_product(sums, parts.narrow(weights, query.dtype.element_ty), v)

    blind = (total == 0.0) | (row >= queries)  # The row sees no key, or is past the last query.
    top, total = tl.where(blind, 0.0, top), tl.where(blind, 1.0, total)
    softmax += index.to(tl.int64) * (1 + ADDITIVE) * padded(queries) + row
    if ADDITIVE:
        tl.store(softmax + padded(queries), top)
    logarithm = tl.log2(total) if ADDITIVE else tl.log2(total) + top * _LOG2_E
    tl.store(softmax, tl.where(blind, float("inf"), logarithm))
    factor = 1.0 / (load_keep(rate, boundaries, 0, False)[0] * total[:, None])
    own = parts.head_of(output, strides[5], example, head, UNIT)
    parts.store(own, start, queries, sums, factor, VALUE_WIDTH)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def queries_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    survey: tl.tensor,
    softmax: tl.tensor,
    bits: tl.tensor,
    grad_output: tl.tensor,
    centres: tl.tensor,
    output: tl.tensor,
    grad_query: tl.tensor,
    grad_mask: tl.tensor,
    grad_rate: tl.tensor,
    rate: tl.tensor,
    boundaries: tl.tensor,
    strides: tl.tuple,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    query_shift: tl.int32,
    key_shift: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    STREAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It also writes the mask's gradient and its share of the rate's, unless those are None.

    A query's *centre* is its weights' mean slope, which the keys' kernel needs too. `centres` gets
    it beside the query's logarithm, so that one load fetches both.
    """
    start, index = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, first_head + tl.program_id(1)
    example, head, row = index // heads, index % heads, start + tl.arange(0, ROWS)
    own_q, own_k, own_v = _inputs(query, key, value, strides, example, head, group, UNIT)
    own_mask, record = None, None
    if mask is not None:
        own_mask = parts.head_of(mask, strides[3], example, head, _MASK_UNIT)
        record = parts.head_of(survey, strides[4], example, head, 1)[0]
    words = words_of_head(bits, tl.program_id(1), queries, keys, 0)
    q = parts.load(own_q, start, queries, ROWS, WIDTH, PARTS)
    own_upstream = parts.head_of(grad_output, strides[5], example, head, UNIT)
    upstream = parts.load(own_upstream, start, queries, ROWS, VALUE_WIDTH, VALUE_PARTS)
    own = parts.head_of(output, strides[6], example, head, UNIT)
    out = parts.load(own, start, queries, ROWS, VALUE_WIDTH, VALUE_PARTS)
    keep = load_keep(rate, boundaries, 0, False)[0]
    inverse = 1.0 / keep
    centre = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(VALUE_PARTS)):
        centre += tl.sum(upstream[i].to(tl.float32) * out[i].to(tl.float32), 1) * keep
    first_row = index.to(tl.int64) * padded(queries)
    softmax += first_row * (1 + ADDITIVE) + row
    total, top = tl.load(softmax, mask=row < queries, other=float("inf")), None
    if ADDITIVE:
        top = tl.load(softmax + padded(queries), mask=row < queries, other=0.0)[:, None]
    tl.store(centres + first_row * 2 + _pairs(row), tl.join(total, centre))
    found = cells.cells_for_queries(
        record, start, queries, keys, query_shift, key_shift, ROWS, COLUMNS[0], CAUSAL
    )

    DTYPE: tl.constexpr = query.dtype.element_ty
    sums, undropped = parts.zeros(ROWS, PARTS), tl.zeros((ROWS,), tl.float32)
    excess = tl.zeros((ROWS, 16), tl.float32)
    for DIRTY in tl.static_range(0 if grad_mask is None else 1, 2):
        left = found[DIRTY] if grad_mask is None else found[0] | found[1]
        ones = parts.narrow(tl.full((COLUMNS[DIRTY], 16), 1.0, tl.float32), DTYPE)
        while left != 0:
            begin, stop, left = cells.next_run(left, key_shift)
            begin, stop = begin // COLUMNS[DIRTY] * COLUMNS[DIRTY], tl.minimum(stop, found[2])
            for first in parts.steps(begin, stop, COLUMNS[DIRTY]):
                k = parts.load(own_k, first, keys if DIRTY else None, COLUMNS[DIRTY], WIDTH, PARTS)
                if STREAM:
                    sides = (own_q, start, queries), (own_k, first, keys)
                    products = parts.streamed_products(*sides, ROWS, COLUMNS[DIRTY], WIDTH)
                else:
                    products = parts.inner_products(q, k)
                column = first + tl.arange(0, COLUMNS[DIRTY])[None, :]
                place = row[:, None], column, queries, keys
                if DIRTY:
                    products = _masked(products, own_mask, *place, scale, CAUSAL, ADDITIVE, True)
                weights = _weights(products, top, total[:, None], scale, DIRTY * ADDITIVE)
                v = parts.load(
                    own_v, first, keys if DIRTY else None, COLUMNS[DIRTY], VALUE_WIDTH, VALUE_PARTS
                )
                if STREAM:
                    sides = (own_upstream, start, queries), (own_v, first, keys)
                    slopes = parts.streamed_products(*sides, ROWS, COLUMNS[DIRTY], VALUE_WIDTH)
                else:
                    slopes = parts.inner_products(upstream, v)
                if grad_rate is not None:
                    undropped += tl.sum(weights * slopes, 1)
                slopes = drop(slopes, words, row, queries, first, ASSEMBLY)
                slopes = weights * (slopes - centre[:, None])
                if grad_mask is not None:
                    own_grad = parts.head_of(grad_mask, strides[8], example, head, _MASK_UNIT)
                    at, inside = cells.mask_tile(own_grad, *place)
                    tl.store(at, parts.narrow(slopes * inverse, at.dtype.element_ty), mask=inside)
                rounded = parts.narrow(slopes, DTYPE)
                sums = parts.add_product(sums, rounded, k)
                if tl.float32 != DTYPE:
                    excess = parts.dot(rounded, ones, excess)

    if tl.float32 != DTYPE:
        # A query's slopes should add up to zero. Rounded they do not, and any offset that the keys
        # share would multiply the excess. So take a key of its own as the origin.
        anchor = cells.load_anchors(record, row, queries)
        origin = parts.gather(own_k, anchor, WIDTH, PARTS)
        excess, corrected = tl.max(excess, 1, keep_dims=True), ()
        for i in tl.static_range(len(PARTS)):
            corrected += (sums[i] - excess * origin[i].to(tl.float32),)
        sums = corrected
    own = parts.head_of(grad_query, strides[7], example, head, UNIT)
    parts.store(own, start, queries, sums, scale * inverse, WIDTH)
    if grad_rate is not None:
        share = tl.sum(undropped - centre * inverse) / 2
        tl.store(grad_rate + index.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), share)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def keys_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    survey: tl.tensor,
    softmax: tl.tensor,
    bits: tl.tensor,
    grad_output: tl.tensor,
    centres: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    rate: tl.tensor,
    boundaries: tl.tensor,
    strides: tl.tuple,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    query_shift: tl.int32,
    key_shift: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    STREAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """Its rows are keys, so its tiles are the transposes of the other kernels'.

    Wide heads have no registers for both gradients, and take the values' in a first pass.
    """
    start, index = tl.program_id(0) * ROWS, first_head + tl.program_id(1)
    example, head, row = index // heads, index % heads, start + tl.arange(0, ROWS)
    own_q, own_k, own_v = _inputs(query, key, value, strides, example, head, group, UNIT)
    own_mask, record = None, None
    if mask is not None:
        own_mask = parts.head_of(mask, strides[3], example, head, _MASK_UNIT)
        record = parts.head_of(survey, strides[4], example, head, 1)[0]
    words = words_of_head(bits, tl.program_id(1), queries, keys, 1)
    own_upstream = parts.head_of(grad_output, strides[5], example, head, UNIT)
    k = parts.load(own_k, start, keys, ROWS, WIDTH, PARTS)
    v = parts.load(own_v, start, keys, ROWS, VALUE_WIDTH, VALUE_PARTS)
    first_row = index.to(tl.int64) * padded(queries)
    softmax, centres = softmax + first_row * (1 + ADDITIVE), centres + first_row * 2
    found = cells.cells_for_keys(record, start, queries, keys, query_shift, key_shift, ROWS, CAUSAL)

    DTYPE: tl.constexpr = query.dtype.element_ty
    for PASS in tl.static_range(PASSES):
        by_key, by_value = parts.zeros(ROWS, PARTS), parts.zeros(ROWS, VALUE_PARTS)
        for DIRTY in tl.static_range(2):
            left = found[DIRTY]
            while left != 0:
                begin, stop, left = cells.next_run(left, query_shift)
                begin = tl.maximum(begin, start) if CAUSAL else begin
                begin, stop = begin // COLUMNS[DIRTY] * COLUMNS[DIRTY], tl.minimum(stop, queries)
                for first in parts.steps(begin, stop, COLUMNS[DIRTY]):
                    column = first + tl.arange(0, COLUMNS[DIRTY])
                    q = parts.load(
                        own_q, first, queries if DIRTY else None, COLUMNS[DIRTY], WIDTH, PARTS
                    )
                    if STREAM:
                        sides = (own_k, start, keys), (own_q, first, queries)
                        products = parts.streamed_products(*sides, ROWS, COLUMNS[DIRTY], WIDTH)
                    else:
                        products = parts.inner_products(k, q)
                    total, centre = tl.split(tl.load(centres + _pairs(column)))
                    top = tl.load(softmax + padded(queries) + column)[None, :] if ADDITIVE else None
                    if DIRTY:
                        place = column[None, :], row[:, None], queries, keys
                        products = _masked(
                            products, own_mask, *place, scale, CAUSAL, ADDITIVE, False
                        )
                    weights = _weights(products, top, total[None, :], scale, DIRTY * ADDITIVE)
                    upstream = parts.load(
                        own_upstream,
                        first,
                        queries if DIRTY else None,
                        COLUMNS[DIRTY],
                        VALUE_WIDTH,
                        VALUE_PARTS,
                    )
                    dropped = drop(weights, words, row, keys, first, ASSEMBLY)
                    if PASS == 0:
                        by_value = parts.add_product(
                            by_value, parts.narrow(dropped, DTYPE), upstream
                        )
                    if PASS == PASSES - 1:
                        if STREAM:
                            sides = (own_v, start, keys), (own_upstream, first, queries)
                            slopes = parts.streamed_products(
                                *sides, ROWS, COLUMNS[DIRTY], VALUE_WIDTH
                            )
                        else:
                            slopes = parts.inner_products(v, upstream)
                        slopes = dropped * slopes - weights * centre[None, :]
                        by_key = parts.add_product(by_key, parts.narrow(slopes, DTYPE), q)

        inverse = 1.0 / load_keep(rate, boundaries, 0, False)[0]
        if PASS == 0:
            own = parts.head_of(grad_value, strides[7], example, head, UNIT)
            parts.store(own, start, keys, by_value, inverse, VALUE_WIDTH)
        if PASS == PASSES - 1:
            own = parts.head_of(grad_key, strides[6], example, head, UNIT)
            parts.store(own, start, keys, by_key, scale * inverse, WIDTH)
