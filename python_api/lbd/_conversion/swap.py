"""The edits themselves.

A layer is converted by changing its class, and not by replacing it. It so keeps its parameters, its
hooks and every reference to it, and even the root of a model can be converted in place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import name_in
from lbd._conversion import calls, finding
from lbd._layers import stored
from lbd._layers.bernoulli import (
    BernoulliDropout,
    LearnableDropout,
    LearnableDropout1d,
    LearnableDropout2d,
    LearnableDropout3d,
)
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.inner import InnerDropout
from lbd._layers.lora import LoraDropout, LoraLinear
from lbd._layers.variational import (
    TransposedVariationalLinear,
    VariationalConv1d,
    VariationalConv2d,
    VariationalLayer,
    VariationalLinear,
)

INSERTED = "inserted_dropout"
DROPOUTS: dict[type, type[BernoulliDropout]] = {
    nn.Dropout: LearnableDropout,
    nn.Dropout1d: LearnableDropout1d,
    nn.Dropout2d: LearnableDropout2d,
    nn.Dropout3d: LearnableDropout3d,
}
_VARIATIONAL: dict[type, type[VariationalLayer]] = {
    nn.Linear: VariationalLinear,
    nn.Conv1d: VariationalConv1d,
    nn.Conv2d: VariationalConv2d,
}
STOCK = {ours: stock for stock, ours in (DROPOUTS | _VARIATIONAL).items()} | {
    LoraDropout: nn.Dropout
}
# Attributes that a dropout layer gains in the course of its life.
_OCCASIONAL = "_origin", "_marker", "_stock", "_p_before_off", "_held", "_tuned", "_times_trained"
_DROP_PATH_LIBRARIES = ("timm.", "torchvision.", "transformers.")


def _drop_path_attribute(cls: type) -> str:
    return "p" if cls.__name__ == "StochasticDepth" else "drop_prob"


def drop_path_rate(module: nn.Module) -> float | None:
    """Return the rate of a known library's stochastic depth, or None for any other module."""
    cls = type(module)
    named = cls.__name__.endswith("DropPath") or cls.__name__ == "StochasticDepth"
    attribute = _drop_path_attribute(cls)
    if named and cls.__module__.startswith(_DROP_PATH_LIBRARIES) and attribute in vars(module):
        return float(vars(module)[attribute] or 0)
    return None


def variational_class(cls: type) -> type[VariationalLayer] | None:
    if cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers."):
        return TransposedVariationalLinear
    return _VARIATIONAL.get(nn.Linear if cls is LoraLinear else cls)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes these edits. It does not restore the values of tensors."""
    classes = [(module, type(module)) for module in model.modules()]
    # Of parameters, buffers, children and hooks. A hook's handle refers to the table itself.
    names = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
    tables = [t for module, _ in classes for t in (vars(module), *map(vars(module).get, names))]
    saved = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def restore() -> None:
        for module, cls in classes:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
        for table, contents in saved:
            table.clear()
            table.update(contents)

    return restore


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    restore = snapshot(model)
    try:
        with torch.inference_mode(False):  # So that new parameters can be trained.
            yield
    except BaseException:
        restore()
        raise


def drop_output(module: Any, args: Any, output: Any) -> Any:
    """The hook that runs an inserted dropout. Of a tuple, it masks the first item."""
    dropout = module.inserted_dropout
    if type(output) is tuple and output and isinstance(output[0], Tensor):
        return dropout(output[0]), *output[1:]
    if dropout.training and not isinstance(output, Tensor):
        raise TypeError(
            f"Dropout was inserted after a {type(module).__name__}, which returns a "
            f"{type(output).__name__}. Insert it after a module that returns a tensor."
        )
    return dropout(output)


def stay_off_fast_path(module: nn.Module, args: Any) -> None:
    """A hook that does nothing but keep ``nn.TransformerEncoderLayer`` off its fast path.

    In ``eval()``, that path reads a layer's weight without calling the layer, unless it has a hook.
    """


HOOKS = (drop_output, stay_off_fast_path)


def _unhook(table: dict[int, Any], hook: object) -> None:
    for key in [key for key, other in table.items() if other is hook]:
        del table[key]


def attach(owner: nn.Module, name: str, dropout: nn.Module) -> None:
    """Give a module a dropout that follows it, or that takes over one of its calls."""
    owner.add_module(name, dropout.train(owner.training))
    if name == INSERTED:
        owner.register_forward_hook(drop_output)
    else:
        calls.route_calls(owner)


def attach_site(model: nn.Module, name: str, kind: Any, listed: bool) -> nn.Module:
    """Return a new stock layer at a call or after a module. It draws no noise."""
    path, _, attribute = name.rpartition(".")
    if not listed:
        layer = kind(0.0, learn=False) if issubclass(kind, InnerDropout) else kind(0.0)
        attach(model.get_submodule(path), attribute, layer)
        return layer
    path, _, attribute = path.rpartition(".")
    owner = model.get_submodule(path)
    if attribute not in owner._modules:  # Entries that are not converted keep their rates.
        rates = finding.rates_of(owner, calls.dropout_calls(owner)[attribute][0])
        attach(owner, attribute, nn.ModuleList(map(kind, rates or ())))
    return model.get_submodule(name)


def detach_all(owner: nn.Module) -> None:
    """Take from a module the dropouts that :func:`attach` gave it."""
    if drop_output in owner._forward_hooks.values():
        _unhook(owner._forward_hooks, drop_output)
        del owner._modules[INSERTED]
    if names := calls.routed(owner):
        for name in names:
            del owner._modules[name]
        calls.route_calls(owner)
    if type(owner) is LoraLinear:
        owner.__class__ = nn.Linear  # type: ignore[assignment]


def lora_product(holder: nn.Module, adapter: str, dropout: nn.Module) -> Any:
    """Return the layer that reads a dropout, if ``holder`` is one of peft's layers."""
    dropouts, products = (holder._modules.get(name) for name in ("lora_dropout", "lora_A"))
    if isinstance(dropouts, nn.ModuleDict) and isinstance(products, nn.ModuleDict):
        ours = dropouts._modules.get(adapter) is dropout
        return products._modules.get(adapter) if ours else None
    return None


def pair_for_lora(dropout: Any, product: Any) -> None:
    if type(dropout) is LearnableDropout and type(product) is nn.Linear:
        dropout.__class__, product.__class__ = LoraDropout, LoraLinear


def to_bernoulli(module: Any, origin: str, options: dict[str, Any]) -> None:
    blank = vars(nn.Module())
    fresh: BernoulliDropout
    if isinstance(module, InnerDropout):
        fresh = type(module)(**options)
    elif type(module) is nn.Identity:  # What peft has for a rate of 0.
        fresh = LearnableDropout(**options)
    elif type(module) in DROPOUTS:
        fresh = DROPOUTS[type(module)](**options, inplace=module.inplace)
        del module.p
    else:
        fresh = LearnableDropPath(**options)
        own = {name: vars(module).pop(name) for name in ("p", "drop_prob") if name in vars(module)}
        fresh._stock = type(module), {k: v for k, v in vars(module).items() if k not in blank} | own
    module.__class__ = type(fresh)
    vars(module).update({k: v for k, v in vars(fresh).items() if k not in blank}, _origin=origin)
    module._parameters.update(fresh._parameters)
    module._buffers.update(fresh._buffers)


def to_variational(
    module: Any, options: dict[str, Any], parents: list[nn.Module], twin: Any | None
) -> None:
    """``twin`` is a converted layer with the same weight, whose noise this one then shares."""
    stock = nn.Linear if type(module) is LoraLinear else type(module)
    module.__class__ = variational_class(stock)
    module._stock_class = stock
    module._add_noise(**options)
    if twin is None:
        module._start_unpruned()
        module.log_sigma2.requires_grad_(module.weight.requires_grad)
    else:
        module.log_sigma2 = twin.log_sigma2
    if any(isinstance(parent, nn.TransformerEncoderLayer) for parent in parents):
        module.register_forward_pre_hook(stay_off_fast_path)


def mean_rate(layer: BernoulliDropout) -> float:
    if layer.keep_logit is None or layer.keep_logit.is_meta:
        return layer.p
    return float(f"{float(layer.drop_prob.mean()):.6g}")  # So that 0.1 comes back as 0.1.


def refuse_operands(model: nn.Module, layer: nn.Module) -> None:
    if isinstance(layer, BernoulliDropout) and layer._takes_operands:
        raise TypeError(
            f"{name_in(model, layer)} is called with a bias or a residual, which no stock dropout "
            "takes. Load the state_dict into a model that adds them outside the layer."
        )


def stock_dropout(layer: BernoulliDropout) -> nn.Module:
    """Return a new module that has the layer's outputs in ``eval()``, and its mean rate."""
    if isinstance(layer, LearnableDropPath):
        stock: Any = nn.Identity()  # torch has no such layer.
        if layer._stock is not None:
            stock.__class__, attributes = layer._stock
            vars(stock).update(attributes, **{_drop_path_attribute(type(stock)): mean_rate(layer)})
        return stock
    dropout = next(kind for kind in DROPOUTS if isinstance(layer, kind))(mean_rate(layer))
    if layer.activation is None:
        return dropout
    return nn.Sequential(nn.ReLU() if layer.activation == "relu" else nn.GELU(), dropout)


def to_stock(layer: Any) -> None:
    """Leaves a variational layer's pruned weights as they are."""
    if isinstance(layer, BernoulliDropout):
        twin = stock_dropout(layer).train(layer.training)
        stock, own = type(twin), vars(twin)
        added = vars(type(layer)(device="meta")).keys() - own.keys()
        vars(layer).update({name: own[name] for name in own.keys() - vars(layer).keys()})
        layer._modules.update(twin._modules)
        for table, names in (
            (layer._parameters, ["keep_logit"]),
            (layer._buffers, stored.NAMES),
            (vars(layer), [*added, *_OCCASIONAL]),
        ):
            for name in names:
                table.pop(name, None)
    else:
        stock = layer._stock_class or STOCK[type(layer)]
        del layer.log_sigma2, layer._threshold, layer._init_log_sigma2
        del layer.group_sparsity, layer.prune_in_training
        vars(layer).pop("_stock_class", None)
        _unhook(layer._forward_pre_hooks, stay_off_fast_path)
    layer.__class__ = stock
