"""Cutting whole units, by what they give for what they cost."""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._layers.variational import VariationalLayer
from lbd._pruning.surgery import rows_first
from lbd._pruning.units import Product, Units
from lbd._sparsifying.saliency import Saliency
from lbd._sparsifying.weights import QUIET

# How much more a unit's multiplications count than its weights. The user names the size, so what
# is left to choose is the speed.
_WORK = 10


def _width(product: Product, gone: Tensor) -> tuple[int, int]:
    """Return a layer's outputs, and the weights of each, without these units."""
    shape = rows_first(product.layer).shape
    inputs = shape[1] if product.columns is None else int((~gone[product.columns.labels]).sum())
    return int((~gone[product.rows.labels]).sum()), inputs * shape[2:].numel()


class Groups:
    """A cut unit has zeros in the rows that make it, and in the columns that read it."""

    def __init__(self, layers: Sequence[VariationalLayer], units: Units, equal: bool) -> None:
        self.layers, self.units = layers, units
        self.total = sum(layer.weight.numel() for layer in layers)
        self._own = [p for p in units.products.values() if any(p.layer is m for m in layers)]
        self._unseen = self.total - sum(p.layer.weight.numel() for p in self._own)
        self.gone = torch.zeros_like(units.free)
        chosen = torch.zeros_like(units.free)
        for product in self._own:
            chosen[product.rows.labels] = True
        chosen &= units.free
        if equal:  # Few configs can describe another number of heads.
            chosen[list(units.mixers)] = False
        self.candidates = chosen.nonzero()[:, 0]
        self._alike: dict[int, list[Tensor]] = {}  # Blocks that must end equally wide.
        for family in units.families() if equal else ():
            if chosen[family].all():
                self._alike.setdefault(len(family), []).append(family)
        self._zeros: list[tuple[nn.Module, int, Tensor]] = []
        self.saliency: Saliency | None = None

    def check_reach(self, model: nn.Module, keep: float) -> None:
        everything = self.gone.index_fill(0, self.candidates, True)
        least = self.share(self.units.spare_one(everything))
        if least > 1.05 * keep:
            reasons = dict.fromkeys(self.layers, "the model's forward did not call it")
            for product in self._own:
                labels = product.rows.labels
                reasons[product.layer] = self.units.pins.get(int(labels[0]), "")
            fixed = [f"{name_in(model, m)}, since {why}" for m, why in reasons.items() if why]
            raise ValueError(
                f"keep={keep} is out of reach: removing all the units that can go leaves "
                f"{least:.3g} of the weights. Raise keep, or leave out of convert the layers whose "
                "outputs must stay" + (f", such as {fixed[0]}." if fixed else ".")
            )

    def watch(self) -> Saliency:
        self.saliency = Saliency(self.units, self.candidates, self.layers[0].weight.device)
        return self.saliency

    def share(self, gone: Tensor) -> float:
        kept = sum(rows * each for rows, each in (_width(p, gone) for p in self._own))
        return (kept + self._unseen) / self.total

    def costs(self) -> Tensor:
        """Return each unit's share of the weights, plus its weighted share of the work."""
        weights, work = torch.zeros(2, self.units.count, dtype=torch.float64, device="cpu")
        for product in self.units.products.values():
            rows, each = _width(product, self.gone)
            sides = [(product.rows.labels, each)]
            if product.columns is not None:
                sides.append(
                    (product.columns.labels, rows * product.layer.weight.shape[2:].numel())
                )
            for labels, count in sides:
                own = labels.bincount(minlength=len(weights)) * count
                weights, work = weights + own, work + own * product.positions
        live = self.candidates[~self.gone[self.candidates]]
        return (weights / weights[live].sum() + _WORK * work / work[live].sum()).clamp(min=1e-30)

    def worth(self) -> Tensor:
        assert self.saliency is not None
        worth = torch.zeros(self.units.count, dtype=torch.float64, device="cpu")
        worth[self.candidates] = self.saliency.agreed().double()
        return worth / self.costs()

    def _ranking(self) -> Tensor:
        worth = self.worth().masked_fill(self.gone, -1)
        for families in self._alike.values():  # Each block's n-th best is worth their mean.
            ranked = [family[worth[family].argsort(stable=True)] for family in families]
            mean = torch.stack([worth[family] for family in ranked]).mean(0)
            for family in ranked:
                worth[family] = mean
        return worth

    def cut_to(self, share: float) -> None:
        worth = self._ranking()
        order = self.candidates[worth[self.candidates].argsort(stable=True)]
        everything = self.gone.index_fill(0, order, True)
        order = order[self.units.spare_one(everything, worth)[order]]

        def without(count: int) -> Tensor:
            return self.gone.index_fill(0, order[:count], True)

        count = bisect.bisect_left(range(len(order)), -share, key=lambda n: -self.share(without(n)))
        count = min({max(count - 1, 0), count}, key=lambda n: abs(self.share(without(n)) - share))
        self.set_gone(without(count))
        for layer, dim, places in self._zeros:
            if isinstance(layer, VariationalLayer) and (
                dim == layer._output_dim or not layer.group_sparsity
            ):
                layer.log_sigma2.index_fill_(dim, places, QUIET)
        self.hold()

    def set_gone(self, gone: Tensor) -> None:
        self.gone, self._zeros = gone, []
        for product in self.units.products.values():
            for axis in filter(None, (product.rows, product.columns)):
                if len(places := gone[axis.labels].nonzero()[:, 0]):
                    self._zeros.append((product.layer, axis.dim, places.to(axis.tensor.device)))

    def hold(self) -> None:
        """Undo what the optimiser has done to cut units."""
        for layer, dim, places in self._zeros:
            layer.weight.index_fill_(dim, places, 0)  # type: ignore[operator]
