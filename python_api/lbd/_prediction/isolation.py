"""Giving each run of a model the same start, and leaving its arguments and state as they were."""

import copy
import enum
import functools
import random
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lbd._common.libraries import is_config
from lbd._common.modules import tensors_in
from lbd._prediction.operations import storage_of

HOST_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
# A copy of a generator would give each run the same numbers.
_GENERATORS = torch.Generator, *HOST_GENERATORS
_ATOMS = type(None), int, float, str, bytes, enum.Enum, ModuleType, *_GENERATORS
# nn.Module's own tables and flag, and what routing.py and modes.py set for a while.
_NOT_STATE = frozenset(vars(nn.Module())) - {"_buffers"} | {"forward", "_forced"}


def copied(value: Any, copies: dict[int, Any]) -> Any:
    """Return a copy of arguments that the model may edit, as it does a cache of keys and values.

    ``copies`` is filled with the copy of each part, by the original's ``id``. Unlike ``deepcopy``,
    this takes tensors that have a graph, and leaves modules, functions and configs alone.
    """
    if isinstance(value, _ATOMS) or callable(value) or is_config(value):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        return copies.setdefault(id(value), value.detach().clone())
    if isinstance(value, tuple):
        parts = [copied(part, copies) for part in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(parts)
    try:
        new = copies[id(value)] = copy.copy(value)
    except (TypeError, RuntimeError):  # Such as a lock, or a file.
        return value
    if new is not value:
        if isinstance(new, list):
            new[:] = [copied(part, copies) for part in value]
        elif isinstance(new, dict):
            for name, part in value.items():
                new[name] = copied(part, copies)
        own = getattr(new, "__dict__", {})
        own.update({name: copied(part, copies) for name, part in own.items()})
        for name in getattr(type(new), "__slots__", ()):
            if not name.startswith("__") and hasattr(new, name):
                object.__setattr__(new, name, copied(getattr(new, name), copies))
    return new


def _contents(module: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Return each attribute, beside what it holds now if it is a list or a dict."""
    own = vars(module)
    values = ((name, own[name]) for name in own.keys() - _NOT_STATE)
    return {name: (v, v.copy() if type(v) in (list, dict) else v) for name, v in values}


def _tensors(module: nn.Module) -> dict[int, Tensor]:
    """Return the module's own buffers, and the tensors in its attributes, by ``id``."""
    own, found = vars(module), list[Tensor]()
    for name in own.keys() - _NOT_STATE:
        kind = type(value := own[name])
        if kind in (list, tuple, dict):
            found += tensors_in(value) if value else ()
        elif issubclass(kind, Tensor):
            found.append(value)
    return {id(tensor): tensor for tensor in found}


class ModelState:
    """The tensors that modules keep from one call to the next, such as a hidden state."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        # torch's layers and lbd's keep nothing in eval(). A lazy module's first call must last.
        self._saved = {
            m: (_tensors(m), _contents(m))
            for m in modules
            if not type(m).__module__.startswith(("torch.nn.", "lbd."))
            and not isinstance(m, LazyModuleMixin)
        }
        # A scripted module's table of children is no dict, and its code cannot change that.
        self._children = [(m, own.copy()) for m in modules if isinstance(own := m._modules, dict)]
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self.trained: set[nn.Module] = set()  # They have run in training mode, and may count steps.

    @functools.cached_property
    def tensors(self) -> dict[int, Tensor]:
        """The buffers and attributes that existed before the first run, by ``id``."""
        found = [x for own, _ in self._saved.values() for x in own.values()]
        others = (x for m in self._modules if m not in self._saved for x in m._buffers.values())
        return {id(x): x for x in (*found, *others) if x is not None}

    @functools.cached_property
    def _storages(self) -> set[Any]:
        return {storage_of(x) for own, _ in self._saved.values() for x in own.values()} - {None}

    def covers(self, target: Tensor) -> bool:
        """Whether a tensor is in the memory of the state. Weights are no part of that."""
        return bool(self._storages) and storage_of(target) in self._storages

    def keep(self, target: Tensor) -> None:
        """Call this before a tensor is written to, and :meth:`restore` will undo the writing."""
        self._overwritten.append((target, target.detach().clone()))

    def _rebuilt(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        """Return each module whose children have changed, beside those that it had."""
        return [(module, before) for module, before in self._children if module._modules != before]

    def new_layers(self) -> list[nn.Module]:
        children = (x for module, _ in self._rebuilt() for x in module._modules.values())
        return [x for x in children if x is not None and x not in self._modules]

    def restore(self) -> None:
        """Undo the runs' changes to each module whose tensors have changed, and to ``trained``.

        If layers were replaced, any module may have noted that, so all are put back.
        """
        for module, children in (rebuilt := self._rebuilt()):
            module._modules.clear()
            module._modules.update(children)
        written = {storage_of(target) for target, _ in self._overwritten}
        while self._overwritten:
            target, values = self._overwritten.pop()
            target.detach().copy_(values)
        for module, (tensors, saved) in self._saved.items():
            edited = written and not written.isdisjoint(map(storage_of, tensors.values()))
            is_stale = rebuilt or edited or module in self.trained
            if is_stale or tensors.keys() != _tensors(module).keys():
                for name in vars(module).keys() - _NOT_STATE - saved.keys():
                    del vars(module)[name]
                for name, (value, held) in saved.items():
                    vars(module)[name] = value
                    if type(value) is list:
                        value[:] = held
                    elif type(value) is dict:
                        value.update(held)  # Not cleared first: another thread may be reading it.
                        for key in value.keys() - held.keys():
                            del value[key]
