"""The entries that the flip estimator inverts. ``dropout/composed.py`` specifies them."""

import triton
import triton.language as tl

from lbd_kernels._ops.dropout.form import PICK_FLOOR, PICK_LEVELS, PICK_WINDOW
from lbd_kernels._ops.dropout.triton.formulas import activate

_FLOOR, _LEVELS, _WINDOW = map(tl.constexpr, (PICK_FLOOR, PICK_LEVELS, PICK_WINDOW))


@triton.jit(do_not_specialize=["x", "bias", "draws", "entries", "weights"])
def pick_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    draws: tl.tensor,
    entries: tl.tensor,
    weights: tl.tensor,
    examples: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    biases: tl.tensor,
    bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ``ROWS`` examples, and a row of its tile is one's window."""
    example = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = example < examples
    start = tl.load(draws + 3 * example, mask=real, other=-1)
    weight = tl.load(draws + 3 * example + 2, mask=real, other=1).to(tl.float32)
    if CHANNELS:
        entry = tl.where(start < 0, -1, example * length + start)
    else:
        step = tl.arange(0, _WINDOW)[None, :]
        inside = (start[:, None] >= 0) & (step < length)
        place = (tl.maximum(start[:, None], 0) + step) % length
        position = (place // stride * examples + example[:, None]) * stride + place % stride
        value = tl.load(x + position, mask=inside, other=0.0).to(tl.float32)
        if bias is not None:
            value += tl.load(bias + position // bias_stride % biases, mask=inside, other=0.0)
        value, _ = activate(value, ACTIVATION)
        window = tl.sum(tl.where(step < length, 1.0, 0.0))
        size = tl.abs(value)
        size += tl.where(size > 0.0, _FLOOR * tl.sum(size, 1, keep_dims=True) / window, 0.0)
        total = tl.sum(size, 1)
        level = tl.load(draws + 3 * example + 1, mask=real, other=0).to(tl.float32) / _LEVELS
        # The last live entry that starts at or before the target.
        reached = (size > 0.0) & (tl.cumsum(size, 1) - size <= (total * level)[:, None])
        chosen = step == tl.max(tl.where(reached, step, -1), 1)[:, None]
        own = tl.sum(tl.where(chosen, size, 0.0), 1)
        live = (own > 0.0) & (total < float("inf"))
        entry = tl.where(live, tl.sum(tl.where(chosen, position, 0), 1), -1)
        weight *= tl.where(live, total / window / tl.where(live, own, 1.0), 1.0)
    tl.store(entries + example, entry, mask=real)
    tl.store(weights + example, weight, mask=real)
