"""Sharing a Hugging Face model's loss out among its examples."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd.integrations._steps import sequence_losses, token_losses

CURE = "Override the trainer's example_losses, or pass per_example=False, which is noisier."


def _predicts_next_token(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return False
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    pattern = "CausalLM|LMHeadModel|ForConditionalGeneration"
    return any(re.search(pattern, cls.__name__) for cls in type(base).__mro__)


def _head_losses(
    model: nn.Module,
    outputs: Any,
    inputs: Mapping[str, Any],
    cross_entropy: Callable[..., Tensor],
    regression: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Return the losses of a usual head, each with the batch first. Any other head has none."""
    found = outputs if isinstance(outputs, Mapping) else {}
    if "start_logits" in found and "start_positions" in inputs:
        losses = []
        for end in ("start", "end"):
            logits = found[f"{end}_logits"].float()
            length = logits.shape[1]  # Positions past the end do not count.
            positions = inputs[f"{end}_positions"].flatten().clamp(0, length)
            options = {"ignore_index": length, "label_smoothing": 0.0}
            losses.append(cross_entropy(logits[:, None], positions[:, None], **options))
        return losses

    logits, labels = found.get("logits"), inputs.get("labels")
    if isinstance(logits, Tensor) and isinstance(labels, Tensor):
        logits, labels = logits.float(), labels.to(logits.device)
        if logits.dim() == 2 and logits.numel() == labels.numel():
            labels = labels.float().view_as(logits)
            problem = getattr(getattr(model, "config", None), "problem_type", None)
            if problem == "multi_label_classification":
                return [F.binary_cross_entropy_with_logits(logits, labels, reduction="none")]
            return [regression(logits - labels)]
        if logits.dim() == 2 and len(logits) == labels.numel():
            logits, labels = logits[:, None], labels.view(-1, 1)
        if logits.dim() == 3 and logits.shape[:2] == labels.shape and labels.dtype == torch.int64:
            shift = labels.shape[1] > 1 and _predicts_next_token(model)
            return [cross_entropy(logits, labels, shift=shift)]
    return []


def example_losses(
    model: nn.Module, outputs: Any, inputs: Mapping[str, Any], label_smoothing: float
) -> Tensor:
    """Return each example's loss, up to a factor that they share."""
    cross_entropy = partial(sequence_losses, label_smoothing=label_smoothing)
    if not (parts := _head_losses(model, outputs, inputs, cross_entropy, torch.square)):
        raise ValueError(
            f"lbd cannot tell each example's loss from this {type(model).__name__}'s outputs. "
            + CURE
        )
    return torch.column_stack(parts).sum(1)


class GaussianNoise:
    """The likelihood of a regression's errors, under the variance of the last thousand or so."""

    def __init__(self) -> None:
        self.variance: Tensor | None = None  # Of each output.
        self.seen = 0

    def __call__(self, errors: Tensor) -> Tensor:
        squares = errors.square()
        latest = squares.detach().mean(0).clamp(min=1e-30)
        known = latest if self.variance is None else self.variance.to(latest.device)
        self.seen += len(errors)
        mixed = known.lerp(latest, min(len(errors) / min(self.seen, 1000), 1))
        self.variance = mixed.where(mixed.isfinite(), known.nan_to_num(1, 1))
        return self.without_learning(errors)

    def without_learning(self, errors: Tensor) -> Tensor:
        squares = errors.square()
        variance = squares.mean(0) if self.variance is None else self.variance.to(errors.device)
        return (squares / variance + (2 * math.pi * variance).log()) / 2


def prediction_nlls(
    model: nn.Module, outputs: Any, inputs: Mapping[str, Any], noise: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the negative log-likelihood of each label, shaped (batch, labels)."""
    if not (parts := _head_losses(model, outputs, inputs, token_losses, noise)):
        raise ValueError(
            f"lbd cannot tell the labels' likelihood from this {type(model).__name__}'s outputs. "
            "Override held_out_nll."
        )
    return torch.column_stack(parts)


def training_nlls(
    model: nn.Module, outputs: Any, inputs: Mapping[str, Any], noise: GaussianNoise
) -> Tensor:
    """Return the sum and the number of a training batch's negative log-likelihoods."""
    losses = prediction_nlls(model, outputs, inputs, noise.without_learning)
    counted = losses != 0 if losses.shape[1] > 1 else torch.ones_like(losses)
    return torch.stack([losses.sum(), counted.sum()])
