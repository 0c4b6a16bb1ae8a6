"""How both GPU backends cut up a sweep with element masks."""

import math
from typing import NamedTuple

from lbd_kernels._ops.dropout.form import Form
from lbd_kernels._runtime.tiling import GROUP, TILE, cdiv, power_of_two, steps_for

# With this many steps, the float32 sums of the columns take a quarter of a 16-bit tensor's memory.
_STEPS_WITH_COLUMN_SUMS = 8


class Fold(NamedTuple):
    """Memory as bands of ``steps`` rows, each a whole number of periods of the logits and bias."""

    groups: int  # In a row.
    steps: int
    bands: int


def fold_of(form: Form, sums_columns: bool = False) -> Fold:
    layout = form.layout
    logits = layout.features * layout.inner if layout.features > 1 else 1
    period = math.lcm(logits, math.prod(form.bias_axis), GROUP)
    width = period * max(min(4 * TILE // period, cdiv(layout.numel, period)), 1)
    rows = cdiv(layout.numel, width)
    steps = steps_for(rows, rows * cdiv(width, TILE))
    if sums_columns:
        steps = max(steps, min(power_of_two(rows), _STEPS_WITH_COLUMN_SUMS))
    return Fold(width // GROUP, steps, cdiv(rows, steps))
