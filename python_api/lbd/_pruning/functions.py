"""What torch's functions do to units, by the names under which a function mode sees them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import is_cache


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LAYERS = _words("addmm conv1d conv2d conv3d linear")
TABLES = _words("embedding embedding_bag")
DROPOUTS = _words("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout")
# In eval(), these give their first argument's values.
SAME = DROPOUTS | _words(
    "bfloat16 clone contiguous cpu cuda data detach double float half to type type_as"
)
# These only move their first argument's elements.
MOVES = _words(
    "T __getitem__ cat channel_shuffle chunk concat concatenate expand expand_as flatten flip "
    "index_select mT movedim narrow permute pixel_shuffle pixel_unshuffle repeat repeat_interleave "
    "reshape reshape_as roll select split squeeze stack swapaxes t tensor_split tile transpose "
    "unbind unflatten unsqueeze view view_as"
)
RESHAPES = {"view": torch.Tensor.reshape, "view_as": torch.Tensor.reshape_as}
# These work on each channel of an (N, C, ...) tensor apart.
SPATIAL = _words("interpolate pad") | {
    f"{adaptive}{kind}_pool{rank}d"
    for adaptive in ("", "adaptive_")
    for kind in ("avg", "max")
    for rank in (1, 2, 3)
}
REDUCTIONS = _words("amax amin mean sum")
SOFTMAXES = _words("log_softmax softmax")
PRODUCTS = _words("__matmul__ bmm matmul mm")
MULTIPLICATIONS = _words("__imul__ __mul__ __rmul__ mul mul_ multiply")
# These read only a tensor's shape, type or place.
BLIND = _words(
    "empty_like full_like new new_empty new_full new_ones new_tensor new_zeros ones_like zeros_like"
)
# These turn a tensor's values into Python's.
READS = _words(
    "__array__ __bool__ __contains__ __float__ __index__ __int__ allclose equal is_nonzero item "
    "numpy tolist"
)
# These check their indices or values.
CHECKED = TABLES | _words(
    "__getitem__ __setitem__ binary_cross_entropy cross_entropy gather index_add index_add_ "
    "index_copy_ index_select multinomial nll_loss one_hot scatter scatter_ scatter_add "
    "scatter_add_ take_along_dim"
)
_POINTWISE = _words(
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid masked_fill mish relu6 "
    "selu softplus softsign truediv"
)


def tensors_in(value: Any, objects: bool = False) -> Iterator[Tensor]:
    """With ``objects``, also those in an object such as a distribution, though not in a cache."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, objects)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)], objects)
    elif objects and not isinstance(value, nn.Module) and not is_cache(value):
        yield from tensors_in(getattr(value, "__dict__", None))


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    return value


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


@functools.cache
def is_pointwise(name: str) -> bool:
    bare = name.strip("_")
    operators = [bare, bare[1:]] if name[:3] in ("__i", "__r") else [bare]
    if any(own in _POINTWISE for own in operators):
        return True
    if bare in ("max", "min"):  # Only some of their overloads are pointwise.
        return False
    packets = (getattr(torch.ops.aten, own, None) for own in operators)
    return any(
        torch.Tag.pointwise in getattr(packet, overload).tags
        for packet in packets
        if hasattr(packet, "overloads")
        for overload in packet.overloads()  # type: ignore[union-attr]
    )
