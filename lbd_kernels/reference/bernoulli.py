"""Learnable Bernoulli Dropout (Boluki et al. 2020), given its uniforms.

``u`` has one value per mask entry and broadcasts against ``x``: give it the shape of ``x`` for
element masks, or ``[N, C, 1, ...]`` for channel masks. ``keep_logit``, the paper's alpha,
broadcasts against ``u``. Arithmetic is in float32, or in float64 if ``x`` is.
"""

import torch
from torch import Tensor

from lbd_kernels.reference.philox import LEVELS


def keep_prob(keep_logit: Tensor) -> Tensor:
    """Return ``sigmoid(keep_logit)`` as the masks realise it, in float32.

    It is rounded to a multiple of 1 / 65,536 and kept off 0 and 1, where a rate would stick.
    The sigmoid is taken in float64 so that every implementation rounds it the same way.

    Example:
        >>> keep_prob(torch.tensor([-100.0, 0.0, 100.0])) * 65536
        tensor([1.0000e+00, 3.2768e+04, 6.5535e+04])
    """
    # Apple's GPUs have no float64.
    logit = (keep_logit.cpu() if keep_logit.is_mps else keep_logit).detach().double()
    level = torch.floor(LEVELS * torch.sigmoid(logit) + 0.5).clamp(1, LEVELS - 1)
    return (level / LEVELS).float().to(keep_logit.device)


def dropout_forward(
    x: Tensor, keep_logit: Tensor, u: Tensor, *, antithetic: bool = False
) -> Tensor:
    """Return ``x * z / k`` with ``z = [u < k]``, or ``z = [u > 1 - k]`` if ``antithetic``.

    Example:
        >>> u = torch.tensor([0.1, 0.9])
        >>> dropout_forward(torch.ones(2), torch.zeros(1), u)
        tensor([2., 0.])
        >>> dropout_forward(torch.ones(2), torch.zeros(1), u, antithetic=True)
        tensor([0., 2.])
    """
    k = keep_prob(keep_logit).to(torch.promote_types(x.dtype, torch.float32))
    z = u > 1 - k if antithetic else u < k
    return (x * (z / k)).to(x.dtype)


def dropout_backward(
    grad_y: Tensor, x: Tensor, keep_logit: Tensor, u: Tensor, *, gap: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``keep_logit``.

    Args:
        grad_y: The loss's gradient with respect to the output of :func:`dropout_forward`.
        x: That call's input.
        keep_logit: That call's logits.
        u: That call's uniforms.
        gap: The loss under the antithetic masks minus the loss under the ordinary ones, which
            broadcasts against ``u``. With it the logits get the unbiased ARM gradient. Without
            it they get the one-pass gradient, which is exact only for a quadratic loss.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    k = keep_prob(keep_logit).to(dtype)
    m = (u < k) / k
    g = (grad_y.to(dtype) * x).sum_to_size(u.shape)
    if gap is None:
        terms = (1 - m) * g / 2
    else:
        through_mask = gap.to(dtype) * (u - 0.5)  # Algorithm 1 of the paper's supplement.
        through_scale = -(1 - k) * m * g  # Through the 1 / k in m, which the paper leaves out.
        terms = through_mask + through_scale
    return (grad_y * m).to(x.dtype), terms.sum_to_size(keep_logit.shape)
