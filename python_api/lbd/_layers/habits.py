"""What a model may rely on in stock dropout, and a converted layer therefore does too.

With ``inplace=True`` it overwrites its input. And it saves no input for backward, so the model may
edit that afterwards, as in ``h += branch(dropout(h))``. A learned rate or a LoRA adapter does need
the input. Such a layer works on a copy, until a whole step has shown that the input is left alone.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lbd._layers import passes
from lbd_kernels import is_left_to_torch, torch_private

# The most inputs to watch for each layer, in case forward passes go on with no backward.
_MOST_WATCHED = 64
# For each layer, its inputs since the last backward: an empty tensor with the same count of
# writes, and that count.
_watched: weakref.WeakKeyDictionary[Any, list[tuple[Tensor, int]]] = weakref.WeakKeyDictionary()
_overwritten: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
_latest: list[tuple[Any, int, Tensor]] = []  # The last input, its count of writes, and its copy.


def is_dense(x: Any) -> bool:
    """Whether lbd's kernels take it. torch's dropout also takes nested and complex tensors."""
    return (
        isinstance(x, Tensor)
        and x.dtype.is_floating_point
        and x.layout is torch.strided
        and not x.is_nested
    )


def _judge(gradient: Tensor) -> None:
    _latest.clear()
    for layer in list(_watched):
        inputs = _watched.pop(layer, ())
        edited = any(torch_private.version_of(x) != version for x, version in inputs)
        layer._input_is_edited = bool(layer._input_is_edited or edited)


def _copy(layer: Any, x: Tensor) -> Tensor:
    """Return a copy, which is shared with the layers that have just read the same tensor."""
    version, counter = torch_private.version_of(x), x.detach()
    counter.data = x.new_empty(0)
    _watched[layer] = [*_watched.get(layer, ())[-_MOST_WATCHED:], (counter, version)]
    for last, its_version, copy in list(_latest):
        if last() is x and its_version == version and copy.requires_grad == x.requires_grad:
            return copy
    _latest[:] = [(weakref.ref(x), version, copy := x.clone())]
    return copy


def _overwrite(layer: Any, x: Tensor, y: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or passes.state.current is None:
        return x.copy_(y)
    storage, version = _overwritten.get(layer, (None, 0))
    again = storage is not None and storage() is x.untyped_storage()
    if again and version == (torch_private.version_of(x), not passes.is_extra()):
        raise ValueError(
            "A dropout with inplace=True has overwritten a tensor that both of arm_loss's passes "
            "read. Give the model a clone of it inside the closure."
        )
    x.copy_(y)
    version = torch_private.version_of(x), passes.is_extra()
    _overwritten[layer] = weakref.ref(x.untyped_storage()), version
    return x


def like_stock(
    layer: Any, x: Tensor, p: float, inplace: bool, drop: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """``drop`` stands in for the layer's own work."""
    source, watching = x, False
    if inplace:
        source = x.clone() if layer._saves_input() else x
    elif not torch.compiler.is_compiling() and layer._copies_input:
        # Not in backward, where a recomputation must do as its forward pass did.
        if layer._input_is_edited is False and not torch_private.in_backward():
            layer._copies_input = False
        elif layer._saves_input():
            plain = type(x) is Tensor and not (x.is_inference() or torch_private.is_transforming())
            source, watching = (_copy(layer, x), True) if plain else (x, False)
    y = None if drop is None else drop(source)
    if y is None and is_left_to_torch(source, layer._channel_masks):
        y = layer._by_torch(source, p)
    if y is None:
        y = layer._drop(source, p, None)
    if watching and y.requires_grad:
        y.register_hook(_judge)
    return _overwrite(layer, x, y) if inplace else y
