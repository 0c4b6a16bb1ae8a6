"""What functions refer to, read from their bytecode without running them."""

import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from torch import nn

F = TypeVar("F", bound=Callable[..., Any])


def cached(function: F) -> F:
    """``functools.cache``, typed so that it takes classes and functions."""
    return functools.cache(function)  # type: ignore[return-value]


@cached
def methods(cls: type) -> dict[FunctionType, bool]:
    """Map the undecorated methods of a class and its bases to whether each is overridden."""
    found: dict[FunctionType, bool] = {}
    names = {"__init__"}
    for base in cls.__mro__:
        own = {} if base is nn.Module else vars(base)
        for name, function in own.items():
            body = inspect.unwrap(function) if isinstance(function, FunctionType) else None
            if name != "__init__" and isinstance(body, FunctionType) and body.__code__.co_argcount:
                found[body] = found.get(body, True) and name in names
        names |= own.keys()
    return found


def codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


@cached
def names_in_code(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in codes(code) for name in part.co_names)


def names_in(function: FunctionType) -> frozenset[str]:
    return names_in_code(function.__code__)


@cached
def chains(function: FunctionType) -> frozenset[tuple[str, ...]]:
    """Return the function's dotted names, such as ``("self", "dropout", "p")``."""
    found, chain = set(), list[str]()
    for step in (s for code in codes(function.__code__) for s in dis.get_instructions(code)):
        name, value = step.opname, step.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain = [*(chain or [""]), value]  # "" is an expression, as in layers[0].dropout.
        elif name != "EXTENDED_ARG":
            found.add(tuple(chain))
            loads = "LOAD_FAST" in name or name in ("LOAD_GLOBAL", "LOAD_DEREF")
            # From Python 3.13, one instruction can name two variables.
            chain = [value[-1] if isinstance(value, tuple) else value] if loads else []
    return frozenset(found - {()})


def self_name(function: FunctionType) -> str:
    return function.__code__.co_varnames[0]


def _imported(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the names that the function imports for itself, if their modules are loaded."""
    module = value = None
    for step in dis.get_instructions(function):
        if step.opname == "IMPORT_NAME":
            module, value = sys.modules.get(step.argval), sys.modules.get(step.argval.split(".")[0])
            path = step.argval.split(".")[1:]  # "import a.b as c" fetches b from a.
        elif step.opname == "IMPORT_FROM" and module is not None:
            value = module if step.argval in path else vars(module).get(step.argval)
        elif step.opname in ("STORE_FAST", "STORE_DEREF") and value is not None:
            yield step.argval, value
            value = None


@cached
def outer_names(function: FunctionType) -> dict[str, object]:
    """Return the values of the names that the function takes from outside itself."""
    code, names = function.__code__, names_in(function)
    outer = names - {*code.co_varnames, *code.co_cellvars}
    values = {name: function.__globals__[name] for name in outer & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            values.pop(name, None)
    imports = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    return values | dict(_imported(function) if imports else ())


def resolve(chain: tuple[str, ...], names: Mapping[str, object]) -> object:
    """Return what a name such as ``nn.functional.dropout`` refers to, or None."""
    value = names.get(chain[0])
    for attribute in chain[1:]:
        value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
    return value


def may_refer_to(function: FunctionType) -> list[object]:
    """Return a superset of what :func:`chains` resolve to. It is a hundred times quicker."""
    found, seen = list(outer_names(function).values()), set()
    for value in found:
        if isinstance(value, ModuleType) and value not in seen:
            seen.add(value)
            found += [vars(value)[name] for name in names_in(function) & vars(value).keys()]
    return found


@cached
def mentions(cls: type, attribute: str) -> frozenset[tuple[str, ...]]:
    """Return the dotted names in a class's methods that go through an attribute, from "self"."""
    return frozenset(
        ("self" if chain[0] == self_name(body) else "", *chain[1:])
        for body in methods(cls)
        if attribute in names_in(body)
        for chain in chains(body)
        if attribute in chain[1:]
    )


def uses(cls: type, attribute: str) -> set[str]:
    """Return what the methods read from an attribute of ``self``. "" is itself, as in a call."""
    return {(*c, "")[2] for c in mentions(cls, attribute) if c[:2] == ("self", attribute)}


def fingerprint(code: CodeType) -> list[object]:
    """Return the instructions, less those that depend on what was compiled along with them."""
    found: list[object] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if isinstance(value, CodeType):
            found.append(fingerprint(value))
        elif name not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            jump = instruction.opcode in dis.hasjrel
            found.append((name.replace("LOAD_METHOD", "LOAD_ATTR"), None if jump else value))
    return found


@cached
def edits_in_place(cls: type) -> bool:
    """Whether forward has something like ``h += f(h)`` or ``h.add_(y)``."""
    for body in (body for body in methods(cls) if body.__name__ == "forward"):
        for last, step in itertools.pairwise(dis.get_instructions(body)):
            augments = "INPLACE" in step.opname or (step.opname, step.argrepr[1:]) == (
                "BINARY_OP",
                "=",
            )
            if augments and not last.opname.startswith(("BUILD", "LOAD_CONST", "LOAD_SMALL")):
                return True
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and re.search("[^_]_$", step.argval):
                return True
    return False
