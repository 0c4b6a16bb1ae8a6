"""All that a tuner has found out, in plain numbers, and its stored form."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lbd._common.files import check_checksum, with_checksum
from lbd._formats import upgrades
from lbd._tuning import scale
from lbd._tuning.balance import Average, Balance
from lbd._tuning.rule import Rule
from lbd._tuning.survey import KINDS

FORMAT = 3
# What can come of an update. The report reads their counts. Only old states count "in eval".
OUTCOMES = ("used", "in eval", "not finite", "weights still", "noise unfelt")


@dataclass
class Progress:
    score: str
    rule: Rule | Balance
    kinds: list[str]  # Of each logit.
    steps: int = 0
    every: int = 0  # 0 until the work has been measured.
    examples: int = 0  # What a held-out batch is cut down to, or 0.
    # The first pass's elements, and its number of examples if the batch can be cut.
    first_pass: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # The training losses since the last update.
    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    history: list[list[float]] = field(default_factory=list)  # A step, and the logits after it.

    def record(self, step: int, logits: list[float]) -> None:
        """Points are kept 2% apart, so a million steps need about 500."""
        if len(self.history) > 2 and step < self.history[-2][0] * 1.02:
            self.history.pop()
        self.history.append([step, *logits])

    def stored(self, place: list[int], train_place: list[int] | None) -> dict[str, Any]:
        places = {"place": place, "train_place": train_place}
        return with_checksum({"format": FORMAT, **asdict(self), **places})


def _count(value: Any) -> int:
    if not 0 <= int(value) == value:
        raise ValueError(f"{value!r} is not a count")
    return int(value)


def _finite(values: Any, least: float = -math.inf) -> list[float]:
    found = [*map(float, values)]
    if not all(math.isfinite(value) and value >= least for value in found):
        raise ValueError("a number is negative or not finite")
    return found


def _average(saved: Mapping[str, Any]) -> Average:
    return Average(*_finite([saved["total"]]), *_finite([saved["weight"], saved["spread"]], 0))


def _rule(score: str, saved: Mapping[str, Any]) -> Rule | Balance:
    updates = _count(saved["updates"])
    if score == "average":
        means, squares = _finite(saved["means"]), _finite(saved["squares"], 0)
        if len(means) != len(squares):
            raise ValueError("its moments differ in number")
        return Rule(means, squares, updates)
    felt, offsets = [*map(_average, saved["felt"])], _finite(saved["offsets"])
    if len(felt) != len(offsets):
        raise ValueError("its groups differ in number")
    averages = {f.name: _average(saved[f.name]) for f in fields(Balance) if f.type is Average}
    if averages["scatter"].total < 0:
        raise ValueError("a variance is negative")
    (overall,) = _finite([saved["overall"]])
    return Balance(**averages, felt=felt, overall=overall, offsets=offsets, updates=updates)


def _progress(state: Mapping[str, Any]) -> Progress:
    kinds, score = list(state["kinds"]), state["score"]
    history = [[_count(step), *_finite(logits)] for step, *logits in state["history"]]
    if {*kinds} - {*KINDS} or score not in ("eval", "average"):
        raise ValueError("it has an unknown score or kind of site")
    if any(len(point) != len(kinds) + 1 for point in history):
        raise ValueError("its history is for other rates")
    rule = _rule(score, state["rule"])
    if len(state["first_pass"]) not in (0, 2) or (
        isinstance(rule, Rule) and len(rule.means) != len(kinds) + 1
    ):
        raise ValueError("a list has the wrong length")
    return Progress(
        score,
        rule,
        kinds,
        _count(state["steps"]),
        _count(state["every"]),
        _count(state["examples"]),
        [*map(_count, state["first_pass"])],
        _finite(state["losses"]),
        {name: _count(state["outcomes"][name]) for name in OUTCOMES},
        history,
    )


def _place(saved: Any) -> list[int]:
    seed, lap, index, offset = saved
    return [int(seed), *map(_count, (lap, index, offset))]


def read(
    state: object, old_every: int, examples: int
) -> tuple[Progress, list[int], list[int] | None]:
    """Return a stored state's progress, and its places in the held-out and the training data."""
    if not isinstance(state, Mapping) or state.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"This is not a RateTuner's state of format {FORMAT} or less. Pass what its "
            "state_dict() returned, and upgrade lbd-kernels if a later version wrote it."
        )
    try:
        check_checksum(state)
        state = upgrades.tuner_state(state, old_every, OUTCOMES)
        progress, place = _progress(state), _place(state["place"])
        train_place = state["train_place"] and _place(state["train_place"])
        # The check of the loss's scale may read some more batches.
        furthest = max(place[2] / examples - scale.MOST_BATCHES, (train_place or [0] * 4)[2])
        if max(progress.rule.updates, furthest) > progress.steps:
            raise ValueError("it has gone further than its steps allow")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"The RateTuner's state is damaged ({error!r}). Pass all of its state_dict()."
        ) from error
    return progress, place, train_place
