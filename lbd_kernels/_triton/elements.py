"""A mask entry per element.

Memory is folded into rows of ``8 * groups`` elements, a whole number of periods of the logits and
the bias. Whatever the tensor's own width, a column then keeps one of each all the way down, and a
group of 8 takes exactly one Philox call. A program walks down ``ROWS`` rows of a ``[GROUPS, 8]``
tile. ``INDEX`` is int32 where positions fit in it.
"""

import triton
import triton.language as tl

from lbd_kernels._triton.formulas import (
    TABLE,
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
def _tile(
    groups: tl.tensor, GROUPS: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's band of rows, its groups [GROUPS, 1] and their lanes [1, 8]."""
    tiles = tl.cdiv(groups, GROUPS)
    program = tl.program_id(0).to(INDEX)
    group = program % tiles * GROUPS + tl.arange(0, GROUPS)[:, None]
    return program // tiles, group, tl.arange(0, 8)[None, :]


@triton.jit
def _example(
    counter: tl.tensor,
    lane: tl.tensor,
    examples: tl.tensor,
    example_stride: tl.tensor,
    WHOLE_GROUPS: tl.constexpr,  # No group of 8 straddles two examples.
) -> tl.tensor:
    return (counter * 8 if WHOLE_GROUPS else counter * 8 + lane) // example_stride % examples


@triton.jit
def element_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    flips: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    numel: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    groups: tl.tensor,
    examples: tl.tensor,
    example_stride: tl.tensor,
    biases: tl.tensor,
    bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,
) -> None:
    band, group, lane = _tile(groups, GROUPS, INDEX)
    column = group * 8 + lane
    keep, scale = load_keep(rates, column // inner % features, RATES)
    shift = None if bias is None else tl.load(bias + column // bias_stride % biases)
    seed = tl.load(key)
    for row in range(ROWS):
        counter = (band * ROWS + row) * groups + group
        position = counter * 8 + lane
        inside = (group < groups) & (position < numel)
        u = uniform(seed, counter, lane)
        other = mask(1.0 - u, keep, scale)
        if flips is not None:
            example = _example(counter, lane, examples, example_stride, WHOLE_GROUPS)
            u = flip(u, keep, position == tl.load(flips + example).to(INDEX))
        m = mask(u, keep, scale)
        store_masked(x, shift, residual, y, antithetic, position, inside, m, other, ACTIVATION)


@triton.jit
def element_backward_kernel(
    grad_y: tl.tensor,
    x: tl.tensor,
    gaps: tl.tensor,
    flips: tl.tensor,
    weights: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    bias_partial: tl.tensor,
    bias: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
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
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,
) -> None:
    """Write grad_x, and this program's sums to the partials: [bands, 8 * groups], or [programs]
    for one shared logit. Any of the three may be None.

    Atomics would make the result depend on scheduling.
    """
    band, group, lane = _tile(groups, GROUPS, INDEX)
    column = group * 8 + lane
    keep, scale = load_keep(rates, column // inner % features, RATES)
    shift = None if bias is None else tl.load(bias + column // bias_stride % biases)
    seed = tl.load(key)
    sums = tl.zeros((GROUPS, 8), tl.float32)
    bias_sums = tl.zeros((GROUPS, 8), tl.float32)
    for row in range(ROWS):
        counter = (band * ROWS + row) * groups + group
        position = counter * 8 + lane
        inside = (group < groups) & (position < numel)
        u = uniform(seed, counter, lane)
        m = mask(u, keep, scale)
        g, gradient = store_input_gradient(
            grad_y, x, shift, grad_x, position, inside, m, ACTIVATION
        )
        bias_sums += gradient
        if gaps is None:
            sums += logit_gradient(u, keep, m, g, None, ESTIMATOR)
        else:
            example = _example(counter, lane, examples, example_stride, WHOLE_GROUPS)
            gap = tl.where(inside, tl.load(gaps + example), 0.0)
            sums += logit_gradient(u, keep, m, g, gap, ESTIMATOR)
            if flips is not None:
                correction = flip_correction(u, keep, g, gap, tl.load(weights + example))
                sums += tl.where(position == tl.load(flips + example).to(INDEX), correction, 0.0)
    if bias_partial is not None:
        tl.store(bias_partial + band * groups * 8 + column, bias_sums, mask=group < groups)
    if partial is not None:
        if RATES == TABLE:
            tl.store(partial + band * groups * 8 + column, sums, mask=group < groups)
        else:
            tl.store(partial + tl.program_id(0), tl.sum(sums))
