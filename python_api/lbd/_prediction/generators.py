"""Noticing random numbers that come from Python or NumPy, which a tape would take for constants.

Their draws cannot be intercepted. So a search finds each generator that the model can reach, and
its state is compared before and after the run.
"""

import functools
import gc
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lbd._conversion import bytecode
from lbd._prediction.isolation import HOST_GENERATORS
from lbd._prediction.runs import Runs

_KINDS = *HOST_GENERATORS, np.random.BitGenerator
# Code that names one of these may draw from a generator that did not exist before the run.
_MAKERS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom"}
_MAKERS |= {kind.__name__ for kind in np.random.BitGenerator.__subclasses__()}
_NOT_READ = sys.stdlib_module_names | {"torch", "numpy", "lbd", "lbd_kernels"}
_TABLES = frozenset(vars(nn.Module()))
_MOST_OBJECTS = 100_000  # A longer search would cost more than most tapes save.


@functools.cache
def _library_of(module: str) -> str | None:
    """Return the package's name, or None for the user's own code."""
    package = module.partition(".")[0]
    is_library = package in _NOT_READ or "-packages" in repr(sys.modules.get(package))
    return package if is_library else None


@functools.lru_cache(4096)
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in bytecode.codes(code) for name in part.co_names)


@dataclass(frozen=True)
class _Code:
    """A function without its closure, which a cache must not keep alive."""

    code: CodeType
    module: object
    scope: dict[str, Any] = field(compare=False)

    def values(self) -> list[Any]:
        """Return the globals, imports and modules' attributes that it names."""
        names, scopes, found = _names(self.code), [self.scope, sys.modules], list[Any]()
        for scope in scopes:
            for value in [scope[name] for name in names if name in scope]:
                if not issubclass(type(value), ModuleType):
                    found.append(value)
                elif not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
        return found


class _Search:
    """Follows data, and reads the code of one library, or with None the user's."""

    def __init__(self, roots: Collection[Any], library: str | None) -> None:
        self.generators: list[Any] = []
        self.is_complete = True  # No other generator can be drawn from.
        self.unread: defaultdict[str | None, set[Any]] = defaultdict(set)  # By library.
        self._library = library
        self._bases = {base for x in roots if issubclass(type(x), type) for base in x.__mro__}
        # The names in the code so far, and the Python modules in the data, as in `self.backend`.
        self._names, self._scopes = set[str](), list[dict[str, Any]]()
        seen, level = {id(sys.modules): sys.modules}, roots
        while self.is_complete:
            if not (new := {id(x): x for x in filter(gc.is_tracked, level) if id(x) not in seen}):
                break
            seen |= new
            level = [part for value in new.values() for part in self._parts(value)]
            level += [scope[name] for scope in self._scopes for name in self._names & scope.keys()]
            self.is_complete &= len(seen) <= _MOST_OBJECTS

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, nn.Module):
            own = vars(value)
            hooks = *value._forward_hooks.values(), *value._forward_pre_hooks.values()
            return kind, *hooks, *map(own.get, own.keys() - _TABLES)
        if kind is FunctionType:
            code = _Code(value.__code__, value.__globals__.get("__name__"), value.__globals__)
            return code, value.__closure__, value.__defaults__, value.__kwdefaults__
        if kind is _Code:
            if not self._reads(value, value.module):
                return ()
            self._names |= _names(value.code)
            self.is_complete &= self._names.isdisjoint(_MAKERS)
            return value.values()
        if issubclass(kind, type):
            if not self._reads(value, value.__module__):
                return ()
            is_module = issubclass(value, nn.Module)
            if is_module and self._library and value not in self._bases:
                return ()  # The model has no such layer.
            own = vars(value) | ({"__init__": None} if is_module else {})
            return *value.__bases__, *own.values()
        if issubclass(kind, _KINDS):
            self.generators.append(value)
            self.is_complete &= not issubclass(kind, random.SystemRandom)  # It has no state.
        elif issubclass(kind, ModuleType):
            self._scopes.append(vars(value))
        elif not issubclass(kind, (FrameType, Tensor)):
            return gc.get_referents(value)
        return ()

    def _reads(self, code: Any, module: object) -> bool:
        library = _library_of(str(module))
        if library != self._library and library not in _NOT_READ:
            self.unread[library].add(code)
        return library == self._library


@functools.lru_cache(64)
def _in_library(roots: frozenset[Any], library: str) -> tuple[list[Any], bool]:
    """A library takes long to read, and does not change as a user's code may in a notebook."""
    search = _Search(roots, library)
    return search.generators, search.is_complete


class Generators:
    """Make this before a run."""

    def __init__(self, runs: Runs) -> None:
        own = _Search([*runs.modules, runs.args, runs.kwargs, runs.output], None)
        self._found, self.are_all_known = own.generators, own.is_complete
        for library, roots in own.unread.items():
            found, is_complete = _in_library(frozenset(roots), library)
            self._found += found
            self.are_all_known &= is_complete
        self._before = self._states()

    def _states(self) -> object:
        found = [x.__reduce__()[1:] for x in self._found] if self.are_all_known else ()
        return random.getstate(), pickle.dumps(np.random.get_state()), pickle.dumps(found)

    def have_drawn(self) -> bool:
        return self._states() != self._before
