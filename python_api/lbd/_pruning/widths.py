"""The numbers in which modules and Hugging Face configs repeat their layers' widths."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lbd._common import libraries

_HEADS = re.compile(r"((n|num)_?(\w+_)?heads?|heads)")
_WIDTHS = re.compile(r"(all_head|intermediate|kv|q|split)_size|(attn_|embed_|inner_)?dim")


def _numbers(owner: object) -> dict[str, int]:
    return {name: value for name, value in vars(owner).items() if type(value) is int}


def stored(module: nn.Module) -> dict[str, int]:
    """Return those that pruning may have changed, and that the module's tensors do not show."""
    numbers = _numbers(module).items()
    return {name: n for name, n in numbers if _WIDTHS.fullmatch(name) or _HEADS.fullmatch(name)}


def rescale(
    modules: Iterable[nn.Module], before: int, after: int, widths: set[int], heads: bool
) -> None:
    """Scale the modules' width attributes from ``before`` units to ``after``.

    Only those whose value is in ``widths`` change, and with ``heads`` the counts of heads too.
    """
    for module in modules:
        for name, value in stored(module).items():
            fits = value in widths if _WIDTHS.fullmatch(name) else heads
            if fits and value % before == 0:
                setattr(module, name, value // before * after)


def config_edits(config: Any, before: int, after: int, heads: bool) -> dict[str, int]:
    """Return the fields that would give every block this many heads, or feed-forward units."""
    numbers = _numbers(config)
    if not heads:
        fields = (name for name in libraries.FEED_FORWARD_FIELDS if name in vars(config))
        return {name: after for name in fields if getattr(config, name) in (before, None)}
    if not numbers.keys() & libraries.HEAD_WIDTH_FIELDS:
        return {}  # The heads would only grow wider.
    counts = {name: n for name, n in numbers.items() if _HEADS.fullmatch(name) and not n % before}
    return {name: n // before * after for name, n in counts.items()}


def _shapes(model: nn.Module) -> Iterator[tuple[str, torch.Size]]:
    return ((name, x.shape) for name, x in model.state_dict().items())


def edit_config(model: Any, edits: dict[str, int]) -> bool:
    """Make the edits only if the config then builds a model of this one's shapes."""
    config = copy.deepcopy(model.config)
    try:
        config.update(edits)
        with torch.device("meta"):
            built = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # A config checks its own fields, and raises what it likes.
        return False
    if fits := dict(_shapes(built)) == dict(_shapes(model)):
        model.config.update(edits)
    return fits
