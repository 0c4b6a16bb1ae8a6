"""Two other dropouts with learnable rates, in plain PyTorch, to compare with.

They take :class:`lbd.LearnableDropout`'s arguments, and work with :func:`lbd.kl_divergence`,
:func:`lbd.param_groups` and :func:`lbd.mc_predict`. Their noise is differentiable, so they train
with an ordinary ``backward()``, and not with :func:`lbd.arm_loss`.
"""

from typing import Any

import torch
from torch import Tensor

from lbd._common.modules import check_number
from lbd._layers.bernoulli import LearnableDropout
from lbd_kernels import Fused, without_noise

__all__ = ["ConcreteDropout", "GaussianDropout"]


class _SmoothDropout(LearnableDropout):
    def __init__(self, p: float = 0.5, *, channels: bool = False, **options: Any) -> None:
        options.setdefault("dim", 1 if channels else -1)
        super().__init__(p, **options)
        self.channels = channels

    def _noise(self, blank: Tensor, keep_logit: Tensor) -> Tensor:
        """Return the factors for a tensor like ``blank``, which this may overwrite."""
        raise NotImplementedError

    def _mask(
        self,
        x: Tensor,
        keep_logit: Any,
        logit_shape: tuple[int, ...] | None,
        channels: bool,
        batch_dim: int | None = 0,
        fused: Fused | None = None,
    ) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        if self.channels and x.dim():
            own = self.dim % x.dim(), (self.batch_dim or 0) % x.dim()
            blank = x.new_empty([n if d in own else 1 for d, n in enumerate(x.shape)], dtype=dtype)
        else:
            blank = torch.empty_like(x, dtype=dtype)
        # Copying a frozen rate from the host would wait for a GPU.
        if logit_shape is None:
            logit = blank.new_full((), keep_logit)
        else:
            logit = keep_logit.to(x.device).view(logit_shape)
        noise = self._noise(blank, logit).to(x.dtype)
        return x * noise if fused is None else without_noise(x, fused, noise)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", channels=True" if self.channels else "")


class ConcreteDropout(_SmoothDropout):
    """Concrete dropout (Gal, Hron and Kendall 2017): a sigmoid in place of the binary mask.

    Its gradient is that of the relaxed mask, and so is biased for the binary one.

    Args:
        p: The starting chance of dropping.
        temperature: The lower, the nearer the mask is to binary, and the noisier the gradient.
        channels: Drop whole channels: draw once for each example and index of ``dim``, which
            then defaults to 1.
        **options: As for :class:`lbd.LearnableDropout`.

    Example:
        >>> drop = ConcreteDropout(0.2, num_features=3)
        >>> drop(torch.randn(8, 3)).square().sum().backward()
        >>> drop.keep_logit.grad.shape
        torch.Size([3])
    """

    def __init__(
        self, p: float = 0.5, *, temperature: float = 0.1, channels: bool = False, **options: Any
    ) -> None:
        super().__init__(p, channels=channels, **options)
        self.temperature = check_number("temperature", temperature)
        if not self.temperature > 0:
            raise ValueError(f"temperature must be positive, but got {temperature}. Try 0.1.")

    def _noise(self, blank: Tensor, keep_logit: Tensor) -> Tensor:
        logistic = blank.uniform_().logit_(1e-7)
        scores = torch.add(keep_logit / self.temperature, logistic, alpha=1 / self.temperature)
        # Beyond 30 the mask is 0 or 1 to within 1e-13, and its gradient soon subnormal and slow.
        return scores.clamp(-30, 30).sigmoid() * (1 + torch.exp(-keep_logit))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, temperature={self.temperature}"


class GaussianDropout(_SmoothDropout):
    """Gaussian dropout (Srivastava et al. 2014): factors of mean 1 and variance ``p / (1 - p)``.

    Those are a scaled binary mask's. :func:`lbd.kl_divergence` gives the divergence from the
    Gaussian of the prior's rate. It takes :class:`ConcreteDropout`'s arguments but ``temperature``.

    Example:
        >>> round(GaussianDropout(0.2)(torch.ones(100_000)).std().item(), 1)
        0.5
    """

    def _noise(self, blank: Tensor, keep_logit: Tensor) -> Tensor:
        return torch.addcmul(blank.new_ones(()), blank.normal_(), torch.exp(-keep_logit / 2))

    @staticmethod
    def _divergence(logit: Tensor, prior: Tensor) -> Tensor:
        log_ratio = prior - logit  # Of the variances.
        return (torch.expm1(log_ratio) - log_ratio) / 2
