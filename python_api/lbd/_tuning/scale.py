"""Refusing a training loss that is not the mean of ``nll``."""

import math
from collections.abc import Callable, Sequence

_RATIO, _ERRORS = 1.6, 3
_ENOUGH, MOST_BATCHES = 256, 16  # Held-out predictions, and the batches that may supply them.


def _differ(trained: Sequence[float], held_out: float, doubt: float = 0.0) -> bool:
    """Whether every training loss is far above the held-out one, or every one far below."""
    pairs = (held_out, min(trained)), (max(trained), held_out)
    return any(low > 0 and high > max(_RATIO * low, low + doubt) for low, high in pairs)


def check_scale(
    trained: Sequence[float],
    between: float,
    batches_in_a_step: float,
    score_a_batch: Callable[[], Sequence[float]],
) -> None:
    """Raise if the first two training losses are far from the held-out loss under noise.

    Nothing has been overfitted yet, so they would be on different scales. ``between`` is one
    held-out batch's loss from between the two steps. If it raises a suspicion, more are scored:
    ``score_a_batch`` returns the number of losses, their sum and the sum of their squares.
    """
    if not all(map(math.isfinite, [*trained, between])) or not _differ(trained, between):
        return
    count = total = squares = batches = 0.0
    while count < _ENOUGH and batches < MOST_BATCHES:
        number, own, own_squares = score_a_batch()
        count, total, squares = count + number, total + own, squares + own_squares
        batches += 1
    if count < 8:
        return
    mean, in_a_step = total / count, batches_in_a_step * count / batches
    variance = max(squares / count - mean**2, 0) * (1 / count + 1 / in_a_step)
    if _differ(trained, mean, _ERRORS * math.sqrt(variance)):
        raise ValueError(
            f"The first training losses were {trained[0]:.3g} and {trained[1]:.3g}, but nll's mean "
            f"on held-out data is {mean:.3g}. RateTuner would take that gap for overfitting or "
            "underfitting. Build it with train= some training batches, which it then scores "
            "itself. Or give step() the mean of nll: not a sum, a scaled loss or one with "
            "penalties."
        )
