"""Learnable Bernoulli Dropout (Boluki et al. 2020), given its uniforms.

``u`` has one value per mask entry and broadcasts against ``x``: give it the shape of ``x`` for
element masks, or ``[N, C, 1, ...]`` for channel masks. ``keep_logit``, the paper's alpha,
broadcasts against ``u``. Arithmetic is in float32, or in float64 if ``x`` is.
"""

import math

import torch
import torch.nn.functional as F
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


def mask_input(x: Tensor, bias: Tensor | None, activation: str | None) -> tuple[Tensor, Tensor]:
    """Return the activation's input and its output, in float32 at least."""
    if activation not in (None, "relu", "gelu"):
        raise ValueError(f'Unknown activation {activation!r}. Pass "relu", "gelu" or None.')
    a = x.to(torch.promote_types(x.dtype, torch.float32))
    a = a if bias is None else a + bias.to(a.dtype)
    return a, a if activation is None else F.relu(a) if activation == "relu" else F.gelu(a)


def dropout_forward(
    x: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    antithetic: bool = False,
    flipped: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return ``activation(x + bias) * z / k + residual``, with ``z = [u < k]``.

    With ``antithetic``, ``z = [u > 1 - k]``. Where ``flipped`` is not zero, ``z`` is inverted.

    Example:
        >>> u = torch.tensor([0.1, 0.9])
        >>> dropout_forward(torch.ones(2), torch.zeros(1), u)
        tensor([2., 0.])
        >>> dropout_forward(torch.ones(2), torch.zeros(1), u, antithetic=True)
        tensor([0., 2.])
    """
    _, h = mask_input(x, bias, activation)
    k = keep_prob(keep_logit).to(h.dtype)
    z = u > 1 - k if antithetic else u < k
    y = h * ((z if flipped is None else z ^ (flipped != 0)) / k)
    if residual is None:
        return y.to(x.dtype)
    return (y + residual).to(torch.promote_types(x.dtype, residual.dtype))


def dropout_backward(
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    gap: Tensor | None = None,
    estimator: str | None = None,
    flipped: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``keep_logit``. The bias's is the sum of the first.

    Args:
        grad_y: The loss's gradient with respect to the output of :func:`dropout_forward`.
        x: That call's input.
        keep_logit: That call's logits.
        u: That call's uniforms.
        gap: The loss in a second pass minus the loss under the ordinary masks, which broadcasts
            against ``u``. Without it, an estimator gives only the part that needs no second pass.
        estimator: ``"arm"`` or ``"disarm"``, whose second pass has the antithetic masks;
            ``"flip"``, whose second pass has one entry flipped; or ``"one-pass"``, which is exact
            only for a quadratic loss. The default is ARM with a gap, and one pass without.
        flipped: For flip: at each flipped entry, one over its chance of being so. Elsewhere 0.
        bias: That call's bias.
        activation: That call's activation.
    """
    estimator = estimator or ("one-pass" if gap is None else "arm")
    a, h = mask_input(x, bias, activation)
    k = keep_prob(keep_logit).to(h.dtype)
    z = (u < k).to(h.dtype)
    m = z / k
    g = (grad_y.to(h.dtype) * h).sum_to_size(u.shape)
    gap = h.new_zeros(()) if gap is None else gap.to(h.dtype)
    through_scale = -(1 - k) * m * g  # Through the 1 / k in m, which the paper leaves out.
    if estimator == "one-pass":
        terms = (1 - m) * g / 2
    elif estimator == "arm":  # Algorithm 1 of the paper's supplement.
        terms = gap * (u - 0.5) + through_scale
    elif estimator == "disarm":  # Dong et al. 2020.
        terms = gap * ((u > 1 - k).to(h.dtype) - z) * torch.maximum(k, 1 - k) / 2 + through_scale
    elif estimator == "flip":  # g / k is the linear guess at L(z = 1) - L(z = 0).
        terms = (1 - k) * (1 - m) * g
        if flipped is not None:
            correction = flipped * k * (1 - k) * ((1 - 2 * z) * gap - g / k)
            terms = terms + torch.where(flipped != 0, correction, 0)
    else:
        raise ValueError(
            f'Unknown estimator {estimator!r}. Pass "arm", "disarm", "flip" or "one-pass".'
        )

    grad_x = grad_y * m
    if activation == "relu":
        grad_x = torch.where(a <= 0, 0, grad_x)
    elif activation == "gelu":
        grad_x = grad_x * (torch.special.ndtr(a) + a * torch.exp(-a * a / 2) / math.sqrt(math.tau))
    return grad_x.to(x.dtype), terms.sum_to_size(keep_logit.shape)
