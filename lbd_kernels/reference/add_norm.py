"""Dropout, a residual and a norm along the last dimension, given the mask's uniforms.

The norm is LayerNorm if ``centred``, and otherwise RMSNorm. ``shift`` is the norm's own bias.
Arithmetic is in float32, or in float64 if the sum is.
"""

import torch
from torch import Tensor

from lbd_kernels.reference.bernoulli import dropout_backward, dropout_forward


def _normed(total: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Return the normalised rows, and what each was multiplied by."""
    rows = total.to(torch.promote_types(total.dtype, torch.float32))
    rows = rows - rows.mean(-1, keepdim=True) if centred else rows
    scale = (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    return rows * scale, scale


def norm_forward(
    total: Tensor, weight: Tensor | None, shift: Tensor | None, eps: float, centred: bool
) -> Tensor:
    y = _normed(total, eps, centred)[0]
    y = y if weight is None else y * weight
    return y if shift is None else y + shift


def norm_backward(
    grad_y: Tensor, total: Tensor, weight: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the sum, the weight and the shift."""
    normed, scale = _normed(total, eps, centred)
    grad_y = grad_y.to(normed.dtype)
    g = grad_y if weight is None else grad_y * weight
    grad_total = g - normed * (g * normed).mean(-1, keepdim=True)
    grad_total = grad_total - g.mean(-1, keepdim=True) if centred else grad_total
    row = total.shape[-1:]
    return grad_total * scale, (grad_y * normed).sum_to_size(row), grad_y.sum_to_size(row)


def add_norm_forward(
    x: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
    centred: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return ``norm(total) * weight + shift``, and ``total``, which is :func:`dropout_forward`'s.

    The norm reads the sum as it is rounded to its dtype. Its result is in float32 at least.

    Example:
        >>> add_norm_forward(torch.ones(2), torch.zeros(1), torch.tensor([0.1, 0.9]), eps=0)
        (tensor([ 1., -1.]), tensor([2., 0.]))
    """
    total = dropout_forward(x, keep_logit, u, bias=bias, residual=residual)
    return norm_forward(total, weight, shift, eps, centred), total


def add_norm_backward(
    grad_y: Tensor,
    total: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    bias: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    centred: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, the logit, the bias, the residual, the weight and the shift.

    ``total`` is from :func:`add_norm_forward`. The logit's gradient is the one-pass form, and only
    that depends on ``x`` and the bias.
    """
    grad_total, grad_weight, grad_shift = norm_backward(grad_y, total, weight, eps, centred)
    grad_x, grad_logit = dropout_backward(grad_total, x.to(grad_total), keep_logit, u, bias=bias)
    grad_bias = grad_x.sum_to_size(x.shape[-1:])
    return grad_x, grad_logit, grad_bias, grad_total, grad_weight, grad_shift
