"""Central intervals of sampled predictions, each with Gaussian noise around it."""

import torch
from torch import Tensor


def _quantile(ordered: Tensor, q: float) -> Tensor:
    index, weight = divmod(q * (len(ordered) - 1), 1)
    return ordered[int(index)].lerp(ordered[min(int(index) + 1, len(ordered) - 1)], weight)


def _mixture_quantile(samples: Tensor, std: Tensor, q: float) -> Tensor:
    """Find a mixture's quantile by bisection, between those of its components."""
    own = samples + std * torch.special.ndtri(samples.new_tensor(q))
    low, high = own.amin(0), own.amax(0)
    for _ in range(30):
        middle = (low + high) / 2
        short = torch.special.ndtr((middle - samples) / std).mean(0) < q
        low, high = middle.where(short, low), high.where(short, middle)
    return (low + high) / 2


def interval(
    samples: Tensor, level: float, noise_std: float | Tensor, variance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With a ``variance``, the one sample is the mean of a normal distribution."""
    if not 0 < level < 1:
        raise ValueError(f"level must be strictly between 0 and 1, but got {level}. Try 0.95.")
    samples = samples.to(torch.promote_types(samples.dtype, torch.float32))
    std, tail = torch.as_tensor(noise_std).to(samples), (1 - level) / 2
    fits = all(
        n in (1, size) for n, size in zip(std.shape[::-1], samples.shape[::-1], strict=False)
    )
    if not fits or std.dim() > samples.dim() or (std.any() and not (std > 0).all()):
        raise ValueError(
            f"noise_std must be 0, or positive and broadcast to {tuple(samples.shape)}, but has "
            f"shape {tuple(std.shape)} and a least value of {std.min().item()}."
        )
    if variance is not None:
        half = (variance + std.square()).sqrt() * torch.special.ndtri(samples.new_tensor(1 - tail))
        return (samples - half)[0], (samples + half)[0]
    if std.any():
        return _mixture_quantile(samples, std, tail), _mixture_quantile(samples, std, 1 - tail)
    ordered = samples.sort(0).values  # torch.quantile refuses large tensors.
    return _quantile(ordered, tail), _quantile(ordered, 1 - tail)
