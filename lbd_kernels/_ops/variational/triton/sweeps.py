"""Local reparameterisation and the KL. ``reference/variational.py`` specifies them.

The polynomials are those of ``csrc/common/elementary.h``. The library's sine and cosine would
bring in a range reduction that costs more than the rest of the kernel.

Triton makes wide accesses under the mask ``offset < numel`` only if ``numel`` is a multiple of 16.
So where a tensor may be ragged, every program but its last runs a copy of the code without one.
"""

import triton
import triton.language as tl

from lbd_kernels._runtime.triton.noise import load_key, philox, unit_interval

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _normal(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Box-Muller on a word's two uniforms: even lanes take the cosine, and odd ones the sine."""
    radius = tl.sqrt(-2.0 * tl.log(unit_interval(word & 0xFFFF)))
    half_turns = 1.0 - 2.0 * unit_interval(word >> 16)
    t = tl.abs(half_turns) - 0.5
    s = t * t
    sin = 3.14159274 + s * (-5.16770983 + s * (2.55006981 + s * (-0.598242104 + s * 0.0775603876)))
    cos = 0.99999994 + s * (-4.93479061 + s * (4.05836916 + s * (-1.33161199 + s * 0.219169602)))
    odd = tl.where(half_turns < 0.0, -radius, radius) * cos
    return tl.where(lane % 2 == 0, radius * t * sin, odd)


@triton.jit
def _sample(
    x: tl.tensor,
    variance: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    counter: tl.tensor,
    numel: tl.tensor,
    BACKWARD: tl.constexpr,
) -> None:
    lane = tl.arange(0, 8)[None, :]
    offset = counter * 8 + lane
    inside = None if numel is None else offset < numel
    value = tl.load(x + offset, mask=inside).to(tl.float32)
    v = tl.load(variance + offset, mask=inside).to(tl.float32)

    w0, w1, w2, w3 = philox(key, counter)
    low = tl.where(lane < 2, _normal(w0, lane), _normal(w1, lane))
    high = tl.where(lane < 6, _normal(w2, lane), _normal(w3, lane))
    eps = tl.where(lane < 4, low, high)

    # A GPU's quick roots read a subnormal as zero, so 1 / sqrt would be infinite there.
    small = v < _SMALLEST_NORMAL
    scaled = tl.where(v <= 0.0, 1.0, v * tl.where(small, 2.0**24, 1.0))
    if BACKWARD:
        gradient = value * eps * tl.rsqrt(scaled) * tl.where(small, 2.0**11, 0.5)
        result = tl.where(v <= 0.0, 0.0, gradient)
    else:
        deviation = tl.sqrt(scaled) * tl.where(small, 2.0**-12, 1.0)
        result = value + eps * tl.where(v <= 0.0, 0.0, deviation)
    tl.store(out + offset, result, mask=inside)


@triton.jit(do_not_specialize=["key", "device_key"])
def sample_kernel(
    x: tl.tensor,
    variance: tl.tensor,
    out: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    numel: tl.tensor,
    BACKWARD: tl.constexpr,
    GROUPS: tl.constexpr,
    RAGGED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """From the mean to the sample, or BACKWARD from the sample's gradient to the variance's."""
    counter = tl.program_id(0).to(INDEX) * GROUPS + tl.arange(0, GROUPS)[:, None]
    seed = load_key(key, device_key)
    if tl.program_id(0) < tl.num_programs(0) - 1 if RAGGED else False:
        _sample(x, variance, out, seed, counter, None, BACKWARD)
    else:
        _sample(x, variance, out, seed, counter, numel, BACKWARD)


@triton.jit
def _log1p_unit(x: tl.tensor) -> tl.tensor:
    high = 0.177452385 + x * (-0.107681662 + x * (0.0440895967 + x * -0.0085391989))
    return x * (
        0.999999821 + x * (-0.499974042 + x * (0.332754791 + x * (-0.244954616 + x * high)))
    )


@triton.jit
def _kl(
    weight: tl.tensor,
    log_sigma2: tl.tensor,
    grad_weight: tl.tensor,
    grad_log_sigma2: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    k1: tl.tensor,
    k2: tl.tensor,
    k3: tl.tensor,
) -> tl.tensor:
    other: tl.constexpr = None if inside is None else 0.0  # A weight of zero has no KL.
    w = tl.load(weight + offset, mask=inside, other=other).to(tl.float32)
    zero = tl.abs(w) < _SMALLEST_NORMAL
    w = tl.where(zero, 1.0, w)
    t = tl.where(zero, -1e30, 2.0 * tl.log(tl.abs(w)))
    t -= tl.load(log_sigma2 + offset, mask=inside, other=other)
    a = k3 * t - k2

    exp_t, exp_a = tl.exp(-tl.abs(t)), tl.exp(-tl.abs(a))
    upper_a = 1.0 / (1.0 + exp_a)
    lower_a = upper_a * exp_a
    softplus = tl.where(t < 0.0, 0.0, t) + _log1p_unit(exp_t)
    kl = k1 * tl.where(a < 0.0, lower_a, upper_a) + 0.5 * softplus
    if grad_weight is not None:
        slope = k1 * k3 * upper_a * lower_a + 0.5 * tl.where(t < 0.0, exp_t, 1.0) / (1.0 + exp_t)
        tl.store(grad_weight + offset, 2.0 * slope / w, mask=inside)
        tl.store(grad_log_sigma2 + offset, -slope, mask=inside)
    return kl


@triton.jit(do_not_specialize=["offset"])
def kl_kernel(
    weights: tl.tuple,
    log_sigma2s: tl.tuple,
    grad_weights: tl.tuple,
    grad_log_sigma2s: tl.tuple,
    partial: tl.tensor,
    k1: tl.tensor,
    k2: tl.tensor,
    k3: tl.tensor,
    offset: tl.tensor,
    sizes: tl.tuple,
    firsts: tl.tuple,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write this program's share of the KL, and the gradients unless they are None.

    Each tensor has a run of programs, from its place in `firsts`. The addresses travel as
    arguments, so nothing is copied to the device.
    """
    program = tl.program_id(0)
    w, s, numel, first = weights[0], log_sigma2s[0], tl.cast(sizes[0], INDEX), program * 0
    by_w = None if grad_weights is None else grad_weights[0]
    by_s = None if grad_weights is None else grad_log_sigma2s[0]
    for i in tl.static_range(1, len(weights)):
        if program >= firsts[i]:
            w, s = weights[i], log_sigma2s[i]
            numel, first = tl.cast(sizes[i], INDEX), tl.cast(firsts[i], tl.int32)
            if grad_weights is not None:
                by_w, by_s = grad_weights[i], grad_log_sigma2s[i]
    start = (program - first).to(INDEX) * (STEPS * BLOCK)
    kl = tl.zeros((BLOCK,), tl.float32)
    if start + STEPS * BLOCK <= numel:
        for step in range(STEPS):
            kl += _kl(
                w, s, by_w, by_s, start + step * BLOCK + tl.arange(0, BLOCK), None, k1, k2, k3
            )
    else:
        for step in range(STEPS):
            at = start + step * BLOCK + tl.arange(0, BLOCK)
            kl += _kl(w, s, by_w, by_s, at, at < numel, k1, k2, k3)
    tl.store(partial + offset + program, tl.sum(kl))
