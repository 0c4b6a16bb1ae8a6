"""Turning a module's ``F.dropout`` calls into calls of layers.

The module gets a subclass of its class, in which ``F.dropout(x, self.rate, self.training)`` has
become ``self.dropout_call_0(x)``: the edit that its author would make. Nothing global is patched,
the rest of the method runs at full speed, and compilers see ordinary code.
"""

import ast
import functools
import linecache
import numbers
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from lbd._conversion import bytecode
from lbd._conversion.bytecode import Method

PREFIX = "dropout_call_"
_LAYERS = (
    (F.dropout, nn.Dropout),
    (F.dropout1d, nn.Dropout1d),
    (F.dropout2d, nn.Dropout2d),
    (F.dropout3d, nn.Dropout3d),
)


class DropoutCall(NamedTuple):
    method: Method
    layer: type[nn.Module] = nn.Dropout
    position: tuple[int, int] = (0, 0)
    rate: str = ""  # The source of its argument.
    conditional: bool = False
    obstacle: str | None = None


def _layer_for(function: object) -> type[nn.Module] | None:
    return next((layer for known, layer in _LAYERS if function is known), None)


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return *_dotted(node.value), node.attr
    return (node.id,) if isinstance(node, ast.Name) else ("",)


def _arguments(call: ast.Call) -> dict[str | None, ast.expr]:
    positional = zip(("input", "p", "training", "inplace"), call.args, strict=False)
    return dict([*positional, *((keyword.arg, keyword.value) for keyword in call.keywords)])


def _walk(node: ast.AST, above: tuple[ast.AST, ...] = ()) -> Iterator[tuple[ast.Call, Any]]:
    """Yield each call below a node, with its ancestors. A nested class has another ``self``."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child, (*above, node)
        if not isinstance(child, ast.ClassDef):
            yield from _walk(child, (*above, node))


def _code_in(parent: CodeType, like: CodeType) -> CodeType | None:
    for code in parent.co_consts:
        if isinstance(code, CodeType):
            if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
                return code
            if found := _code_in(code, like):
                return found
    return None


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    # The whole file, though none of it is run, so that closures and private names come out alike.
    return _code_in(compile(tree, like.co_filename, "exec", dont_inherit=True), like)


def _definition(tree: ast.Module, code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return node
    return None


@functools.cache
def _source(function: FunctionType) -> str | None:
    """Return the text of the function's file, if that is still what the function came from."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree = ast.parse(text)
        again = _compile(tree, code)
    except (SyntaxError, ValueError):
        return None
    same = again and bytecode.fingerprint(again) == bytecode.fingerprint(code)
    return text if same and _definition(tree, code) else None


def _copy(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    return copy


def _decorate_like(function: Any, body: FunctionType) -> FunctionType | None:
    """Return ``body`` inside copies of the function's decorators, or None if they defy that."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return body
    inner = _decorate_like(wrapped, body)
    cells = getattr(function, "__closure__", None) or ()
    held = [cell != CellType() and cell.cell_contents is wrapped for cell in cells]  # Not empty.
    if inner is None or not any(held):
        return None
    closure = tuple(CellType(inner) if it else cell for cell, it in zip(cells, held, strict=True))
    copy = _copy(function, function.__code__, closure)
    vars(copy)["__wrapped__"] = inner
    return copy


def _obstacle(method: Method, call: ast.Call, parent: ast.AST) -> str | None:
    arguments = _arguments(call)
    if method.overridden:
        return f"it is in a base class's {method.name}(), which has been overridden"
    if _decorate_like(method.function, method.body) is None:
        return f"{method.name}() has a decorator that cannot be copied"
    if None in arguments or any(isinstance(a, ast.Starred) for a in call.args):
        return "its arguments are unpacked at run time"
    follows = (bytecode.self_name(method.body), "training")
    if "training" not in arguments or _dotted(arguments["training"]) != follows:
        return "it does not pass training=self.training, so a layer would differ in eval()"
    return "its result is not used" if isinstance(parent, ast.Expr) else None


def _calls_in(method: Method) -> list[DropoutCall]:
    body = method.body
    names = bytecode.outer_names(body)
    if not any(_layer_for(bytecode.resolve(chain, names)) for chain in bytecode.chains(body)):
        return []
    source = _source(body)
    definition = source and _definition(ast.parse(source), body.__code__)
    if not definition:
        reason = f"the source of {method.name}() is missing, or has changed since it was loaded"
        return [DropoutCall(method, obstacle=reason)]
    found = []
    for call, above in _walk(definition):
        if layer := _layer_for(bytecode.resolve(_dotted(call.func), names)):
            rate = ast.unparse(_arguments(call).get("p", ast.Constant(0.5)))
            conditional = any(isinstance(node, ast.If | ast.IfExp) for node in above)
            obstacle = _obstacle(method, call, above[-1])
            position = call.lineno, call.col_offset
            found.append(DropoutCall(method, layer, position, rate, conditional, obstacle))
    return sorted(found, key=lambda call: call.position)


def _origin(cls: type) -> tuple[type, frozenset[int]]:
    return vars(cls).get("_lbd_rewritten", (cls, frozenset()))


@functools.cache
def _calls_of(cls: type) -> tuple[DropoutCall, ...]:
    own = (m for m in bytecode.methods(cls) if not str(m.body.__module__).startswith("torch.nn."))
    distinct = {method.function: method for method in own}.values()  # One may have two names.
    return tuple(call for method in distinct for call in _calls_in(method))


def dropout_calls(module: nn.Module) -> dict[str, DropoutCall]:
    """Return the calls in the module's methods, by the names that their layers would take."""
    return {f"{PREFIX}{i}": call for i, call in enumerate(_calls_of(_origin(type(module))[0]))}


def rate_of(module: nn.Module, call: DropoutCall) -> float | None:
    """Return the call's drop rate, if it is a constant or an attribute, perhaps inside float()."""
    node = ast.parse(call.rate, mode="eval").body
    if isinstance(node, ast.Call) and _dotted(node.func) == ("float",) and len(node.args) == 1:
        node = node.args[0]
    if isinstance(node, ast.Constant):
        value: object = node.value
    else:
        body, (root, *path) = call.method.body, _dotted(node)
        value = module if root == bytecode.self_name(body) else bytecode.outer_names(body).get(root)
        for attribute in path:
            value = getattr(value, attribute, None)
    return float(value) if isinstance(value, numbers.Real) else None


def _rewrite(method: Method, layers: dict[tuple[int, int], str]) -> FunctionType | None:
    """Return the method with the calls at these positions sent to the layers of these names."""
    body = method.body
    tree = ast.parse(_source(body) or "")
    definition = _definition(tree, body.__code__)
    assert definition is not None
    names = bytecode.outer_names(body)
    for call, _ in list(_walk(definition)):
        layer = layers.get((call.lineno, call.col_offset))
        # In F.dropout(x).relu(), two calls start at one position.
        if layer and _layer_for(bytecode.resolve(_dotted(call.func), names)):
            call.args, call.keywords = [_arguments(call)["input"]], []
            owner = ast.Name(bytecode.self_name(body), ast.Load())
            call.func = ast.Attribute(owner, layer, ast.Load())
    code = _compile(ast.fix_missing_locations(tree), body.__code__)
    assert code is not None
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
    rewritten = _copy(body, code, tuple(cells[name] for name in code.co_freevars))
    return _decorate_like(method.function, rewritten)


def _blank(cls: type, indices: frozenset[int]) -> object:
    """Start to unpickle or copy a module. Pickles name this function."""
    return object.__new__(_subclass(cls, indices))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _blank, _origin(type(module)), module.__getstate__()


@functools.cache
def _subclass(cls: type, indices: frozenset[int]) -> type:
    if not indices:
        return cls
    calls, by_method = _calls_of(cls), dict[Method, dict[tuple[int, int], str]]()
    for i in indices:
        if i >= len(calls) or calls[i].obstacle:
            raise RuntimeError(
                f"The F.dropout calls of {cls.__name__} are no longer those that were converted. "
                "Use the version of its code that they came from."
            )
        by_method.setdefault(calls[i].method, {})[calls[i].position] = f"{PREFIX}{i}"
    new = {method.function: _rewrite(method, layers) for method, layers in by_method.items()}
    visible = (method for method in bytecode.methods(cls) if not method.overridden)
    namespace = {method.name: new[method.function] for method in visible if method.function in new}
    # Libraries look classes up by name, so the subclass keeps all of its base's.
    identity = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    own = {"_lbd_rewritten": (cls, indices), "__reduce_ex__": _reduce}
    return type(cls)(cls.__name__, (cls,), {**namespace, **identity, **own})  # type: ignore[misc]


def routed(module: nn.Module) -> list[str]:
    return [f"{PREFIX}{i}" for i in _origin(type(module))[1]]


def route_calls(module: nn.Module) -> None:
    """Send the module's calls to the layers that it has for them, and the rest to ``F.dropout``."""
    present = (i for i, name in enumerate(dropout_calls(module)) if name in module._modules)
    module.__class__ = _subclass(_origin(type(module))[0], frozenset(present))
