"""Inputs for a model that came without any, from the shapes of its first layers."""

import bisect
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lbd._pruning.running import Example
from lbd._pruning.surgery import is_table, products, rows_first

_MOST = 2**18  # The most positions in a guessed input.
Shape = tuple[int, ...]  # The shape of one example.


def _example(model: nn.Module, layer: Any, shape: Shape) -> Example:
    every = inspect.signature(model.forward).parameters.values()
    count = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in every) or 1
    x = torch.rand(count, 2, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    x = (x * len(layer.weight)).long() if is_table(layer) else x.to(layer.weight.dtype)
    return Example(x.to(layer.weight.device).unbind(), {})


def _filled(model: nn.Module, first: nn.Module, shape: Shape) -> float:
    """Return 1 if the model runs, or the share of its inputs that the last linear layer got."""
    shares = [0.0]

    def note(layer: Any, args: Any) -> None:
        shares.append(args[0].shape[-1] / layer.in_features)

    with ExitStack() as hooks:
        for layer in (m for m in model.modules() if isinstance(m, nn.Linear) and m is not first):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        return 1 if _example(model, first, shape).suits(model) else shares[-1]


def _shapes(model: nn.Module, layer: Any) -> Iterator[list[Shape]]:
    """Yield the usual shapes, and then search for the size that a later linear layer fixes."""

    def least(shape: Callable[[int], Shape], share: float, most: float) -> int:
        sizes = range(1, int(most) + 1)
        place = bisect.bisect_left(sizes, share, key=lambda n: _filled(model, layer, shape(n)))
        return place % len(sizes) + 1

    if not (rank := layer.weight.dim() - 2):
        row = () if is_table(layer) else (rows_first(layer).shape[1],)
        yield [row, (7, *row)]  # Only the user knows whether rows or sequences are meant.
        yield [(least(lambda n: (n, *row), 1, 1024), *row)]
        return
    width, most = layer.in_channels, _MOST ** (1 / rank)
    for n in (n for n in (28, 32, 64, 224) if n < most):
        usual: list[Shape] = [(width, *[n] * rank), (width * n**rank,), (*[n] * rank, width)]
        yield from ([shape] for shape in usual)
    yield [(width, *[least(lambda n: (width, *[n] * rank), 1, most)] * rank)]
    # If no square input fits, try a thin strip: only the area matters to the linear layer.
    strip = width, *[least(lambda n: (width, *[n] * rank), 1e-9, most)] * (rank - 1)
    yield [(*strip, least(lambda n: (*strip, n), 1, 16 * most if rank > 1 else 1))]


def guess(model: nn.Module) -> list[Example]:
    """Return examples on which the model runs, or none. Its first module may not run first."""
    for layer in [*products(model).values()][:4]:
        for shapes in _shapes(model, layer):
            if found := [x for own in shapes if (x := _example(model, layer, own)).suits(model)]:
                return found
    return []
