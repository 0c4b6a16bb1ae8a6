"""What a module's methods refer to, read from their bytecode without running them."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from torch import nn

T = TypeVar("T")


class Method(NamedTuple):
    name: str
    function: Any  # As the class holds it, with its decorators.
    body: Any  # Without them.
    overridden: bool


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """``functools.cache``, typed so that it takes a class."""
    return functools.cache(function)


@per_class
def methods(cls: type) -> tuple[Method, ...]:
    """Return the methods of a class and its bases, apart from ``__init__`` and ``nn.Module``'s."""
    found = []
    for base in cls.__mro__:
        if base is nn.Module or "_lbd_rewritten" in vars(base):
            continue
        for name, function in vars(base).items():
            if name != "__init__" and isinstance(function, FunctionType):
                body = inspect.unwrap(function)
                if isinstance(body, FunctionType) and body.__code__.co_argcount:
                    overridden = inspect.getattr_static(cls, name) is not function
                    found.append(Method(name, function, body, overridden))
    return tuple(found)


def _chains(code: CodeType) -> Iterator[list[str]]:
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain = [*(chain or [""]), value]  # "" is an expression, as in layers[0].dropout.
        elif name != "EXTENDED_ARG":
            if chain:
                yield chain
            loads = "LOAD_FAST" in name or name in ("LOAD_GLOBAL", "LOAD_DEREF")
            # From Python 3.13, one instruction can name two variables.
            chain = [value[-1] if isinstance(value, tuple) else value] if loads else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


@functools.cache
def chains(function: FunctionType) -> frozenset[tuple[str, ...]]:
    """Return the function's dotted names, such as ``("self", "dropout", "p")``."""
    return frozenset(map(tuple, _chains(function.__code__)))


def self_name(function: FunctionType) -> str:
    return function.__code__.co_varnames[0]


def outer_names(function: FunctionType) -> dict[str, object]:
    """Return the values of the names that the function takes from outside itself."""
    code = function.__code__
    names = {chain[0] for chain in chains(function)} - {*code.co_varnames, *code.co_cellvars}
    values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            values.pop(name, None)
    return values


def resolve(chain: tuple[str, ...], names: Mapping[str, object]) -> object:
    """Return what a name such as ``nn.functional.dropout`` refers to, or None."""
    value = names.get(chain[0])
    for attribute in chain[1:]:
        value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
    return value


@per_class
def uses(cls: type) -> dict[str, set[str]]:
    """Map each attribute of ``self`` to those read from it. "" is itself, as in a call."""
    found: dict[str, set[str]] = {}
    for method in methods(cls):
        for root, *path in chains(method.body):
            if path and root == self_name(method.body):
                found.setdefault(path[0], set()).add(path[1] if len(path) > 1 else "")
    return found


@per_class
def assigned(cls: type) -> set[str]:
    """Return the attributes that any method but ``__init__`` sets, on any object."""
    steps = (step for method in methods(cls) for step in dis.get_instructions(method.body))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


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
