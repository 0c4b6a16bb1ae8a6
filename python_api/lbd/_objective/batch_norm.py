"""Noticing when batch statistics let one example's mask change another's loss."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._layers.passes import Pass, Site
from lbd_kernels import torch_private

_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
# For each model, the BatchNorms and the dropout calls of the last step that was found harmless.
_cleared: "weakref.WeakKeyDictionary[nn.Module, tuple[list[int], list[int]]]"
_cleared = weakref.WeakKeyDictionary()


def _descends_from_a_mask(x: Tensor, current: Pass, seen: set[Any]) -> bool:
    sites = (site for site in current.sites if site.batch_dim is not None)
    masks = {site.token.grad_fn for site in sites if site.token is not None}
    nodes = [x.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if node in masks:
                return True
            seen.add(node)
            nodes.extend(parent for parent, _ in node.next_functions)
    return False


def using_batch_statistics(modules: Sequence[nn.Module]) -> list[torch_private.AnyBatchNorm]:
    norms = (module for module in modules if isinstance(module, torch_private.AnyBatchNorm))
    return [norm for norm in norms if norm.training or norm.running_mean is None]


def _per_example_layers(sites: Sequence[Site], losses: Tensor) -> list[int]:
    """Return the layers whose masks are credited with single examples' losses."""
    return [id(site.layer) for site in sites if site.batch_dim is not None and losses.numel() > 1]


class BatchNormCheck:
    """Put it around the ordinary pass, to warn once for a model if a BatchNorm mixes examples.

    ``earlier`` holds the sites and losses of the step's first pass. Without one, the step is taken
    to be like the last, and if it turns out not to be, the next is watched.
    """

    def __init__(
        self,
        model: nn.Module,
        modules: Sequence[nn.Module],
        ordinary: Pass,
        earlier: tuple[Sequence[Site], Tensor] | None = None,
    ) -> None:
        self.model, self.ordinary = model, ordinary
        self.norms = [] if model in _warned else using_batch_statistics(modules)
        self.found: list[nn.Module] = []
        self.handles: list[Any] = []
        self.watching = bool(self.norms)
        if self.watching:
            norms, per_example = _cleared.get(model, ([], []))
            self.watching = norms != [*map(id, self.norms)]
            if earlier is not None:
                expected = _per_example_layers(*earlier)
                self.watching = bool(expected) and (self.watching or expected != per_example)

    def __enter__(self) -> "BatchNormCheck":
        found, ordinary = self.found, self.ordinary
        seen: set[Any] = set()

        def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
            # A compiled graph cannot be walked, so there the order of the calls has to do.
            if (args and ordinary.last.rest is not None and not found) and (
                torch.compiler.is_compiling() or _descends_from_a_mask(args[0], ordinary, seen)
            ):
                found.append(module)

        if self.watching:
            self.handles = [module.register_forward_pre_hook(hook) for module in self.norms]
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self.handles:
            handle.remove()

    def report(self, sites: Sequence[Site], losses: Tensor) -> None:
        if not self.norms:
            return
        model, per_example = self.model, _per_example_layers(sites, losses)
        if not self.watching:
            if per_example and per_example != _cleared[model][1]:
                del _cleared[model]
        elif not (self.found and per_example):
            _cleared[model] = [*map(id, self.norms)], per_example
        else:
            _warned.add(model)
            warnings.warn(
                f"{name_in(model, self.found[0])} takes batch statistics after a learnable "
                "dropout, so per-example losses bias the rates' gradient. Return the mean loss "
                "from the closure, or give the dropouts before it batch_dim=None: both are "
                "unbiased, but noisier.",
                stacklevel=4,  # Point at the caller of arm_loss.
            )
