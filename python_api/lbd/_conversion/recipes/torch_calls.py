"""torch's functions that drop, wherever a module's code calls them."""

import ast
import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn

from lbd._common.modules import ROUTES
from lbd._conversion import bytecode, usage
from lbd._conversion.finding import FINDERS, FUNCTIONS, Found, Function, kinds_in
from lbd._conversion.recipes.torch_nn import RUNS_CHILDREN
from lbd._conversion.routes import Call, Routes, calls_of
from lbd._conversion.sites import Recipe, Site
from lbd._conversion.source import Source, called_by, dotted
from lbd._conversion.tree import Tree, join, place_of
from lbd._layers import calls
from lbd._layers.attention import MULTI_HEAD_RATE, AttentionDropout
from lbd._layers.calls import AtCall, follow
from lbd._layers.recurrent import RecurrentDropout
from lbd_kernels import torch_private

LAYERS: dict[type, Any] = {
    nn.Dropout: calls.DropoutAtCall,
    nn.Dropout1d: calls.Dropout1dAtCall,
    nn.Dropout2d: calls.Dropout2dAtCall,
    nn.Dropout3d: calls.Dropout3dAtCall,
}
_OTHERS = "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"
FUNCTIONS |= {
    **{id(layer._function[0]): Function(kind) for kind, layer in LAYERS.items()},
    id(F.scaled_dot_product_attention): Function(AttentionDropout, (4, "dropout_p"), None, 0.0),
    id(F.multi_head_attention_forward): Function(
        AttentionDropout, (MULTI_HEAD_RATE, "dropout_p"), (13, "training")
    ),
    **{id(getattr(F, name)): Function(None) for name in _OTHERS[2:]},
    **{id(getattr(torch, name + end)): Function(None) for name in _OTHERS for end in ("", "_")},
}


def _one_layer(module: nn.Module) -> str | None:
    return "it has one layer, so nothing lies between its layers" * (module.num_layers == 1) or None


def _recurrent(source: Source, call: ast.Call) -> Found | None:
    in_torch = source.function.__module__.startswith("torch.nn.")
    if not in_torch or dotted(call.func) not in torch_private.RECURRENT_CALLS:
        return None
    rate, training = (ast.parse(f"self.{n}", mode="eval").body for n in ("dropout", "training"))
    return Found(RecurrentDropout, rate, training, veto=_one_layer)


FINDERS |= {module: _recurrent for module, _ in torch_private.RECURRENT_CALLS}


def _rates(module: nn.Module, call: Call) -> list[float | None]:
    value = follow(module, call.path) if call.path else call.constant
    values = value if call.listed and isinstance(value, list | tuple) else [value]
    return [float(p) if isinstance(p, numbers.Real) else None for p in values]


def _doubt(module: nn.Module, call: Call, rate: float | None) -> str | None:
    if bytecode.methods(type(module)).get(call.method):
        return f"it is in a base class's {call.method.__name__}(), which has been overridden"
    flags = ((follow(module, path), on) for path, on in call.guards if path != ("training",))
    if call.found.kind is AttentionDropout and any(flag is (not on) for flag, on in flags):
        return "its module has been set to take another branch"
    guarded = rate == 0 and call.guards and call.found.kind is not AttentionDropout
    return "its rate is 0, and the call is under an if" if guarded else None


def _builds_dropout(value: object, depth: int = 1) -> bool:
    if not (isinstance(value, type) and issubclass(value, nn.Module)):
        return False
    start = inspect.unwrap(value.__init__)
    inner = bytecode.may_refer_to(start) if depth and inspect.isfunction(start) else ()
    return issubclass(value, torch_private.AnyDropout) or any(_builds_dropout(x, 0) for x in inner)


@bytecode.cached
def _hazards(cls: type) -> tuple[dict[str, object], list[str]]:
    """Return a class's static methods, and the names of the methods that may build new dropout."""
    own = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    static = {k: v.__func__ for k, v in own.items() if type(v) in (staticmethod, classmethod)}
    likely = (
        m for m in bytecode.methods(cls) if any(map(_builds_dropout, bytecode.may_refer_to(m)))
    )
    return static, [m.__name__ for m in likely if any(map(_builds_dropout, called_by(m)))]


def _out_of_reach(tree: Tree, name: str, known: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the dropout that stays stock, but that the report must not pass over."""
    module = tree.modules[name]
    static, builders = _hazards(type(module))
    for method in builders:
        if any(usage.forward_uses(type(m), (method,)) for m in (module, *tree.ancestors(name))):
            yield f"{method}()", "it may build new dropout layers while the model runs"
    for attribute, value in (static | vars(module)).items():
        if type(value) is float and "drop" in attribute and 0 < value < 1:
            if attribute not in known and bytecode.uses(type(module), attribute):
                yield attribute, "it is a number that the module applies in its own way"
        elif callable(value) and attribute != "forward" and kinds_in(value):
            yield attribute, "it is a function that the module holds, and not a method"


class Calls(Recipe):
    origin = "call"

    def find(self, tree: Tree, name: str, module: nn.Module) -> Iterator[Site]:
        named = calls_of(type(module))
        for attribute, own in named.items():
            if attribute not in getattr(vars(module).get(ROUTES), "names", ()):
                taken = "its module has an attribute of that name" * hasattr(module, attribute)
                veto = own[0].found.veto
                if obstacle := own[0].obstacle or taken or (veto and veto(module)):
                    yield Site(join(name, attribute), self, obstacle=obstacle)
                    continue
            yield from self._sites(tree, name, attribute, own)
        every = [call for own in named.values() for call in own if not call.obstacle]
        known = {
            n for c in every for n in c.path[:1] or bytecode.names_in(c.method) if not c.constant
        }
        for attribute, obstacle in _out_of_reach(tree, name, known):
            yield Site(join(name, attribute), self, obstacle=obstacle)

    def _sites(self, tree: Tree, name: str, attribute: str, own: list[Call]) -> Iterator[Site]:
        module, call = tree.modules[name], own[0]
        for i, rate in enumerate(_rates(module, call)):
            site = Site(join(name, f"{attribute}.{i}" if call.listed else attribute), self)
            site.kind, site.given, site.present = call.found.kind, rate, site.name in tree.modules
            site.always_on = not all(each.gated for each in own)
            # Learning these would add a parameter that stored optimiser states do not have.
            site.on_request = bool(call.listed or call.found.through or site.always_on)
            doubts = [_doubt(module, each, rate) for each in own]
            site.doubt = doubts[0] if all(doubts) else None
            if rate is None and call.paths and all(follow(module, p) == 0 for p in call.paths):
                site.obstacle = None if site.present else "its rates are 0"
            if rate is None:
                site.fixed = "its rate is known only at the call"
            elif usage.runs_children(tree, name):
                site.fixed = RUNS_CHILDREN
            if rate == 0 and site.always_on and not site.present:
                site.obstacle = "its rate is 0, and with another it might drop in eval() too"
            yield site

    def install(self, tree: Tree, site: Site, options: dict[str, Any]) -> Any:
        path, attribute, index = place_of(site.name)
        layer = LAYERS.get(site.kind, site.kind)(**options)
        self.place(tree.modules[path], attribute, index, layer.train(tree.modules[path].training))
        return layer

    def place(self, owner: nn.Module, attribute: str, index: int | None, layer: AtCall) -> None:
        """A layer with a parameter has to be a child. Any other is kept aside, out of sight."""
        own = calls_of(type(owner))[attribute]
        rates, held = _rates(owner, own[0]), cast(Any, layer)
        layer._path, layer._given = own[0].path, rates[index or 0]
        if isinstance(layer, AttentionDropout):
            layer._merged = all(call.merged for call in own)
        if index is not None:
            held = getattr(owner, attribute, None) or nn.ModuleDict().train(owner.training)
            held[str(index)], held.length, layer._path = layer, len(rates), (*layer._path, index)
        if next(held.parameters(), None) is None:
            owner._modules.pop(attribute, None)
            vars(owner)[attribute] = held
        else:
            vars(owner).pop(attribute, None)
            owner._modules[attribute] = held
        before = getattr(vars(owner).get(ROUTES), "names", ())
        vars(owner)[ROUTES] = Routes(type(owner), (*before, attribute))

    def stock_forward(self, tree: Tree, site: Site) -> Callable[..., Any]:
        return lambda owner, function=None, /, *a, **k: function(*a, **k) if function else owner

    def remove(self, module: nn.Module) -> None:
        for name in getattr(vars(module).pop(ROUTES, None), "names", ()):
            (module._modules if name in module._modules else vars(module)).pop(name)
