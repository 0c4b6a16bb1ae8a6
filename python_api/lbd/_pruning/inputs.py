"""Linear layers that gather only the inputs which they use."""

import copy

import torch
from torch import Tensor, fx, nn

from lbd._pruning import surgery
from lbd._pruning.links import pinned_modules
from lbd._pruning.stock import require_stock
from lbd._pruning.tracing import Untraceable, traces

# Gathering an element took about as long as this many multiply-adds, on a Zen 3 core.
_GATHER_COST = 32


def _gathering(layer: nn.Linear, used: Tensor) -> fx.GraphModule:
    holder, width = nn.Module(), layer.in_features
    holder.register_buffer("used_inputs", used)
    holder.linear = copy.deepcopy(layer)
    surgery.replace(holder.linear, "weight", layer.weight.detach()[:, used])
    graph = fx.Graph()
    x = graph.call_method("unflatten", (graph.placeholder("input"), -1, (width,)))  # Checks it.
    x = graph.call_method("index_select", (x, -1, graph.get_attr("used_inputs")))
    graph.output(graph.call_module("linear", (x,)))
    return fx.GraphModule(holder, graph).train(layer.training)


def is_gathering(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and "used_inputs" in module._buffers


def skip_unused_inputs(model: nn.Module) -> nn.Module:
    """Return a copy of a pruned model whose linear layers pick out the inputs that they use.

    :func:`prune` cannot narrow the model's own input, or remove part of a flattened channel. Where
    enough such inputs are unused to repay it, a layer here becomes a ``torch.fx.GraphModule`` that
    gathers the rest and holds the narrower layer. The copy takes the same inputs, and needs only
    torch. Layers that are hooked, shared or read from outside stay as they are.

    Example:
        >>> model = nn.Sequential(nn.Linear(10, 100))
        >>> model[0].weight.data[:, 3:] = 0
        >>> skip_unused_inputs(model)[0].linear
        Linear(in_features=3, out_features=100, bias=True)
    """
    require_stock("skip_unused_inputs", model)
    with torch.inference_mode(False):
        try:
            return _skip(copy.deepcopy(model))
        except Untraceable as reason:
            raise ValueError(
                f"skip_unused_inputs cannot tell that it is safe: {reason}. "
                "Apply it to a submodule whose layers are only called."
            ) from reason


def _skip(model: nn.Module) -> nn.Module:
    before = [] if type(model) is nn.Linear else traces(model)
    pinned = {module for trace in before for module in pinned_modules(model, trace)}
    replacements: dict[int, object] = {}
    for layer in model.modules():
        if type(layer) is nn.Linear and layer not in pinned:
            used = (layer.weight != 0).any(0).nonzero()[:, 0]
            if 0 < _GATHER_COST * len(used) < (layer.in_features - len(used)) * layer.out_features:
                replacements[id(layer)] = _gathering(layer, used)
    result = copy.deepcopy(model, replacements)
    # This fails if the forward reads an attribute, such as in_features, of a replaced layer.
    if before and [t.opaque.keys() for t in traces(result)] != [t.opaque.keys() for t in before]:
        raise Untraceable("a submodule reads the attributes of one of its layers")
    return result
