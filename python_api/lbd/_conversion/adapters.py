"""peft's adapters: finding their dropout, and waiting for adapters that are yet to come."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lbd._common.libraries import adapter_dropouts, is_peft_tuner
from lbd._common.modes import lock
from lbd._conversion.sites import Site, module_site
from lbd._conversion.tree import Tree, join
from lbd_kernels import torch_private

STARTING_RATE = 0.1  # The starting rate of an adapter whose lora_dropout is 0.
_Conversion = Callable[[nn.Module, nn.Module], None]
_waiting: "weakref.WeakKeyDictionary[nn.Module, _Conversion]" = weakref.WeakKeyDictionary()
_hooks: list[Any] = []


def adapter_sites(tree: Tree) -> Iterator[Site]:
    for module, (name, *_) in tree.names.items():
        for attribute, adapter, dropout in adapter_dropouts(module):
            path = join(name, f"{attribute}.{adapter}")
            if isinstance(dropout, torch_private.AnyDropout):
                site = module_site(tree, path, dropout)
            elif type(dropout) is nn.Identity:
                site = Site(path, "adapter", nn.Dropout)
            else:
                obstacle = f"lbd has no counterpart of {type(dropout).__name__}"
                site = Site(path, "adapter", obstacle=obstacle)
            if _applies_none(module, adapter):
                site.obstacle = "peft applies no dropout in this kind of layer"
            site.origin, site.doubt = "adapter", None
            yield site


def _applies_none(layer: Any, adapter: str) -> bool:
    """Whether peft ignores this adapter's dropout.

    It does on an embedding, on attention's projections and on a bare parameter.
    """
    unmasked = type(layer).__name__ in ("MultiheadAttention", "ParamWrapper")
    return unmasked or adapter in getattr(layer, "lora_embedding_A", ())


def _notice(wrapper: nn.Module, name: str, child: Any) -> None:
    """Notice ``get_peft_model``: its last step is to register the tuner as a child module."""
    if is_peft_tuner(child):
        with lock:
            conversion = _waiting.pop(child.model, None)
        if conversion is not None:
            conversion(wrapper, child)


def when_adapted(model: nn.Module, conversion: _Conversion) -> None:
    """Run a conversion once peft has wrapped this model. No other model is touched."""
    with lock:
        _waiting[model] = conversion
        # The hook is never removed: another thread may be iterating over torch's hooks.
        if not _hooks:
            _hooks.append(register_module_module_registration_hook(_notice))
