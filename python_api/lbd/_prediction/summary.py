"""Summaries of sampled outputs, kept up to date one sample at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What :func:`lbd.mc_predict` returns. The summaries are float32 or wider."""

    _samples: Tensor | None
    mean: Tensor
    variance: Tensor  # Divided by the number of samples.
    probs: Tensor
    predictive_entropy: Tensor
    mutual_information: Tensor

    @property
    def samples(self) -> Tensor:
        """The outputs, shaped ``[samples, batch, ...]``."""
        if self._samples is None:
            raise AttributeError("The samples were not kept. Leave out keep_samples=False.")
        return self._samples

    def __repr__(self) -> str:
        kept = "no" if self._samples is None else len(self._samples)
        return f"<Prediction of shape {tuple(self.mean.shape)}, with {kept} samples kept>"


def _are_probabilities(x: Tensor, dim: int, dtype: torch.dtype) -> bool:
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    return bool((x >= 0).all() and ((x.sum(dim) - 1).abs() <= tolerance).all())


class Accumulator:
    """Takes samples in turn, and makes room to keep ``keep`` of them."""

    def __init__(self, keep: int, class_dim: int | None) -> None:
        self._keep, self._class_dim, self._count = keep, class_dim, 0

    def _start(self, sample: Tensor, x: Tensor) -> None:
        dim = self._class_dim
        if dim is not None and not (type(dim) is int and -x.dim() <= dim < x.dim()):
            raise ValueError(
                f"class_dim is {dim!r}, but the output has shape {tuple(x.shape)}. "
                "Pass the dimension that holds the classes."
            )
        # A vector is one logit for each example.
        self._dim = dim if dim is not None or x.dim() < 2 else -1 if x.dim() < 4 else 1
        self._binary = self._dim is None or x.shape[self._dim] == 1
        self._normalised = not self._binary and _are_probabilities(x, self._dim or 0, sample.dtype)
        self._samples = sample.new_empty((self._keep, *x.shape)) if self._keep else None
        self._mean, self._squares, self._probs = (torch.zeros_like(x) for _ in range(3))
        self._entropies = torch.zeros_like(self._entropy(self._probs))

    def _entropy(self, probs: Tensor) -> Tensor:
        terms = torch.special.entr(probs)
        if self._binary:
            terms += torch.special.entr(1 - probs)
        return terms if self._dim is None else terms.sum(self._dim)

    def add(self, sample: Tensor) -> None:
        x = sample.to(torch.promote_types(sample.dtype, torch.float32))
        if not self._count:
            self._start(sample, x)
        elif x.shape != self._mean.shape:
            raise ValueError(
                f"The model's output had shape {tuple(self._mean.shape)} and then "
                f"{tuple(x.shape)}. Pass output= a function that gives a fixed shape."
            )
        if self._samples is not None:
            self._samples[self._count] = sample
        self._count += 1
        deviation = x - self._mean  # Welford's method, which cannot cancel as a sum of squares can.
        self._mean.add_(deviation, alpha=1 / self._count)
        self._squares.addcmul_(deviation, x - self._mean)
        probs = (
            x if self._normalised else x.sigmoid() if self._binary else x.softmax(self._dim or 0)
        )
        self._probs.lerp_(probs, 1 / self._count)
        self._entropies.lerp_(self._entropy(probs), 1 / self._count)

    def result(self) -> Prediction:
        entropy = self._entropy(self._probs)
        information = (entropy - self._entropies).clamp_(min=0)
        variance = self._squares / self._count
        return Prediction(self._samples, self._mean, variance, self._probs, entropy, information)
