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
    return to_level(torch.sigmoid(logit)).float().to(keep_logit.device)


def to_level(probability: Tensor) -> Tensor:
    return torch.floor(LEVELS * probability + 0.5).clamp(1, LEVELS - 1) / LEVELS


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
    k = keep_prob(keep_logit).to(torch.promote_types(x.dtype, torch.float32))
    z = u > 1 - k if antithetic else u < k
    z = z if flipped is None else z ^ (flipped != 0)
    return apply_mask(x, z / k, bias, activation, residual)


def apply_mask(
    x: Tensor, m: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """Return ``activation(x + bias) * m + residual``."""
    y = mask_input(x, bias, activation)[1] * m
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
    k = keep_prob(keep_logit).to(torch.promote_types(x.dtype, torch.float32))
    by_gap = None if gap is None else gap_factor(estimator, u, k)
    grad_x, g = through_mask(grad_y, x, (u < k) / k, bias, activation)
    terms = logit_terms(estimator, u < k, k, g, by_gap, gap, flipped)
    return grad_x.to(x.dtype), terms.sum_to_size(keep_logit.shape)


def through_mask(
    grad_y: Tensor, x: Tensor, m: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of :func:`apply_mask` by ``x`` and by ``m``. The second is ``g``."""
    a, h = mask_input(x, bias, activation)
    grad_x = grad_y * m
    if activation == "relu":
        grad_x = torch.where(a <= 0, 0, grad_x)
    elif activation == "gelu":
        grad_x = grad_x * (torch.special.ndtr(a) + a * torch.exp(-a * a / 2) / math.sqrt(math.tau))
    return grad_x, (grad_y.to(h.dtype) * h).sum_to_size(m.shape)


def g_factor(estimator: str, m: Tensor, k: Tensor) -> Tensor:
    """Return what multiplies ``g`` in the gradient of an entry's logit."""
    if estimator == "one-pass":
        return (1 - m) / 2
    if estimator == "flip":  # g / k is the linear guess at L(z = 1) - L(z = 0).
        return (1 - k) * (1 - m)
    if estimator in ("arm", "disarm"):  # Through the 1 / k in m, which the papers leave out.
        return -(1 - k) * m
    raise ValueError(
        f'Unknown estimator {estimator!r}. Pass "arm", "disarm", "flip" or "one-pass".'
    )


def gap_factor(estimator: str, u: Tensor, k: Tensor) -> Tensor | None:
    """Return what multiplies the gap there, if the second pass had the antithetic masks."""
    if estimator == "arm":  # Algorithm 1 of the paper's supplement.
        return u - 0.5
    if estimator == "disarm":  # Dong et al. 2020.
        return ((u > 1 - k).to(k.dtype) - (u < k).to(k.dtype)) * torch.maximum(k, 1 - k) / 2
    return None


def logit_terms(
    estimator: str,
    z: Tensor,
    k: Tensor,
    g: Tensor,
    by_gap: Tensor | None,
    gap: Tensor | None,
    flipped: Tensor | None,
) -> Tensor:
    """Return the gradient of each entry's logit. ``by_gap`` is from :func:`gap_factor`."""
    terms = g_factor(estimator, z / k, k) * g
    gap = g.new_zeros(()) if gap is None else gap.to(g.dtype)
    if by_gap is not None:
        terms = terms + by_gap.to(g.dtype) * gap
    if estimator == "flip" and flipped is not None:
        correction = flipped * k * (1 - k) * (torch.where(z, -gap, gap) - g / k)
        terms = terms + torch.where(flipped != 0, correction, 0)
    return terms
