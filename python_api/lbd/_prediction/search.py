"""Searching a model's data and code for generators, and for code that could draw without one."""

import functools
import gc
import io
import logging
import random
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lbd._conversion.bytecode import names_in_code
from lbd._prediction.isolation import HOST_GENERATORS
from lbd._prediction.operations import OPERATORS

# Code that names one of these may draw from the system, or from a generator that it makes.
_MAKERS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "getrandom", "uuid4"}
_MAKERS |= {"randbelow", "token_bytes", "token_hex", "token_urlsafe"}
_MAKERS |= {kind.__name__ for kind in np.random.BitGenerator.__subclasses__()}
_NOT_READ = sys.stdlib_module_names - {"ctypes", "_ctypes"}
_NOT_READ |= {"torch", "numpy", "lbd", "lbd_kernels"}
_HIDE_NOTHING = _NOT_READ | {"scipy"}  # SciPy's compiled code draws from NumPy's generators.
_COMPILED = {  # The types of compiled functions and methods. Other tools' have a compiled __call__.
    *("builtin_function_or_method", "builtin_method", "cython_function_or_method"),
    *("classmethod_descriptor", "method_descriptor", "wrapper_descriptor"),
}
_TABLES = frozenset(vars(nn.Module()))
# Methods that run without being named.
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__enter__"}
_FETCHERS = {"getattr", "vars", "__dict__"}
# A tape sees the calls of operators. The last three lead everywhere.
_NOT_SEARCHED = Tensor, *OPERATORS, FrameType, logging.Logger, io.IOBase
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_HEAP_TYPE = 1 << 9
_MOST_OBJECTS = 100_000  # A longer search would cost more than most tapes save.


@functools.cache
def _is_library(package: str) -> bool:
    return "-packages" in repr(sys.modules.get(package))


def _package(value: Any) -> str:
    """A Rust class that was given no module says ``builtins``, but is a heap type."""
    package = str(getattr(value, "__module__", None)).partition(".")[0]
    is_stray = package == "builtins" and isinstance(value, type) and value.__flags__ & _HEAP_TYPE
    return "" if is_stray else package


def _owner(routine: Any) -> Any:
    """Return the class of a compiled method. A compiled function names its own module."""
    if hasattr(routine, "__objclass__"):
        return routine.__objclass__
    bound = getattr(routine, "__self__", None)
    if bound is None or getattr(routine, "__module__", None):
        return routine
    return bound if isinstance(bound, type) else type(bound)


def _is_object(value: Any) -> bool:
    return type(value) not in _ATOMS


@dataclass(frozen=True)
class Code:
    """A function without its closure, which a cache must not keep alive."""

    code: CodeType
    package: str
    scope: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, code: CodeType, scope: dict[str, Any]) -> "Code":
        return cls(code, str(scope.get("__name__")).partition(".")[0], scope)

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


@dataclass
class Findings:
    generators: set[Any] = field(default_factory=set)
    # The model may draw from a generator that is not among those.
    has_doubt: bool = False


class _Search:
    """Follows data, and reads the libraries' code or the user's: all of it, or what ``ran``.

    A method is followed only once some code that was read names it, and so is a module's attribute
    in a strict search. So a ``validation_step`` that shuffles a table does not count, nor does the
    tokenizer that it uses.
    """

    def __init__(self, is_library: bool, is_strict: bool, ran: Container[Code] | None) -> None:
        self.found, self.names = Findings(), {"forward"}
        self.is_strict = is_strict  # Compiled code is a doubt, since it may hide a generator.
        self.unread: set[Any] = set()  # The other kind of code.
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)  # Modules' attributes.
        self._is_library, self._ran, self._seen = is_library, ran, {id(sys.modules): sys.modules}
        self._scopes: list[Mapping[str, Any]] = []  # Of classes, and Python modules in the data.
        self._methods: list[Any] = []  # All of the user's, any of which may be fetched by name.
        self._fetches = False

    def follow(self, level: Iterable[Any], names: Iterable[str] = ()) -> bool:
        """Return whether that led to anything new."""
        self.names.update(names)
        seen, count = self._seen, len(self._seen)
        # What the collector does not track holds no generator, but may be an extension's.
        is_wanted = _is_object if self.is_strict else gc.is_tracked
        # After a doubt the user's generators are still needed, but libraries would lead on and on.
        while len(seen) <= _MOST_OBJECTS and not (self._is_library and self.found.has_doubt):
            named = (scope[name] for scope in self._scopes for name in self.names & scope.keys())
            takes_all = self._fetches or not self.is_strict
            attributes = [*self._unnamed] if takes_all else self.names & self._unnamed.keys()
            fetched = self._methods if self._fetches else ()
            found = chain(level, named, fetched, *map(self._unnamed.pop, attributes))
            if not (new := {id(x): x for x in filter(is_wanted, found) if id(x) not in seen}):
                break
            seen |= new
            level = [part for value in new.values() for part in self._parts(value)]
            self.found.has_doubt |= len(seen) > _MOST_OBJECTS
        return len(seen) > count

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, nn.Module):
            for name in (own := vars(value)).keys() - _TABLES:
                if _is_object(part := own.get(name)):
                    self._unnamed[name].append(part)
            hooks = *value._forward_hooks.values(), *value._forward_pre_hooks.values()
            return kind, *hooks, *value._modules.values()
        if kind is FunctionType:
            code = Code.of(value.__code__, value.__globals__)
            return code, value.__closure__, value.__defaults__, value.__kwdefaults__
        if kind is Code:
            if not (
                (self._ran is None or value in self._ran) and self._reads(value, value.package)
            ):
                return ()
            self.names |= (names := names_in_code(value.code))
            self.found.has_doubt |= not names.isdisjoint(_MAKERS)
            self._fetches |= not (self._is_library or names.isdisjoint(_FETCHERS))
            return value.values()
        if issubclass(kind, type):
            if not self._reads(value, _package(value)):
                return ()
            self._scopes.append(own := {k: x for k, x in vars(value).items() if k != "__init__"})
            self._methods += () if self._is_library else own.values()
            return *value.__bases__, *(x for name, x in own.items() if name in _IMPLICIT)
        if issubclass(kind, HOST_GENERATORS):
            self.found.generators.add(value)
            self.found.has_doubt |= issubclass(kind, random.SystemRandom)  # It has no state.
        elif issubclass(kind, ModuleType):
            self._scopes.append(vars(value))
        elif kind.__name__ in _COMPILED:
            is_counted = self.is_strict or not self._is_library
            self.found.has_doubt |= is_counted and _package(_owner(value)) not in _HIDE_NOTHING
            return [value.__self__] if kind is BuiltinMethodType else ()
        elif not issubclass(kind, _NOT_SEARCHED):
            return kind, *gc.get_referents(value)
        return ()

    def _reads(self, code: Any, package: str) -> bool:
        if package in _NOT_READ:
            return False
        if _is_library(package) != self._is_library:
            self.unread.add(code)
        return _is_library(package) == self._is_library


@functools.lru_cache(64)
def _in_libraries(
    roots: frozenset[Any], names: frozenset[str], is_strict: bool, ran: frozenset[Code] | None
) -> tuple[Findings, set[str], set[Any]]:
    """Libraries take long to read, and do not change as a user's code may in a notebook."""
    (libraries := _Search(True, is_strict, ran)).follow(roots, names)
    return libraries.found, libraries.names, libraries.unread


def search(roots: Iterable[Any], ran: Iterable[Code] | None = None) -> Findings:
    """Search all that the roots can reach, or of the code only that which ``ran``."""
    only = None if ran is None else frozenset(x for x in ran if x.package not in _NOT_READ)
    own = _Search(False, True, only)
    # lbd itself calls ctypes, so that counts only where the model's code names it.
    findings, level = [own.found], [*roots, *(x for x in only or () if x.package != "ctypes")]
    # An attribute that no code names may be fetched by a name that is worked out. Its generators
    # count, but not its compiled code, or merely holding a table would.
    for is_strict in (True, False):
        own.is_strict = is_strict
        is_new = own.follow(level)
        while is_new:
            asked = frozenset(own.unread), frozenset(own.names), is_strict, only
            found, names, onward = _in_libraries(*asked)
            findings.append(found)
            is_new = own.follow(onward, names)  # A library may call the user's code too.
    generators = set[Any]().union(*(found.generators for found in findings))
    return Findings(generators, any(found.has_doubt for found in findings))
