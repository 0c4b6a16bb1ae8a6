"""Putting layers at their sites."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lbd._common.sharding import is_fsdp
from lbd._conversion import swap
from lbd._conversion.sites import Site
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout


def check_model(caller: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a module, but got {type(model).__name__}. Pass the model.")
    if is_fsdp(model) or any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise ValueError(
            f"{caller} cannot change the parameters of a model that is wrapped for DDP or sharded. "
            "Convert a model before that. To revert one, load its state into an unwrapped copy."
        )


def install_dropout(tree: Tree, site: Site, options: dict[str, Any]) -> BernoulliDropout:
    if site.origin in ("module", "adapter"):
        layer: Any = tree.modules[site.name]
    else:
        layer = swap.attach_site(tree.modules[""], site.name, site.kind, site.listed)
    swap.to_bernoulli(layer, site.origin, {"device": tree.device(site.name), **options})
    for holder in tree.ancestors(site.name)[1:2]:
        swap.pair_for_lora(layer, swap.lora_product(holder, site.name.rpartition(".")[2], layer))
    return layer


def install_variational(tree: Tree, options: Mapping[str, dict[str, Any]]) -> None:
    """Convert the layers of these names, each with its options."""
    by_weight: dict[Any, nn.Module] = {}
    for name, own in options.items():
        layer = tree.modules[name]
        parents = [parent for alias in tree.names[layer] for parent in tree.ancestors(alias)]
        swap.to_variational(layer, own, parents, by_weight.get(layer.weight))
        by_weight[layer.weight] = layer
