"""Finding the units that can go, and cutting them out."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import is_transposed_linear
from lbd._layers.variational import in_format_of
from lbd._pruning.links import Link
from lbd._pruning.operations import LAYERS

_PER_UNIT = ("weight", "bias", "running_mean", "running_var")


def replace(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a module a new tensor, of any size. The old one may be tied, so it stays as it is."""
    if name in module._parameters:
        old = module._parameters[name]
        old = module._parameters["weight"] if old is None else old  # For a bias that is new.
        assert old is not None
        value = nn.Parameter(in_format_of(old, value), old.requires_grad)
    _assign(module, name, value)


def _assign(module: Any, name: str, value: Tensor) -> None:
    """Also set the attributes that repeat the tensor's size."""
    setattr(module, name, value)
    if is_transposed_linear(module):
        module.nx, module.nf = module.weight.shape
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
    placed: dict[int, Tensor] = {}
    places = [
        (module, name, old)
        for module in model.modules()
        for name, old in (module._parameters | module._buffers).items()
        if old is not None and id(old) in new
    ]
    for module, name, old in places:
        if id(old) not in placed:
            value = in_format_of(old, new[id(old)])
            is_parameter = isinstance(old, nn.Parameter)
            placed[id(old)] = nn.Parameter(value, old.requires_grad) if is_parameter else value
        _assign(module, name, placed[id(old)])


def rows_first(layer: Any) -> Tensor:
    """Return a layer's weight as (outputs, inputs, ...)."""
    return layer.weight.t() if is_transposed_linear(layer) else layer.weight


def silent_units(layer: Any) -> Tensor:
    """Return which outputs have no weights, and so are constant."""
    return (rows_first(layer) == 0).flatten(1).all(1)


def _by_unit(reader: Any, units: int) -> Tensor:
    """Return a reader's weights as ``(outputs, units, weights on each)``."""
    return reader.weight.reshape(len(reader.weight), units, -1)


def _pads_with_zeros(layer: Any) -> bool:
    return LAYERS[type(layer)] > 0 and (
        layer.padding_mode == "zeros" and any(layer._reversed_padding_repeated_twice)
    )


def _arriving_constants(link: Link) -> list[Tensor]:
    """Return, for each reader, the constant that each unit gives it, or NaN if there is none."""
    layer = link.layer
    start = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    # A trace does not show that an in-place step also changes what other branches read.
    unknown = ~silent_units(layer) | (link.forks and link.overwrites)
    arriving = []
    for reader in link.readers:
        constants = start
        for step in reader.steps:
            constants = step.constants(constants)
        useless = unknown | ~constants.isfinite()
        # With zero padding, a constant channel differs at the border.
        if _pads_with_zeros(reader.layer):
            useless |= constants != 0
        arriving.append(constants.masked_fill(useless, torch.nan))
    return arriving


@torch.no_grad()
def remove_units(link: Link) -> Tensor:
    """Remove each unit that every reader either ignores or can take into its bias.

    One unit always stays, since torch's convolutions need it. Returns which stayed.
    """
    layer, units = link.layer, len(link.layer.weight)
    arriving = _arriving_constants(link)
    stays = torch.zeros(units, dtype=torch.bool, device=layer.weight.device)
    for reader, constants in zip(link.readers, arriving, strict=True):
        read = (_by_unit(reader.layer, units) != 0).any(2).any(0)
        stays |= read.to(stays.device) & constants.isnan()
    if not stays.any():
        stays[0] = True
    if stays.all():
        return stays

    for (reader, _), constants in zip(link.readers, arriving, strict=True):
        weights = _by_unit(reader, units)
        kept, wide = stays.to(weights.device), torch.promote_types(weights.dtype, torch.float32)
        values = constants[~stays].nan_to_num(0).to(weights.device, wide)
        shift = (weights[:, ~kept].sum(2, dtype=wide) * values).sum(1)
        if shift.any():
            bias = shift if reader.bias is None else reader.bias + shift
            replace(reader, "bias", bias.to(weights.dtype))
        shape = len(weights), -1, *reader.weight.shape[2:]
        replace(reader, "weight", weights[:, kept].reshape(shape).contiguous())
    for module in (layer, *link.per_unit):
        for name in _PER_UNIT:
            if (tensor := getattr(module, name, None)) is not None:
                replace(module, name, tensor[stays.to(tensor.device)])
    return stays
