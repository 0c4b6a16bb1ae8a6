"""A ReLU network with a rate for each hidden unit."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from bench.models.base import MakeDropout, Net, Spot


class Mlp(Net):
    def __init__(self, dropout: MakeDropout, widths: Sequence[int], *, p: float = 0.5) -> None:
        super().__init__()
        self.first, self.others = nn.Linear(widths[0], widths[1]), nn.Sequential()
        for inputs, outputs in pairwise(widths[1:]):
            self.others.append(dropout(Spot(p, inputs, activation="relu")))
            self.others.append(nn.Linear(inputs, outputs))

    def prefix(self, x: Tensor) -> list[Tensor]:
        return [self.first(x)]

    def rest(self, features: list[Tensor]) -> Tensor:
        return self.others(features[0])
