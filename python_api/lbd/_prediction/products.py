"""``F.linear`` by oneDNN, on the processors where torch's usual library is slower.

torch gives float32 products to MKL, which does not use AVX-512 on AMD's processors. On a Zen 5,
232 x 384 x 1536 takes MKL 2.6 ms and oneDNN 1.1 ms. Both compute in float32.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd_kernels import torch_private

_LEAST_WORK = 2**19  # Multiplications. Below that, the call costs more than it saves.


@functools.cache
def _is_faster() -> bool:
    backends = torch.backends
    if not (backends.mkl.is_available() and backends.mkldnn.is_available()):
        return False
    try:
        with Path("/proc/cpuinfo").open() as file:
            processor = file.read(200)
    except OSError:
        processor = platform.processor()
    return "AuthenticAMD" in processor and backends.cpu.get_cpu_capability() == "AVX512"


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (x.is_cpu and weight.dim() == 2 and x.numel() * len(weight) >= _LEAST_WORK):
        return False
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        if not plain or tensor.dtype is not torch.float32 or tensor.is_nested:
            return False
    fits = x.dim() > 1 and x.shape[-1] == weight.shape[1] and weight.is_contiguous()
    fits = fits and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    allowed = torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    return bool(fits and allowed and _is_faster() and not torch_private.is_transforming())


class _Linear(torch.autograd.Function):
    """Only the input has a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # Autograd forbids editing a view that a custom function returns, hence the detach.
        return torch_private.onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return torch_private.onednn_linear(gradient, ctx.saved_tensors[0].T, None), None, None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    learns = weight.requires_grad or (bias is not None and bias.requires_grad)
    if (learns and torch.is_grad_enabled()) or not _suits(input, weight, bias):
        return F.linear(input, weight, bias)
    if input.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(input, weight, bias)
    return torch_private.onednn_linear(input, weight, bias)
