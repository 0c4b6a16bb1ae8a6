"""``revert``."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._conversion import adapter_files, swap
from lbd._conversion.install import check_model
from lbd._conversion.report import ConversionReport
from lbd._conversion.settings import plan_settings
from lbd._conversion.sites import FAMILIES
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import TransposedVariationalLinear, VariationalLayer


def _check_revertible(model: nn.Module, layer: nn.Module) -> None:
    swap.refuse_operands(model, layer)
    known = type(layer) in (*swap.STOCK, *FAMILIES, TransposedVariationalLinear)
    hooked = isinstance(layer, VariationalLayer) and "weight" not in layer._parameters
    if not known or hooked or "forward" in vars(layer):
        raise TypeError(
            f"{name_in(model, layer)} has been subclassed, parametrised or given another forward, "
            "so no stock layer can stand in for it. Undo that first."
        )


def _pruned_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return the mask of each variational weight, unless zeroing it would change another module."""
    layers = (
        m for m in model.modules() if isinstance(m, VariationalLayer) and not m.weight.is_meta
    )
    own = {layer: layer._pruned().expand_as(layer.weight) for layer in layers}
    masks = {layer.weight: mask for layer, mask in own.items() if mask.any()}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight in masks and not (module in own and torch.equal(own[module], masks[weight])):
                raise ValueError(
                    f"{name_in(model, module)} shares a weight with a variational layer that "
                    "prunes it differently, so one stock weight cannot serve both. Untie them."
                )
    return masks


def revert_layers(model: nn.Module, kinds: Any) -> dict[str, str]:
    """Make stock layers of these kinds, and say what each has become. No tensor changes."""
    tree, done = Tree(model), {}
    layers = [m for m in tree.names if isinstance(m, kinds)]
    for layer in layers:
        _check_revertible(model, layer)
    with swap.all_or_nothing(model):
        for layer in layers:
            name, origin = tree.names[layer][0], getattr(layer, "_origin", None)
            if name and origin in ("call", "inserted"):
                own = "the model's own call" if type(layer) in FAMILIES else "F.dropout"
                done[name] = own if origin == "call" else "removed"
            else:
                swap.to_stock(layer)
                parts = layer if isinstance(layer, nn.Sequential) else [layer]
                done[name] = ", ".join(f"{type(m).__name__}({m.extra_repr()})" for m in parts)
        for module in tree.names:
            swap.detach_all(module)
        adapter_files.restore_methods(model)
    return done


def revert(model: nn.Module) -> ConversionReport:
    """Turn every lbd layer back into a stock one, in place, and return a printable report.

    The model keeps its ``eval()`` outputs, and no longer needs lbd. A dropout layer takes its mean
    learned rate, and one with an activation becomes a sequence of the two. Inserted dropout is
    removed, as is a drop path that ``convert`` did not make. Pruned weights become zeros. If
    anything fails, the model is left as it was.

    The rates also go into the attributes that ``F.dropout``, attention and recurrent calls read,
    and into the config of a Hugging Face model or a peft adapter. Where several sites share one of
    those, it gets their mean. The report's ``notes`` say what was written, and what had no place.

    Example:
        >>> import lbd
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.2))
        >>> revert(model).converted
        {'1': 'Dropout(p=0.2, inplace=False)'}
    """
    check_model("revert", model)
    masks = _pruned_weights(model)
    settings, notes = plan_settings(model)
    done = revert_layers(model, BernoulliDropout | VariationalLayer)
    for setting in settings:
        setting.write()
    with torch.no_grad():
        for weight, mask in masks.items():
            weight.masked_fill_(mask, 0)
    return ConversionReport(done, {}, tuple(notes))
