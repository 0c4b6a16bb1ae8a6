"""The rule for ``score="eval"``. The constants were chosen on bench grid's development tasks."""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lbd._tuning.rule import logit_of, rate_of

LR = 0.17  # The default, at which the speed is as below.
_SPEED = 0.002  # The most that the rate's angle moves for each training step.
_MEMORY = 20  # Training steps.
_LONG = 1000  # After this many steps the rule grows slower and steadier.
_FULL = 0.1  # The imbalance, in nats, that moves the rate at full speed.
_DOWN = 0.2  # An imbalance below zero counts for this much.
_PRICE = 0.5
_DOUBT = 1.0  # Standard errors.
# How strongly, and how far at most, groups' logits part. Kinds of site gained nothing from more.
_PARTING = {"kinds": (0.4, 0.4), "layers": (1.2, 1.5)}
# The shared rate's range, and any one layer's limit. A net that memorises at any rate gets there.
_LOWEST, HIGHEST, _CEILING = 0.001, 0.6, 0.7


class Evidence(NamedTuple):
    """One update's means over held-out predictions, in nats."""

    predictions: float
    clean: float  # The loss in eval().
    variance: float  # Of that, among the predictions.
    noisy: float  # The loss with the noise on.
    felt: float  # How far the noise moves a prediction's loss, up or down.


@dataclass
class Average:
    """A weighted mean that forgets."""

    total: float = 0.0
    weight: float = 0.0
    spread: float = 0.0  # The variance of the total.

    def add(self, value: float, weight: float, kept: float, variance: float = 0.0) -> None:
        self.total = kept * self.total + weight * value
        self.weight = kept * self.weight + weight
        self.spread = kept**2 * self.spread + weight * variance

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    @property
    def error(self) -> float:
        return math.sqrt(self.spread) / self.weight if self.weight else 0.0


def _odds(logits: Sequence[float]) -> float:
    """The variance of a mask's entries, summed over layers."""
    return sum(math.exp(-max(logit, -30)) for logit in logits)


@dataclass
class Balance:
    """Raises the rates until the noisy training loss is as high as the held-out loss in eval().

    Training is then about as hard as new data will be. The rule also measures what the noise adds
    to the held-out loss, and tolerates a gap of half of that. This slows the rise when a net
    memorises at any rate. Groups of sites whose noise changes the loss less get higher rates.
    """

    gap: Average = field(default_factory=Average)
    price: Average = field(default_factory=Average)
    # For each group, the log of how much a unit of its noise changes the loss.
    felt: list[Average] = field(default_factory=list)
    offsets: list[float] = field(default_factory=list)  # Of each group's logits, so far.
    updates: int = 0

    def next_group(self, groups: int) -> int | None:
        """Return the only group whose noise the next update turns on, or None for all of them."""
        return self.updates // 2 % groups if groups > 1 and self.updates % 2 else None

    def _shift(self, logit: float, steps: float) -> float:
        """Move ``asin(sqrt(p))``. Unlike a logit, that can reach a rate of 0 and leave it again."""
        imbalance = self.gap.mean - _PRICE * max(self.price.mean, 0)
        if imbalance > 0:
            imbalance = max(imbalance - _DOUBT * self.gap.error, 0)
        else:
            imbalance *= _DOWN
        rate = rate_of(logit)
        angle = math.asin(math.sqrt(rate)) + _SPEED * steps * min(max(imbalance / _FULL, -1), 1)
        new = math.sin(min(max(angle, 0), math.pi / 2)) ** 2
        new = min(max(new, min(_LOWEST, rate)), max(HIGHEST, rate))
        return logit_of(new) - logit if imbalance and 0 < new < 1 else 0.0

    def _part(self, members: Sequence[Sequence[int]], steps: float, per_layer: bool) -> list[float]:
        """Return how far to move each group's logits, relative to the other groups'."""
        if len(members) < 2 or not all(felt.weight for felt in self.felt):
            return [0.0] * len(members)
        centre = statistics.fmean(felt.mean for felt in self.felt)
        strength, widest = _PARTING["layers" if per_layer else "kinds"]
        aims = [min(max(strength * (f.mean - centre), -widest), widest) for f in self.felt]
        pace = min(steps / (3 * _MEMORY), 1)
        moves = [pace * (aim - offset) for aim, offset in zip(aims, self.offsets, strict=True)]
        self.offsets = [offset + move for offset, move in zip(self.offsets, moves, strict=True)]
        return moves

    def update(
        self,
        logits: Sequence[float],
        members: Sequence[Sequence[int]],
        evidence: Evidence,
        training_loss: float,
        steps: tuple[int, int],
        lr: float,
        per_layer: bool,
    ) -> list[float]:
        """Return the new logits. ``steps`` are those since the last update, and those in all."""
        if len(self.felt) != len(members):
            self.felt, self.offsets = [Average() for _ in members], [0.0] * len(members)
        elapsed = min(steps[0], 2 * _MEMORY) * min(math.sqrt(_LONG / steps[1]), 1)
        kept, group = math.exp(-elapsed / _MEMORY), self.next_group(len(members))
        self.updates += 1
        self.gap.add(evidence.clean - training_loss, evidence.predictions, kept, evidence.variance)
        if group is None:
            self.price.add(evidence.noisy - evidence.clean, evidence.predictions, kept**2)
        elif evidence.felt > 0:
            # Relative to the loss itself, which changes from one group's measurement to the next.
            scale = math.sqrt(_odds([logits[i] for i in members[group]]) * evidence.variance)
            self.felt[group].add(
                math.log(evidence.felt / (scale + 1e-12)), evidence.predictions, 0.7
            )
        elapsed *= lr / LR
        pairs = zip(members, self.offsets, strict=True)
        shared = (sum(logits) - sum(len(own) * offset for own, offset in pairs)) / len(logits)
        shift, moved = self._shift(shared, elapsed), list(logits)
        for own, move in zip(members, self._part(members, elapsed, per_layer), strict=True):
            for i in own:
                moved[i] = max(logits[i] + shift + move, min(logit_of(_CEILING), logits[i]))
        return moved


def members_of(labels: Sequence[Hashable]) -> list[list[int]]:
    """Return the places of each label."""
    return [[i for i, own in enumerate(labels) if own == label] for label in dict.fromkeys(labels)]
