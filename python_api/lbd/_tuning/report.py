"""What a tuner found, in words."""

import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lbd._tuning.balance import Balance, members_of
from lbd._tuning.progress import Progress
from lbd._tuning.rule import rate_of

_NOTHING = "Nothing was learned"
_REASONS = {
    "in eval": "the model trained in eval(), where dropout does nothing.",
    "not finite": "the losses were not finite.",
    "weights still": "the weights did not change. Check the optimiser and its learning rate.",
    "noise unfelt": "dropout makes no difference to this model's held-out loss.",
}
# The least change of rate that is reported, and the rate under which dropout counts as off.
_MOVED, _NONE = 0.02, 0.03
_NEAR = 0.07  # A rate within this of the ceiling is reported as near it.


@dataclass(frozen=True)
class Row:
    kind: str  # With per_layer, the layer's name.
    layers: int
    first: float
    lowest: float
    highest: float
    last: float
    mean: float  # Over the steps.


@dataclass(frozen=True, repr=False)
class TuningReport:
    rows: tuple[Row, ...]
    verdict: str
    learned: bool  # Whether the data moved the rates.
    heading: str

    def __repr__(self) -> str:
        width = max(len(row.kind) for row in self.rows) + 2
        lines = [self.heading, f"{'':{width}}Layers   First  Lowest Highest    Last    Mean"]
        for row in self.rows:
            own = row.first, row.lowest, row.highest, row.last, row.mean
            rates = "".join(f"{p:8.3f}" for p in own)
            lines.append(f"{row.kind:{width}}{row.layers:6}{rates}")
        return "\n".join([*lines, *textwrap.wrap(self.verdict, 100)])


def _row(label: str, own: Sequence[int], points: Sequence[Sequence[float]]) -> Row:
    rates = [statistics.fmean(rate_of(point[1 + i]) for i in own) for point in points]
    spans = [after[0] - before[0] for before, after in pairwise(points)]
    total = sum(rate * span for rate, span in zip(rates, spans, strict=False))
    mean = total / sum(spans) if sum(spans) else rates[-1]
    return Row(label, len(own), rates[0], min(rates), max(rates), rates[-1], mean)


def _verdict(progress: Progress, mean: Row) -> tuple[bool, str]:
    outcomes, change = progress.outcomes, f"from {mean.first:.2f} to {mean.last:.2f}"
    if not outcomes["used"]:
        reason = max(_REASONS, key=outcomes.__getitem__)
        if not outcomes[reason]:
            return False, f"{_NOTHING} yet: it takes more steps."
        return False, f"{_NOTHING}, and the rates stayed put: {_REASONS[reason]}"
    if mean.highest - mean.lowest < _MOVED:
        return False, (
            f"{_NOTHING} that would change the mean rate of {mean.last:.2f}: either it suits this "
            "model, or the run is too short or the held-out set too small to tell."
        )
    if not isinstance(progress.rule, Balance):
        return True, f"The held-out data, and an early pull to 0.5, took the mean rate {change}."
    if mean.last < _NONE:
        return True, (
            f"The data lowered the mean rate {change}. The model does not overfit, so dropout has "
            "little or nothing to give here."
        )
    if mean.last > max(mean.first + _MOVED, progress.rule.ceiling - _NEAR):
        return True, (
            f"The data raised the mean rate {change}, near the tuner's limit. The model may "
            "overfit at any rate, so compare this run with one at a lower, fixed rate."
        )
    if mean.last > mean.first + _MOVED:
        return True, f"The data raised the mean rate {change}, since the model overfits with less."
    if mean.last < mean.first - _MOVED:
        return (
            True,
            f"The data lowered the mean rate {change}, since no overfitting called for more.",
        )
    return True, f"The data moved the mean rate, and brought it back to {mean.last:.2f}."


def report(progress: Progress, labels: Sequence[str], now: list[float]) -> TuningReport:
    points = [*progress.history, [progress.steps, *now]]
    rows = tuple(_row(labels[own[0]], own, points) for own in members_of(labels))
    overall = _row("", range(len(labels)), points)
    learned, verdict = _verdict(progress, overall)
    if abs(overall.mean - overall.last) >= _MOVED:
        verdict += (
            f" Over the whole run it averaged {overall.mean:.2f}, so a fixed rate of "
            f"{overall.last:.2f} would not repeat this run: save_schedule does."
        )
    rule, used = progress.rule, progress.outcomes["used"]
    if isinstance(rule, Balance) and used:
        verdict += (
            f" Lately the held-out loss in eval() has been {abs(rule.gap.mean):.2g} ± "
            f"{rule.error:.2g} {'above' if rule.gap.mean > 0 else 'below'} the training set's, "
            f"and dropout's noise adds {rule.price.mean:.2g} to it."
        )
    heading = (
        f'Drop rates tuned for "{progress.score}" over {progress.steps:,} steps. Of '
        f"{sum(progress.outcomes.values()):,} updates, {used:,} had something to go on."
    )
    return TuningReport(rows, verdict, learned, heading)
