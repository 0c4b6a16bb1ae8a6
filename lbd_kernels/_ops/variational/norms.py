"""The norms of groups of weights. Backward sweeps the weights once, where torch's takes three."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._runtime.routes import DIRECT, route


class _Norms(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dims: tuple[int, ...]) -> Tensor:
        norms = torch.linalg.vector_norm(weight, dim=dims, keepdim=True)
        ctx.save_for_backward(weight, norms)
        return norms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weight, norms = ctx.saved_tensors
        return weight * (grad / norms.masked_fill(norms == 0, torch.inf)), None


def group_norms(weight: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return the Euclidean norms over ``dims``, which keep a size of 1."""
    if route((weight,)) == DIRECT:
        return _Norms.apply(weight, dims)
    return torch.linalg.vector_norm(weight, dim=dims, keepdim=True)
