"""Scores of predicted classes."""

import torch
from torch import Tensor


def reliability(probs: Tensor, labels: Tensor, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean confidence, accuracy and share of examples of each bin that has any."""
    confidence, predicted = probs.double().max(1)
    index = (confidence * bins).long().clamp(max=bins - 1)
    counts = index.bincount(minlength=bins)
    sums = (index.bincount(x.double(), bins) for x in (confidence, predicted == labels))
    mean, accuracy = ((total / counts)[counts > 0] for total in sums)
    return mean, accuracy, counts[counts > 0] / len(labels)


def classification(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """Return accuracy, negative log-likelihood and expected calibration error."""
    confidence, accuracy, share = reliability(probs, labels)
    likelihood = probs.gather(1, labels[:, None]).clamp(min=torch.finfo(probs.dtype).tiny)
    return {
        "accuracy": (probs.argmax(1) == labels).double().mean().item(),
        "nll": -likelihood.double().log().mean().item(),
        "ece": (share * (confidence - accuracy).abs()).sum().item(),
    }


def segmentation(prediction: Tensor, target: Tensor, classes: int) -> dict[str, float]:
    """Return pixel accuracy, and the mean over the classes that occur of IoU over the whole set.

    The label ``classes`` is void, and what is predicted there does not count.
    """
    counted = target != classes
    pairs = target[counted].long() * classes + prediction[counted]
    confusion = pairs.bincount(minlength=classes**2).view(classes, classes).double()
    right = confusion.diagonal()
    iou = right / (confusion.sum(0) + confusion.sum(1) - right)
    return {"accuracy": (right.sum() / confusion.sum()).item(), "iou": iou.nanmean().item()}
