"""Noticing when batch statistics let one example's mask change another's loss."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lbd._layers import name_in
from lbd._passes import Pass, Site

_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
# For each model, the BatchNorms and the dropout calls of the last step that was found harmless.
_cleared: "weakref.WeakKeyDictionary[nn.Module, list[int]]" = weakref.WeakKeyDictionary()


def _descends_from_a_mask(x: Tensor, current: Pass, seen: set[Any]) -> bool:
    masks = {site.token.grad_fn for site in current.sites if site.token is not None}
    nodes = [x.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if node in masks:
                return True
            seen.add(node)
            nodes.extend(parent for parent, _ in node.next_functions)
    return False


def using_batch_statistics(modules: Sequence[nn.Module]) -> list[_BatchNorm]:
    return [
        m for m in modules if isinstance(m, _BatchNorm) and (m.training or m.running_mean is None)
    ]


@contextmanager
def watch(
    model: nn.Module, modules: Sequence[nn.Module], first: Sequence[Site], second: Pass
) -> Iterator[None]:
    """Around the second pass: warn, once for a model, if a BatchNorm mixes masked examples."""
    batch_norms = using_batch_statistics(modules)
    credited = [id(site.layer) for site in first if site.batch_dim is not None]
    arrangement = [*map(id, batch_norms), *credited]
    if not batch_norms or not credited or model in _warned or _cleared.get(model) == arrangement:
        yield
        return

    found: list[nn.Module] = []
    seen: set[Any] = set()

    def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
        # A compiled graph cannot be walked, so there the order of the calls has to do.
        if (args and second.last.earlier is not None and not found) and (
            torch.compiler.is_compiling() or _descends_from_a_mask(args[0], second, seen)
        ):
            found.append(module)

    handles = [module.register_forward_pre_hook(hook) for module in batch_norms]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
    if not found:
        _cleared[model] = arrangement
        return
    _warned.add(model)
    warnings.warn(
        f"{name_in(model, found[0])} takes batch statistics after a learnable dropout, so "
        "per-example losses bias the rates' gradient. Return the mean loss from the closure, "
        "or give the dropouts before it batch_dim=None: both are unbiased, but noisier.",
        stacklevel=4,  # Past contextlib and arm_loss.
    )
