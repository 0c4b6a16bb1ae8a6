"""peft's adapters: their dropout, their configs, and waiting for adapters that are yet to come."""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lbd._common import libraries
from lbd._common.libraries import adapter_dropouts, adapter_owner
from lbd._common.modes import lock
from lbd._conversion import blocks, bytecode
from lbd._conversion.recipes.torch_nn import Layers
from lbd._conversion.sites import Field, Site
from lbd._conversion.tree import Tree, join
from lbd._layers.bernoulli import LearnableDropout
from lbd._layers.lora import LoraDropout, LoraLinear
from lbd_kernels import lora_is_left_to_torch, prepare_lora, torch_private

_waiting: "weakref.WeakKeyDictionary[nn.Module, Callable[..., None]]" = weakref.WeakKeyDictionary()
_hooks: list[Any] = []
_proved: dict[object, bool] = {}  # By the forward method of peft's layer.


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
            # An Identity ignores its training flag, so a loader may have left that on in an eval()
            # model.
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


def _twin() -> tuple[nn.Module, list[Tensor]]:
    """Return a small LoRA layer, as the installed peft builds it, and an input."""
    peft = sys.modules["peft"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False)
    module = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(10, 7)))[0]
    module.lora_dropout["default"] = LoraDropout(0.3)
    return module.float().train(), [torch.randn(2, 4, 10, dtype=torch.float32, requires_grad=True)]


class LoraBlock(blocks.Block):
    """One plain adapter on a plain product, with its dropout on. All else is left to peft."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be opened with another version of peft, which needs its own proof."""
        super().__setstate__(state)
        method = blocks.forward_of(self.cls)
        if method not in _proved:
            _proved[method] = blocks.agrees(self, _twin)
        if not _proved[method]:
            self.key = None

    def run(self, module: Any, x: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:  # type: ignore[override]
        children = module._modules
        firsts = children["lora_A"]._modules
        active = [name for name in module.active_adapters if name in firsts]
        if args or kwargs or len(active) != 1:
            return None
        name = active[0]
        layer = children["lora_dropout"]._modules[name]
        if type(layer) is not LoraDropout or not layer.training or type(x) is not Tensor:
            return None
        first, second = firsts[name], children["lora_B"]._modules[name]
        a, b = first._parameters.get("weight"), second._parameters.get("weight")
        frozen = layer._parameters.get("keep_logit") is None
        if a is None or b is None or lora_is_left_to_torch(x, a, b, frozen):
            return None
        base, scaling = children["base_layer"], module.scaling[name]
        turned = libraries.is_transposed_class(type(base))
        plain = (
            not (module.disable_adapters or module.merged or name in module.lora_variant)
            and layer._can_adapt()
            and (turned or type(base) is nn.Linear)
            and base._parameters.keys() == {"weight", "bias"}
            and type(first) in (nn.Linear, LoraLinear)
            and type(second) is nn.Linear
            and first._parameters.get("bias", first) is None
            and second._parameters.get("bias", second) is None
            and type(scaling) in (int, float)
            and a.requires_grad  # If not, peft saves no input.
        )
        if not plain or layer._is_watched((base, layer, first, second)):
            return None
        weight, bias = base._parameters["weight"], base._parameters["bias"]
        weight = weight.T if turned else weight
        adapter = prepare_lora(x, weight, bias, a, b, float(scaling), frozen)
        return None if adapter is None else layer._adapt(x, adapter)


class LoraLayers(blocks.Blocks):
    def block_for(
        self, tree: Tree, name: str, module: Any
    ) -> tuple[blocks.Block | None, dict[str, str]]:
        dropouts = adapter_dropouts(module) if libraries.is_lora_linear(module) else ()
        sites = [
            join(name, f"{k}.{adapter}") for k, adapter, m in dropouts if type(m) is LoraDropout
        ]
        if not sites:
            return None, {}
        if (block := LoraBlock(type(module))).key is not None:
            return block, {}
        note = "its layer keeps peft's own forward, which lbd's quicker one did not match"
        return None, dict.fromkeys(sites, note)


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
