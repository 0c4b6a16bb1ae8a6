"""The pieces that any training loop needs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.sharding import whole
from lbd._layers.bernoulli import BernoulliDropout
from lbd._objective.optim import param_groups


def learnable_layers(model: nn.Module) -> dict[str, BernoulliDropout]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BernoulliDropout) and module.keep_logit is not None
    }


def drop_rates(model: nn.Module) -> dict[str, float]:
    """Return each learnable layer's mean drop rate, by name. Under FSDP2 every rank must call it.

    Example:
        >>> import lbd
        >>> drop_rates(nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.5)))
        {'1': 0.5}
    """
    layers = learnable_layers(model)
    means = [whole(layer.drop_prob).mean() for layer in layers.values()]
    values = torch.stack([mean.to(means[0].device) for mean in means]).tolist() if means else []
    return dict(zip(layers, values, strict=True))


def rate_logs(model: nn.Module) -> dict[str, float]:
    """Return the rates under the names that loggers show, and their mean."""
    rates = drop_rates(model)
    mean = {"drop_rate": sum(rates.values()) / len(rates)} if rates else {}
    return mean | {f"drop_rate/{name}": rate for name, rate in rates.items()}


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip the weights' gradients and the rates' to ``max_norm`` each. Returns the weights' norm.

    In one joint norm, ARM's noise would set the size of the weights' step.
    """
    weights, rates = (group["params"] for group in param_groups(model))
    if rates:
        nn.utils.clip_grad_norm_(rates, max_norm)
    return nn.utils.clip_grad_norm_(weights, max_norm) if weights else torch.zeros(())


def token_losses(
    logits: Tensor,
    labels: Tensor,
    shift: bool = False,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy at each position, shaped as ``labels``. Padding has 0."""
    labels = labels.to(logits.device)
    if shift:  # Shifting the logits instead would copy them.
        labels = F.pad(labels[:, 1:], (0, 1), value=ignore_index)
    return F.cross_entropy(
        logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)),
        labels.flatten(),
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    ).view(labels.shape)


def sequence_losses(
    logits: Tensor,
    labels: Tensor,
    *,
    shift: bool = False,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return a loss for each sequence, whose mean is the cross-entropy's mean over unpadded tokens.

    A long sequence so counts for more than a short one, as it does in the usual loss. If all
    labels are ignored, the losses are zero.

    Args:
        logits: Shaped ``(batch, length, classes)``.
        labels: Shaped ``(batch, length)``.
        shift: Score each position on the next label, as a causal language model needs.
        ignore_index: The label of padding.
        label_smoothing: As in ``F.cross_entropy``.

    Example:
        >>> logits, labels = torch.randn(2, 3, 5), torch.tensor([[1, 4, 2], [0, -100, -100]])
        >>> usual = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        >>> torch.allclose(sequence_losses(logits, labels).mean(), usual)
        True
    """
    if logits.dim() != 3 or logits.shape[:2] != labels.shape:
        raise ValueError(
            f"sequence_losses needs logits (batch, length, classes) and labels (batch, length), "
            f"but got {tuple(logits.shape)} and {tuple(labels.shape)}. Put the batch first."
        )
    tokens = token_losses(logits, labels, shift, ignore_index, label_smoothing)
    count = (labels[:, int(shift) :] != ignore_index).sum().clamp(min=1).to(logits.device)
    return tokens.sum(1) * (len(labels) / count)
