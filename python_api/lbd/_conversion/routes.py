"""Sending the calls in a module's methods to layers, with no change of class.

A method is compiled again, with each ``function(*args)`` that may drop turned into::

    self._lbd_routes.run(self, key, index, function, *args) if "_lbd_routes" in self.__dict__
    else function(*args)

That code replaces the method's own, so decorators, stored bound methods and ``super()`` all reach
it. A module that was not converted has no such attribute, and runs as it did.
"""

import ast
import numbers
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from lbd._common.modes import lock
from lbd._common.modules import ROUTES
from lbd._conversion import bytecode, finding, heads
from lbd._conversion.source import Source, dotted
from lbd._layers.attention import AttentionDropout
from lbd._layers.recurrent import RecurrentDropout

_PREFIXES = {AttentionDropout: "attention_call_", RecurrentDropout: "recurrent_call_"}
_edited: set[FunctionType] = set()


class Call(NamedTuple):
    key: str
    method: Any
    found: finding.Found
    obstacle: str | None = None
    path: tuple[str, ...] = ()  # The attributes that lead from self to the rate, or to its list.
    # The same for each rate, if the call is to a function that has several.
    paths: tuple[tuple[str, ...], ...] = ()
    constant: float | None = None
    listed: bool = False
    gated: bool = False  # It is written to be off in eval().
    merged: bool = False
    # The conditions that guard the call: the path of each from self, and the value that it needs.
    guards: tuple[tuple[tuple[str, ...], bool], ...] = ()


def _describe(source: Source, key: str, node: Any, above: tuple, found: finding.Found) -> Call:
    method, own = source.function, bytecode.self_name(source.function)
    if found.kind is None:
        what = "it is passed on as a value" if found.rate is None else "lbd has no counterpart"
        return Call(key, method, found, f"{what}: {ast.unparse(getattr(node, 'func', node))}")
    if len(source.stores(own)) > 1:
        return Call(key, method, found, f"{method.__name__}() has more than one {own}")

    def path(node: ast.AST | None) -> tuple[str, ...]:
        return dotted(node)[1:] if dotted(node)[0] == own else ()

    rate, tested = finding.plain_rate(source, found.rate)
    index = _index(source, found)
    value = rate.value if isinstance(rate, ast.Constant) else rate and source.resolve(rate)
    sdpa = source.resolve(node.func) is F.scaled_dot_product_attention
    pairs = zip(above, (*above[1:], node), strict=True)
    tests = [(n, child) for n, child in pairs if isinstance(n, ast.If) and child is not n.test]
    return Call(
        key,
        method,
        found,
        path=path(rate.value if index else rate),  # type: ignore[union-attr]
        paths=tuple(map(path, found.rates)),
        constant=float(value) if isinstance(value, numbers.Real) else None,
        listed=index is not None,
        gated=tested or finding.is_training(found.training),
        merged=sdpa and heads.only_merges(node, source.definition),
        guards=tuple((path(n.test), child in n.body) for n, child in tests),
    )


def _index(source: Source, found: finding.Found) -> ast.expr | None:
    """Return the ``i`` of a rate such as ``self.rates[i]``, if it is safe to evaluate twice."""
    if not isinstance(found.rate, ast.Subscript) or found.kind in _PREFIXES:
        return None
    if dotted(found.rate.value)[0] != bytecode.self_name(source.function):
        return None
    pure = ast.Name, ast.Constant, ast.UnaryOp, ast.BinOp, ast.Attribute
    parts = (node for node in ast.walk(found.rate.slice) if isinstance(node, ast.expr))
    return found.rate.slice if all(isinstance(node, pure) for node in parts) else None


class _Reroute(ast.NodeTransformer):
    def __init__(self, own: str, edits: dict[ast.Call, tuple[str, ast.expr | None]]) -> None:
        self.own, self.edits = own, edits

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if node not in self.edits:
            return node
        (key, index), own = self.edits[node], self.own
        text = f"{own}.{ROUTES}.run({own}, {key!r}, None) if {ROUTES!r} in {own}.__dict__ else 0"
        new = Source.parse(text, node).value
        new.body.args[2:] = index or new.body.args[2], node.func, *node.args
        new.body.keywords, new.orelse = node.keywords, node
        return new


@bytecode.cached
def _read(method: FunctionType) -> tuple[list[Call], Any]:
    """Return a method's calls, and the source that sends them to layers."""
    calls, edits = list[Call](), {}
    if not finding.may_drop(method):
        return calls, None
    try:
        source = Source(method)
    except LookupError:
        why = f"the source of {method.__name__}() is missing, or has changed since it was loaded"
        return [Call("", method, finding.Found(nn.Dropout, None), why)], None
    nodes = list(finding.calls_in(source))
    nodes.sort(
        key=lambda it: (it[0].lineno, it[0].col_offset, it[0].end_lineno, it[0].end_col_offset)
    )
    for i, (node, above, found) in enumerate(nodes):
        key = f"{method.__module__}.{method.__qualname__}:{i}"
        calls.append(_describe(source, key, node, above, found))
        if not calls[-1].obstacle:
            edits[node] = key, _index(source, found)
    _Reroute(bytecode.self_name(method), edits).visit(source.definition)
    return calls, source


def rerouted(method: FunctionType) -> Source:
    return _read(method)[1] or Source(method)


def install(method: FunctionType, source: Source) -> None:
    method.__code__ = source.compile()
    _edited.add(method)


@bytecode.cached
def calls_of(cls: type) -> dict[str, list[Call]]:
    """Return the calls in a class's methods, by the names that their layers take.

    Checkpoints have these names. Each F.dropout has its own. Calls of attention, or on one list,
    share a name if they share a rate, as two branches of a method do.
    """
    with lock:
        calls = [call for method in bytecode.methods(cls) for call in _read(method)[0]]
    calls.sort(key=lambda call: bool(call.found.through or call.found.kind is None))
    named: dict[str, list[Call]] = {}
    for prefix in ("dropout_call_", *_PREFIXES.values()):
        first: dict[object, str] = {}
        own = [c for c in calls if _PREFIXES.get(c.found.kind, "dropout_call_") == prefix]  # type: ignore[arg-type]
        for i, call in enumerate(own):
            shares = (call.listed or call.found.kind in _PREFIXES) and not call.found.through
            same = (call.found.kind, call.path, call.constant, call.obstacle) if shares else i
            named.setdefault(first.setdefault(same, f"{prefix}{i}"), []).append(call)
    return named


class Routes:
    """Which of a module's attributes each of its converted calls goes to."""

    def __init__(self, cls: type, names: Iterable[str]) -> None:
        self.cls, self.names = cls, tuple(dict.fromkeys(names))
        self.by_key = {call.key: name for name in self.names for call in calls_of(cls)[name]}
        self._edit()

    def _edit(self) -> None:
        with lock:
            for name in self.names:
                for call in calls_of(self.cls).get(name, ()):
                    if call.key and call.method not in _edited:
                        install(call.method, rerouted(call.method))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._edit()
        codes = [c for m in bytecode.methods(self.cls) for c in bytecode.codes(m.__code__)]
        if self.by_key.keys() - {x for code in codes for x in code.co_consts if type(x) is str}:
            raise changed(self.cls)

    def run(self, owner: Any, key: str, index: Any, function: Any, /, *args: Any, **kw: Any) -> Any:
        name = self.by_key.get(key)
        layer = None if name is None else getattr(owner, name)
        if layer is not None and index is not None:
            layer = layer._modules.get(str(index + layer.length if index < 0 else index))
        if layer is None:
            return function(*args, **kw)
        # Tracers and global hooks expect any module that is called to be part of the model.
        return (layer if name in owner._modules else layer.forward)(owner, function, *args, **kw)


def changed(cls: type) -> RuntimeError:
    return RuntimeError(
        f"The dropout calls of {cls.__name__} are no longer those that were converted. "
        "Use the version of its code that they came from."
    )
