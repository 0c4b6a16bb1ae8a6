"""The layers that have units, and giving them tensors of other sizes."""

from typing import Any

from torch import Tensor, nn

from lbd._common.libraries import is_transposed_linear
from lbd._layers.variational import in_format_of


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def is_product(module: nn.Module) -> bool:
    """Whether it multiplies by a weight. An embedding does, if its input is taken as one-hot."""
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    return isinstance(module, kinds) or is_table(module) or is_transposed_linear(module)


def products(model: nn.Module) -> dict[str, Any]:
    """Return the layers that have a weight of their own, by name."""
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if is_product(m)}
    return {n: m for n, m in layers.items() if "weight" in m._parameters and m.weight.numel()}


def replace(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a module a new tensor, of any size. The old one may be tied, so it stays as it is."""
    if name in module._parameters:
        old: Any = module.weight if getattr(module, name) is None else getattr(module, name)
        value = nn.Parameter(in_format_of(old, value), old.requires_grad)
    _assign(module, name, value)


def _assign(module: Any, name: str, value: Tensor) -> None:
    """Also set the attributes that repeat the tensor's size."""
    setattr(module, name, value)
    if is_transposed_linear(module):
        module.nx, module.nf = module.weight.shape
    elif is_table(module):
        module.embedding_dim = module.weight.shape[1]
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if module.groups > 1 and module.weight.shape[1] == 1:  # Depthwise.
            module.groups = len(module.weight) * module.groups // module.out_channels
        module.out_channels = len(module.weight)
        module.in_channels = module.weight.shape[1] * module.groups
    elif value.dim() == 1:
        for attribute in {"num_features", "num_parameters"} & vars(module).keys():
            setattr(module, attribute, len(value))


def replace_everywhere(model: nn.Module, new: dict[int, Tensor]) -> None:
    """Put each new tensor wherever the one of that id is, so that ties last."""
    tables = [(m, table) for m in model.modules() for table in (m._parameters, m._buffers)]
    for module, name, old in [(m, *item) for m, table in tables for item in table.items()]:
        if old is not None and (value := new.get(id(old))) is not None:
            if isinstance(old, nn.Parameter) and not isinstance(value, nn.Parameter):
                value = new[id(old)] = nn.Parameter(in_format_of(old, value), old.requires_grad)
            _assign(module, name, value)


def rows_first(layer: Any) -> Tensor:
    """Return a layer's weight as (outputs, inputs, ...)."""
    return layer.weight.t() if is_table(layer) or is_transposed_linear(layer) else layer.weight


def silent_units(layer: Any) -> Tensor:
    """Return which outputs have no weights, and so are constant."""
    return (rows_first(layer) == 0).flatten(1).all(1)
