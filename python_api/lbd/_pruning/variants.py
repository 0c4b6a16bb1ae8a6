"""Other inputs than an example's: other values, sizes and options, as far as a model takes them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import MASK_ARGUMENT, is_pretrained, selects_outputs
from lbd._pruning.functions import tensors_in
from lbd._pruning.running import Example


def _first(model: nn.Module, examples: Iterable[Example]) -> Example | None:
    return next((example for example in examples if example.suits(model)), None)


def _resized(old: int, new: int, only: int | None, x: Tensor) -> Tensor:
    for dim in range(x.dim() if x.layout == torch.strided else 0):
        if x.shape[dim] == old and only in (None, dim):
            x = x.index_select(dim, torch.arange(new, device=x.device) % old)
    return x


def _with_sizes(model: nn.Module, example: Example, sizes: Callable[[int], list[int]]) -> Example:
    """Replace each size by the first of its candidates on which the model runs.

    It tries all of the dimensions that have that size together, and then each alone.
    """
    places = {place for x in tensors_in(example[:2]) for place in enumerate(x.shape) if place[1]}
    # This order keeps a new size from being mistaken for an old one, and changed again.
    for old in sorted({n for _, n in places}, key=lambda n: -n if sizes(n)[0] > n else n):
        dims = sorted(dim for dim, n in places if n == old)
        for only in [None, *dims] if len(dims) > 1 else dims:
            tries = (example.map(partial(_resized, old, n, only)) for n in sizes(old) if n != old)
            example = (found := _first(model, tries)) or example
            if found and only is None:
                break
    return example


def _with_values(model: nn.Module, example: Example, scale: float) -> Example:
    generator = torch.Generator().manual_seed(int(scale))

    def drawn(draw: Any, integers: bool, x: Tensor) -> Tensor:
        if x.layout != torch.strided or x.is_complex():
            return x
        if x.is_floating_point():
            size = x.nan_to_num(0, 0, 0).abs().mean().item() if x.numel() else 0
            return (draw(x.shape, generator=generator) * scale * max(min(size, 1e3), 1)).to(x)
        if not integers:
            return x
        known = torch.cat([x.flatten().cpu().long(), torch.arange(2)]).unique()
        return known[torch.randint(len(known), x.shape, generator=generator)].to(x)

    ways = [(torch.randn, True), (torch.randn, False), (torch.rand, False)]
    return _first(model, (example.map(partial(drawn, *way)) for way in ways)) or example


def with_other_tensors(model: nn.Module, example: Example) -> list[Example]:
    """Return a smaller example, a larger one, and one of the least sizes and large values."""
    plans: list[tuple[Callable[[int], list[int]], float]] = [
        (lambda n: [max(n // 2, 2), n - 1 or 1], 1),
        (lambda n: [2 * n, n + 1] if n <= 256 else [n + 1], 2),
        (lambda n: [1], 10),
    ]
    batch = next((len(x) for x in tensors_in(example[:2]) if x.dim()), 0)
    if batch > 4:
        example = _first(model, [example.map(partial(_resized, batch, 3, 0))]) or example
    return [_with_values(model, _with_sizes(model, example, own), scale) for own, scale in plans]


def _others(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1]
    return [value / 2 + 0.125] if isinstance(value, float) else []


def with_other_options(model: nn.Module, example: Example) -> list[Example]:
    """Change each flag or number, leave out each optional argument, and pass each missing one."""
    try:
        signature = inspect.signature(model.forward)
        given = signature.bind(*example.args, **example.kwargs).arguments
    except (TypeError, ValueError):  # A scripted module has no signature, for example.
        return []
    like = next(tensors_in(example[:2]), torch.ones(()))

    def passing(name: str, value: Any) -> Example:
        if name in given and name not in example.kwargs:
            i = [*signature.parameters].index(name)
            return example._replace(args=(*example.args[:i], value, *example.args[i + 1 :]))
        return example._replace(kwargs=example.kwargs | {name: value})

    def choices(name: str, default: Any) -> Iterator[Iterable[Example]]:
        value = given.get(name, default)
        if name == MASK_ARGUMENT and value is None:
            yield [passing(name, torch.ones_like(like).triu(1) if like.dim() > 1 else None)]
        elif not is_pretrained(model) and not selects_outputs(name):
            yield from ([passing(name, other)] for other in _others(value))
            if name in given and default is not inspect.Parameter.empty and value is not default:
                yield [passing(name, default)]
            if value is None and name not in given:
                stand_ins = [torch.full((1,) * rank, 0.5, device=like.device) for rank in (1, 2)]
                if "mask" in name and "head" not in name:  # It has an entry for each position.
                    stand_ins += [x.bool() for x in stand_ins]
                    yield (passing(name, x) for x in stand_ins)
                else:
                    yield (passing(name, x)._replace(invented=name) for x in stand_ins)

    every = (own for name, p in signature.parameters.items() for own in choices(name, p.default))
    return [found for own in every if (found := _first(model, own))]
