"""A model's data flow, from torch.fx."""

import copy
import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import fx, nn

_MOST_OPTIONAL_ARGUMENTS = 4


class Untraceable(Exception):
    """The message says why, as a clause for the report."""


class Trace(NamedTuple):
    graph: fx.Graph
    opaque: dict[str, str]  # The submodules that could not be traced, each with its error.


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # So that reading a buffer shows in the graph.

    def __init__(self, opaque: dict[str, str]) -> None:
        super().__init__()
        self.opaque = opaque
        self.culprit: str | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name in self.opaque or super().is_leaf_module(
            m, module_qualified_name
        )

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        name = self.path_of_module(m)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.culprit = self.culprit or name
            raise


def _trace(model: nn.Module, constants: dict[str, Any]) -> Trace:
    """Trace what can be traced. A submodule that cannot becomes one opaque call."""
    opaque: dict[str, str] = {}
    while True:
        tracer = _Tracer(opaque)
        try:
            # Tracing can leave attributes behind, so it gets its own modules.
            scratch = copy.deepcopy(model, {id(p): p for p in model.parameters()})
            with torch.random.fork_rng(devices=[]):
                return Trace(tracer.trace(scratch, constants), opaque)
        except Exception as error:  # The model's own code may raise anything at a proxy.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            if tracer.culprit is None or tracer.culprit in opaque:
                raise Untraceable(f"torch.fx cannot trace the model ({cause})") from error
            opaque[tracer.culprit] = cause


def traces(model: nn.Module) -> list[Trace]:
    """Trace each way of calling the model: every optional argument both given and left out."""
    parameters = inspect.signature(model.forward).parameters.values()
    defaults = [(p.name, p.default) for p in parameters if p.default is not p.empty]
    if len(defaults) > _MOST_OPTIONAL_ARGUMENTS:
        raise Untraceable("the model's forward has too many optional arguments to try them all")
    return [
        _trace(model, dict(left_out))
        for count in range(len(defaults) + 1)
        for left_out in itertools.combinations(defaults, count)
    ]
