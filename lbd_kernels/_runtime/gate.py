"""What stands between a tensor and its pointer: the check of its memory."""

import functools
import math
import operator

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lbd_kernels._runtime.torch_private import is_zero_tensor

PLAIN = frozenset([Tensor, torch.nn.Parameter, float, int, type(None)])


class Wrapped(Exception):
    """A tensor has no memory of its own, as in a batched gradient. Take the composed route."""


class Slot:
    """What a kernel expects of one operand. The strides are dense, in any order."""

    __slots__ = "device", "dtype", "name", "nbytes", "on_cpu", "shape", "strides"

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.name = name  # For error messages.
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.nbytes, self.on_cpu = math.prod(shape) * dtype.itemsize, device.type == "cpu"


def check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"Dropout needs a tensor, but got {type(x).__name__}. Pass a torch.Tensor.")
    if not x.dtype.is_floating_point:
        raise TypeError(
            f"Dropout needs a floating-point tensor, but got {x.dtype}. "
            "Convert it with .float(), or put the dropout after the embedding."
        )
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(
            "Dropout needs a dense tensor, but got a sparse or nested one. "
            "Apply it to .values(), or make the tensor dense."
        )


def has_memory(tensor: Tensor, nbytes: int) -> bool:
    """Whether that many bytes from a tensor's address are real, and hold its values as they are."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        end = tensor.data_ptr() + nbytes
    except RuntimeError:
        return False
    return start != 0 and end <= start + storage.nbytes() and not tensor.is_neg()


def fits(tensor: Tensor, expected: Slot) -> bool:
    """Whether a kernel may take the tensor's pointer."""
    return (
        has_memory(tensor, expected.nbytes)
        and tensor.shape == expected.shape
        and tensor.stride() == expected.strides
        and tensor.dtype is expected.dtype
        and (tensor.is_cpu if expected.on_cpu else tensor.device == expected.device)
    )


def admit(tensor: Tensor, expected: Slot) -> Tensor:
    """Return the tensor or a copy of it, which fits."""
    return tensor if fits(tensor, expected) else make_plain(tensor, expected)


def make_plain(tensor: Tensor, expected: Slot) -> Tensor:
    """The slow half of :func:`admit`. Autograd sees any copy that it makes."""
    name, shape, strides = expected.name, expected.shape, expected.strides
    dtype, device, nbytes = expected.dtype, expected.device, expected.nbytes
    require_shape(tensor, shape, name)
    tensor = densified(tensor)
    if is_wrapper(tensor):
        raise Wrapped
    require_memory(tensor, name)
    steps = zip(tensor.stride(), strides, shape, strict=True)
    dense = all(a == b or size == 1 for a, b, size in steps)
    if dense and (tensor.dtype, tensor.device) == (dtype, device) and has_memory(tensor, nbytes):
        return tensor
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


@functools.lru_cache(maxsize=4096)
def _span_of_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Count the elements from the first to the last, or return 0 if a row has gaps."""
    dense = strides[-1] == 1 or shape[-1] == 1
    return dense and 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def admit_rows(tensor: Tensor, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As :func:`admit`, for a kernel that takes any strides so long as the last is 1."""
    if tensor.layout is torch.strided and tensor.dtype is dtype and tensor.device == device:
        span = _span_of_rows(tensor.shape, tensor.stride())
        if span and has_memory(tensor, span * dtype.itemsize):
            return tensor
    dense = torch.empty(tensor.shape, device="meta").stride()
    return make_plain(tensor, Slot(name, tensor.shape, dense, dtype, device))


def require_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    if tensor.shape != shape:
        raise RuntimeError(
            f"lbd expected {name} to have shape {tuple(shape)}, but it has {tuple(tensor.shape)}. "
            "Do not resize it after the forward pass, nor in a saved-tensor hook."
        )


def densified(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def savable(tensor: Tensor) -> Tensor:
    """Return a tensor that backward may keep: autograd refuses one from inference mode."""
    return tensor.clone() if not is_dynamo_compiling() and tensor.is_inference() else tensor


def is_wrapper(tensor: Tensor) -> bool:
    if is_zero_tensor(tensor) or tensor.layout is not torch.strided:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def require_memory(tensor: object, name: str) -> None:
    """Raise if a tensor's storage has been freed or shrunk. torch's own ops may crash on one."""
    if is_dynamo_compiling() or not isinstance(tensor, Tensor) or type(tensor) not in PLAIN:
        return
    if tensor.layout is not torch.strided or tensor.is_nested:
        return
    if tensor.is_contiguous() and has_memory(tensor, tensor.nbytes):
        return
    if tensor.is_meta or not tensor.numel() or is_zero_tensor(tensor) or is_wrapper(tensor):
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    needed, held = (last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if held < needed:
        raise RuntimeError(
            f"The storage of {name} has been freed or shrunk: it holds {held} bytes of {needed}. "
            "Whatever offloads or shards it must put it back before lbd's layer needs it."
        )
