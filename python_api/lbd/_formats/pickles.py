"""Importing this adds the names by which older pickles look for lbd's classes and functions."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from lbd._conversion import recipes, routes
from lbd._conversion.recipes import torch_calls, torch_nn
from lbd._formats import pretrained
from lbd._layers import bernoulli, variational
from lbd._layers.bernoulli import BernoulliDropout
from lbd._prediction.summary import Prediction


def _blank(cls: type, names: frozenset[str | int]) -> object:
    """Start a module whose calls went to its children, from a subclass. Format 1 numbers them."""
    module: Any = object.__new__(cls)
    known = {f"dropout_call_{name}" if isinstance(name, int) else name for name in names}
    vars(module)["__setstate__"] = partial(_set_state, module, known)
    return module


def _set_state(module: nn.Module, names: set[str], state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    calls = routes.calls_of(type(module))
    for name, held in [(name, held) for name, held in module._modules.items() if name in names]:
        if name not in calls or calls[name][0].obstacle:
            raise routes.changed(type(module))
        layers: Any = [(None, held)]
        # The old list also held a stock layer for each rate that was not converted.
        if isinstance(held, nn.ModuleList):
            layers = [(i, m) for i, m in enumerate(held) if isinstance(m, BernoulliDropout)]
            module._modules[name] = nn.ModuleDict({str(i): m for i, m in layers}).train(
                held.training
            )
        for index, layer in layers:
            if not hasattr(layer, "_stand_in"):
                layer.__class__ = torch_calls.LAYERS[torch_nn.kind_of(layer)]
            recipes.CALLS.place(module, name, index, layer)


def _method(name: str) -> Any:
    """A converted peft model held these two, each bound to it by ``partial``."""

    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return pretrained.Wrapped(model, name)(*args, **kwargs)

    call.__module__, call.__qualname__ = "lbd._conversion.adapter_files", name
    call.wraps_a_method = True  # type: ignore[attr-defined]
    return call


def _named(module: ModuleType, prefix: str) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if prefix in name}


for _name, _contents in {
    "lbd._layers": _named(bernoulli, "LearnableDropout"),
    "lbd._variational": _named(variational, "Variational"),
    "lbd._prediction": {"Prediction": Prediction},
    "lbd._conversion.calls": {"_blank": _blank},
    "lbd._conversion.swap": {hook.__name__: hook for hook in torch_nn.HOOKS},
    "lbd._conversion.adapter_files": {n: _method(n) for n in ("save_pretrained", "load_adapter")},
}.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_contents)
