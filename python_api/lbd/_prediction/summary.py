"""Summaries of sampled outputs, kept up to date one batch of samples at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lbd._formats import upgrades
from lbd._prediction.intervals import interval

KINDS = ("logits", "probs", "log_probs", "binary_logits", "binary_probs", "regression")
_CLASS_FIELDS = ("probs", "predictive_entropy", "mutual_information")
_REFUSALS = {
    "regression": "A regression's outputs have no {}. Use mean, variance and interval().",
    None: (
        "mc_predict cannot give {}: all outputs lie between 0 and 1, so they may be logits or "
        'probabilities. Pass output_kind="binary_probs" for a sigmoid\'s outputs, or "logits".'
    ),
}


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What :func:`lbd.mc_predict` returns. The summaries are float32 or wider."""

    _samples: Tensor | None
    mean: Tensor
    variance: Tensor  # Divided by the number of samples.
    _classes: dict[str, Tensor] | None
    _kind: str | None = None
    _is_gaussian: bool = False  # The outputs are normal, with this mean and variance.

    def _of_classes(self, name: str) -> Tensor:
        if self._classes is None:
            raise ValueError(_REFUSALS[self._kind].format(name))
        return self._classes[name]

    @property
    def probs(self) -> Tensor:
        """The mean of the samples' probabilities."""
        return self._of_classes("probs")

    @property
    def predictive_entropy(self) -> Tensor:
        """The entropy of ``probs``, in nats. Independent labels each have their own."""
        return self._of_classes("predictive_entropy")

    @property
    def mutual_information(self) -> Tensor:
        """The part of that entropy which comes from the samples' disagreement."""
        return self._of_classes("mutual_information")

    @property
    def samples(self) -> Tensor:
        """The outputs, shaped ``[samples, batch, ...]``."""
        if self._samples is None:
            raise AttributeError("The samples were not kept. Leave out keep_samples=False.")
        return self._samples

    def interval(self, *, noise_std: float | Tensor, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the bounds of a regression's central interval, each shaped as ``mean``.

        ``noise_std`` is that of the targets around a sample: see :func:`lbd.metrics.fit_noise`.
        With 0 the interval covers the masks alone, and usually far too few targets.
        """
        if self._is_gaussian:
            return interval(self.mean[None], level, noise_std, self.variance)
        return interval(self.samples, level, noise_std)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrades.prediction(state, _CLASS_FIELDS))

    def __repr__(self) -> str:
        kept = "no" if self._samples is None else len(self._samples)
        return f"<Prediction of shape {tuple(self.mean.shape)}, with {kept} samples kept>"


def _total(values: Tensor) -> Tensor:
    return values[0] if len(values) == 1 else values.sum(0)


def class_dim_of(output: Tensor, given: int | None) -> int | None:
    """Return the dimension of the classes, counted from the end. A vector has none."""
    rank = output.dim()
    if given is None:
        return None if rank < 2 else -1 if rank < 4 else 1 - rank
    if not (type(given) is int and -rank <= given < rank):
        raise ValueError(
            f"class_dim is {given!r}, but the output has shape {tuple(output.shape)}. "
            "Pass the dimension that holds the classes."
        )
    return given % rank - rank


def across_classes(softmax: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    """torch's CPU softmax is several times slower along a last dimension of under 16 entries."""
    if dim == -1 and x.is_cpu and x.shape[-1] < 16:
        return softmax(x.movedim(-1, 0), 0).movedim(0, -1)
    return softmax(x, dim)


class _Reading:
    """The running means for one guess at what the outputs are."""

    def __init__(self, kind: str, dim: int | None, like: Tensor) -> None:
        self._kind, self._dim = kind.removeprefix("binary_"), dim
        self._single = dim is None or like.shape[dim] == 1
        self._binary = self._single or kind.startswith("binary_")
        self._probs = torch.zeros_like(like)
        self._entropies = torch.zeros_like(self._entropy(self._probs))

    def _entropy(self, probs: Tensor) -> Tensor:
        terms = torch.special.entr(probs)
        if not self._binary:
            return terms.sum(self._dim)
        terms += torch.special.entr(1 - probs)
        return terms.squeeze(self._dim) if self._single and self._dim is not None else terms

    def add(self, x: Tensor, dtype: torch.dtype, count: int) -> bool:
        """Return False if these samples cannot be of the kind. NaN can be of any."""
        if self._kind == "logits" and self._binary:
            probs = x.sigmoid()
        elif self._kind == "logits":
            probs = across_classes(torch.softmax, x, self._dim or 0)
        else:
            probs = x.exp() if self._kind == "log_probs" else x
            tolerance = max(1e-4, (2 if probs is x else 8) * torch.finfo(dtype).eps)
            excess = probs - 1 if self._binary else (probs.sum(self._dim) - 1).abs()
            if (probs < 0).any() or (excess > (0 if self._binary else tolerance)).any():
                return False
        for mean, values in ((self._probs, probs), (self._entropies, self._entropy(probs))):
            mean.lerp_(values[0] if len(x) == 1 else values.mean(0), len(x) / count)
        return True

    def result(self) -> dict[str, Tensor]:
        entropy = self._entropy(self._probs)
        values = self._probs, entropy, (entropy - self._entropies).clamp_(min=0)
        return dict(zip(_CLASS_FIELDS, values, strict=True))


class Accumulator:
    """Summarises batches of samples, and stores the first ``keep`` samples.

    If no ``kind`` is given, it keeps a summary for each kind that the samples have not ruled out.
    """

    def __init__(self, keep: int, class_dim: int | None, kind: str | None) -> None:
        self._keep, self._class_dim, self._kind, self.count = keep, class_dim, kind, 0

    def _start(self, sample: Tensor, x: Tensor) -> None:
        dim = class_dim_of(x, self._class_dim)
        several = dim is not None and x.shape[dim] > 1
        kinds = [self._kind] if self._kind else ["logits", "binary_probs", *["probs"] * several]
        self._readings = {kind: _Reading(kind, dim, x) for kind in kinds if kind != "regression"}
        self._samples = sample.new_empty((self._keep, *x.shape)) if self._keep else None
        self._mean, self._squares = x.clone(), torch.zeros_like(x)

    def add(self, samples: Tensor) -> None:
        x = samples.to(torch.promote_types(samples.dtype, torch.float32))
        if not self.count:
            self._start(samples[0], x[0].contiguous())
        elif x.shape[1:] != self._mean.shape:
            raise ValueError(
                f"The model's output had shape {tuple(self._mean.shape)} and then "
                f"{tuple(x.shape[1:])}. Pass output= a function that gives a fixed shape."
            )
        if self._samples is not None:
            self._samples[self.count : self.count + len(x)] = samples
        self.count += len(x)
        deviation = x - self._mean  # Welford's method, which cannot cancel as a sum of squares can.
        self._mean.add_(_total(deviation), alpha=1 / self.count)
        self._squares += _total(deviation.mul_(x - self._mean))
        for kind, reading in list(self._readings.items()):
            if not reading.add(x, samples.dtype, self.count):
                if self._kind:
                    raise ValueError(
                        f"The model's outputs, from {x.min():.3g} to {x.max():.3g}, cannot be "
                        f"{kind!r}. Pass another output_kind, or the right class_dim."
                    )
                del self._readings[kind]

    @property
    def has_varied(self) -> bool:
        return bool(self._squares.any())

    @property
    def kind(self) -> str | None:
        """What the outputs are, unless their values leave that open."""
        if self._kind or "probs" in self._readings:
            return self._kind or "probs"
        return None if "binary_probs" in self._readings else "logits"

    def result(self, kind: str | None) -> Prediction:
        classes = self._readings[kind].result() if kind in self._readings else None
        variance = self._squares.clamp(min=0) / self.count
        return Prediction(self._samples, self._mean, variance, classes, kind)
