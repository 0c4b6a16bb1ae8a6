"""Noticing when batch statistics let one example's mask change another's loss."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lbd._passes import Pass

warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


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


@contextmanager
def watch(modules: Sequence[nn.Module], current: Pass) -> Iterator[list[nn.Module]]:
    """Yield a list that gains the first BatchNorm to take statistics of a masked input."""
    found: list[nn.Module] = []
    seen: set[Any] = set()

    def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
        # A compiled graph cannot be walked, so there the order of the calls has to do.
        if (args and current.sites and not found) and (
            torch.compiler.is_compiling() or _descends_from_a_mask(args[0], current, seen)
        ):
            found.append(module)

    handles = [
        module.register_forward_pre_hook(hook)
        for module in modules
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    ]
    try:
        yield found
    finally:
        for handle in handles:
            handle.remove()
