"""The way into attention: choose between our kernels and torch's, and the order of the output."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from lbd_kernels._ops.attention import shapes
from lbd_kernels._ops.attention.autograd import attend
from lbd_kernels._ops.attention.choosing import tiling_for
from lbd_kernels._ops.attention.form import (
    BY_ROWS,
    DENSE,
    LIKE_QUERY,
    MERGED,
    triton_covers,
)
from lbd_kernels._ops.attention.stock import through_torch
from lbd_kernels._runtime import choice, race
from lbd_kernels._runtime.backend import KERNEL_DTYPES
from lbd_kernels._runtime.gate import PLAIN
from lbd_kernels._runtime.routes import is_accelerated
from lbd_kernels._runtime.torch_private import attention_kernel, is_transforming

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]
# torch's other kernels follow the query.
_ORDERS = {SDPBackend.MATH.value: DENSE, SDPBackend.EFFICIENT_ATTENTION.value: BY_ROWS}


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    """As autocast treats the operands of torch's function."""
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gpu: bool) -> bool:
    """Whether these are tensors for our kernels, whatever their shapes."""
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    if gpu:
        plain = type(key) in PLAIN and type(value) in PLAIN and type(mask) in PLAIN
        known = choice.chosen in (None, "triton") and plain and race.can_enter(query)
    else:
        known = (
            query.is_cpu
            and (query.dtype in KERNEL_DTYPES or choice.chosen == "reference")
            and (mask is None or type(mask).__module__ != "torch.nn.attention.bias")
        )
    return known and min(query.numel(), key.numel(), value.numel()) > 0


def _order_of_torch(operands: Operands, p: float, causal: bool) -> str:
    """Return the order of torch's own output on a GPU, on which a caller's ``view`` may rely."""
    query, key, value, mask = operands
    # The compiler cannot ask which kernel torch would pick, so assume the usual one.
    if is_dynamo_compiling():
        flash = mask is None and query.itemsize == 2 and query.shape[3] == value.shape[3]
        return DENSE if query.is_cpu else LIKE_QUERY if flash else BY_ROWS
    grouped = query.shape[1] != key.shape[1]
    return _ORDERS.get(attention_kernel(*operands, p, causal, enable_gqa=grouped), LIKE_QUERY)


def fused_attention(
    operands: Operands,
    rate: Any,
    causal: bool,
    scale: float | None,
    gqa: bool,
    merged: bool = False,
) -> Tensor | None:
    """Return attention's output from our kernels, or None if they leave the call to torch.

    Args:
        operands: The query, key, value and mask.
        rate: The chance of dropping a weight, or a logit with one element if that trains.
        causal: torch's ``is_causal``.
        scale: torch's ``scale``.
        gqa: torch's ``enable_gqa``.
        merged: The caller will put each query's heads side by side, whatever the output's order in
            memory. The kernels then write it so, which saves the caller a copy.
    """
    query, key, value, mask = operands
    gpu, learned = is_accelerated(query), isinstance(rate, Tensor)
    if not (learned or 0 < rate < 1) or not _is_ours(query, key, value, mask, gpu):
        return None
    kind = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        query, key, value, mask = [_autocast(t, dtype) for t in operands]
    shapes.check_types(query, key, value, mask)
    shape = None
    if not shapes.fits(query.shape, key.shape, value.shape, mask):
        (query, key, value, mask), shape = shapes.fit(query, key, value, mask, gqa)
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    tiling, backend = None, choice.chosen_for_host()
    if gpu or (choice.chosen == "triton" and choice.interpreting()):
        if triton_covers(query, value, scale):
            tiling, backend = tiling_for(query, key, value, mask, causal, learned), choice.chosen
        if tiling is None:
            return None
    if learned:
        logit = rate if rate.device == query.device else rate.to(query.device, non_blocking=gpu)
    else:
        logit = math.log((1 - rate) / rate)
    if shape is not None and len(shape) != 4:  # torch has fused kernels for four dimensions only.
        options = causal, scale, DENSE, tiling, backend
        return attend((query, key, value, mask, logit), options).reshape(shape)
    operands, order = (query, key, value, mask), MERGED if merged else DENSE
    if tiling and not merged:
        order = _order_of_torch(operands, 0.1 if learned else rate, causal)
    return attend((*operands, logit), (causal, scale, order, tiling, backend))


def _describe(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Any:
    """Return all that decides whether a frozen rate goes to torch, or None for odd tensors."""
    plain = type(query) is type(key) is type(value) is Tensor and type(mask) in PLAIN
    if not plain or query.is_nested or key.is_nested or value.is_nested:
        return None
    masking = None if mask is None else (mask.shape, mask.dtype)
    cast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return query.shape, key.shape, value.shape, query.dtype, query.device, masking, cast, options


def attention(
    operands: Operands,
    rate: Tensor | float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    merged: bool = False,
) -> Tensor:
    """As :func:`fused_attention`, or else by torch, for which a logit is read from its device."""
    frozen, call = type(rate) is float, None
    if frozen and not is_dynamo_compiling() and is_accelerated(operands[0]):
        call = _describe(*operands, causal, scale, gqa)
    if call is None or call not in choice.left_to_torch:
        output = fused_attention(operands, rate, causal, scale, gqa, merged)
        if output is not None:
            return output
        if call is not None and 0 < rate < 1 and not is_transforming():
            race.leave_to_torch(call)
    if not isinstance(rate, Tensor):
        return through_torch(operands, rate, None, causal, scale, gqa)
    p = 0.5 if rate.is_meta else torch.sigmoid(-rate.detach().float()).item()
    return through_torch(operands, p, rate, causal, scale, gqa)
