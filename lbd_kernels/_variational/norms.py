"""The norms and sums of group sparsity, with quicker backward passes than torch's."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _gate


class _Norms(Function):
    """Backward sweeps the weights once, where torch's takes three."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dims: tuple[int, ...]) -> Tensor:
        norms = torch.linalg.vector_norm(weight, dim=dims, keepdim=True)
        ctx.save_for_backward(weight, norms)
        return norms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weight, norms = ctx.saved_tensors
        return weight * (grad / norms.masked_fill(norms == 0, torch.inf)), None


class _ChannelsLastSums(Function):
    """torch's gradient is not channels-last, so autograd would have to transpose it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dims: tuple[int, ...]) -> Tensor:
        ctx.shape = weight.shape
        return weight.sum(dims, keepdim=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.expand(ctx.shape).contiguous(memory_format=torch.channels_last), None


class _SquareSums(Function):
    """Backward takes one product, where torch's takes two and adds them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(_gate.savable(x))
        return (x * x).sum(dim, keepdim=True, dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (2 * grad), None


def group_norms(weight: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return the Euclidean norms over ``dims``, which keep a size of 1."""
    if _gate.route(weight) == _gate.DIRECT:
        return _Norms.apply(weight, dims)
    return torch.linalg.vector_norm(weight, dim=dims, keepdim=True)


def group_sums(weight: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return the sums over ``dims``, which keep a size of 1."""
    direct = weight.dim() == 4 and _gate.route(weight) == _gate.DIRECT
    if direct and weight.is_contiguous(memory_format=torch.channels_last):
        return _ChannelsLastSums.apply(weight, dims)
    return weight.sum(dims, keepdim=True)


def square_sums(x: Tensor, dim: int) -> Tensor:
    """Return the sums of squares over ``dim``, which keeps a size of 1."""
    if _gate.route(x) == _gate.DIRECT:
        return _SquareSums.apply(x, dim)
    return (x * x).sum(dim, keepdim=True, dtype=x.dtype)
