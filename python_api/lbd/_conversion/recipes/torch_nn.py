"""torch's layers: dropout, dropout that is inserted after any module, and products."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lbd._common.modules import check_number
from lbd._conversion import edits, usage
from lbd._conversion.sites import Recipe, Site, open_sites
from lbd._conversion.tree import Tree, join, selectors
from lbd._layers import bernoulli, variational
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private

INSERTED = "inserted_dropout"
DROPOUTS: dict[type, Any] = {
    nn.Dropout: bernoulli.LearnableDropout,
    nn.Dropout1d: bernoulli.LearnableDropout1d,
    nn.Dropout2d: bernoulli.LearnableDropout2d,
    nn.Dropout3d: bernoulli.LearnableDropout3d,
}
PRODUCTS: dict[Callable[[type], bool], type[VariationalLayer]] = {
    lambda cls: cls is nn.Linear: variational.VariationalLinear,
    lambda cls: cls is nn.Conv1d: variational.VariationalConv1d,
    lambda cls: cls is nn.Conv2d: variational.VariationalConv2d,
}
RUNS_CHILDREN = "its module goes through all of its children, and would meet a new one"
_SCRIPTED = "it is TorchScript. Convert the original module"


def altered(module: nn.Module, convertible: bool) -> str | None:
    if parametrize.is_parametrized(module):
        return "its weight is parametrised"
    if not convertible:
        return f"lbd has no counterpart of {type(module).__name__}"
    return "its forward has been replaced" if edits.has_other_forward(module) else None


def kind_of(layer: nn.Module) -> type:
    return next(
        (cls for cls in (LearnableDropPath, *DROPOUTS) if isinstance(layer, cls)), type(layer)
    )


def stock_dropout(layer: BernoulliDropout) -> nn.Module:
    """Return a new module that has the layer's outputs in ``eval()``, and its mean rate."""
    if isinstance(layer, LearnableDropPath):
        stock: Any = nn.Identity()  # torch has no such layer.
        if layer._stock is not None:
            stock.__class__, attributes = layer._stock
            rate = "drop_prob" if "drop_prob" in attributes else "p"
            vars(stock).update(attributes, **{rate: edits.mean_rate(layer)})
        return stock
    dropout = kind_of(layer)(edits.mean_rate(layer))
    if layer.activation is None:
        return dropout
    return nn.Sequential(nn.ReLU() if layer.activation == "relu" else nn.GELU(), dropout)


class Layers(Recipe):
    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        if isinstance(module, torch.jit.ScriptModule):
            if "dropout" in str(module.graph if hasattr(module, "forward") else ""):
                yield Site(name, self, obstacle=_SCRIPTED)
        elif isinstance(module, torch_private.AnyDropout):
            site = Site(name, self, kind_of(module), module.p)
            site.present = isinstance(module, BernoulliDropout)
            site.obstacle = None if site.present else altered(module, type(module) in DROPOUTS)
            uses = usage.read_by_parents(tree, name)
            if "p" in uses:
                site.doubt = (
                    "its parent reads its .p, as for fused attention, and may never call it"
                )
                site.unlisted = uses == {"p"} and not site.present
            elif usage.is_unmentioned(tree, name):
                site.doubt = "no module above it refers to it"
            yield site

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        module = tree.modules[site.name]
        fresh = DROPOUTS[site.kind](**options, inplace=getattr(module, "inplace", False))
        vars(module).pop("p", None)
        return edits.become(module, fresh)

    def remove(self, module: nn.Module) -> None:
        if isinstance(module, BernoulliDropout) and module._origin != "call":
            edits.become_stock(module, stock_dropout(module))


def drop_output(module: Any, args: Any, output: Any) -> Any:
    """The hook that runs an inserted dropout. Of a tuple, it masks the first item."""
    dropout = module.inserted_dropout
    if type(output) is tuple and output and isinstance(output[0], Tensor):
        return dropout(output[0]), *output[1:]
    if dropout.training and not isinstance(output, Tensor):
        raise TypeError(
            f"Dropout was inserted after a {type(module).__name__}, which returns a "
            f"{type(output).__name__}. Insert it after a module that returns a tensor."
        )
    return dropout(output)


def _template(value: Any) -> tuple[type, float]:
    if type(value) in DROPOUTS:
        return type(value), value.p
    if isinstance(value, nn.Module):
        raise TypeError(
            f"The values of insert must be rates or stock dropout layers, but got {value!r}. "
            "Pass a number such as 0.1, or a layer such as nn.Dropout2d(0.1)."
        )
    p = check_number("A rate in insert", value)
    if not 0 < p < 1:
        raise ValueError(f"A rate in insert must be strictly between 0 and 1, but got {p}.")
    return nn.Dropout, p


class Inserted(Recipe):
    origin = "inserted"

    def asked_for(self, tree: Tree, insert: Mapping[Any, Any]) -> list[Site]:
        sites = {}
        for selector in selectors("insert", insert):
            kind, p = _template(insert[selector])
            for name in tree.matching("insert", selector):
                if not isinstance(tree.modules[name], torch_private.AnyDropout):
                    site = self._after(tree, name, kind, p)
                    sites[site.name] = site
        return [site for name, site in sites.items() if name not in tree.modules]

    def _after(self, tree: Tree, name: str, kind: type, p: float) -> Site:
        target, obstacle = tree.modules[name], None
        while type(target).forward is nn.Sequential.forward and list(target.children()):
            calls_before = len(tree.names[target])
            layers = [key for key, layer in target._modules.items() if layer is not None]
            name = join(name, layers[-1])  # A Sequential's output is that of its last layer.
            target = tree.modules[name]
            if len(tree.names[target]) > calls_before:
                obstacle = "the last layer of that Sequential is used elsewhere too"
        if type(target).forward is nn.Module.forward:
            obstacle = f"a {type(target).__name__} is never called. Name the modules in it"
        elif usage.runs_children(tree, name):
            obstacle = RUNS_CHILDREN
        elif hasattr(target, INSERTED):
            obstacle = "its module has an attribute of that name"
        name = tree.names[target][0]
        return Site(join(name, INSERTED), self, kind, 0.0, p, obstacle, usage.only_read(tree, name))

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        owner, layer = tree.ancestors(site.name)[0], DROPOUTS[site.kind](**options)
        owner.add_module(INSERTED, layer.train(owner.training))
        owner.register_forward_hook(drop_output)
        return layer

    def stock_forward(self, tree: Tree, site: Site) -> Callable[..., Any]:
        return lambda x: x

    def remove(self, module: nn.Module) -> None:
        if edits.unhook(module._forward_hooks, drop_output):
            del module._modules[INSERTED]


def stay_off_fast_path(module: nn.Module, args: Any) -> None:
    """A hook that does nothing but keep ``nn.TransformerEncoderLayer`` off its fast path.

    In ``eval()``, that path reads a layer's weight without calling the layer, unless it has a hook.
    """


HOOKS = (drop_output, stay_off_fast_path)


class Variational(Recipe):
    def __init__(self, products: Mapping[Callable[[type], bool], type[VariationalLayer]]) -> None:
        self._products = products

    def counterpart(self, module: nn.Module) -> type[VariationalLayer] | None:
        cls = getattr(module, "_stock_class", None) or type(module)
        return next((ours for test, ours in self._products.items() if test(cls)), None)

    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        site, convertible = Site(name, self, VariationalLayer), bool(self.counterpart(module))
        if isinstance(module, VariationalLayer):
            site.present = True
        elif str(getattr(module, "original_name", "")).startswith(("Linear", "Conv")):
            site.obstacle = _SCRIPTED
        elif isinstance(module, nn.MultiheadAttention):
            site.obstacle = "nn.MultiheadAttention applies its projections without calling a layer"
        elif convertible or isinstance(module, nn.Linear | torch_private.AnyConv):
            site.doubt, weight = usage.only_read(tree, name), module._parameters.get("weight")
            if obstacle := altered(module, convertible):
                site.obstacle = site.doubt or obstacle
            elif weight is None or (weight.is_meta and "forward" in vars(module)):
                site.obstacle = "a hook computes or loads its weight"
            elif type(weight) is not nn.Parameter or not weight.is_floating_point():
                site.obstacle = "its weight is not an ordinary floating-point parameter"
        else:
            return
        yield site

    def block_split_ties(self, tree: Tree, sites: list[Site]) -> None:
        """Block each layer whose weight also serves a module that will not share its noise."""
        chosen = {tree.modules[site.name]: site for site in open_sites(sites)}
        for module, site in chosen.items():
            for other in tree.holders[module.get_parameter("weight")]:
                if other not in chosen or type(other) is not type(module):
                    tied = tree.names[other][0]
                    site.obstacle = f"its weight is tied to {tied!r}, which stays as it is"

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        module: Any = tree.modules[site.name]
        twins = [m for m in tree.holders[module.weight] if isinstance(m, self.counterpart(module))]  # type: ignore[arg-type]
        stock = getattr(module, "_stock_class", None) or type(module)
        module.__class__, module._stock_class = self.counterpart(module), stock
        module._add_noise(**options)
        if twins:
            module.log_sigma2 = twins[0].log_sigma2
        else:
            module._start_unpruned()
            module.log_sigma2.requires_grad_(module.weight.requires_grad)
        above = (parent for alias in tree.names[module] for parent in tree.ancestors(alias))
        if any(isinstance(parent, nn.TransformerEncoderLayer) for parent in above):
            module.register_forward_pre_hook(stay_off_fast_path)
        return module

    def remove(self, module: Any) -> None:
        """It leaves pruned weights as they are."""
        if isinstance(module, VariationalLayer):
            stock = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch."))
            stock = vars(module).pop("_stock_class", stock)
            del module.log_sigma2, module._threshold, module._init_log_sigma2
            vars(module).pop("_share_to_keep", None)
            del module.group_sparsity, module.prune_in_training
            edits.unhook(module._forward_pre_hooks, stay_off_fast_path)
            module.__class__ = stock
