"""How often the tuner updates, so that its work is a small share of training's."""

import math

from lbd._tuning.survey import Meter

# For each score: the tuner's share of the work, and the fewest steps between updates.
_SHARES = {"eval": (0.1, 10), "average": (0.5, 4)}
# With fewer elements at each layer than this, time goes on Python, and an update costs two steps.
_TINY, _TINY_EVERY = 10_000, 24
_UPDATES = 300  # The number of updates that is enough for "average" in a long run.


def size_ratio(held_out: int, training: Meter) -> float:
    """Return an update's elements over a training step's, or 0 if a compiled graph hid those."""
    return held_out / training.elements if training.elements else 0.0


def step_work(training: Meter, trained_share: float) -> float:
    """In forward passes. Backward is one more, and another for the weights that train."""
    return 1 + (1 + trained_share) * (training.with_gradient > 0 or not training.elements)


def is_tiny(training: Meter) -> bool:
    return 0 < training.elements < _TINY * training.calls


def every(
    score: str, passes: float, work: float, total_steps: int | None, tiny: bool = False
) -> int:
    """``passes`` is an update's work, in forward passes over a training step's examples."""
    share, least = _SHARES[score]
    if score == "average":
        least = max(least, (total_steps or 0) // _UPDATES)
    elif tiny:
        least = _TINY_EVERY
    return max(least, math.ceil(passes / work / share - 1e-6))
