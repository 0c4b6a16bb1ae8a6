"""The operations that treat each neuron or channel, each *unit*, apart from the others.

A tensor's *form* says where its units lie: it is 0 for the last dimension, as after a linear
layer; 1, 2 or 3 for channels before that many spatial dimensions; and FLAT for channels that have
been flattened into equal runs of the last dimension.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

FLAT = -1
LAYERS: dict[type, int] = {nn.Linear: 0, nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
NORMS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (0, 1, FLAT),
    nn.BatchNorm2d: (2,),
    nn.BatchNorm3d: (3,),
}


def _named(names: str, *spaces: object) -> set[object]:
    return {getattr(s, name) for s in spaces for name in names.split() if hasattr(s, name)}


def _by_rank(names: str) -> dict[object, int]:
    return {op: rank for rank in (1, 2, 3) for op in _named(names.format(rank), nn, F, torch)}


_ACTIVATIONS = _named(
    "CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 SELU "
    "SiLU Sigmoid Softplus Softsign Tanh celu elu gelu hardsigmoid hardswish hardtanh leaky_relu "
    "logsigmoid mish relu relu_ relu6 selu silu sigmoid softplus softsign tanh",
    nn,
    F,
    torch,
) | {"relu", "relu_", "sigmoid", "tanh"}
_IDENTITIES = _named("AlphaDropout Dropout Dropout1d Dropout2d Dropout3d Identity", nn) | {
    "clone",
    "contiguous",
}
_DROPOUTS = _named("dropout dropout1d dropout2d dropout3d", F)
_POOLS = _by_rank(
    "MaxPool{0}d AdaptiveMaxPool{0}d AdaptiveAvgPool{0}d "
    "max_pool{0}d adaptive_max_pool{0}d adaptive_avg_pool{0}d"
)
_AVERAGE_POOLS = _by_rank("AvgPool{0}d avg_pool{0}d")


class Step(NamedTuple):
    form: int  # Of its output.
    # Maps units that are constant everywhere to what they become, or to NaN if that is unknown.
    constants: Callable[[Tensor], Tensor]


def _same(constants: Tensor) -> Tensor:
    return constants


def _only_zero(constants: Tensor) -> Tensor:
    return constants.masked_fill(constants != 0, torch.nan)


def _argument(node: fx.Node, position: int, name: str, default: object = None) -> object:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _activation(node: fx.Node, module: nn.Module | None) -> Callable[[Tensor], Tensor]:
    function = getattr(Tensor, node.target) if node.op == "call_method" else node.target  # type: ignore[arg-type]
    if module is not None:
        return lambda constants: module(constants[None].clone())[0]
    assert callable(function)
    return lambda constants: function(constants.clone(), *node.args[1:], **node.kwargs)


def _normalise(module: nn.Module, constants: Tensor) -> Tensor:
    if module.running_mean is None:
        return torch.full_like(constants, torch.nan)
    statistics = module.running_mean, module.running_var, module.weight, module.bias
    wide = torch.promote_types(constants.dtype, torch.float32)
    operands = [None if x is None else x.to(wide) for x in statistics]
    normalised = F.batch_norm(constants[None].to(wide), *operands, eps=module.eps)  # type: ignore[arg-type, misc]
    return normalised[0].to(constants.dtype)


def _averages_evenly(node: fx.Node, module: nn.Module | None) -> bool:
    if module is None:
        return len(node.args) <= 3 and set(node.kwargs) <= {"kernel_size", "stride"}
    padded = module.count_include_pad and bool(torch.as_tensor(module.padding).any())
    return not padded and getattr(module, "divisor_override", None) is None


def batch_size_source(node: object) -> fx.Node | None:
    """Return ``x`` if the node is ``x.size(0)``, ``x.size()[0]`` or ``x.shape[0]``."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "call_method" and node.target == "size" and _argument(node, 1, "dim") == 0:
        return node.all_input_nodes[0]
    if node.target is operator.getitem and node.args[1] == 0 and _is_shape(node.all_input_nodes[0]):
        return node.all_input_nodes[0].all_input_nodes[0]
    return None


def _is_shape(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target == "size" and _argument(node, 1, "dim") is None
    return node.target is getattr and bool(node.args[1] == "shape")


def reads_only_batch_size(node: fx.Node) -> bool:
    if _is_shape(node):
        return all(batch_size_source(user) or _is_unused_item(user) for user in node.users)
    return batch_size_source(node) is not None


def _is_unused_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and not node.users


def _kind(node: fx.Node, modules: dict[str, nn.Module]) -> object:
    return type(modules[str(node.target)]) if node.op == "call_module" else node.target


def _same_batch(node: fx.Node, modules: dict[str, nn.Module]) -> list[fx.Node]:
    """Return the node, and those before it whose dimension 0 is certainly as long."""
    keeps = {*LAYERS, *NORMS, *_ACTIVATIONS, *_IDENTITIES, *_DROPOUTS, *_POOLS, *_AVERAGE_POOLS}
    chain = [node]
    while chain[-1].op != "placeholder" and _kind(chain[-1], modules) in keeps:
        if len(chain[-1].all_input_nodes) != 1:
            break
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _flattens(node: fx.Node, value: fx.Node, modules: dict[str, nn.Module]) -> bool:
    kind = _kind(node, modules)
    if kind is nn.Flatten:
        module = modules[str(node.target)]
        return (module.start_dim, module.end_dim) == (1, -1)
    if kind in (torch.flatten, "flatten"):
        return (_argument(node, 1, "start_dim"), _argument(node, 2, "end_dim", -1)) == (1, -1)
    if kind in ("view", "reshape", torch.reshape) and len(node.args) > 1:
        shape = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
        batch = len(shape) == 2 and shape[1] == -1 and batch_size_source(shape[0])
        return batch in _same_batch(value, modules)
    return False


def overwrites(node: fx.Node, modules: dict[str, nn.Module]) -> bool:
    if node.op == "call_module":
        module = modules[str(node.target)]
        return type(module) in _ACTIVATIONS and getattr(module, "inplace", False)
    name = getattr(node.target, "__name__", str(node.target))
    return name.endswith("_") or any(x is True for x in (*node.args, node.kwargs.get("inplace")))


def step(node: fx.Node, value: fx.Node, form: int, modules: dict[str, nn.Module]) -> Step | None:
    """Return what ``node`` does to the units of ``value``, or None if it may mix them."""
    if not node.args or node.args[0] is not value or node.op == "output":
        return None
    if _flattens(node, value, modules):
        return Step(FLAT if form else 0, _same)
    if len(node.all_input_nodes) > 1 or any(x is value for x in node.kwargs.values()):
        return None
    kind = _kind(node, modules)
    module = modules[str(node.target)] if node.op == "call_module" else None
    if kind in _ACTIVATIONS:
        return Step(form, _activation(node, module))
    if kind in _IDENTITIES or _POOLS.get(kind) == form:
        return Step(form, _same)
    if kind in _DROPOUTS:
        return Step(form, _only_zero if _argument(node, 2, "training", True) else _same)
    if _AVERAGE_POOLS.get(kind) == form:
        return Step(form, _same if _averages_evenly(node, module) else _only_zero)
    if module is not None and form in NORMS.get(type(module), ()):
        return Step(form, lambda constants: _normalise(module, constants))
    if kind in (torch.mean, "mean") and form > 0:
        dims = _argument(node, 1, "dim")
        dims = dims if isinstance(dims, tuple | list) else [dims]
        spatial = [d % (form + 2) for d in dims if isinstance(d, int)]
        if sorted(spatial) == list(range(2, form + 2)) and len(spatial) == len(dims):
            return Step(form if _argument(node, 2, "keepdim") else FLAT, _same)
    return None
