"""The numbers in which modules and Hugging Face configs repeat their layers' widths."""

import copy
import itertools
import re
from typing import Any

import torch
from torch import nn

from lbd._common import libraries
from lbd._pruning.surgery import is_product

_HEADS = re.compile(r"((n|num)_?(\w+_)?heads?|heads)")
_WIDTHS = re.compile(r"(all_head|intermediate|kv|q|split)_size|(attn_|embed_|inner_)?dim")


def _numbers(owner: object) -> dict[str, int]:
    return {name: value for name, value in vars(owner).items() if type(value) is int}


def stored(module: nn.Module) -> dict[str, int]:
    """Return those that pruning may have changed, and that the module's tensors do not show."""
    numbers = _numbers(module).items() if not is_product(module) else ()
    return {name: n for name, n in numbers if n >= 0 and not name.startswith("_")}


def choices(
    parents: list[nn.Module], above: list[nn.Module], units: int, widths: set[int], heads: bool
) -> list[list[tuple[nn.Module, str]]]:
    """Return sets of attributes that may have to shrink with some units, the likeliest first.

    ``parents`` hold the units' layers, and ``widths`` are the sizes of their tensors. An attribute
    with no telling name is tried last, and so changes only if the model fails without that.
    """
    near = [(m, name, n) for m in parents for name, n in stored(m).items() if not n % units]
    counts = [(m, name) for m, name, _ in near if heads and _HEADS.fullmatch(name)]
    named = [(m, name) for m, name, n in near if n in widths and _WIDTHS.fullmatch(name)]
    others: dict[str, list[tuple[nn.Module, str]]] = {}
    for module in above:
        for name, n in stored(module).items():
            if n in {units, *widths} and not n % units and (module, name) not in counts:
                others.setdefault(name, []).append((module, name))
    few = [own for size in (1, 2) for own in itertools.combinations(others.values(), size)]
    return [counts + named, *[counts] * bool(named), *(sum(own, counts) for own in few[:20])]


def config_edits(config: Any, before: int, after: int, heads: bool) -> dict[str, int]:
    """Return the fields that would give every block this many heads, or feed-forward units."""
    numbers = _numbers(config)
    if not heads:
        fields = (name for name in libraries.FEED_FORWARD_FIELDS if name in vars(config))
        return {name: after for name in fields if getattr(config, name) in (before, None)}
    if not numbers.keys() & libraries.HEAD_WIDTH_FIELDS:
        return {}  # With no field for a head's width, fewer heads would just be wider ones.
    counts = {name: n for name, n in numbers.items() if _HEADS.fullmatch(name) and not n % before}
    return {name: n // before * after for name, n in counts.items()}


def edit_config(model: Any, edits: dict[str, int]) -> bool:
    """Make the edits only if the config then builds a model of this one's shapes."""
    config = copy.deepcopy(model.config)
    try:
        config.update(edits)
        with torch.device("meta"):
            built = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # A config checks its own fields, and raises what it likes.
        return False
    new, own = ({name: x.shape for name, x in m.state_dict().items()} for m in (built, model))
    if fits := new == own:
        model.config.update(edits)
    return fits
