"""Keys, Philox and keep probabilities, as ``lbd_kernels.reference`` specifies them."""

import triton
import triton.language as tl


@triton.jit
def philox(key: tl.tensor, counter: tl.tensor) -> tl.tuple:
    """Return the words of tl.randint4x, with one wide multiplication where that uses two."""
    low, high = counter.to(tl.uint32), (counter.to(tl.int64) >> 32).to(tl.uint32)
    return philox_of(key, low, tl.zeros_like(low) if counter.dtype == tl.int32 else high)


@triton.jit
def philox_of(key: tl.tensor, w0: tl.tensor, w1: tl.tensor) -> tl.tuple:
    """The same, for a counter in two words."""
    key0, key1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    w2, w3 = tl.zeros_like(w0), tl.zeros_like(w0)
    for _ in tl.static_range(10):
        product0, product1 = w0.to(tl.uint64) * 0xD2511F53, w2.to(tl.uint64) * 0xCD9E8D57
        w0, w2 = (
            (product1 >> 32).to(tl.uint32) ^ w1 ^ key0,
            (product0 >> 32).to(tl.uint32) ^ w3 ^ key1,
        )
        w1, w3 = product1.to(tl.uint32), product0.to(tl.uint32)
        key0 = tl.add(key0, 0x9E3779B9, sanitize_overflow=False)
        key1 = tl.add(key1, 0xBB67AE85, sanitize_overflow=False)
    return w0, w1, w2, w3


@triton.jit
def unit_interval(bits: tl.tensor) -> tl.tensor:
    """Turn 16 bits into a uniform by placing them in the mantissa of 128.0, with no conversion."""
    return (bits | 0x43000000).to(tl.float32, bitcast=True) - (128.0 - 0.5 / 65536.0)


@triton.jit
def uniform(
    key: tl.tensor, counter: tl.tensor, lane: tl.tensor, SHARED: tl.constexpr = False
) -> tl.tensor:
    """The uniform at position 8 * counter + lane. The two broadcast against each other.

    SHARED says that it has several uses. Triton 3.6 may then think our Philox too dear to redo in
    the data's layout, and instead have each thread run it eight times.
    """
    w0, w1, w2, w3 = tl.randint4x(key, counter) if SHARED else philox(key, counter)
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return unit_interval(tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16))


@triton.jit
def load_key(key: tl.tensor, device_key: tl.tensor) -> tl.tensor:
    """Add the key from the host to the one on the device. One of the two is zero.

    So one compiled kernel serves both a CUDA graph and its warm-up.
    """
    return tl.load(device_key) + key


@triton.jit
def keep_prob(keep_logit: tl.tensor, boundaries: tl.tensor) -> tl.tensor:
    """The reference's result without float64, in which most GPUs are slow.

    A quick sigmoid leaves two levels to choose from, and a table has the logit at which one becomes
    the other.
    """
    root = tl.rsqrt(1.0 + tl.exp2(-1.44269504 * tl.maximum(keep_logit, -20.0)))
    guess = 65536.0 * root * root
    lower = tl.floor(tl.where(guess > 1.0, tl.minimum(guess, 65534.0), 1.0))
    level = tl.where(keep_logit >= tl.load(boundaries + lower.to(tl.int32)), lower + 1.0, lower)
    return tl.where(keep_logit != keep_logit, keep_logit, level * (1.0 / 65536.0))


@triton.jit
def load_keep(
    rates: tl.tensor, boundaries: tl.tensor, feature: tl.tensor, EACH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return keep and 1 / keep. `feature` must be in range even where the tile is not.

    Without `boundaries` the rate is frozen, and `rates` is its keep probability. Otherwise it
    points to one logit, or to one for EACH feature.
    """
    if boundaries is None:
        keep = tl.full((), 1.0, tl.float32) * rates
    else:
        keep = keep_prob(tl.load(rates + feature if EACH else rates), boundaries)
    return keep, tl.div_rn(1.0, keep)  # `/` is approximate on a GPU.
