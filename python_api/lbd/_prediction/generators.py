"""Noticing random numbers that come from Python or NumPy, which a tape would take for constants."""

import random
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lbd._common.libraries import is_config
from lbd._conversion import bytecode
from lbd._layers.drop_path import _reach_of
from lbd._prediction.isolation import HOST_GENERATORS
from lbd._prediction.runs import Runs

_MAKERS = {"default_rng", "RandomState", "Random", "SystemRandom"}
_ATOMS = {type(None), bool, int, float, str}
_NOT_SEARCHED = type, ModuleType, nn.Module, Tensor
_TABLES = frozenset(vars(nn.Module()))
# How many calls, containers or objects deep to look, and at how many parts of each.
_DEPTH, _MOST_PARTS = 3, 64


def global_states() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return value.values() if kind is dict else value
    if kind in (FunctionType, MethodType, partial):
        return _reach_of(value)[1]
    if issubclass(kind, _NOT_SEARCHED) or is_config(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def _leads_to_one(values: Iterable[Any], depth: int = _DEPTH) -> bool:
    for value in values:
        kind = type(value)
        if kind in _ATOMS:
            continue
        if issubclass(kind, HOST_GENERATORS):
            return True
        if kind is FunctionType and not _MAKERS.isdisjoint(value.__code__.co_names):
            return True
        if depth and _leads_to_one([*islice(_parts(value), _MOST_PARTS)], depth - 1):
            return True
    return False


@bytecode.cached
def _class_leads_to_one(cls: type) -> bool:
    own = (m for m in bytecode.methods(cls) if not str(m.__module__).startswith("torch."))
    data = (value for value in vars(cls).values() if not callable(value))
    return _leads_to_one((*own, *data))


def has_own_generator(runs: Runs) -> bool:
    """Whether one is among the arguments or the modules' attributes, or named by their code."""
    own = [m for m in runs.modules if not type(m).__module__.startswith(("torch.nn.", "lbd."))]
    held = (vars(m)[name] for m in own for name in vars(m).keys() - _TABLES)
    given = *runs.args, *runs.kwargs.values(), runs.output
    return any(map(_class_leads_to_one, map(type, own))) or _leads_to_one((*given, *held))
