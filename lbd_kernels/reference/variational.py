"""Variational dropout (Molchanov et al. 2016): local reparameterisation, and the KL.

Arithmetic is in float32, or in float64 if the first argument is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# (k1, k2, k3) of the KL's approximations, by the year of Molchanov et al.'s paper.
KL_CONSTANTS = {"2016": (0.64, 1.95, 1.5), "2017": (0.63576, 1.87320, 1.48695)}


def _widen(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(first.dtype, torch.float32)
    return first.to(dtype), second.to(dtype)


def sample_forward(mean: Tensor, variance: Tensor, eps: Tensor) -> Tensor:
    """Return ``mean + eps * sqrt(variance)``, in the mean's dtype.

    A variance of zero gives no noise. So does a negative one, which a fast convolution
    algorithm can round to.

    Example:
        >>> sample_forward(torch.ones(2), torch.tensor([4.0, 0.0]), torch.full((2,), 0.5))
        tensor([2., 1.])
    """
    wide, variance = _widen(mean, variance)
    none = variance <= 0
    deviation = torch.where(none, 0, torch.where(none, 1, variance).sqrt())
    return (wide + eps * deviation).to(mean.dtype)


def sample_backward(grad_y: Tensor, variance: Tensor, eps: Tensor) -> Tensor:
    """Return the variance's gradient, in its dtype. The mean's gradient is ``grad_y``.

    It is zero where there is no variance. A layer's variance vanishes only with all of its inputs,
    and there the output does not depend on ``log_sigma2``.
    """
    grad_y, wide = _widen(grad_y, variance)
    none = wide <= 0
    gradient = grad_y * eps / (2 * torch.where(none, 1, wide).sqrt())
    return torch.where(none, 0, gradient).to(variance.dtype)


def _minus_log_alpha(weight: Tensor, log_sigma2: Tensor) -> tuple[Tensor, Tensor]:
    """Return it, and where the weight counts as zero. There it is that of a weight of one."""
    zero = weight.abs() < torch.finfo(weight.dtype).tiny
    return 2 * torch.where(zero, 1, weight).abs().log() - log_sigma2, zero


def kl_forward(
    weight: Tensor,
    log_sigma2: Tensor,
    *,
    constants: tuple[float, float, float] = KL_CONSTANTS["2016"],
) -> Tensor:
    """Return each weight's KL divergence from the log-uniform prior, in nats.

    With ``log_alpha = log_sigma2 - log(weight^2)`` and ``constants = (k1, k2, k3)``, it is
    ``k1 - k1 sigmoid(k2 + k3 log_alpha) + log(1 + 1 / alpha) / 2``, and 0 for a weight of zero.
    The default constants are those of equation 2 in the paper.

    Example:
        >>> kl_forward(torch.tensor([1.0, 0.0]), torch.zeros(2))
        tensor([0.4263, 0.0000])
    """
    k1, k2, k3 = constants
    t, zero = _minus_log_alpha(*_widen(weight, log_sigma2))
    return ~zero * (k1 * torch.sigmoid(k3 * t - k2) - F.logsigmoid(-t) / 2)


def kl_backward(
    weight: Tensor,
    log_sigma2: Tensor,
    *,
    constants: tuple[float, float, float] = KL_CONSTANTS["2016"],
) -> tuple[Tensor, Tensor]:
    """Return the derivatives of :func:`kl_forward` by the weight and by ``log_sigma2``."""
    k1, k2, k3 = constants
    weight, log_sigma2 = _widen(weight, log_sigma2)
    t, zero = _minus_log_alpha(weight, log_sigma2)
    a = k3 * t - k2
    slope = ~zero * (k1 * k3 * torch.sigmoid(a) * torch.sigmoid(-a) + torch.sigmoid(t) / 2)
    # Near zero the KL is weight^2 / (2 sigma^2). Written so, its second derivative is right too.
    near_zero = torch.where(zero, weight, 0) * torch.exp(-log_sigma2.clamp(min=-80))
    return near_zero + 2 * slope / torch.where(zero, 1, weight), -slope
