"""``revert``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lbd._common.modules import name_in
from lbd._conversion import edits, recipes, settings
from lbd._conversion.report import ConversionReport
from lbd._conversion.sites import Recipe
from lbd._conversion.tree import Tree
from lbd._formats import pretrained
from lbd._formats.conversions import OURS, foreign_class
from lbd._layers.variational import VariationalLayer

_GONE = {"call": "the model's own call", "inserted": "removed"}


def _check_revertible(model: nn.Module, layer: nn.Module) -> None:
    edits.refuse_operands(model, layer)
    hooked = isinstance(layer, VariationalLayer) and "weight" not in layer._parameters
    if foreign_class(layer) or hooked or is_parametrized(layer) or edits.has_other_forward(layer):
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


def remove(model: nn.Module, chosen: Sequence[Recipe] = recipes.ALL) -> None:
    """Take out what these recipes have put in. No tensor changes."""
    with edits.all_or_nothing(model):
        for module in list(model.modules()):
            for recipe in chosen:
                recipe.remove(module)
            pretrained.restore_methods(module)


def revert_layers(model: nn.Module, kinds: Any) -> dict[str, str]:
    """Make stock layers of these kinds, and say what each has become."""
    names = {m: names[0] for m, names in Tree(model).names.items() if isinstance(m, kinds)}
    gone = {
        layer: _GONE.get(getattr(layer, "_origin", "")) for layer, name in names.items() if name
    }
    for layer in names:
        _check_revertible(model, layer)
    remove(
        model,
        recipes.ALL if kinds is OURS else (*recipes.DROPOUT, *recipes.BLOCKS, recipes.INSERTED),
    )
    parts = {layer: layer if isinstance(layer, nn.Sequential) else [layer] for layer in names}
    return {
        name: gone.get(layer)
        or ", ".join(f"{type(m).__name__}({m.extra_repr()})" for m in parts[layer])
        for layer, name in names.items()
    }


def revert(model: nn.Module) -> ConversionReport:
    """Turn every lbd layer back into a stock one, in place, and return a printable report.

    The model keeps its ``eval()`` outputs, and no longer needs lbd. A dropout layer takes its mean
    learned rate, and one with an activation becomes a sequence of the two. Inserted dropout is
    removed, as is a drop path that ``convert`` did not make. Pruned weights become zeros. If
    anything fails, the model is left as it was.

    The rates also go into the attributes that ``F.dropout``, attention and recurrent calls read,
    and into the config of a transformers or diffusers model, or of a peft adapter. Where several
    sites share one of those, it gets their mean. A layer that is switched off counts with the rate
    that it had. The report's ``notes`` say what was written, and what had no place.

    Example:
        >>> import lbd
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.2))
        >>> revert(model).converted
        {'1': 'Dropout(p=0.2, inplace=False)'}
    """
    edits.check_model("revert", model)
    masks, tree = _pruned_weights(model), Tree(model)
    writes, notes = settings.plan(tree, settings.rates_of(tree, {}), attributes=True)
    done = revert_layers(model, OURS)
    for field, value in writes:
        field.write(value)
    with torch.no_grad():
        for weight, mask in masks.items():
            weight.masked_fill_(mask, 0)
    return ConversionReport(done, {}, tuple(notes))
