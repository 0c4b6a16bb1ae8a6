"""The calls in a module's methods that hold a dropout, and where each gets its rate."""

import ast
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from lbd._conversion import bytecode, source
from lbd._conversion.bytecode import Method
from lbd._conversion.source import dotted
from lbd._layers.attention import MULTI_HEAD_RATE, AttentionDropout
from lbd._layers.recurrent import RecurrentDropout
from lbd_kernels import torch_private

_LAYERS = (
    (F.dropout, nn.Dropout),
    (F.dropout1d, nn.Dropout1d),
    (F.dropout2d, nn.Dropout2d),
    (F.dropout3d, nn.Dropout3d),
)
_HUGGING_FACE = "ALL_ATTENTION_FUNCTIONS"  # The table from which its models pick their attention.
_UNGATED = "its rate does not depend on self.training alone, so a layer would differ in eval()"


class DropoutCall(NamedTuple):
    method: Method
    layer: type[nn.Module] = nn.Dropout
    position: tuple[int | None, ...] = ()
    rate: str = ""  # The source of its argument. For one from a list, that of the list.
    conditional: bool = False
    obstacle: str | None = None
    listed: bool = False
    # The conditions that guard the call, and the value that each must have.
    switches: tuple[tuple[str, bool], ...] = ()


class _Found(NamedTuple):
    layer: type[nn.Module]
    rate: ast.expr
    obstacle: str | None = None


def position_of(call: ast.Call) -> tuple[int | None, ...]:
    """Identify a call by its whole span: in ``F.dropout(x).relu()``, two calls start together."""
    return call.lineno, call.col_offset, call.end_lineno, call.end_col_offset


def dropout_arguments(call: ast.Call) -> dict[str | None, ast.expr]:
    positional = zip(("input", "p", "training", "inplace"), call.args, strict=False)
    return dict([*positional, *((keyword.arg, keyword.value) for keyword in call.keywords)])


def _layer_for(function: object) -> type[nn.Module] | None:
    return next((layer for known, layer in _LAYERS if function is known), None)


def _is_training(method: Method, node: ast.expr | None) -> bool:
    return node is not None and dotted(node) == (bytecode.self_name(method.body), "training")


def _is_zero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0


def _plain_dropout(method: Method, call: ast.Call, function: object, _: ast.AST) -> _Found | None:
    if not (layer := _layer_for(function)):
        return None
    arguments, obstacle = dropout_arguments(call), None
    if None in arguments or any(isinstance(a, ast.Starred) for a in call.args):
        obstacle = "its arguments are unpacked at run time"
    elif not _is_training(method, arguments.get("training")):
        obstacle = "it does not pass training=self.training, so a layer would differ in eval()"
    return _Found(layer, arguments.get("p", ast.Constant(0.5)), obstacle)


def _assigned(node: ast.expr, definition: ast.AST) -> ast.expr:
    """Follow a local variable that is assigned once."""
    if not isinstance(node, ast.Name):
        return node
    nodes = list(ast.walk(definition))
    stores = [
        n for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store and n.id == node.id
    ]
    values = [n.value for n in nodes if isinstance(n, ast.Assign) and n.targets == stores]
    is_argument = any(isinstance(n, ast.arg) and n.arg == node.id for n in nodes)
    return values[0] if values and not is_argument else node


def _in_training(method: Method, node: ast.expr) -> ast.expr | None:
    """Return ``rate``, of ``rate if self.training else 0`` and its like."""
    if isinstance(node, ast.IfExp):
        test, on, off = node.test, node.body, node.orelse
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, on, off = test.operand, off, on
        return on if _is_training(method, test) and _is_zero(off) else None
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for rate, flag in ((node.left, node.right), (node.right, node.left)):
            if _is_training(method, flag):
                return rate
    return None


def _attention(
    method: Method, call: ast.Call, function: object, definition: ast.AST
) -> _Found | None:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if function is F.multi_head_attention_forward and len(call.args) > MULTI_HEAD_RATE:
        gated = _is_training(method, keywords.get("training"))
        return _Found(AttentionDropout, call.args[MULTI_HEAD_RATE], None if gated else _UNGATED)
    rate = None
    if function is F.scaled_dot_product_attention:
        rate = keywords.get("dropout_p", call.args[4] if len(call.args) > 4 else None)
    elif _HUGGING_FACE in method.body.__code__.co_names and len(call.args) > 3:
        on_self = dotted(call.args[0]) == (bytecode.self_name(method.body),)
        rate = keywords.get("dropout") if on_self and isinstance(call.func, ast.Name) else None
    if rate is None or _is_zero(rate := _assigned(rate, definition)):
        return None
    own = _in_training(method, rate)
    return _Found(AttentionDropout, own or rate, None if own else _UNGATED)


def _recurrent(method: Method, call: ast.Call, function: object, _: ast.AST) -> _Found | None:
    if dotted(call.func) not in torch_private.RECURRENT_CALLS:
        return None
    return _Found(RecurrentDropout, ast.parse("self.dropout", mode="eval").body)


class _Family(NamedTuple):
    prefix: str
    find: Callable[[Method, ast.Call, object, ast.AST], _Found | None]
    # Whether a method that has this dotted name, for this object, is worth parsing.
    hint: Callable[[Method, tuple[str, ...], object], bool]


def _in_torch(method: Method) -> bool:
    return str(method.body.__module__).startswith("torch.nn.")


_FAMILIES = (
    _Family(
        "dropout_call_", _plain_dropout, lambda m, _, f: bool(_layer_for(f)) and not _in_torch(m)
    ),
    _Family(
        "attention_call_",
        _attention,
        lambda _, chain, f: (
            f is F.scaled_dot_product_attention
            or f is F.multi_head_attention_forward
            or chain[0] == _HUGGING_FACE
        ),
    ),
    _Family(
        "recurrent_call_",
        _recurrent,
        lambda m, chain, _: chain in torch_private.RECURRENT_CALLS and _in_torch(m),
    ),
)


def _obstacle(method: Method, found: _Found, parent: ast.AST) -> str | None:
    if method.overridden:
        return f"it is in a base class's {method.name}(), which has been overridden"
    if source.decorate_like(method.function, method.body) is None:
        return f"{method.name}() has a decorator that cannot be copied"
    return found.obstacle or ("its result is not used" if isinstance(parent, ast.Expr) else None)


def _inner_names(above: tuple[ast.AST, ...]) -> set[str]:
    """Return the local names of the comprehensions and nested functions that enclose a call."""
    scopes: list[ast.AST] = []
    for node in above[1:]:
        scopes += [part.target for part in getattr(node, "generators", ())]
        scopes += [node] * isinstance(node, ast.FunctionDef | ast.Lambda)
    nodes = [node for scope in scopes for node in ast.walk(scope)]
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    return stored | {n.arg for n in nodes if isinstance(n, ast.arg)}


def _shadowed(method: Method, rate: ast.expr, above: tuple[ast.AST, ...]) -> str | None:
    used = {node.id for node in ast.walk(rate) if isinstance(node, ast.Name)}
    if _inner_names(above) & {*used, bytecode.self_name(method.body)}:
        return f"its rate, {ast.unparse(rate)}, is known only at run time"
    return None


def _switches(call: ast.Call, above: tuple[ast.AST, ...]) -> Iterator[tuple[str, bool]]:
    for node, child in zip(above, (*above[1:], call), strict=True):
        if isinstance(node, ast.If) and child is not node.test:
            yield ast.unparse(node.test), child in node.body


def _calls_in(method: Method, family: _Family) -> list[DropoutCall]:
    body = method.body
    names = bytecode.outer_names(body)
    if not any(family.hint(method, c, bytecode.resolve(c, names)) for c in bytecode.chains(body)):
        return []
    text = source.text_of(body)
    definition = text and source.definition_in(ast.parse(text), body.__code__)
    if not definition:
        reason = f"the source of {method.name}() is missing, or has changed since it was loaded"
        return [DropoutCall(method, obstacle=reason)]
    calls = []
    for call, above in source.walk(definition):
        function = bytecode.resolve(dotted(call.func), names)
        if found := family.find(method, call, function, definition):
            rate, conditional = found.rate, any(isinstance(n, ast.If | ast.IfExp) for n in above)
            listed = family.find is _plain_dropout and isinstance(rate, ast.Subscript)
            rate = rate.value if listed else rate  # type: ignore[attr-defined]
            about = (
                conditional,
                _obstacle(method, found, above[-1]) or _shadowed(method, rate, above),
                listed,
                (*_switches(call, above),),
            )
            calls.append(
                DropoutCall(method, found.layer, position_of(call), ast.unparse(rate), *about)
            )
    return sorted(calls, key=lambda call: call.position)


@bytecode.per_class
def calls_of(cls: type) -> dict[str, list[DropoutCall]]:
    """Return the calls in a class's methods, by the names that their layers would take.

    Stored files have these names. Each plain ``F.dropout`` has its own. Other calls share one if
    they have the same rate, as two branches of an attention method do.
    """
    named: dict[str, list[DropoutCall]] = {}
    distinct = {
        method.function: method for method in bytecode.methods(cls)
    }  # One may have two names.
    for family in _FAMILIES:
        first: dict[object, str] = {}
        for i, call in enumerate(c for m in distinct.values() for c in _calls_in(m, family)):
            alone = family.find is _plain_dropout and not call.listed
            kind = i if alone else (call.layer, call.rate, call.obstacle)
            named.setdefault(first.setdefault(kind, f"{family.prefix}{i}"), []).append(call)
    return named


def value_of(module: nn.Module, method: Method, text: str) -> Any:
    """Return the value of a constant or an attribute, perhaps inside float(). Otherwise None."""
    node = ast.parse(text, mode="eval").body
    if isinstance(node, ast.Call) and dotted(node.func) == ("float",) and len(node.args) == 1:
        node = node.args[0]
    if isinstance(node, ast.Constant):
        return node.value
    body, (root, *path) = method.body, dotted(node)
    value = module if root == bytecode.self_name(body) else bytecode.outer_names(body).get(root)
    for attribute in path:
        value = getattr(value, attribute, None)
    return value


def rates_of(module: nn.Module, call: DropoutCall) -> list[float] | None:
    """Return the call's drop rate, or each in its list, if they are known before it runs."""
    value = value_of(module, call.method, call.rate)
    rates = value if call.listed else [value]
    known = isinstance(rates, list | tuple) and all(isinstance(p, numbers.Real) for p in rates)
    return [*map(float, rates)] if known and rates else None


def is_reassigned(cls: type, call: DropoutCall) -> bool:
    """Whether the rate is a property, or some method sets it, as a schedule would."""
    attribute = call.rate.partition(".")[2].partition(".")[0]
    is_property = isinstance(getattr(cls, attribute, None), property)
    return is_property or attribute in bytecode.assigned(cls)


def is_switched_off(module: nn.Module, call: DropoutCall) -> bool:
    """Whether the call is in a branch that a flag such as ``self.fused_attn`` rules out."""
    own = [(test, wanted) for test, wanted in call.switches if not test.endswith(".training")]
    return any(value_of(module, call.method, test) is (not wanted) for test, wanted in own)
