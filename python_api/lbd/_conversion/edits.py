"""Changing a model in place, wholly or not at all.

A layer is converted by changing its class, and not by replacing it. It so keeps its parameters, its
hooks and every reference to it, and even the root of a model can be converted in place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lbd._common.modules import all_modules, name_in
from lbd._common.sharding import is_fsdp
from lbd._layers import stored
from lbd._layers.bernoulli import BernoulliDropout

_BLANK = vars(nn.Module())
# Attributes that a dropout layer gains in the course of its life.
_GAINED = (
    *("_origin", "_given", "_marker", "_stock", "_p_before_off", "_held", "_tuned"),
    *("_times_trained", "_copies_input", "_input_is_edited", "_was_watched", "_has_adapted"),
)


def check_model(caller: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a module, but got {type(model).__name__}. Pass the model.")
    if is_fsdp(model) or any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise ValueError(
            f"{caller} cannot change the parameters of a model that is wrapped for DDP or sharded. "
            "Convert a model before that. To revert one, load its state into an unwrapped copy."
        )


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes these edits. It does not restore the values of tensors."""
    classes = [(module, type(module)) for module in all_modules(model)]
    # The tables of parameters, buffers, children and hooks. They are restored in place, because a
    # hook's handle refers to its table.
    names = [name for name, value in _BLANK.items() if isinstance(value, dict)]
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


def _stored_forwards(module: nn.Module) -> list[tuple[str, Any]]:
    """Return the attributes that are some module's bound forward, as accelerate's hooks have."""
    bound = ((k, v) for k, v in vars(module).items() if type(v) is MethodType)
    return [
        (k, v.__self__) for k, v in bound if v.__func__ is getattr(type(v.__self__), "forward", 0)
    ]


def has_other_forward(module: nn.Module) -> bool:
    """Whether its forward has been replaced by one that does not go through the class's."""
    return "forward" in vars(module) and all(m is not module for _, m in _stored_forwards(module))


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    restore = snapshot(model)
    forwards = [(m, *stored) for m in model.modules() for stored in _stored_forwards(m)]
    try:
        with torch.inference_mode(False):  # So that new parameters can be trained.
            yield
    except BaseException:
        restore()
        raise
    for module, name, other in forwards:
        vars(module)[name] = MethodType(type(other).forward, other)


def become(module: Any, fresh: BernoulliDropout, cls: type | None = None) -> Any:
    """Turn a stock module into a layer like ``fresh``."""
    module.__class__ = cls or type(fresh)
    vars(module).update({k: v for k, v in vars(fresh).items() if k not in _BLANK})
    module._parameters.update(fresh._parameters)
    module._buffers.update(fresh._buffers)
    return module


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BLANK}


def become_stock(layer: BernoulliDropout, twin: nn.Module) -> None:
    added = vars(type(layer)(device="meta")).keys() - vars(twin).keys()
    vars(layer).update({k: v for k, v in vars(twin).items() if k not in vars(layer)})
    layer._modules.update(twin.train(layer.training)._modules)
    for table, names in (
        (layer._parameters, ["keep_logit"]),
        (layer._buffers, stored.NAMES),
        (vars(layer), [*added, *_GAINED]),
    ):
        for name in names:
            table.pop(name, None)
    layer.__class__ = type(twin)  # type: ignore[assignment]


def unhook(table: dict[int, Any], hook: object) -> bool:
    keys = [key for key, other in table.items() if other is hook]
    for key in keys:
        del table[key]
    return bool(keys)


def rounded(rate: Any) -> float:
    return float(f"{float(rate):.6g}")  # So that 0.1 comes back from float32 as 0.1.


def mean_rate(layer: BernoulliDropout) -> float:
    if layer.keep_logit is None or layer.keep_logit.is_meta:
        return layer.p
    return rounded(layer.drop_prob.mean())


def refuse_operands(model: nn.Module, layer: nn.Module) -> None:
    if isinstance(layer, BernoulliDropout) and layer._takes_operands:
        raise TypeError(
            f"{name_in(model, layer)} is called with a bias or a residual or a norm, which no "
            "stock dropout takes. Load the state_dict into a model that has them outside the layer."
        )
