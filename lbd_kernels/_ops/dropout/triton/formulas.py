"""Formulas for a tile of mask entries. ``reference/bernoulli.py`` specifies them."""

import triton
import triton.language as tl

from lbd_kernels._ops.dropout.form import ACTIVATIONS, ESTIMATORS

# The arguments that change between launches of one compiled kernel, apart from the swept tensors.
UNSPECIALISED = ["key", "device_key", "rates", "bias", "gaps", "flips", "weights", "total"]

ONE_PASS, ARM, DISARM, FLIP = map(tl.constexpr, ESTIMATORS.values())
IDENTITY, RELU, GELU = map(tl.constexpr, ACTIVATIONS.values())


@triton.jit
def store_grid_sum(value: tl.tensor, tally: tl.tensor, total: tl.tensor) -> None:
    """The last program to arrive adds up all of their values, in their order, to save a launch.

    tally[0] counts arrivals, and is 0 before and after. The values follow it.
    """
    tl.store(tally + 1 + tl.program_id(0), value)
    tl.debug_barrier()
    programs = tl.num_programs(0)
    if tl.atomic_add(tally, 1.0, sem="acq_rel") == (programs - 1).to(tl.float32):
        sums, first = tl.zeros((512,), tl.float32), tl.zeros((), tl.int32)
        while first < programs:
            at = first + tl.arange(0, 512)
            sums += tl.load(tally + 1 + at, mask=at < programs, other=0.0, volatile=True)
            first += 512
        tl.store(total, tl.sum(sums))
        tl.store(tally, 0.0)


@triton.jit
def mask(u: tl.tensor, keep: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(u >= keep, 0.0, scale)  # This way round, a NaN rate shows.


@triton.jit
def flip(u: tl.tensor, keep: tl.tensor, flipped: tl.tensor) -> tl.tensor:
    """Return uniforms whose mask is inverted where `flipped`. keep is never 0 or 1."""
    return tl.where(flipped, tl.where(u < keep, 1.0, 0.0), u)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the value and the slope, as csrc/common/activations.h does."""
    if ACTIVATION == GELU:
        t = 1.0 + 0.2316419 * tl.abs(x)
        t = tl.rsqrt(t * t)  # A division would spend more instructions on its range.
        density = 0.398942280 * tl.exp2(-0.721347520 * x * x)
        series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
        cdf = tl.where(x < 0.0, tail, 1.0 - tail)
        value, slope = x * cdf, cdf + x * density
    elif ACTIVATION == RELU:
        value, slope = tl.where(x < 0.0, 0.0, x), tl.where(x <= 0.0, 0.0, 1.0)
    else:
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope


@triton.jit
def store_masked(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    m: tl.tensor,
    antithetic_m: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Read a tile of x once, and write it under each mask whose output is not None."""
    value = tl.load(x + offset, mask=inside).to(tl.float32)
    if bias is not None:
        value += bias
    value, _ = activate(value, ACTIVATION)
    first, second = value * m, value * antithetic_m
    if residual is not None:
        rest = tl.load(residual + offset, mask=inside).to(tl.float32)
        first, second = first + rest, second + rest
    if y is not None:
        tl.store(y + offset, first, mask=inside)
    if antithetic is not None:
        tl.store(antithetic + offset, second, mask=inside)


@triton.jit
def store_input_gradient(
    grad_y: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad_x: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    m: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile of g and one of grad_x, both 0 outside. Write grad_x, unless it is None."""
    upstream = tl.load(grad_y + offset, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(x + offset, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        value += bias
    value, slope = activate(value, ACTIVATION)
    gradient = upstream * m
    gradient = tl.where(slope == 0.0, 0.0, gradient) if ACTIVATION == RELU else gradient * slope
    if grad_x is not None:
        tl.store(grad_x + offset, gradient, mask=inside)
    return upstream * value, gradient


@triton.jit
def logit_gradient(
    u: tl.tensor,
    keep: tl.tensor,
    m: tl.tensor,
    g: tl.tensor,
    gap: tl.tensor,
    ESTIMATOR: tl.constexpr,
) -> tl.tensor:
    """`gap` is None without a second pass."""
    drop = 1.0 - keep
    if ESTIMATOR == ONE_PASS:
        term = (0.5 - 0.5 * m) * g
    elif ESTIMATOR == FLIP:
        term = (drop - drop * m) * g
    elif gap is None:
        term = -drop * m * g
    elif ESTIMATOR == ARM:
        term = gap * (u - 0.5) - drop * m * g
    else:
        step = 0.5 * tl.maximum(keep, drop)
        term = gap * (tl.where(u > drop, step, 0.0) - tl.where(u < keep, step, 0.0)) - drop * m * g
    return term


@triton.jit
def flip_correction(
    u: tl.tensor, keep: tl.tensor, g: tl.tensor, gap: tl.tensor, weight: tl.tensor
) -> tl.tensor:
    return weight * (1.0 - keep) * (tl.where(u < keep, -keep, keep) * gap - g)
