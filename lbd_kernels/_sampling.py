"""Local reparameterisation on any backend, with its autograd. Backward redraws the normals.

As in :mod:`lbd_kernels._ops`, a backend of None stands for the registered op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _dispatch, reference
from lbd_kernels._backends import Backend
from lbd_kernels._call import draw_key, refuse_transforms
from lbd_kernels._layout import Layout, conform, empty, own_layout
from lbd_kernels._ops import is_traced, pack, unpack


def _sweep(
    backend: Backend | None,
    x: Tensor,
    variance: Tensor,
    key: Tensor,
    layout: Layout,
    backward: bool,
) -> Tensor:
    """Return the sample around ``x``, or the variance's gradient if ``x`` is the sample's."""
    if backend is None:
        return _sample_op(x, variance, key, pack(layout), backward)
    x, variance = conform(x, layout), conform(variance, layout)
    out = torch.empty_like(variance if backward else x)
    if layout.numel:
        (backend.sample_backward if backward else backend.sample_forward)(x, variance, key, out)
    return out


@torch.library.custom_op("lbd::sample", mutates_args=())
def _sample_op(
    x: Tensor, variance: Tensor, key: Tensor, layout: list[int], backward: bool
) -> Tensor:
    _, backend = _dispatch.select(x.device, x.dtype)
    return _sweep(backend, x, variance, key, unpack(layout), backward)


@_sample_op.register_fake
def _fake_sample(
    x: Tensor, variance: Tensor, key: Tensor, layout: list[int], backward: bool
) -> Tensor:
    return empty(variance if backward else x, unpack(layout))


class _Sample(Function):
    @staticmethod
    def forward(
        ctx: Any,
        mean: Tensor,
        variance: Tensor,
        key: Tensor,
        layout: Layout,
        backend: Backend | None,
    ) -> Tensor:
        ctx.plan = layout, backend
        ctx.save_for_backward(variance, key)
        return _sweep(backend, mean, variance, key, layout, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return grad_y, None, None, None, None
        variance, key = ctx.saved_tensors
        layout, backend = ctx.plan
        if backend is not None and is_traced(grad_y, variance):
            backend = None
        if torch.is_grad_enabled():  # create_graph
            zeros = grad_y.new_zeros(grad_y.shape, dtype=variance.dtype)
            eps = _sweep(backend, zeros, zeros + 1, key, layout, False)
            grad_variance = reference.sample_backward(grad_y, variance, eps)
        else:
            grad_variance = _sweep(backend, grad_y, variance, key, layout, True)
        return grad_y, grad_variance, None, None, None


_apply = super(Function, _Sample).apply  # type: ignore[misc]  # See lbd_kernels._autograd.


def sample(mean: Tensor, variance: Tensor, key: Tensor | None = None) -> Tensor:
    """Return ``mean + eps * sqrt(variance)``. Without a key, torch's generator gives one."""
    refuse_transforms()
    if (
        mean.shape != variance.shape
        or mean.device != variance.device
        or variance.dtype not in (mean.dtype, torch.float32)
    ):
        a, b = ((tuple(x.shape), x.dtype, x.device) for x in (mean, variance))
        raise ValueError(
            f"The mean is {a} but the variance is {b}. "
            "Give log_sigma2 the shape and the device of the weight."
        )
    traced = is_traced(mean, variance)
    backend = None if traced else _dispatch.select(mean.device, mean.dtype)[1]
    layout = own_layout(mean, traced)
    key = draw_key(mean, backend) if key is None else key
    if traced:
        return _Sample.apply(mean, variance, key, layout, backend)
    return _apply(mean, variance, key, layout, backend)
