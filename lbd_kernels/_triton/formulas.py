"""Noise and formulas for a tile of mask entries. ``reference/bernoulli.py`` specifies them."""

import triton
import triton.language as tl

# Where a kernel finds the keep probabilities.
GIVEN = tl.constexpr(0)  # `rates` is the one keep probability, as a float.
ONE_LOGIT = tl.constexpr(1)  # `rates` points to the one logit.
TABLE = tl.constexpr(2)  # `rates` points to a keep probability per feature.


@triton.jit
def unit_interval(shifted: tl.tensor) -> tl.tensor:
    """The uniform of bits 7 to 22. As the mantissa of a float in [1, 2) they need no conversion."""
    return ((shifted & 0x7FFF80) | 0x3F800000).to(tl.float32, bitcast=True) - (1.0 - 0.5 / 65536.0)


@triton.jit
def uniform(key: tl.tensor, counter: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The uniform at position 8 * counter + lane. The two broadcast against each other."""
    w0, w1, w2, w3 = tl.randint4x(key, counter)
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return unit_interval(tl.where(lane % 2 == 0, word << 7, word >> 9))


@triton.jit
def keep_prob(keep_logit: tl.tensor) -> tl.tensor:
    level = tl.floor(65536.0 / (1.0 + tl.exp(-keep_logit.to(tl.float64))) + 0.5)
    level = tl.where(level < 1.0, 1.0, tl.where(level > 65535.0, 65535.0, level))  # NaN stays.
    return level.to(tl.float32) * (1.0 / 65536.0)


@triton.jit
def keep_prob_kernel(
    keep_logit: tl.tensor, keep: tl.tensor, features: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Fill a TABLE. Most GPUs are too slow in float64 for every tile to do this again."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keep + i, keep_prob(tl.load(keep_logit + i, mask=i < features)), mask=i < features)


@triton.jit
def load_keep(
    rates: tl.tensor, feature: tl.tensor, RATES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return keep and 1 / keep. `feature` must be in range even where the tile is not."""
    if RATES == TABLE:
        keep = tl.load(rates + feature)
    elif RATES == ONE_LOGIT:
        keep = keep_prob(tl.load(rates))
    else:
        keep = tl.full((), 1.0, tl.float32) * rates
    return keep, tl.div_rn(1.0, keep)  # `/` is approximate on a GPU.


@triton.jit
def mask(u: tl.tensor, keep: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(u >= keep, 0.0, scale)  # This way round, a NaN rate shows.


@triton.jit
def store_masked(
    x: tl.tensor,
    y: tl.tensor,
    antithetic: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    u: tl.tensor,
    keep: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Read a tile of x once, and write it under each mask whose output is not None."""
    value = tl.load(x + offset, mask=inside).to(tl.float32)
    if y is not None:
        tl.store(y + offset, value * mask(u, keep, scale), mask=inside)
    if antithetic is not None:
        tl.store(antithetic + offset, value * mask(1.0 - u, keep, scale), mask=inside)


@triton.jit
def store_input_gradient(
    grad_y: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    m: tl.tensor,
) -> tl.tensor:
    """Write a tile of grad_x unless it is None, and return grad_y * x, which is 0 outside."""
    upstream = tl.load(grad_y + offset, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(x + offset, mask=inside, other=0.0).to(tl.float32)
    if grad_x is not None:
        tl.store(grad_x + offset, upstream * m, mask=inside)
    return upstream * value


@triton.jit
def arm_gradient(
    u: tl.tensor, keep: tl.tensor, m: tl.tensor, g: tl.tensor, gap: tl.tensor
) -> tl.tensor:
    return gap * (u - 0.5) - (1.0 - keep) * m * g


@triton.jit
def one_pass_gradient(m: tl.tensor, g: tl.tensor) -> tl.tensor:
    return (0.5 - 0.5 * m) * g
