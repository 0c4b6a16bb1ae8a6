"""A mask entry per element.

Memory is folded into rows of ``8 * groups`` elements, a whole number of periods of the logits.
Whatever the tensor's own width, a column then keeps one logit all the way down, and each group
of 8 takes exactly one Philox call. A program walks down ``ROWS`` rows of a ``[GROUPS, 8]`` tile.
``INDEX`` is int32 where positions fit in it.
"""

import triton
import triton.language as tl

from lbd_kernels._triton.formulas import (
    TABLE,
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
    groups: tl.tensor, GROUPS: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's band of rows, its groups [GROUPS, 1] and their lanes [1, 8]."""
    tiles = tl.cdiv(groups, GROUPS)
    program = tl.program_id(0).to(INDEX)
    group = program % tiles * GROUPS + tl.arange(0, GROUPS)[:, None]
    return program // tiles, group, tl.arange(0, 8)[None, :]


@triton.jit
def element_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    numel: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    groups: tl.tensor,
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    band, group, lane = _tile(groups, GROUPS, INDEX)
    keep, scale = load_keep(rates, (group * 8 + lane) // inner % features, RATES)
    seed = tl.load(key)
    for row in range(ROWS):
        counter = (band * ROWS + row) * groups + group
        position = counter * 8 + lane
        inside = (group < groups) & (position < numel)
        store_masked(x, y, antithetic, position, inside, uniform(seed, counter, lane), keep, scale)


@triton.jit
def element_backward_kernel(
    grad_y: tl.tensor,
    x: tl.tensor,
    gaps: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    rates: tl.tensor,
    key: tl.tensor,
    numel: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    groups: tl.tensor,
    examples: tl.tensor,
    example_stride: tl.tensor,
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,  # No group of 8 straddles two examples.
) -> None:
    """Write grad_x, and this program's sums to `partial`: [bands, 8 * groups], or [programs].

    Atomics would make the result depend on scheduling.
    """
    band, group, lane = _tile(groups, GROUPS, INDEX)
    keep, scale = load_keep(rates, (group * 8 + lane) // inner % features, RATES)
    seed = tl.load(key)
    sums = tl.zeros((GROUPS, 8), tl.float32)
    for row in range(ROWS):
        counter = (band * ROWS + row) * groups + group
        position = counter * 8 + lane
        inside = (group < groups) & (position < numel)
        u = uniform(seed, counter, lane)
        m = mask(u, keep, scale)
        g = store_input_gradient(grad_y, x, grad_x, position, inside, m)
        if gaps is None:
            sums += one_pass_gradient(m, g)
        else:
            first = counter * 8 if WHOLE_GROUPS else position
            gap = tl.load(gaps + first // example_stride % examples)
            sums += arm_gradient(u, keep, m, g, tl.where(inside, gap, 0.0))
    if RATES == TABLE:
        tl.store(partial + (band * groups + group) * 8 + lane, sums, mask=group < groups)
    else:
        tl.store(partial + tl.program_id(0), tl.sum(sums))
