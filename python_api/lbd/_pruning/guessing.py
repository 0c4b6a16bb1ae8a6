"""Inputs for a model that came without any, from the shapes of its first layers."""

import bisect
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lbd._pruning.running import Example
from lbd._pruning.surgery import is_product, is_table, rows_first

_USUAL = 28, 32, 64, 224
_MOST = 2**18  # Positions in an input.
Form = Callable[[int], tuple[int, ...]]  # From a length to the shape of one of a batch.


class _Guesser:
    def __init__(self, model: nn.Module, layer: Any) -> None:
        self._model, self._layer = model, layer
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.signature(model.forward).parameters.values()
        self._count = max(sum(p.default is p.empty and p.kind in kinds for p in parameters), 1)

    def _example(self, shape: tuple[int, ...]) -> Example:
        weight, generator = self._layer.weight, torch.Generator().manual_seed(0)
        x = torch.rand(self._count, 2, *shape, generator=generator, device="cpu")
        x = (x * len(weight)).long().to(weight.device) if is_table(self._layer) else x.to(weight)
        return Example(x.unbind(), {})

    def _fitting(self, *shapes: tuple[int, ...]) -> list[Example]:
        return [own for own in map(self._example, shapes) if own.suits(self._model)]

    def _filled(self, shape: tuple[int, ...]) -> float:
        """Return the share of its inputs that the last linear layer to be reached gets, or 0."""
        shares = [0.0]

        def note(layer: Any, args: Any) -> None:
            shares.append(args[0].shape[-1] / layer.in_features)

        with ExitStack() as hooks:
            for layer in self._model.modules():
                if isinstance(layer, nn.Linear) and layer is not self._layer:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            return 1 if self._fitting(shape) else shares[-1]

    def _least(self, form: Form, share: float, most: float) -> int:
        """Return the least length that fills this share."""
        end = 1
        while end < most and self._filled(form(end)) < share:
            end *= 2
        lengths = range(end // 2 + 1, end + (end < most))
        place = bisect.bisect_left(lengths, share, key=lambda n: self._filled(form(n)))
        return lengths[place] if place < len(lengths) else 1

    def plain(self) -> list[Example]:
        """Both a batch of rows and one of sequences, since only the user knows which is meant."""
        if is_table(self._layer):
            return self._fitting((), (7,))
        if (rank := self._layer.weight.dim() - 2) == 0:
            width = rows_first(self._layer).shape[1]
            return self._fitting((width,), (7, width))
        width = self._layer.in_channels
        for n in _USUAL[: 3 if rank == 3 else None]:
            for shape in (width, *[n] * rank), (width * n**rank,), (*[n] * rank, width):
                if found := self._fitting(shape):
                    return found
        return []

    def flattened(self) -> list[Example]:
        """Search for the size that a linear layer fixes. A strip does for any oblong."""
        rank = self._layer.weight.dim() - 2
        width = self._layer.in_channels if rank else rows_first(self._layer).shape[1]

        def form(side: int, n: int) -> tuple[int, ...]:
            if not rank:
                return (n,) if is_table(self._layer) else (n, width)
            return width, *[side] * (rank - 1), n

        most = _MOST ** (1 / rank) if rank else _MOST / 64
        side = self._least(lambda n: form(n, n), 1e-9, most)
        if not self._filled(form(side, side)):
            return []
        n = self._least(lambda n: form(n, n), 1, most)
        return self._fitting(form(n, n)) or self._fitting(
            form(side, self._least(lambda n: form(side, n), 1, _MOST / side ** max(rank - 1, 0)))
        )


def guess(model: nn.Module) -> list[Example]:
    """Return examples on which the model runs, or none."""
    layers: Any = [m for m in model.modules() if is_product(m) and m.weight.numel()]
    # The first of each shape, since the order of the modules need not be that of the calls.
    firsts: dict[object, _Guesser] = {}
    for layer in layers:
        firsts.setdefault((is_table(layer), rows_first(layer).shape[1:]), _Guesser(model, layer))
    for i, guesser in enumerate([*firsts.values()][:8]):
        if found := guesser.plain() or (not i and guesser.flattened()):
            return found
    return []
