"""What can be told about a call that a torch function mode sees, without running it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

OPERATORS = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)
RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
# torch marks these functions as random even with no dropout. A call with dropout never gets here:
# it is rewritten first.
_DROPPING = {F.scaled_dot_product_attention, F.multi_head_attention_forward, *RECURRENT}
_DESCRIPTIONS = """
    __len__ device dim dtype element_size get_device grad_fn is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_inference is_leaf is_meta is_mps is_nested is_quantized is_sparse is_xla
    is_xpu itemsize layout ndim ndimension nelement numel requires_grad result_type shape size
    stride
"""
_IN_PLACE = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_DESCRIBING = frozenset(_DESCRIPTIONS.split())
_WRITING = frozenset({"__setitem__", *(f"__i{name}__" for name in _IN_PLACE.split())})
_KNOWN = {"profiler", "quantized", "torchvision"}  # Their operators draw nothing.
_PLAIN = frozenset({int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device})


class Traits(NamedTuple):
    name: str  # For a property, such as ``shape``, the property's.
    describes: bool  # It reads no values, and returns no tensor.
    writes: bool  # To its first argument.
    draws: bool  # Random numbers.
    is_foreign: bool  # Another library's operator, which need not say whether it draws.
    is_unknown: bool  # Such an operator that may also have a generator of its own.


@functools.cache
def _is_random(name: str) -> bool:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, own) for own in getattr(packet, "overloads", tuple)())
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@functools.lru_cache(4096)
def traits_of(function: Any) -> Traits:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    called = getattr(getattr(function, "__code__", None), "co_names", ())
    draws = function not in _DROPPING and any(map(_is_random, (name, *called)))
    is_foreign = hasattr(function, "op") and not str(function).startswith("aten.")
    is_unknown = is_foreign and str(function).partition(".")[0] not in _KNOWN
    return Traits(name, name in _DESCRIBING, writes, draws, is_foreign, is_unknown)


def is_drawing(traits: Traits, kwargs: dict[str, Any]) -> bool:
    return traits.draws and kwargs.get("training") is not False


def tensors_of(values: Any) -> list[Tensor]:
    """Return the tensors among a call's arguments or results, which come as an iterable."""
    found = []
    for value in values:
        if (kind := type(value)) in _PLAIN:
            continue
        if issubclass(kind, Tensor):
            found.append(value)
        elif issubclass(kind, (tuple, list)):
            found += tensors_of(value)
        elif kind is slice:
            found += tensors_of((value.start, value.stop, value.step))
    return found


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Return arguments, with ``change`` applied to each one of that kind."""
    own = type(value)
    if own is dict:
        return value and dict(zip(value, replaced([*value.values()], kind, change), strict=True))
    if issubclass(own, kind):
        return change(value)
    if issubclass(own, (tuple, list)):
        parts = [
            part
            if type(part) in _PLAIN
            else change(part)
            if issubclass(type(part), kind)
            else replaced(part, kind, change)
            for part in value
        ]
        return parts if issubclass(own, list) else getattr(own, "_make", tuple)(parts)
    if own is slice:
        return slice(*replaced((value.start, value.stop, value.step), kind, change))
    return value


def targets_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call will write to."""
    if traits.writes or kwargs.get("inplace"):
        return tensors_of((*args, *kwargs.values())[:1])
    return tensors_of([kwargs["out"]]) if "out" in kwargs else []


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the memory of an ordinary tensor. Views of one tensor give the same object."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    try:
        return tensor.untyped_storage() if plain else None
    except NotImplementedError:  # Inside torch.vmap or torch.func.
        return None
