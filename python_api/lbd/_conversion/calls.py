"""Sending the calls in a module's methods to layers.

The module gets a subclass of its class, with the edits that its author would make:

* ``F.dropout(x, self.rate, self.training)`` becomes ``self.dropout_call_0(x)``;
* ``F.dropout(x, self.rates[i], self.training)`` becomes ``self.dropout_call_0[i](x)``;
* an attention or recurrent ``function(*args)`` becomes ``self.attention_call_0(function, *args)``.

Nothing global is patched, the rest of the method runs at full speed, and compilers see ordinary
code.
"""

import abc
import ast
import functools
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from lbd._common.modes import lock
from lbd._conversion import bytecode, heads, source
from lbd._conversion.bytecode import Method
from lbd._conversion.finding import DropoutCall, calls_of, dropout_arguments, position_of
from lbd._layers.inner import InnerDropout


def _origin(cls: type) -> tuple[type, frozenset[str]]:
    return vars(cls).get("_lbd_rewritten", (cls, frozenset()))


def stock_class(module: nn.Module) -> type:
    return _origin(type(module))[0]


def dropout_calls(module: nn.Module) -> dict[str, list[DropoutCall]]:
    """Return the calls in the module's methods, by the names that their layers would take."""
    return calls_of(stock_class(module))


def _redirect(node: ast.Call, call: DropoutCall, layer: ast.expr) -> None:
    if issubclass(call.layer, InnerDropout):
        node.args.insert(0, node.func)
    else:
        arguments: Any = dropout_arguments(node)
        node.args, node.keywords = [arguments["input"]], []
        if call.listed:
            layer = ast.Subscript(layer, arguments["p"].slice, ast.Load())
    node.func = layer


def _rewrite(method: Method, layers: dict[DropoutCall, str]) -> FunctionType | None:
    """Return the method with these calls sent to the layers of these names."""
    body, calls = method.body, {call.position: call for call in layers}
    tree = ast.parse(source.text_of(body) or "")
    definition = source.definition_in(tree, body.__code__)
    assert definition is not None
    for node, _ in list(source.walk(definition)):
        if call := calls.get(position_of(node)):
            owner = ast.Name(bytecode.self_name(body), ast.Load())
            function = bytecode.resolve(source.dotted(node.func), bytecode.outer_names(body))
            if function is F.scaled_dot_product_attention and heads.only_merges(node, definition):
                node.keywords.append(ast.keyword("merged", ast.Constant(True)))
            _redirect(node, call, ast.Attribute(owner, layers[call], ast.Load()))
    code = source.compile_like(ast.fix_missing_locations(tree), body.__code__)
    assert code is not None
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
    rewritten = source.copy_function(body, code, tuple(cells[name] for name in code.co_freevars))
    return source.decorate_like(method.function, rewritten)


def _blank(cls: type, names: frozenset[str | int]) -> object:
    """Start to unpickle or copy a module. Pickles name this function, and old ones give numbers."""
    known = frozenset(f"dropout_call_{n}" if isinstance(n, int) else n for n in names)
    return object.__new__(_subclass(cls, known))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _blank, _origin(type(module)), module.__getstate__()


def _unannounced_subclass(cls: type, namespace: dict[str, Any]) -> type:
    """Run neither the metaclass nor ``__init_subclass__``, which may fill a registry."""
    new: Any = abc.ABCMeta.__new__ if isinstance(cls, abc.ABCMeta) else type.__new__
    with lock:
        own = vars(cls).get("__init_subclass__")
        type.__setattr__(cls, "__init_subclass__", classmethod(lambda cls: None))
        try:
            return new(type(cls), cls.__name__, (cls,), namespace)
        finally:
            if own is None:
                type.__delattr__(cls, "__init_subclass__")
            else:
                type.__setattr__(cls, "__init_subclass__", own)


@functools.cache
def _subclass(cls: type, names: frozenset[str]) -> type:
    if not names:
        return cls
    calls, by_method = calls_of(cls), dict[Method, dict[DropoutCall, str]]()
    for name in names:
        if name not in calls or calls[name][0].obstacle:
            raise RuntimeError(
                f"The dropout calls of {cls.__name__} are no longer those that were converted. "
                "Use the version of its code that they came from."
            )
        for call in calls[name]:
            by_method.setdefault(call.method, {})[call] = name
    new = {method.function: _rewrite(method, layers) for method, layers in by_method.items()}
    visible = (method for method in bytecode.methods(cls) if not method.overridden)
    namespace = {method.name: new[method.function] for method in visible if method.function in new}
    # Libraries look classes up by name, so the subclass keeps all of its base's.
    identity = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    own = {"_lbd_rewritten": (cls, names), "__reduce_ex__": _reduce}
    return _unannounced_subclass(cls, {**namespace, **identity, **own})


def routed(module: nn.Module) -> list[str]:
    return list(_origin(type(module))[1])


def route_calls(module: nn.Module) -> None:
    """Send the module's calls to the layers that it has for them, and leave the rest as written."""
    present = frozenset(dropout_calls(module).keys() & module._modules.keys())
    module.__class__ = _subclass(stock_class(module), present)
