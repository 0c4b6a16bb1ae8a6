"""Magnitude and Taylor pruning of stock layers, with the Sparsifier's units and schedule."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._pruning.running import Example
from lbd._sparsifying.groups import Groups
from lbd._sparsifying.schedule import Schedule


class Magnitude(Groups):
    """The squared norm of all of a unit's weights, over the mean in its layer.

    That is the default score of torch-pruning (Fang et al. 2023). All layers are ranked together.
    """

    def note_gradients(self, kept: float) -> None:
        pass

    def worth(self) -> Tensor:
        total, count = torch.zeros(2, self.units.count, dtype=torch.float64)
        for product in self.units.products.values():
            for axis in filter(None, (product.rows, product.columns)):
                norms = (
                    product.layer.weight.movedim(axis.dim, 0).flatten(1).square().sum(1).double()
                )
                total.index_add_(0, axis.labels, norms / norms[~self.gone[axis.labels]].mean())
                count.index_add_(0, axis.labels, torch.ones_like(norms))
        return total / count.clamp(min=1)


class UniformMagnitude(Magnitude):
    """Every layer loses the same share of its units, as it does by default in torch-pruning."""

    def worth(self) -> Tensor:
        worth = super().worth().masked_fill(self.gone, -1)
        for family in self.units.families():
            places = worth[family].argsort(stable=True).argsort()
            worth[family] = (places.double() + 0.5) / len(family)
        return worth


class Taylor(Groups):
    """The squared gradient of a gate on each unit, for a batch (Molchanov et al. 2019).

    It is divided by the unit's cost, as the Sparsifier's score is.
    """

    _mean: Tensor | float = 0.0

    def note_gradients(self, kept: float) -> None:
        gates = torch.zeros(self.units.count)
        for product in self.units.products.values():
            weight, axis = product.layer.weight, product.columns
            if axis is not None and self.units.free[axis.labels].any():
                sums = (weight * weight.grad).movedim(axis.dim, 0).flatten(1).sum(1)
                gates.index_add_(0, axis.labels, sums)
        self._mean = kept * self._mean + gates.square()

    def worth(self) -> Tensor:
        return self._mean / self.costs()


PEERS: dict[str, type[Magnitude | Taylor]] = {
    "Magnitude": Magnitude,
    "Uniform magnitude": UniformMagnitude,
    "Taylor": Taylor,
}


class Peer:
    """It is stepped as a Sparsifier is."""

    def __init__(
        self, name: str, model: nn.Module, layers: Any, x: Tensor, schedule: Schedule
    ) -> None:
        self._groups = PEERS[name](layers, Example.of(x).units(model), False)
        self._schedule, self._steps = schedule, 0

    def penalty(self) -> float:
        return 0.0

    @torch.no_grad()
    def before_update(self) -> None:
        if self._steps < self._schedule.last_cut:
            self._groups.note_gradients(self._schedule.memory)

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        self._groups.hold()
        if self._schedule.is_due(self._steps):
            self._groups.cut_to(self._schedule.share(self._steps))
