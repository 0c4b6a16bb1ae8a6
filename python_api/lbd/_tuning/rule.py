"""The rule for ``score="average"``. The constants were chosen by bench grid."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_MOMENTUM, _MEMORY = 0.9, 0.99  # Adam's.
_PULL = 0.9
_OWN_LR, _SHRINKAGE = 0.5, 0.7  # For a layer's distance from the shared logit.
_LOWEST, _HIGHEST = -3.0, 7.0  # Drop rates of 0.95 and 0.001.


def rate_of(keep_logit: float) -> float:
    return 1 / (1 + math.exp(min(keep_logit, 700)))


def logit_of(rate: float) -> float:
    return math.log((1 - rate) / rate)


@dataclass
class Rule:
    """Adam on the shared logit, and on each layer's distance from it.

    A held-out gradient sees what noise does to the present weights, but not the overfitting that
    it prevents later. Alone, it removes dropout while the net still underfits. So the rate is also
    pulled towards 0.5, less and less as training runs out.
    """

    means: list[float]  # Adam's means: of the gradients' sum, and then of each gradient's excess.
    squares: list[float]
    updates: int = 0

    @classmethod
    def fresh(cls, layers: int) -> "Rule":
        return cls([0.0] * (layers + 1), [0.0] * (layers + 1))

    def _directions(self, gradients: Sequence[float]) -> list[float]:
        self.updates += 1
        total, directions = sum(gradients), []
        for i, g in enumerate([total, *(g - total / len(gradients) for g in gradients)]):
            self.means[i] += (1 - _MOMENTUM) * (g - self.means[i])
            self.squares[i] += (1 - _MEMORY) * (g * g - self.squares[i])
            size = math.sqrt(self.squares[i] / (1 - _MEMORY**self.updates))
            directions.append(-self.means[i] / (1 - _MOMENTUM**self.updates) / (size + 1e-12))
        return directions

    def update(
        self,
        logits: Sequence[float],
        gradients: Sequence[float],
        lr: float,
        progress: float,
        per_layer: bool,
        weights_train: bool,
    ) -> list[float]:
        """Return the new logits. ``progress`` goes from 0 to 1 over training."""
        lr *= (1 + math.cos(math.pi * progress)) / 2
        (direction, *own), before = self._directions(gradients), statistics.fmean(logits)
        # Weights that do not change cannot overfit, so there is no pull.
        pull = _PULL * (1 - progress) * weights_train
        shared = before + lr * (direction - pull * math.tanh(before / 2))
        distances = [0.0] * len(logits)
        if per_layer:
            common = statistics.fmean(own)
            distances = [
                x - before + lr * _OWN_LR * (d - common - _SHRINKAGE * (x - before))
                for x, d in zip(logits, own, strict=True)
            ]
        return [min(max(shared + distance, _LOWEST), _HIGHEST) for distance in distances]
