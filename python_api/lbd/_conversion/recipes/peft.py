"""peft's adapters: their dropout, their configs, and waiting for adapters that are yet to come."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lbd._common import libraries
from lbd._common.libraries import adapter_dropouts, adapter_owner
from lbd._common.modes import lock
from lbd._conversion import bytecode
from lbd._conversion.recipes.torch_nn import Layers
from lbd._conversion.sites import Field, Site
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import LearnableDropout
from lbd._layers.lora import LoraDropout, LoraLinear
from lbd_kernels import torch_private

_waiting: "weakref.WeakKeyDictionary[nn.Module, Callable[..., None]]" = weakref.WeakKeyDictionary()
_hooks: list[Any] = []


@bytecode.cached
def _makes_plain_dropout(cls: type) -> bool:
    """Whether a layer's Identity stands for ``nn.Dropout(0)``. BOFT's stands for something else."""
    return any(x is nn.Dropout for m in bytecode.methods(cls) for x in bytecode.may_refer_to(m))


def _applies_none(layer: Any, adapter: str) -> bool:
    """peft ignores the dropout on an embedding, on attention's projections and on a parameter."""
    unmasked = type(layer).__name__ in ("MultiheadAttention", "ParamWrapper")
    return unmasked or adapter in getattr(layer, "lora_embedding_A", ())


class Adapters(Layers):
    origin = "adapter"

    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        for attribute, adapter, dropout in adapter_dropouts(module):
            path = join(name, f"{attribute}.{adapter}")
            site = next(super().find(tree, path, dropout), Site(path, self, nn.Dropout, 0.0))
            site.doubt, site.unlisted = None, False
            blank = type(dropout) is nn.Identity and _makes_plain_dropout(type(module))
            if _applies_none(module, adapter):
                site.obstacle = "peft applies no dropout in this kind of layer"
            elif not (blank or isinstance(dropout, torch_private.AnyDropout)):
                site.obstacle = "this kind of adapter has a dropout of its own"
            yield site

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        if type(tree.modules[site.name]) is nn.Identity:
            # Its flag has not mattered, so a loader may have left it on in an eval() model.
            owner = adapter_owner(tree.modules[""]) or tree.modules[""]
            tree.modules[site.name].training &= owner.training
        layer, holder = super().install(tree, site, options), tree.ancestors(site.name)[1]
        attribute, adapter = site.name.split(".")[-2:]
        products = holder._modules.get("lora_A") if attribute == "lora_dropout" else None
        product: Any = products._modules.get(adapter) if products is not None else None
        if type(layer) is LearnableDropout and type(product) is nn.Linear:
            layer.__class__, product.__class__ = LoraDropout, LoraLinear
        return layer

    def remove(self, module: nn.Module) -> None:
        if type(module) is LoraLinear:
            module.__class__ = nn.Linear  # type: ignore[assignment]

    def fields(self, tree: Tree, find: Callable[[Tree], list[Site]]) -> Iterator[Field]:
        owner, fields = adapter_owner(tree.modules[""]), dict[str, Field]()
        for module, (name, *_) in tree.names.items() if owner is not None else ():
            for attribute, adapter, _ in adapter_dropouts(module):
                config = owner.peft_config[adapter]
                title, rate = (
                    f"peft_config[{adapter!r}].{attribute}",
                    getattr(config, attribute, None),
                )
                # diffusers leaves a loaded adapter in training mode, where a new rate would act.
                if rate or (rate == 0 and not libraries.is_diffusers_model(owner)):
                    field = Field(title, rate, partial(setattr, config, attribute), {})
                    own = fields.setdefault(title, field).sites
                    own[join(name, f"{attribute}.{adapter}")] = rate, 1.0
        return iter(fields.values())

    def savers(self, tree: Tree) -> Iterator[tuple[nn.Module, str]]:
        owner = adapter_owner(tree.modules[""])
        for method in ("save_pretrained", "save_lora_adapter", "load_adapter"):
            if hasattr(type(owner), method):
                yield owner, method


def _notice(wrapper: nn.Module, name: str, child: Any) -> None:
    """Notice ``get_peft_model``: its last step is to register the tuner as a child module."""
    if libraries.is_peft_tuner(child):
        with lock:
            conversion = _waiting.pop(child.model, None)
        if conversion is not None:
            wrapper._modules[name] = child
            conversion(wrapper)


def when_adapted(model: nn.Module, conversion: Callable[[nn.Module], Any]) -> None:
    """Run a conversion on peft's wrapper of this model, once there is one."""
    with lock:
        _waiting[model] = conversion
        # The hook is never removed: another thread may be iterating over torch's hooks.
        if not _hooks:
            _hooks.append(register_module_module_registration_hook(_notice))
