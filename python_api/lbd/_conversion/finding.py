"""The calls in a function that hold a dropout, and where each gets its rate.

This only proposes sites. A layer checks the function and reads the rate at each call.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from lbd._conversion import bytecode
from lbd._conversion.source import Source, argument, dotted, walk

_DEPTH = 3  # How many plain functions deep a dropout is looked for.


class Found(NamedTuple):
    kind: type | None  # The stock layer that does the same, or lbd's. None if it stays stock.
    rate: ast.expr | None
    training: ast.expr | None = None  # None if the function has no such argument.
    through: str = ""  # The plain function that makes the call.
    veto: Callable[[nn.Module], str | None] | None = None  # Why a module has no use for a layer.
    # The rates of the dropout calls inside that plain function.
    rates: tuple[ast.expr | None, ...] = ()


class Function(NamedTuple):
    """A function that drops, with the position and name of its arguments."""

    kind: type | None
    rate: tuple[int, str] = (1, "p")
    training: tuple[int, str] | None = (2, "training")
    default: float = 0.5


# The recipes fill both tables. FUNCTIONS has torch's dropout functions, by id. FINDERS is for other
# calls: it maps a global name to the function that finds them in code which uses that name.
FUNCTIONS: dict[int, Function] = {}
FINDERS: dict[str, Callable[[Source, ast.Call], Found | None]] = {}


@bytecode.cached
def _reached(function: FunctionType, depth: int) -> frozenset[type | None]:
    if not any(kinds_in(value, depth) for value in bytecode.may_refer_to(function)):
        return frozenset()
    names = bytecode.outer_names(function)
    values = (bytecode.resolve(chain, names) for chain in bytecode.chains(function))
    return frozenset(kind for value in values for kind in kinds_in(value, depth))


def kinds_in(value: object, depth: int = _DEPTH + 1) -> frozenset[type | None]:
    """Return the kinds of dropout that calling this may run."""
    if id(value) in FUNCTIONS:
        return frozenset([FUNCTIONS[id(value)].kind])
    if type(value) is partial:
        return kinds_in(value.func, depth)
    if type(value) is torch.jit.ScriptFunction:
        return frozenset([None] * ("dropout" in str(value.graph)))
    if type(value) is not FunctionType or not depth:
        return frozenset()
    body = inspect.unwrap(value)
    library = str(body.__module__).partition(".")[0] in ("torch", "lbd", "lbd_kernels")
    return frozenset() if library or type(body) is not FunctionType else _reached(body, depth - 1)


def may_drop(method: FunctionType) -> bool:
    return bool(FINDERS.keys() & bytecode.names_in(method) or _reached(method, _DEPTH))


def _passed_on(helper: Source, node: ast.expr | None, call: ast.Call) -> ast.expr | None:
    """Return an argument of a call inside a plain function, in the terms of that one's caller."""
    if not isinstance(node, ast.Name):
        return node if isinstance(node, ast.Constant) else None
    own = helper.definition.args
    names = [part.arg for part in (*own.posonlyargs, *own.args)]
    unchanged = [*map(type, helper.stores(node.id))] == [ast.arg]
    position = names.index(node.id) if node.id in names else -1
    return argument(call, position, node.id) if unchanged else None


def _through(function: Any, call: ast.Call, depth: int) -> Found | None:
    kinds = kinds_in(function, depth)
    name = getattr(function, "__name__", None) or ast.unparse(call.func)
    if len(kinds) > 1:  # Attention may also drop its weights by F.dropout.
        kinds -= {nn.Dropout} if any(hasattr(kind, "_attend") for kind in kinds) else set()
    if not kinds:
        return None
    kind = next(iter(kinds)) if len(kinds) == 1 else None
    try:
        helper = _source(inspect.unwrap(function))
    except LookupError:
        return Found(kind, None, ast.Constant(True), name)
    inner = [found for _, _, found in calls_in(helper, depth - 1)]
    rates = [_passed_on(helper, plain_rate(helper, found.rate)[0], call) for found in inner]
    if not inner:
        return None
    gated = inner[0].training is None and plain_rate(helper, inner[0].rate)[1]
    training = _passed_on(helper, inner[0].training, call)
    same = len({rate and ast.dump(rate) for rate in rates}) == 1 and not gated
    return Found(kind, rates[0] if same else None, training, name, rates=tuple(rates))


@bytecode.cached
def _source(function: Any) -> Source:
    if type(function) is not FunctionType:
        raise LookupError
    return Source(function)


def _at(source: Source, call: ast.Call, depth: int) -> Found | None:
    function = source.resolve(call.func)
    unpacked = any(isinstance(a, ast.Starred) for a in call.args)
    if (known := FUNCTIONS.get(id(function))) is not None:
        rate = argument(call, *known.rate)
        if unpacked or (rate is None and any(k.arg is None for k in call.keywords)):
            return Found(known.kind, None)
        training = known.training and (argument(call, *known.training) or ast.Constant(True))
        return Found(known.kind, rate or ast.Constant(known.default), training)
    finders = (FINDERS[name] for name in FINDERS.keys() & bytecode.names_in(source.function))
    found = next(filter(None, (find(source, call) for find in finders)), None)
    found = found or _through(function, call, depth)
    return found._replace(rate=None) if found and unpacked else found


def calls_in(source: Source, depth: int = _DEPTH) -> Iterator[tuple[Any, tuple, Found]]:
    """Yield each call that may drop with the nodes above it, then other uses of such functions."""
    nodes, callees = list(walk(source.definition)), set[ast.AST]()
    for node, above in nodes:
        if isinstance(node, ast.Call):
            callees |= {node.func, source.assigned(node.func)}
            found = _at(source, node, depth)
            if found and (found.kind is None or not _never(source, found)):
                yield node, above, found
    # A method that a finder knows mentions dropout functions only to pick among them.
    for node, above in () if FINDERS.keys() & bytecode.names_in(source.function) else nodes:
        named = isinstance(node, ast.Name | ast.Attribute) and type(node.ctx) is ast.Load
        if named and node not in callees and kinds_in(source.resolve(node), depth):  # type: ignore[arg-type]
            yield node, above, Found(None, None, through=ast.unparse(node))


def _never(source: Source, found: Found) -> bool:
    """Whether this is attention that is written without dropout."""
    rate = found.rate and source.assigned(found.rate)
    return found.training is None and isinstance(rate, ast.Constant) and not rate.value


def is_training(node: ast.expr | None) -> bool:
    return dotted(node.operand if isinstance(node, ast.UnaryOp) else node)[1:] == ("training",)


def plain_rate(source: Source, node: ast.expr | None) -> tuple[ast.expr | None, bool]:
    """Take ``rate`` out of ``rate if self.training else 0``. Also return if that test was there."""
    node = node and source.assigned(node)
    if isinstance(node, ast.Call) and dotted(node.func) == ("float",) and len(node.args) == 1:
        return plain_rate(source, node.args[0])
    if isinstance(node, ast.IfExp) and is_training(node.test):
        on, off = (node.body, node.orelse)[:: -1 if isinstance(node.test, ast.UnaryOp) else 1]
        if isinstance(off, ast.Constant) and off.value == 0:
            return plain_rate(source, on)[0], True
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for rate, flag in ((node.left, node.right), (node.right, node.left)):
            if is_training(flag):
                return plain_rate(source, rate)[0], True
    return node, False
