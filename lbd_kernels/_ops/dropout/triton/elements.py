"""A mask entry per element.

Memory is folded into rows of ``8 * groups`` elements, a whole number of periods of the logits and
the bias. Whatever the tensor's own width, a column then keeps one of each all the way down, and a
group of 8 takes exactly one Philox call. A program walks down ``ROWS`` rows of a ``[GROUPS, 8]``
tile. ``INDEX`` is int32 where positions fit in it.

Triton makes wide accesses only under a mask that is the same for a whole group. So if the tensor is
``RAGGED``, ending within a group, its last band gets a second copy of the code, masked by element.
A group lies in at most ``SPAN`` examples: 1, 2 or 8.

The counter is worked out on each row. Carried round the loop, it can get a layout of its own, and
every mask then goes through shared memory.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.dropout.triton.formulas import (
    UNSPECIALISED,
    flip,
    flip_correction,
    logit_gradient,
    mask,
    store_grid_sum,
    store_input_gradient,
    store_masked,
)
from lbd_kernels._runtime.triton.noise import load_keep, load_key, uniform


@triton.jit
def _tile(
    groups: tl.tensor, GROUPS: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's band of rows, its groups [GROUPS, 1] and their lanes [1, 8]."""
    tiles = tl.cdiv(groups, GROUPS)
    program = tl.program_id(0).to(INDEX)
    group = program % tiles * GROUPS + tl.arange(0, GROUPS)[:, None]
    return program // tiles, group, tl.arange(0, 8)[None, :]


@triton.jit
def _takes(
    band: tl.tensor, numel: tl.tensor, groups: tl.tensor, ROWS: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """Whether a band of a ragged tensor runs this copy of the code."""
    return ((band + 1) * ROWS * groups * 8 > numel) == (TAIL == 1)


@triton.jit
def _inside(
    counter: tl.tensor, lane: tl.tensor, real: tl.tensor, numel: tl.tensor, TAIL: tl.constexpr
) -> tl.tensor:
    return real & (counter * 8 + lane < numel if TAIL else counter < numel // 8)


@triton.jit
def _locate(
    start: tl.tensor, lane: tl.tensor, examples: tl.tensor, stride: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the example of each group, or of each lane, and the offset within it."""
    position = start + lane if SPAN == 8 else start
    return position // stride % examples, position % stride


@triton.jit
def _step_down(
    example: tl.tensor,
    offset: tl.tensor,
    whole: tl.tensor,
    rest: tl.tensor,
    examples: tl.tensor,
    stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Move a row down, which is `whole` examples and `rest` elements, without a division."""
    offset += rest
    example += tl.where(offset >= stride, 1, 0) + whole
    example = tl.where(example >= examples, example - examples, example)
    return example, tl.where(offset >= stride, offset - stride, offset)


@triton.jit
def _for_lanes(
    values: tl.tensor,
    example: tl.tensor,
    offset: tl.tensor,
    lane: tl.tensor,
    examples: tl.tensor,
    stride: tl.tensor,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Give each lane its example's value."""
    value = tl.load(values + example)
    if SPAN == 2:
        following = tl.load(values + tl.where(example + 1 == examples, 0, example + 1))
        value = tl.where(lane < stride - offset, value, following)
    return value


@triton.jit(do_not_specialize=UNSPECIALISED)
def element_forward_kernel(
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
    numel: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    groups: tl.tensor,
    examples: tl.tensor,
    example_stride: tl.tensor,
    biases: tl.tensor,
    bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
    RAGGED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    band, group, lane = _tile(groups, GROUPS, INDEX)
    for TAIL in tl.static_range(2 if RAGGED else 1):
        if _takes(band, numel, groups, ROWS, TAIL) if RAGGED else True:
            column = group * 8 + lane
            keep, scale = load_keep(rates, boundaries, column // inner % features, EACH)
            shift = None if bias is None else tl.load(bias + column // bias_stride % biases)
            seed, first = load_key(key, device_key), band * ROWS * groups + group
            example, offset = _locate(first * 8, lane, examples, example_stride, SPAN)
            whole, rest = _locate(tl.cast(groups, INDEX) * 8, lane, examples, example_stride, 1)
            for row in range(ROWS):
                counter = first + row * tl.cast(groups, INDEX)
                position = counter * 8 + lane
                inside = _inside(counter, lane, group < groups, numel, TAIL)
                u = uniform(seed, counter, lane, SHARED=antithetic is not None or flips is not None)
                other = mask(1.0 - u, keep, scale)
                if flips is not None:
                    entry = _for_lanes(flips, example, offset, lane, examples, example_stride, SPAN)
                    u = flip(u, keep, position == entry.to(INDEX))
                m = mask(u, keep, scale)
                store_masked(
                    x, shift, residual, y, antithetic, position, inside, m, other, ACTIVATION
                )
                example, offset = _step_down(example, offset, whole, rest, examples, example_stride)


@triton.jit(do_not_specialize=UNSPECIALISED)
def element_backward_kernel(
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
    numel: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    groups: tl.tensor,
    examples: tl.tensor,
    example_stride: tl.tensor,
    biases: tl.tensor,
    bias_stride: tl.tensor,
    ESTIMATOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
    RAGGED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Write grad_x, and this program's sums to the partials, [bands, 8 * groups]. Any of the three
    may be None. The gradient of one shared logit goes to `total`, and `partial` is then a tally.

    Atomic sums would make the result depend on scheduling.
    """
    band, group, lane = _tile(groups, GROUPS, INDEX)
    own = tl.zeros((), tl.float32)
    for TAIL in tl.static_range(2 if RAGGED else 1):
        if _takes(band, numel, groups, ROWS, TAIL) if RAGGED else True:
            column = group * 8 + lane
            keep, scale = load_keep(rates, boundaries, column // inner % features, EACH)
            shift = None if bias is None else tl.load(bias + column // bias_stride % biases)
            seed, first = load_key(key, device_key), band * ROWS * groups + group
            example, offset = _locate(first * 8, lane, examples, example_stride, SPAN)
            whole, rest = _locate(tl.cast(groups, INDEX) * 8, lane, examples, example_stride, 1)
            sums = tl.zeros((GROUPS, 8), tl.float32)
            bias_sums = tl.zeros((GROUPS, 8), tl.float32)
            for row in range(ROWS):
                counter = first + row * tl.cast(groups, INDEX)
                position = counter * 8 + lane
                inside = _inside(counter, lane, group < groups, numel, TAIL)
                gap = None
                if gaps is not None:
                    gap = _for_lanes(gaps, example, offset, lane, examples, example_stride, SPAN)
                    gap = tl.where(inside, gap, 0.0)
                if flips is not None:
                    entry = _for_lanes(flips, example, offset, lane, examples, example_stride, SPAN)
                    w = _for_lanes(weights, example, offset, lane, examples, example_stride, SPAN)
                u = uniform(seed, counter, lane, SHARED=True)
                m = mask(u, keep, scale)
                g, gradient = store_input_gradient(
                    grad_y, x, shift, grad_x, position, inside, m, ACTIVATION
                )
                bias_sums += gradient
                sums += logit_gradient(u, keep, m, g, gap, ESTIMATOR)
                if flips is not None:
                    flipped = inside & (position == entry.to(INDEX))
                    sums += tl.where(flipped, flip_correction(u, keep, g, gap, w), 0.0)
                example, offset = _step_down(example, offset, whole, rest, examples, example_stride)
            share = band * groups * 8 + column
            if bias_partial is not None:
                tl.store(bias_partial + share, bias_sums, mask=group < groups)
            if total is not None:
                own = tl.sum(sums)
            elif partial is not None:
                tl.store(partial + share, sums, mask=group < groups)
    if total is not None:
        store_grid_sum(own, partial, total)
