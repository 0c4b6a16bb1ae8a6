"""Cutting whole units, by what they give for what they cost."""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._layers.variational import VariationalLayer
from lbd._pruning.surgery import rows_first, silent_units
from lbd._pruning.units import Product, Units
from lbd._sparsifying.saliency import Saliency
from lbd._sparsifying.weights import QUIET

# How much more a unit's multiplications count in its cost than its weights do. The user fixes the
# size, so the choice of units should favour speed.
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
        sets = ([f for f in own if chosen[f].all()] for own in units.alike(equal))
        self._alike = [own for own in sets if len(own) > 1]  # Blocks that must end equally wide.
        self.zeros: list[tuple[nn.Module, int, Tensor]] = []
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

    def _ranking(self) -> tuple[Tensor, Tensor]:
        """Return each unit's worth, and the first of the units that can only go with it."""
        worth = self.worth().masked_fill(self.gone, -1)
        leaders = torch.arange(len(worth), device="cpu")
        # The n-th best units of all blocks go together, so each gets their mean worth.
        for families in self._alike:
            ranked = [family[worth[family].argsort(stable=True)] for family in families]
            mean = torch.stack([worth[family] for family in ranked]).mean(0)
            for family in ranked:
                worth[family], leaders[family] = mean, ranked[0]
        return worth, leaders

    def _around(self, gone: Tensor, order: Tensor, leaders: Tensor, share: float) -> list[Tensor]:
        """Remove units in this order. Return what is gone just before and just after the target."""

        def without(count: int) -> Tensor:
            return gone | torch.isin(leaders, order[:count])

        count = bisect.bisect_left(range(len(order)), -share, key=lambda n: -self.share(without(n)))
        return [without(max(count - 1, 0)), without(count)]

    def cut_to(self, share: float) -> None:
        worth, leaders = self._ranking()
        order = self.candidates[worth[self.candidates].argsort(stable=True)]
        everything = self.gone.index_fill(0, order, True)
        spared = everything & ~self.units.spare_one(everything, worth)
        order = order[(leaders[order] == order) & ~torch.isin(order, leaders[spared])]
        choices = self._around(self.gone, order, leaders, share)
        if self._alike:  # A head from every block is a large step. Single units can be nearer.
            alone = leaders.bincount(minlength=len(leaders))[order] == 1
            choices += self._around(choices[0], order[alone], leaders, share)
        self.set_gone(min(choices, key=lambda gone: abs(self.share(gone) - share)))
        for layer, dim, places in self.zeros:
            if isinstance(layer, VariationalLayer) and (
                dim == layer._output_dim or not layer.group_sparsity
            ):
                layer.log_sigma2.index_fill_(dim, places, QUIET)
        self.hold()

    def recall(self) -> None:
        """Take for cut each unit whose rows are all zeros."""
        gone, alive = torch.zeros(2, self.units.count, dtype=torch.bool, device="cpu")
        for product in self._own:
            silent = silent_units(product.layer).cpu()
            gone[product.rows.labels[silent]] = alive[product.rows.labels[~silent]] = True
        self.set_gone(gone & ~alive)

    def set_gone(self, gone: Tensor) -> None:
        self.gone, self.zeros = gone, []
        for product in self.units.products.values():
            for axis in filter(None, (product.rows, product.columns)):
                if len(places := gone[axis.labels].nonzero()[:, 0]):
                    self.zeros.append((product.layer, axis.dim, places.to(axis.tensor.device)))

    def hold(self) -> None:
        """Undo what the optimiser has done to cut units."""
        for layer, dim, places in self.zeros:
            layer.weight.index_fill_(dim, places, 0)  # type: ignore[operator]
