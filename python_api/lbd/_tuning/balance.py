"""The rule for ``score="eval"``. The constants were chosen on bench grid's development tasks.

It compares losses only with each other and with their scatter, so their unit does not matter.
"""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lbd._tuning.rule import logit_of, rate_of

LR = 0.17  # The default learning rate. The speeds below are for it.
# The rate's angle moves by at most speed / (offset + steps so far) in a training step.
_UP, _UP_OFFSET, _DOWN, _DOWN_OFFSET = 2.4, 50, 0.8, 1000
_MEMORY = 0.12  # How far back the averages reach, as a share of the steps so far.
_PRICE = 1.5  # The gap that is tolerated, in multiples of what the noise adds to the loss.
_HIGH, _CLEAR = 0.25, 1.5  # From this rate up, the gap must be this many standard errors more.
# How strongly the groups' logits move apart, and their greatest distance. Larger values did not
# help kinds of site.
_PARTING = {"kinds": (0.4, 0.4), "layers": (1.2, 1.5)}
_PARTING_STEPS = 60
# The shared rate's range, and the ceiling, which no layer passes.
_LOWEST, _HIGHEST, _CEILING = 0.001, 0.65, 0.7
# If noise added nothing to the held-out loss, the rate would rise for ever. So the ceiling falls
# towards _UNBRAKED when the noise's price is under the share _BRAKING of the gap.
_UNBRAKED, _BRAKING = 0.4, 0.25


class Evidence(NamedTuple):
    """One update's mean losses."""

    predictions: float  # The number of held-out ones.
    clean: float  # On held-out data, in eval().
    noisy: float  # The same, with the noise on.
    felt: float  # How far the noise moves a prediction's loss, up or down.
    trained: float  # On training data.
    trained_with_noise: bool


@dataclass
class Average:
    """A weighted mean that forgets."""

    total: float = 0.0
    weight: float = 0.0
    spread: float = 0.0  # The total's variance, if each value's variance is one over its weight.

    def add(self, value: float, weight: float, kept: float) -> None:
        self.total = kept * self.total + weight * value
        self.weight = kept * self.weight + weight
        self.spread = kept**2 * self.spread + weight

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0


def _odds(logits: Sequence[float]) -> float:
    """The variance of a mask's entries, summed over layers."""
    return sum(math.exp(-max(logit, -30)) for logit in logits)


def _up_to_one(excess: float, scale: float) -> float:
    return 1.0 if excess >= scale else excess / scale


@dataclass
class Balance:
    """Weighs the gap between the held-out and the training loss against the noise's price.

    The rates rise while the gap is larger, unless the held-out loss is still falling fast. They
    fall slowly while it is smaller. Groups of sites whose noise changes the loss less get higher
    rates.
    """

    gap: Average = field(default_factory=Average)
    price: Average = field(default_factory=Average)
    scatter: Average = field(default_factory=Average)  # A gap's variance, times its weight.
    recent: Average = field(default_factory=Average)  # The held-out loss.
    earlier: Average = field(default_factory=Average)  # The same, with a longer memory.
    last: Average = field(default_factory=Average)  # The last update's gap alone.
    # For each group, the log of how much a unit of its noise changes the loss.
    felt: list[Average] = field(default_factory=list)
    overall: float = 0.0  # The same for all groups together, when last measured.
    offsets: list[float] = field(default_factory=list)  # Of each group's logits, so far.
    updates: int = 0

    @property
    def error(self) -> float:
        """The standard error of the mean gap."""
        return math.sqrt(self.scatter.mean * self.gap.spread) / (self.gap.weight or 1)

    @property
    def ceiling(self) -> float:
        """The rate towards which the shared one rises, ever more slowly."""
        braking = _up_to_one(_PRICE * max(self.price.mean, 0), _BRAKING * self.gap.mean)
        return _UNBRAKED + braking * (_CEILING - _UNBRAKED)

    def next_group(self, groups: int) -> int | None:
        """Return the only group whose noise the next update turns on, or None for all of them."""
        return self.updates // 2 % groups if groups > 1 and self.updates % 2 else None

    def _note_gap(self, evidence: Evidence, kept: float) -> None:
        weight, last = evidence.predictions, self.last
        gap = evidence.clean - evidence.trained + self.price.mean * evidence.trained_with_noise
        if last.weight:
            self.scatter.add((gap - last.mean) ** 2 / (1 / weight + 1 / last.weight), 1, kept**0.25)
        last.add(gap, weight, 0)
        self.gap.add(gap, weight, kept)
        self.recent.add(evidence.clean, weight, kept)
        self.earlier.add(evidence.clean, weight, kept**0.25)

    def _turn(self, rate: float, elapsed: float, steps: int) -> float:
        """Return the change of ``asin(sqrt(p))``. Unlike a logit, that can reach 0 and leave it."""
        if not self.scatter.weight:
            return 0.0
        # An error that rests on few updates may be far too low.
        price, error = _PRICE * max(self.price.mean, 0), self.error * (1 + 1 / self.scatter.weight)
        tolerated = max(price + self.earlier.mean - self.recent.mean, 0)
        # A high rate has to be earned by a clear gap: it may be what keeps the net from learning.
        doubt = _CLEAR * min(rate, _HIGH) ** 2 / _HIGH**2 * error
        if (excess := self.gap.mean - tolerated - max(error, doubt)) > 0:
            drive = _up_to_one(excess, 0.25 * tolerated + 2.5 * self.error)
            drive *= max(1 - rate / self.ceiling, 0)
            return _UP * drive * math.log1p(elapsed / (steps + _UP_OFFSET))
        if (slack := min(price, tolerated) + doubt - max(self.gap.mean, 0)) > 0:
            drive = _up_to_one(slack, 0.3 * price + error)
            return -_DOWN * drive * math.log1p(elapsed / (steps + _DOWN_OFFSET))
        return 0.0

    def _shift(self, logit: float, elapsed: float, steps: int, speed: float) -> float:
        rate = rate_of(logit)
        turn = speed * self._turn(rate, elapsed, steps)
        new = math.sin(min(max(math.asin(math.sqrt(rate)) + turn, 0), math.pi / 2)) ** 2
        new = min(max(new, min(_LOWEST, rate)), max(_HIGHEST, rate))
        return logit_of(new) - logit if turn and 0 < new < 1 else 0.0

    def _part(self, members: Sequence[Sequence[int]], steps: float, per_layer: bool) -> list[float]:
        """Return how far to move each group's logits, relative to the other groups'."""
        if len(members) < 2 or not all(felt.weight for felt in self.felt):
            return [0.0] * len(members)
        centre = statistics.fmean(felt.mean for felt in self.felt)
        strength, widest = _PARTING["layers" if per_layer else "kinds"]
        aims = [min(max(strength * (f.mean - centre), -widest), widest) for f in self.felt]
        pace = min(steps / _PARTING_STEPS, 1)
        moves = [pace * (aim - offset) for aim, offset in zip(aims, self.offsets, strict=True)]
        self.offsets = [offset + move for offset, move in zip(self.offsets, moves, strict=True)]
        return moves

    def update(
        self,
        logits: Sequence[float],
        members: Sequence[Sequence[int]],
        evidence: Evidence,
        steps: tuple[int, int],
        lr: float,
        per_layer: bool,
    ) -> list[float]:
        """Return the new logits. ``steps`` are those since the last update, and those in all."""
        if len(self.felt) != len(members):
            self.felt, self.offsets = [Average() for _ in members], [0.0] * len(members)
        (elapsed, total), group = steps, self.next_group(len(members))
        kept = math.exp(-elapsed / (total + _UP_OFFSET) / _MEMORY)
        self.updates += 1
        if group is None:
            self.price.add(evidence.noisy - evidence.clean, evidence.predictions, kept**0.5)
            self.overall = math.log(evidence.felt / math.sqrt(_odds(logits)))
        elif evidence.felt > 0:
            # Relative to all of the noise's effect just before, since that changes over training.
            felt = evidence.felt / math.sqrt(_odds([logits[i] for i in members[group]]))
            self.felt[group].add(math.log(felt) - self.overall, evidence.predictions, 0.7)
        self._note_gap(evidence, kept)
        pairs = zip(members, self.offsets, strict=True)
        shared = (sum(logits) - sum(len(own) * offset for own, offset in pairs)) / len(logits)
        shift, moved = self._shift(shared, elapsed, total, lr / LR), list(logits)
        moves = self._part(members, elapsed * lr / LR, per_layer)
        for own, move in zip(members, moves, strict=True):
            for i in own:
                moved[i] = max(logits[i] + shift + move, min(logit_of(_CEILING), logits[i]))
        return moved


def members_of(labels: Sequence[Hashable]) -> list[list[int]]:
    """Return the places of each label."""
    return [[i for i, own in enumerate(labels) if own == label] for label in dict.fromkeys(labels)]
