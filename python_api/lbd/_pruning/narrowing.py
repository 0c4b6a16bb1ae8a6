"""Cutting out the units that a run shows to be dead, and checking every cut by other runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import is_pretrained
from lbd._conversion.edits import snapshot
from lbd._pruning import surgery, widths
from lbd._pruning.checking import Expected
from lbd._pruning.units import Product, Units

FIXED_IN_CODE = (
    "the model's code depends on their number or their places. Have it use -1 in a reshape, or "
    "keep the width in an attribute that nothing else uses"
)
_UNEVEN = "equal_widths keeps it as wide as the block that has no dead unit"
_CACHED = "generate's caches need as many heads in every block, and another has no dead one"
_NO_CONFIG = "the config cannot describe that. Leave out equal_widths, and use lbd.save_pruned"
_STILL_READ = (
    "its dead outputs are tied to live ones, or reach the next layer as something that its bias "
    "cannot hold. lbd.Sparsifier with group_sparsity removes such units whole"
)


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


def cut(model: nn.Module, units: Units, plan: Sequence["Blocks"]) -> Tensor:
    """Remove units, and return which."""
    going = torch.zeros_like(units.free)
    going[torch.cat([dead[: blocks.count] for blocks in plan for dead in blocks.dead])] = True
    for (module, name), own in {place: b for b in plan for place in b.attributes}.items():
        setattr(module, name, getattr(module, name) // own.size * (own.size - own.count))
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
    return going


def _still_apart(before: Units, going: Tensor, after: Units) -> bool:
    """Whether each unit that stays connects the same rows and columns as before the cut.

    It would not if the model slices at a fixed index.
    """
    pairs = []
    for layer, old in before.products.items():
        new = after.products.get(layer, old)
        for a, b in (old.rows, new.rows), (old.columns, new.columns):
            if a is not None and b is not None and new is not old:
                pairs.append(torch.stack([a.labels[~going[a.labels]], b.labels]))
    units = torch.cat(pairs, 1).unique(dim=1)[1]
    return len(units) == len(units.unique())


class Blocks:
    """Families of units that must each lose the same number.

    A family is a set of units that share layers, such as the heads of one block.
    """

    def __init__(self, model: nn.Module, units: Units, sets: list[Tensor], dead: Tensor) -> None:
        members = torch.zeros_like(dead).index_fill(0, torch.cat(sets), True)
        self.size, self.heads = len(sets[0]), units.are_heads(sets[0])
        self.dead = [family[dead[family]] for family in sets]
        self.count = min(map(len, self.dead))  # How many of each are to go.
        self.layers = {m for m, own in units.products.items() if members[own.rows.labels].any()}
        parents = [m for m in model.modules() if not self.layers.isdisjoint(m.children())]
        above = [m for m in model.modules() if not self.layers.isdisjoint(m.modules())]
        own = {len(axis.labels) for axis in units.axes.values() if members[axis.labels].all()}
        self.choices = widths.choices(parents, above, self.size, own, self.heads)
        self.attributes = self.choices[0]


class Narrower:
    """Narrows a stock model in place. ``expected`` has its outputs on each example."""

    def __init__(self, model: nn.Module, expected: Sequence[Expected], equal_widths: bool) -> None:
        self._model, self._expected, self._equal = model, expected, equal_widths
        self._owner: Any = next(filter(is_pretrained, model.modules()), None)
        self._units = units = self._survey()
        self._refused: dict[nn.Module, str] = {}
        self.survivors = {m: torch.arange(len(p.rows.labels)) for m, p in units.products.items()}

    def _survey(self) -> Units:
        first, *others = (own.example for own in self._expected)
        return first.units(self._model, others)

    def _attempt(self, plan: Sequence[Blocks], keep: bool = True) -> bool:
        """Cut, and check. Without ``keep``, make only the quick checks, and then undo the cut."""
        units, undo = self._units, snapshot(self._model)
        going = cut(self._model, units, plan)
        holds = all(own.is_met_by(self._model) for own in self._expected)
        if holds and keep:
            holds = _still_apart(units, going, after := self._survey())
            if holds and self._equal:
                holds = widths.edit_config(self._owner, self._edits(*plan))
        if not (holds and keep):
            undo()
            return holds
        for layer, product in units.products.items():
            self.survivors[layer] = self.survivors[layer][~going[product.rows.labels]]
        self._units = after
        return True

    def _edits(self, own: Blocks) -> dict[str, int]:
        return widths.config_edits(self._owner.config, own.size, own.size - own.count, own.heads)

    def _choose(self, blocks: Blocks) -> bool:
        """Find the attributes with which these blocks alone can be cut."""
        for attributes in blocks.choices:
            blocks.attributes = attributes
            if self._attempt([blocks], keep=False):
                return True
        return self._refuse(blocks, FIXED_IN_CODE)

    def _refuse(self, blocks: Blocks, reason: str) -> bool:
        self._refused |= dict.fromkeys(blocks.layers, reason)
        return False

    def _to_do(self) -> list[Blocks]:
        dead = _dead(self._units)
        sets = [own for own in self._units.alike(self._equal) if dead[torch.cat(own)].any()]
        every = [Blocks(self._model, self._units, own, dead) for own in sets]
        every = [blocks for blocks in every if blocks.layers.isdisjoint(self._refused)]
        return [b for b in every if b.count or self._refuse(b, _UNEVEN if self._equal else _CACHED)]

    def _cut_equally(self, blocks: Blocks) -> None:
        while not (self._edits(blocks) and self._choose(blocks) and self._attempt([blocks])):
            blocks.count -= 1  # A config may allow only some numbers of heads.
            if not (blocks.heads and blocks.count):
                self._refuse(blocks, _NO_CONFIG)
                return

    @torch.no_grad()
    def narrow(self) -> None:
        """A removal can leave earlier units unread, and later units constant, so it repeats."""
        while todo := self._to_do():
            if self._equal:
                self._cut_equally(todo[0])
            elif not self._attempt(todo):
                todo = [*filter(self._choose, todo)]
                if todo and not self._attempt(todo) and not self._attempt(todo[:1]):
                    self._refuse(todo[0], FIXED_IN_CODE)

    def reason(self, layer: nn.Module) -> str | None:
        """Return why no more of a layer's outputs could go."""
        if layer not in self._units.products:
            return "no example ran it"
        labels = self._units.products[layer].rows.labels
        pinned = labels[~self._units.free[labels]]
        if layer in self._refused:
            return self._refused[layer]
        if len(pinned) and len(labels) > 1:
            return f"its outputs stay, since {self._units.pins[int(pinned[0])]}"
        if surgery.silent_units(layer).any():
            return _STILL_READ if len(labels) > 1 else "a layer needs one output"
        return None
