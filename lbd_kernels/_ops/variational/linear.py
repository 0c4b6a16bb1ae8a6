"""A variational linear layer's training step as one autograd node.

Composed of torch's operations and :func:`sample` it is ten nodes, with a temporary for each
product in backward. This takes about a tenth off a step of LeNet-300-100.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._ops.variational.sampling import plan_for, torch_samples
from lbd_kernels._runtime import gate
from lbd_kernels._runtime.routes import DIRECT, route
from lbd_kernels._runtime.torch_private import bare_apply


def _exp(x: Tensor) -> Tensor:
    """On AMD's processors MKL's exp takes nearly three times as long as these two sweeps."""
    return x.mul(math.log2(math.e)).exp2() if x.is_cpu and x.itemsize == 4 else x.exp()


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, log_sigma2: Tensor, bias: Tensor | None
    ) -> Tensor:
        mean, x2, sigma2 = F.linear(x, weight, bias), x * x, _exp(log_sigma2)
        variance = F.linear(x2, sigma2)
        ctx.plan = plan = plan_for(mean, variance)
        ctx.key = key = plan.draw_key()
        ctx.save_for_backward(x, weight, log_sigma2, x2, sigma2, variance)
        return plan.sweep(key, mean, variance, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        saved, dtype = ctx.saved_tensors, grad_y.dtype
        for tensor in saved:
            gate.require_memory(tensor, "a tensor that a variational layer saved")
        x, weight, log_sigma2, x2, sigma2, variance = (
            tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in saved
        )
        grad_y = gate.densified(grad_y)
        if torch.is_grad_enabled():  # create_graph: the saved intermediates have no history.
            x2, sigma2 = x * x, log_sigma2.exp()
            variance = F.linear(x2, sigma2)
        grad_v, shape = ctx.plan.sweep(ctx.key, grad_y, variance, True), x.shape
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


_apply = bare_apply(_Linear)


def variational_linear(
    x: Tensor, weight: Tensor, log_sigma2: Tensor, bias: Tensor | None
) -> Tensor | None:
    """Return the layer's sample, or None unless these are plain dense tensors of one precision."""
    for tensor in (x, weight, log_sigma2):
        gate.require_memory(tensor, "a variational layer's input or parameter")
    fits = (
        route((x, weight, log_sigma2, bias)) == DIRECT
        and x.device == weight.device == log_sigma2.device
        and x.dtype == weight.dtype == log_sigma2.dtype
        and x.itemsize >= 4
        and weight.shape == log_sigma2.shape
        and weight.numel() > 0
        and x.layout == torch.strided
        and not x.is_nested
        and not torch.is_autocast_enabled(x.device.type)
        and not torch_samples(x, x.dtype, x.numel() * weight.shape[0] // weight.shape[-1])
    )
    return _apply(x, weight, log_sigma2, bias) if fits else None
