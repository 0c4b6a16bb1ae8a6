"""A variational linear layer's training step as one autograd node.

Composed of torch's operations and :func:`sample` it is ten nodes, with a temporary for each
product in backward. This takes about a tenth off a step of LeNet-300-100.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout.call import draw_key, refuse_transforms
from lbd_kernels._dropout.registered import is_traced
from lbd_kernels._layout import own_layout
from lbd_kernels._variational.sampling import sweep, variance_gradient


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, log_sigma2: Tensor, bias: Tensor | None
    ) -> Tensor:
        mean, x2, sigma2 = F.linear(x, weight, bias), x * x, log_sigma2.exp()
        variance = F.linear(x2, sigma2)
        layout, (_, backend) = own_layout(mean, False), _dispatch.select(mean.device, mean.dtype)
        key = draw_key(mean, backend)
        ctx.plan = layout, backend
        ctx.save_for_backward(x, weight, log_sigma2, x2, sigma2, variance, key)
        return sweep(backend, mean, variance, key, layout, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, log_sigma2, x2, sigma2, variance, key = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the saved intermediates have no history.
            x2, sigma2 = x * x, log_sigma2.exp()
            variance = F.linear(x2, sigma2)
        grad_v, shape = variance_gradient(grad_y, variance, key, *ctx.plan), x.shape
        if len(shape) != 2:
            x, x2, grad_y, grad_v = (t.reshape(-1, t.shape[-1]) for t in (x, x2, grad_y, grad_v))
        wants_x, wants_weight, wants_log_sigma2, wants_bias = ctx.needs_input_grad
        return (
            grad_y.mm(weight).addcmul_(grad_v.mm(sigma2), x, value=2).view(shape)
            if wants_x
            else None,
            grad_y.t().mm(x) if wants_weight else None,
            grad_v.t().mm(x2).mul_(sigma2) if wants_log_sigma2 else None,
            grad_y.sum(0) if wants_bias else None,
        )


_apply = super(Function, _Linear).apply  # type: ignore[misc]  # See lbd_kernels._dropout.autograd.


def fits(x: Tensor, weight: Tensor, log_sigma2: Tensor) -> bool:
    """Whether :func:`linear` applies: to plain dense tensors of one precision, run eagerly."""
    return (
        not is_traced(x, weight)
        and type(log_sigma2) in (Tensor, torch.nn.Parameter)
        and x.device == weight.device == log_sigma2.device
        and x.dtype == weight.dtype == log_sigma2.dtype
        and weight.shape == log_sigma2.shape
        and weight.numel() > 0
        and x.layout == torch.strided
        and not x.is_nested
        and not torch.is_autocast_enabled(x.device.type)
    )


def linear(x: Tensor, weight: Tensor, log_sigma2: Tensor, bias: Tensor | None) -> Tensor:
    refuse_transforms()
    return _apply(x, weight, log_sigma2, bias)
