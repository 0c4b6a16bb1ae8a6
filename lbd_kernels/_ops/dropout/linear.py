"""A product with a dropout's output, whose backward draws it again and does not save it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lbd_kernels._ops.dropout.autograd import masked_again
from lbd_kernels._ops.dropout.call import Call
from lbd_kernels._runtime import gate
from lbd_kernels._runtime.rates import require_unchanged
from lbd_kernels._runtime.torch_private import version_of


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor, x: Tensor, call: Call) -> Tensor:
        logit, version = call.keep_logit, None
        if isinstance(logit, Tensor):
            logit = gate.savable(logit)
            version = version_of(logit)
        ctx.call = call.form, call.key, logit, version
        ctx.save_for_backward(gate.savable(x), weight)
        return F.linear(y, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, gate.densified(grad)
        form, key, logit, version = ctx.call
        require_unchanged(logit, version)
        y = masked_again(form, key, logit, x).to(grad.dtype)  # Autocast may have narrowed it.
        grad_weight = grad.reshape(-1, grad.shape[-1]).t() @ y.reshape(-1, y.shape[-1])
        grad_y = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
        return grad_y, grad_weight, None, None


def redrawing_linear(y: Tensor, weight: Tensor, call: Call) -> Tensor:
    """Return ``F.linear(y, weight)``, where ``y`` came from ``call`` with nothing fused."""
    if version_of(y) or not torch.is_grad_enabled():
        return F.linear(y, weight)
    return _Linear.apply(y, weight, call.x, call)
