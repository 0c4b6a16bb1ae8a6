"""Which rows, columns and per-channel values of a model's tensors stay or go together.

Each index along such an axis gets a *label*. Labels that must go together are joined, and a set of
joined labels is a *unit*: a neuron, a channel, or an attention head.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

FIXED = 0  # The label of what belongs to no unit, such as the model's input.


@dataclass
class Axis:
    tensor: Tensor
    dim: int
    labels: Tensor


@dataclass
class Product:
    """A linear layer, a convolution or an embedding."""

    layer: Any
    rows: Axis  # Its outputs.
    # Its inputs. A depthwise convolution's are its rows, and an embedding's stay.
    columns: Axis | None
    positions: int = 0  # How many times the run used each weight.
    # For each column, the value that it always gets, or NaN.
    constants: Tensor | None = None


class Units:
    def __init__(self, cached: bool) -> None:
        self.cached = cached  # Whether one cache holds the keys of every block.
        self.axes: dict[tuple[int, int], Axis] = {}
        self.products: dict[nn.Module, Product] = {}
        self._parents = [FIXED]
        self._pins = {FIXED: "they meet values that no layer gave"}
        # For a label, the function that mixed it with its neighbours.
        self._notes: dict[int, str] = {}

    def axis(self, tensor: Tensor, dim: int) -> Axis:
        if (id(tensor), dim) not in self.axes:
            labels = range(len(self._parents), len(self._parents) + tensor.shape[dim])
            self._parents += labels
            self.axes[id(tensor), dim] = Axis(tensor, dim, torch.tensor(labels, device="cpu"))
        return self.axes[id(tensor), dim]

    def _root(self, label: int) -> int:
        parents = self._parents
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label

    def join(self, first: Tensor, second: Tensor, mixer: str | None = None) -> None:
        """Join the labels that meet when the two are broadcast."""
        size = len(self._parents)
        for pair in (first.long() * size + second).unique().tolist():
            a, b = divmod(pair, size)
            if FIXED in (a, b):
                self._pins.setdefault(a + b, self._pins[FIXED])
            elif a != b:
                if mixer is not None:
                    self._notes.setdefault(a, mixer)
                a, b = sorted((self._root(a), self._root(b)))
                self._parents[b] = a

    def pin(self, labels: Tensor, reason: str) -> None:
        for label in labels.unique().tolist():
            self._pins.setdefault(label, reason)

    def finish(self) -> None:
        """Replace each label by its unit's, and gather the reasons by unit."""
        roots = [*map(self._root, range(len(self._parents)))]
        self.count, table = len(roots), torch.tensor(roots, device="cpu")
        for axis in self.axes.values():
            axis.labels = table[axis.labels]
        self.pins = {roots[label]: why for label, why in reversed(self._pins.items())}
        self.mixers = {roots[label]: name for label, name in self._notes.items()}
        self.free = torch.zeros(self.count, dtype=torch.bool, device="cpu")
        for product in self.products.values():
            self.free[product.rows.labels] = True
        for axis in self.axes.values():  # A unit that fills a whole axis can never be removed.
            if len(own := axis.labels.unique()) == 1:
                unit, why = int(own), "a layer needs one output"
                if unit in self.mixers:
                    why = f"{self.mixers[unit]} mixes them"
                self.pins.setdefault(unit, why)
        unread = self.free.clone()
        for product in self.products.values():
            if product.columns is not None:
                unread[product.columns.labels] = False
        for unit in unread.nonzero()[:, 0].tolist():
            self.pins.setdefault(unit, "no layer was seen to read them")
        self.free[list(self.pins)] = False

    def families(self) -> list[Tensor]:
        """Return the free units, in sets such that no axis has units of two."""
        sets: list[set[int]] = []
        for axis in self.axes.values():
            if own := set(axis.labels[self.free[axis.labels]].tolist()):
                own = own.union(*(other for other in sets if other & own))
                sets = [*(other for other in sets if not other & own), own]
        return sorted((torch.tensor(sorted(own), device="cpu") for own in sets), key=min)

    def are_heads(self, family: Tensor) -> bool:
        return int(family[0]) in self.mixers

    def alike(self, equal_widths: bool) -> list[list[Tensor]]:
        """Return the families, in sets that must lose as many units each.

        The paged cache of transformers needs as many heads in every block.
        """
        sets: dict[object, list[Tensor]] = {}
        for i, family in enumerate(self.families()):
            heads = self.are_heads(family)
            together = equal_widths or (heads and self.cached)
            sets.setdefault((len(family), heads) if together else i, []).append(family)
        return [*sets.values()]

    def spare_one(self, going: Tensor, worth: Tensor | None = None) -> Tensor:
        """Return ``going`` without the best unit of any axis that it would leave empty."""
        going = going.clone()
        for axis in self.axes.values():
            if len(axis.labels) and going[axis.labels].all():
                going[axis.labels[0 if worth is None else worth[axis.labels].argmax()]] = False
        return going
