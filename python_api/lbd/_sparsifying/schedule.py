"""When to cut, and how much."""

import math

_START, _END = 0.05, 0.6  # The part of the run in which weights are cut.
_CUTS = 50


class Schedule:
    """The cubic of Zhu and Gupta (2017): fast while there is much to spare, and then slow."""

    def __init__(self, keep: float, total_steps: int) -> None:
        self.keep, self.total = keep, total_steps
        self.last_cut = math.ceil(_END * total_steps)
        self._every = math.ceil((_END - _START) * total_steps / _CUTS)
        # The decay, for each step, of the scores' moving average.
        self.memory = 1 - 1 / max(3 * self._every, 10)

    def share(self, steps: int) -> float:
        """Return what is to be left after this many steps."""
        start = _START * self.total
        done = min(max((steps - start) / (self.last_cut - start), 0), 1)
        return self.keep + (1 - self.keep) * (1 - done) ** 3

    def is_round(self, steps: int) -> bool:
        """Whether this step is one of those at the cuts' interval, before the last cut or after."""
        return not (self.last_cut - steps) % self._every

    def is_due(self, steps: int) -> bool:
        return steps <= self.last_cut and self.is_round(steps) and self.share(steps) < 1
