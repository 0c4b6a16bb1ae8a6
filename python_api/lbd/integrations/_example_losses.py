"""Sharing a Hugging Face model's loss out among its examples.

A *reading* is one way to get a loss from a model's outputs and labels. Shapes only say which
readings are possible. One is used if its mean equals the real loss.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd.integrations._steps import token_losses

_IGNORED = -100


class Part(NamedTuple):
    """One mean within a loss. An extractive answer has two."""

    losses: Tensor  # Shaped (batch, labels). An ignored label has 0.
    labels: Tensor | int  # How many count.


# Takes the outputs, the inputs and the label smoothing. It returns nothing if they do not fit it.
Reading = Callable[[Mapping[str, Any], Mapping[str, Any], float], list[Part]]


def _cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Part:
    labels = labels.to(logits.device)
    valid = (labels >= 0) & (labels < logits.shape[-1])
    losses = token_losses(logits, labels.where(valid, _IGNORED), label_smoothing=smoothing)
    return Part(losses, valid.sum())


def _span(outputs: Mapping[str, Any], inputs: Mapping[str, Any], smoothing: float) -> list[Part]:
    pairs = [(outputs.get(f"{e}_logits"), inputs.get(f"{e}_positions")) for e in ("start", "end")]
    return [
        _cross_entropy(logits[:, None], positions.view(-1, 1).clamp(min=0), 0.0)
        for logits, positions in pairs
        if isinstance(logits, Tensor) and isinstance(positions, Tensor)
        if logits.dim() == 2 and len(logits) == positions.numel()
    ]


def _labelled(read: Callable[..., Part | None], **options: Any) -> Reading:
    def reading(outputs: Mapping[str, Any], inputs: Mapping[str, Any], smoothing: float) -> Any:
        logits, labels = outputs.get("logits"), inputs.get("labels")
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
            return []
        part = read(logits, labels.to(logits.device), smoothing, **options)
        return [] if part is None else [part]

    return reading


def _classes(logits: Tensor, labels: Tensor, smoothing: float) -> Part | None:
    fits = logits.dim() == 2 and len(logits) == labels.numel() and labels.dtype == torch.int64
    return _cross_entropy(logits[:, None], labels.view(-1, 1), smoothing) if fits else None


def _tokens(logits: Tensor, labels: Tensor, smoothing: float, shift: int) -> Part | None:
    """Positions before the first label, such as a tuned prompt's, have none."""
    if (logits.dim(), labels.dim(), labels.dtype) != (3, 2, torch.int64):
        return None
    extra = logits.shape[1] - labels.shape[1]
    if extra < 0 or len(logits) != len(labels):
        return None
    return _cross_entropy(logits, F.pad(labels, (extra - shift, shift), value=_IGNORED), smoothing)


def _each_output(logits: Tensor, labels: Tensor, smoothing: float, loss: Any) -> Part | None:
    if logits.dim() != 2 or logits.numel() != labels.numel():
        return None
    return Part(
        loss(logits.float(), labels.float().view_as(logits), reduction="none"), labels.numel()
    )


REGRESSION = _labelled(_each_output, loss=F.mse_loss)
_READINGS: list[Reading] = [
    _span,
    _labelled(_classes),
    _labelled(_tokens, shift=0),
    _labelled(_tokens, shift=1),
    _labelled(_each_output, loss=F.binary_cross_entropy_with_logits),
    REGRESSION,
]


def shares(parts: list[Part]) -> Tensor:
    """Return each example's share of the loss."""
    each = [losses.sum(1) / torch.as_tensor(count).clamp(min=1) for losses, count in parts]
    return torch.stack(each).mean(0)


def own_loss(outputs: Any) -> Tensor | None:
    """Return the loss that a model computed, from where transformers' trainer takes it."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return outputs[0] if isinstance(outputs, tuple | list) else None


@torch.no_grad()
def reading_of(
    loss: Tensor | None, outputs: Any, inputs: Mapping[str, Any], smoothing: float = 0.0
) -> Reading | None:
    """Return the reading whose mean equals ``loss``, or the closest if several do."""
    if loss is None or loss.numel() != 1 or not isinstance(outputs, Mapping):
        return None
    best, least = None, max(1e-4, 4 * torch.finfo(loss.dtype).eps) * abs(loss.item()) + 1e-7
    for reading in _READINGS:
        if parts := reading(outputs, inputs, smoothing):
            error = abs(shares(parts).sum().item() - loss.item())
            best, least = (reading, error) if error < least else (best, least)
    return best


class GaussianNoise:
    """The likelihood of a regression's errors, under the variance of the last thousand or so."""

    def __init__(self) -> None:
        self.variance: Tensor | None = None  # Of each output.
        self.seen = 0

    def __call__(self, squares: Tensor) -> Tensor:
        latest = squares.detach().mean(0).clamp(min=1e-30)
        known = latest if self.variance is None else self.variance.to(latest.device)
        self.seen += len(squares)
        mixed = known.lerp(latest, min(len(squares) / min(self.seen, 1000), 1))
        self.variance = mixed.where(mixed.isfinite(), known.nan_to_num(1, 1))
        return (squares / self.variance + (2 * math.pi * self.variance).log()) / 2


def prediction_nlls(outputs: Any, inputs: Mapping[str, Any], noise: GaussianNoise) -> Tensor:
    """Return each label's negative log-likelihood, shaped (batch, labels), or else the scalar."""
    loss = own_loss(outputs)
    if not isinstance(loss, Tensor):
        raise ValueError(
            "The model returned no loss for a held-out batch. Give it the labels, or override the "
            "trainer's held_out_nll, or give RateTunerCallback an nll."
        )
    if (reading := reading_of(loss, outputs, inputs)) is None:
        return loss
    losses = torch.column_stack([part.losses for part in reading(outputs, inputs, 0.0)])
    return noise(losses) if reading is REGRESSION else losses
