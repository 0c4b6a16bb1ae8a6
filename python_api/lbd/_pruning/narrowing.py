"""Cutting out the units that a run shows to be dead, and checking every cut by another run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import is_pretrained
from lbd._conversion.edits import snapshot
from lbd._pruning import surgery, widths
from lbd._pruning.running import Example, agree
from lbd._pruning.units import Product, Units

_FIXED_IN_CODE = (
    "the model's code fixes their number. Have it use -1 in a reshape, or keep a count of heads in "
    "an attribute such as num_heads"
)
_NO_CONFIG = "the config cannot describe that. Leave out equal_widths, and use lbd.save_pruned"
_STILL_READ = (
    "its dead outputs are tied to live ones, or reach the next layer as something that its bias "
    "cannot hold. lbd.Sparsifier with group_sparsity removes such units whole"
)


@dataclass
class Outcome:
    survivors: dict[nn.Module, Tensor] = field(default_factory=dict)  # Of each layer's outputs.
    reasons: dict[nn.Module, str] = field(default_factory=dict)


def _readers(units: Units) -> Iterator[tuple[Product, Tensor, Tensor]]:
    for product in units.products.values():
        if product.columns is not None and product.constants is not None:
            yield product, product.columns.labels, product.constants


def _dead(units: Units) -> Tensor:
    """Return the units that every reader either ignores, or can take into its bias."""
    dead = units.free.clone()
    for product, labels, constants in _readers(units):
        read = surgery.rows_first(product.layer).transpose(0, 1).flatten(1).any(1)
        dead[labels[(read & ~constants.isfinite()).cpu()]] = False
    return units.spare_one(dead)


def _cut(model: nn.Module, units: Units, going: Tensor) -> None:
    new: dict[int, Tensor] = {}
    for product, labels, constants in _readers(units):
        layer, gone = product.layer, going[labels].to(constants.device)
        weights = surgery.rows_first(layer)[:, gone]
        wide = torch.promote_types(weights.dtype, torch.float32)
        sums = weights.reshape(*weights.shape[:2], weights.shape[2:].numel()).sum(2, dtype=wide)
        if (shift := sums @ constants[gone].nan_to_num(0, 0, 0).to(wide)).any():
            if layer.bias is None:
                kept = ~going[product.rows.labels].to(shift.device)
                surgery.replace(layer, "bias", shift[kept].to(weights.dtype))
            else:
                new[id(layer.bias)] = (layer.bias + shift).to(weights.dtype)
    for (owner, dim), axis in units.axes.items():
        if (gone := going[axis.labels]).any():
            value = new.get(owner, axis.tensor.detach())
            new[owner] = value.index_select(dim, (~gone).nonzero()[:, 0].to(value.device))
    surgery.replace_everywhere(model, new)


class _Family:
    """Units that share layers, such as one block's heads."""

    def __init__(self, model: nn.Module, units: Units, members: Tensor, dead: Tensor) -> None:
        self.members, self.dead = members, members[dead[members]]
        own = [p for p in units.products.values() if torch.isin(p.rows.labels, members).any()]
        self.layers = [product.layer for product in own]
        self.heads = any(int(unit) in units.mixers for unit in members[:1])
        self.parents = [m for m in model.modules() if {*m.children()} & {*self.layers}]
        axes = (axis.labels for axis in units.axes.values())
        self.widths = {len(labels) for labels in axes if torch.isin(labels, members).all()}

    def rescale(self, going: int, with_widths: bool) -> None:
        count = len(self.members)
        own = self.widths if with_widths else set()
        widths.rescale(self.parents, count, count - going, own, self.heads)


class _Narrower:
    def __init__(self, model: nn.Module, example: Example, expected: list[Tensor]) -> None:
        self.model, self.example, self.expected = model, example, expected
        self.outcome, self.refused = Outcome(), dict[nn.Module, str]()

    def _holds(self) -> bool:
        try:
            return agree(self.example.run(self.model), self.expected)
        except Exception:  # The model's own code may raise anything at a new width.
            return False

    def attempt(self, units: Units, plan: dict[_Family, Tensor], edits: Any = None) -> bool:
        """Remove these units of each family if the outputs stay. ``edits`` is a config's check."""
        going = torch.zeros_like(units.free)
        going[torch.cat(list(plan.values()))] = True
        for with_widths in (True, False):  # An attribute such as dim may be the input's width.
            undo = snapshot(self.model)
            _cut(self.model, units, going)
            for family, own in plan.items():
                family.rescale(len(own), with_widths)
            if self._holds() and (edits is None or edits()):
                for product in units.products.values():
                    stays = ~going[product.rows.labels]
                    before = self.outcome.survivors.get(product.layer, torch.arange(len(stays)))
                    self.outcome.survivors[product.layer] = before[stays]
                return True
            undo()
        return False

    def refuse(self, families: Iterable[_Family], reason: str) -> None:
        self.refused |= {layer: reason for family in families for layer in family.layers}

    def survey(self) -> tuple[Units, list[_Family]]:
        units = self.example.units(self.model)
        dead = _dead(units)
        return units, [_Family(self.model, units, own, dead) for own in units.families()]

    def open(self, families: list[_Family]) -> list[_Family]:
        return [f for f in families if len(f.dead) and not self.refused.keys() & f.layers]

    def freely(self) -> Units:
        """Cut each block to its own width, and repeat until nothing more can go.

        A removal can leave earlier units unread, and later units constant.
        """
        together = True
        while True:
            units, families = self.survey()
            if not (todo := self.open(families)):
                return units
            if together and self.attempt(units, {family: family.dead for family in todo}):
                continue
            together = False
            for family in todo:
                if self.attempt(units, {family: family.dead}):
                    break
                self.refuse([family], _FIXED_IN_CODE)

    def equally(self, owner: Any) -> Units:
        """Blocks of one width all keep as many units as the one that needs most."""
        while True:
            units, families = self.survey()
            if not (todo := self.open(families)):
                return units
            size, heads = len(todo[0].members), todo[0].heads
            alike = [f for f in families if (len(f.members), f.heads) == (size, heads)]
            most = min(len(family.dead) for family in alike)
            # A config may allow only some numbers of heads.
            for count in range(most, 0, -1)[: most if heads else 1]:
                edits = widths.config_edits(owner.config, size, size - count, heads)
                plan = {family: family.dead[:count] for family in alike}
                if edits and self.attempt(
                    units, plan, lambda e=edits: widths.edit_config(owner, e)
                ):
                    break
            else:
                wide = "equal_widths keeps it as wide as the block that has no dead unit"
                self.refuse(alike, _NO_CONFIG if most else wide)


@torch.no_grad()
def narrow(model: nn.Module, example: Example, expected: list[Tensor], equal: bool) -> Outcome:
    """Narrow a stock model in place."""
    narrower = _Narrower(model, example, expected)
    owner = next(filter(is_pretrained, model.modules()), None)
    units = narrower.equally(owner) if equal else narrower.freely()
    reasons = narrower.outcome.reasons
    for product in units.products.values():
        labels, layer = product.rows.labels, product.layer
        silent = surgery.silent_units(layer).cpu()
        pinned = labels[~units.free[labels]]
        if layer in narrower.refused:
            reasons[layer] = narrower.refused[layer]
        elif len(pinned) and len(labels) > 1:
            reasons[layer] = f"its outputs stay, since {units.pins[int(pinned[0])]}"
        elif silent.any():
            reasons[layer] = _STILL_READ if len(labels) > 1 else "a layer needs one output"
        narrower.outcome.survivors.setdefault(layer, torch.arange(len(labels)))
    return narrower.outcome
