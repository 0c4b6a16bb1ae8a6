"""A LoRA adapter (Hu et al. 2022) with dropout on its input, given the uniforms.

``x`` and ``u`` are ``[rows, inputs]``, ``a`` is ``[rank, inputs]`` and ``b`` is
``[outputs, rank]``. The base layer's product is added to the results, and is no part of them.
"""

from torch import Tensor

from lbd_kernels.reference.bernoulli import dropout_backward, dropout_forward


def lora_forward(
    x: Tensor, a: Tensor, b: Tensor, keep_logit: Tensor, u: Tensor, *, scaling: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return ``low = scaling * dropout(x) @ a.T``, and the adapter's output ``low @ b.T``.

    Example:
        >>> import torch
        >>> a, b, u = torch.ones(1, 2), torch.ones(3, 1), torch.tensor([[0.1, 0.9]])
        >>> lora_forward(torch.ones(1, 2), a, b, torch.zeros(1), u, scaling=2.0)[1]
        tensor([[4., 4., 4.]])
    """
    return products(dropout_forward(x, keep_logit, u), a, b, scaling)


def products(masked: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
    low = masked @ a.T * scaling
    return low, low @ b.T


def lora_backward(
    grad_y: Tensor,
    x: Tensor,
    a: Tensor,
    b: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    scaling: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, ``a`` and ``b``, and the one-pass one of ``keep_logit``."""
    masked = dropout_forward(x, keep_logit, u)
    grad_masked, grad_a, grad_b = through_products(grad_y, masked, a, b, scaling)
    grad_x, grad_logit = dropout_backward(grad_masked, x, keep_logit, u)
    return grad_x, grad_a, grad_b, grad_logit


def through_products(
    grad_y: Tensor, masked: Tensor, a: Tensor, b: Tensor, scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of :func:`products` by the masked input, ``a`` and ``b``."""
    grad_low = grad_y @ b * scaling
    return grad_low @ a, grad_low.T @ masked, grad_y.T @ (masked @ a.T * scaling)
