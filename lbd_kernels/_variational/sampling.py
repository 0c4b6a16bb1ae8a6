"""Local reparameterisation on any backend, with its autograd. Backward redraws the normals.

As in :mod:`lbd_kernels._dropout.registered`, a backend of None stands for the registered op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import reference
from lbd_kernels._backends import Backend
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout.call import draw_key, refuse_transforms
from lbd_kernels._dropout.registered import is_traced, pack, unpack
from lbd_kernels._layout import Layout, conform, empty, own_layout


def sweep(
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
    return sweep(backend, x, variance, key, unpack(layout), backward)


@_sample_op.register_fake
def _fake_sample(
    x: Tensor, variance: Tensor, key: Tensor, layout: list[int], backward: bool
) -> Tensor:
    return empty(variance if backward else x, unpack(layout))


def variance_gradient(
    grad_y: Tensor, variance: Tensor, key: Tensor, layout: Layout, backend: Backend | None
) -> Tensor:
    """Return the variance's gradient. Under ``create_graph`` it can be differentiated."""
    if backend is not None and is_traced(grad_y, variance):
        backend = None
    if not torch.is_grad_enabled():
        return sweep(backend, grad_y, variance, key, layout, True)
    zeros = grad_y.new_zeros(grad_y.shape, dtype=variance.dtype)
    eps = sweep(backend, zeros, zeros + 1, key, layout, False)
    return reference.sample_backward(grad_y, variance, eps)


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
        return sweep(backend, mean, variance, key, layout, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return grad_y, None, None, None, None
        variance, key = ctx.saved_tensors
        layout, backend = ctx.plan
        return grad_y, variance_gradient(grad_y, variance, key, layout, backend), None, None, None


_apply = super(Function, _Sample).apply  # type: ignore[misc]  # See lbd_kernels._dropout.autograd.


def sample(mean: Tensor, variance: Tensor, key: Tensor | None = None) -> Tensor:
    """Return ``mean + eps * sqrt(variance)``. Without a key, torch's generator gives one."""
    refuse_transforms()
    if mean.layout != torch.strided or mean.is_nested:
        raise TypeError(
            "A variational layer in training mode needs a dense input, but got a sparse or nested "
            "one. Make it dense, or pad it."
        )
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
