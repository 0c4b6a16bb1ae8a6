"""Staying whole under ``torch.fx.symbolic_trace``, as torch's own layers do."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Proxy


def record_call(layer: nn.Module, forward: Callable[..., Any], x: Proxy, **operands: Any) -> Any:
    """Put one node in the graph for ``forward``, which the layer also has as ``_own_forward``."""
    tracer: Any = x.tracer
    path, given = tracer.path_of_module(layer), {k: v for k, v in operands.items() if v is not None}
    if not path:
        raise TypeError(
            f"torch.fx cannot trace a {type(layer).__name__} on its own. "
            "Put it in an nn.Sequential."
        )
    overridden = type(layer).forward is not forward or "forward" in vars(layer)
    if overridden or layer._forward_hooks or layer._forward_pre_hooks:
        # The trace has recorded the override and the hooks. Calling the module would run them
        # again.
        return tracer.create_proxy("get_attr", path, (), {})._own_forward(x, **given)
    return tracer.create_proxy("call_module", path, (x,), given)
