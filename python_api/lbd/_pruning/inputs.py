"""Linear layers that gather only the inputs which they use."""

import copy

import torch
from torch import Tensor, fx, nn

from lbd._pruning import surgery
from lbd._pruning.branches import attributes_read
from lbd._pruning.stock import require_stock

# Gathering an element took about as long as this many multiply-adds, on a Zen 3 core.
_GATHER_COST = 32
_OF_A_LAYER = {"weight", "bias", "in_features", "out_features"}


def _gathering(layer: nn.Linear, used: Tensor) -> fx.GraphModule:
    holder, width = nn.Module(), layer.in_features
    holder.register_buffer("used_inputs", used)
    holder.linear = copy.deepcopy(layer)
    surgery.replace(holder.linear, "weight", layer.weight.detach()[:, used])
    graph = fx.Graph()
    # This changes nothing, but raises if the input has the wrong width.
    x = graph.call_method("unflatten", (graph.placeholder("input"), -1, (width,)))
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
    torch. A layer stays if it has hooks, or if a module above it reads a weight or a width.

    Example:
        >>> model = nn.Sequential(nn.Linear(10, 100))
        >>> model[0].weight.data[:, 3:] = 0
        >>> skip_unused_inputs(model)[0].linear
        Linear(in_features=3, out_features=100, bias=True)
    """
    require_stock("skip_unused_inputs", model)
    readers = [m for m in model.modules() if attributes_read(m) & _OF_A_LAYER]
    pinned = {layer for m in readers for layer in m.modules() if layer is not m}
    replacements: dict[int, object] = {}
    with torch.inference_mode(False):
        for layer in model.modules():
            hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
            if type(layer) is nn.Linear and layer not in pinned and not hooked:
                used = (layer.weight != 0).any(0).nonzero()[:, 0]
                saved = (layer.in_features - len(used)) * layer.out_features
                if 0 < _GATHER_COST * len(used) < saved:
                    replacements[id(layer)] = _gathering(layer, used)
        return copy.deepcopy(model, replacements)
