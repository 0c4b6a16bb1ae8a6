"""Noticing random numbers that come from Python or NumPy, which a tape would take for constants.

Their draws cannot be intercepted. So a search finds each generator that the model can reach, and
its state is compared before and after the run.
"""

import functools
import gc
import io
import logging
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lbd._conversion.bytecode import names_in_code
from lbd._prediction.isolation import HOST_GENERATORS
from lbd._prediction.runs import Runs

# Code that names one of these may draw from a generator that did not exist before the run.
_MAKERS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom"}
_MAKERS |= {kind.__name__ for kind in np.random.BitGenerator.__subclasses__()}
_NOT_READ = sys.stdlib_module_names | {"torch", "numpy", "lbd", "lbd_kernels"}
_TABLES = frozenset(vars(nn.Module()))
# Methods that run without being named.
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__enter__"}
_NOT_SEARCHED = Tensor, FrameType, logging.Logger, io.IOBase  # The last three lead everywhere.
_MOST_OBJECTS = 100_000  # A longer search would cost more than most tapes save.


@functools.cache
def _library_of(module: str) -> str | None:
    """Return the package's name, or None for the user's own code."""
    package = module.partition(".")[0]
    is_library = package in _NOT_READ or "-packages" in repr(sys.modules.get(package))
    return package if is_library else None


@dataclass(frozen=True)
class _Code:
    """A function without its closure, which a cache must not keep alive."""

    code: CodeType
    module: object
    scope: dict[str, Any] = field(compare=False)

    def values(self) -> list[Any]:
        """Return the globals, imports and modules' attributes that it names, and constructors."""
        names, scopes, found = names_in_code(self.code), [self.scope, sys.modules], list[Any]()
        for scope in scopes:
            for value in [scope[name] for name in names if name in scope]:
                if not issubclass(type(value), ModuleType):
                    found.append(value)
                elif not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
        return found + [x.__init__ for x in found if issubclass(type(x), type)]


class _Search:
    """Follows data, and reads the code of one library, or with None the user's.

    A method is read only once some code that was read names it. So a ``validation_step`` that
    shuffles a table does not count.
    """

    def __init__(self, library: str | None) -> None:
        self.generators: list[Any] = []
        self.is_complete = True  # No other generator can be drawn from.
        self.unread: defaultdict[str | None, set[Any]] = defaultdict(set)  # By library.
        self.names = {"forward"}
        self._library, self._seen = library, {id(sys.modules): sys.modules}
        self._scopes: list[Mapping[str, Any]] = []  # Of classes, and Python modules in the data.
        self._methods: list[Any] = []  # All of the user's, any of which getattr may fetch.
        self._has_getattr = False

    def follow(self, level: Iterable[Any], names: Iterable[str]) -> bool:
        """Return whether that led to anything new."""
        self.names.update(names)
        seen, count = self._seen, len(self._seen)
        while self.is_complete:
            named = (scope[name] for scope in self._scopes for name in self.names & scope.keys())
            fetched = self._methods if self._has_getattr else ()
            found = filter(gc.is_tracked, chain(level, named, fetched))
            if not (new := {id(x): x for x in found if id(x) not in seen}):
                break
            seen |= new
            level = [part for value in new.values() for part in self._parts(value)]
            self.is_complete &= len(seen) <= _MOST_OBJECTS
        return len(seen) > count

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, nn.Module):
            own = vars(value)
            held = map(own.get, own.keys() - _TABLES)
            hooks = *value._forward_hooks.values(), *value._forward_pre_hooks.values()
            return kind, *held, *hooks, *value._modules.values()
        if kind is FunctionType:
            code = _Code(value.__code__, value.__globals__.get("__name__"), value.__globals__)
            return code, value.__closure__, value.__defaults__, value.__kwdefaults__
        if kind is _Code:
            if not self._reads(value, value.module):
                return ()
            self.names |= (names := names_in_code(value.code))
            self.is_complete &= names.isdisjoint(_MAKERS)
            self._has_getattr |= "getattr" in names
            return value.values()
        if issubclass(kind, type):
            if not self._reads(value, value.__module__):
                return ()
            self._scopes.append(own := {k: x for k, x in vars(value).items() if k != "__init__"})
            self._methods += () if self._library else own.values()
            return *value.__bases__, *(x for name, x in own.items() if name in _IMPLICIT)
        if issubclass(kind, HOST_GENERATORS):
            self.generators.append(value)
            self.is_complete &= not issubclass(kind, random.SystemRandom)  # It has no state.
        elif issubclass(kind, ModuleType):
            self._scopes.append(vars(value))
        elif not issubclass(kind, _NOT_SEARCHED):
            return gc.get_referents(value)
        return ()

    def _reads(self, code: Any, module: object) -> bool:
        library = _library_of(str(module))
        if library != self._library and library not in _NOT_READ:
            self.unread[library].add(code)
        return library == self._library


@functools.lru_cache(64)
def _in_library(library: str, roots: frozenset[Any], names: frozenset[str]) -> Any:
    """A library takes long to read, and does not change as a user's code may in a notebook."""
    (search := _Search(library)).follow(roots, names)
    return search.generators, search.is_complete, search.names


class Generators:
    """Make this before a run."""

    def __init__(self, runs: Runs) -> None:
        own, roots = _Search(None), [*runs.modules, runs.args, runs.kwargs, runs.output]
        self._found, self.are_all_known, names = set[Any](), True, set[str]()
        while own.follow(roots, names):  # A library may call the user's methods too.
            for library, code in own.unread.items():
                found, is_complete, more = _in_library(library, *map(frozenset, (code, own.names)))
                self._found.update(found)
                self.are_all_known &= is_complete
                names |= more
            roots = []
        self._found.update(own.generators)
        self.are_all_known &= own.is_complete
        self._before = self._states()

    def _states(self) -> object:
        found = [x.__reduce__()[1:] for x in self._found] if self.are_all_known else ()
        return random.getstate(), pickle.dumps(np.random.get_state()), pickle.dumps(found)

    def have_drawn(self) -> bool:
        return self._states() != self._before
