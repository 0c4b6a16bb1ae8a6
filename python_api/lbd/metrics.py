"""Scores for uncertainty. For accuracy, calibration error and IoU, use torchmetrics."""

import numbers

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd._prediction.intervals import interval

__all__ = ["fit_noise", "interval_coverage", "pavpu"]


def _check_tensors(caller: str, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{caller} needs {name} as a tensor, but got {type(value).__name__}. "
                "Pass torch.as_tensor of it, or the attribute of mc_predict's result."
            )
        if not value.numel() or value.isnan().any():
            raise ValueError(f"{caller} got {name} that is empty or has NaN. Remove those entries.")


def _patch_sums(x: Tensor, size: int) -> Tensor:
    x = F.pad(x, (0, -x.shape[-1] % size, 0, -x.shape[-2] % size))
    return x.unflatten(-1, (-1, size)).sum(-1).unflatten(-2, (-1, size)).sum(-2)


def pavpu(
    prediction: Tensor,
    target: Tensor,
    uncertainty: Tensor,
    *,
    threshold: float | Tensor | None = None,
    patch_size: int = 1,
    accuracy_threshold: float = 0.5,
    ignore_index: int | None = None,
) -> Tensor:
    """Return the share of patches that are accurate and certain, or inaccurate and uncertain.

    This is Patch Accuracy versus Patch Uncertainty, from Mukhoti and Gal (2018). Higher is better.

    Args:
        prediction: The predicted classes, such as ``result.probs.argmax(1)``.
        target: The true classes, in the same shape.
        uncertainty: In the same shape, such as ``result.predictive_entropy``.
        threshold: A patch is uncertain if its mean uncertainty is above this. The default is the
            mean of ``uncertainty``; for a test score, pass the mean on validation data. A tensor of
            thresholds gives a score for each.
        patch_size: The side of a patch of the last two dimensions. Patches at the edges may be
            smaller. With 1, each element stands alone, as in classification.
        accuracy_threshold: A patch is accurate if more than this share of it is right.
        ignore_index: A class of ``target`` that does not count, such as void.

    Example:
        >>> prediction, target = torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 1, 1])
        >>> pavpu(prediction, target, torch.tensor([0.1, 0.2, 0.9, 0.1]))
        tensor(0.7500)
    """
    _check_tensors("pavpu", prediction=prediction, target=target, uncertainty=uncertainty)
    if not prediction.shape == target.shape == uncertainty.shape or prediction.is_floating_point():
        shapes = [tuple(x.shape) for x in (prediction, target, uncertainty)]
        raise ValueError(
            f"pavpu needs integer classes and an uncertainty of one shape, but got {shapes} with a "
            f"{prediction.dtype} prediction. Take the argmax of the probabilities."
        )
    if not isinstance(patch_size, numbers.Integral) or patch_size < 1:
        raise ValueError(f"patch_size must be a positive integer, but got {patch_size!r}. Try 4.")
    if patch_size > 1 and target.dim() < 2:
        raise ValueError("Patches need maps shaped (..., height, width). Leave out patch_size.")
    if not 0 <= accuracy_threshold < 1:
        raise ValueError(
            f"accuracy_threshold must be in [0, 1), not {accuracy_threshold}. Try 0.5."
        )
    counted = torch.ones_like(target).bool() if ignore_index is None else target != ignore_index
    if not counted.any():
        raise ValueError(f"Every target is ignore_index, {ignore_index}. Pass labelled data.")

    uncertainty = uncertainty.to(torch.promote_types(uncertainty.dtype, torch.float32))
    maps = [counted, counted & (prediction == target), uncertainty.where(counted, 0)]
    sizes, right, total = (x.to(uncertainty.dtype) for x in maps)
    if patch_size > 1:
        sizes, right, total = (_patch_sums(x, patch_size) for x in (sizes, right, total))
    sizes, right, total = (x[sizes > 0] for x in (sizes, right, total))
    accurate, level = right > accuracy_threshold * sizes, total / sizes
    limits = torch.as_tensor(uncertainty[counted].mean() if threshold is None else threshold)
    agreeing = [(accurate != (level > limit)).sum() for limit in limits.flatten().tolist()]
    return torch.stack(agreeing).view(limits.shape) / len(level)


def _check_samples(caller: str, samples: Tensor, target: Tensor) -> None:
    _check_tensors(caller, samples=samples, target=target)
    if not samples.dim() or samples.shape[1:] != target.shape:
        raise ValueError(
            f"{caller} needs samples shaped (samples, *{tuple(target.shape)}), but got "
            f"{tuple(samples.shape)}. Give the target the shape of one sample."
        )


def fit_noise(samples: Tensor, target: Tensor) -> Tensor:
    """Return the standard deviation of the Gaussian noise that makes held-out targets likeliest.

    Pass it as ``noise_std`` to a prediction's ``interval``, or to :func:`interval_coverage`.
    Targets shaped ``(examples, outputs)`` get one for each output, and any others share one.

    Args:
        samples: Shaped ``[samples, *target.shape]``, from :func:`lbd.mc_predict` on data that the
            model was not trained on.
        target: The true values.

    Example:
        >>> fit_noise(torch.zeros(30, 4), torch.tensor([2.0, -2.0, 2.0, -2.0]))
        tensor(2.)
    """
    _check_samples("fit_noise", samples, target)
    squares = (samples.detach().double() - target.detach().to(samples.device)).square()
    if not squares.isfinite().all():
        raise ValueError("fit_noise got values that are infinite. Remove those entries.")
    squares = squares if target.dim() == 2 else squares.reshape(len(squares), -1)
    variance = squares.mean((0, 1)).clamp(min=1e-60)
    for _ in range(200):  # Expectation maximisation: each target weighs the samples nearest to it.
        weights = (squares / (-2 * variance)).softmax(0)
        before, variance = variance, (weights * squares).sum(0).mean(0).clamp(min=1e-60)
        if torch.allclose(before, variance, rtol=1e-4, atol=0):
            break
    return variance.sqrt().to(torch.promote_types(samples.dtype, torch.float32))


def interval_coverage(
    samples: Tensor, target: Tensor, *, level: float = 0.95, noise_std: float | Tensor = 0.0
) -> Tensor:
    """Return the share of targets inside the central interval of their sampled predictions.

    A calibrated model's coverage is close to ``level``.

    Args:
        samples: Shaped ``[samples, *target.shape]``, as from :func:`lbd.mc_predict`.
        target: The true values.
        level: The probability that the interval should hold.
        noise_std: The standard deviation of Gaussian noise around each sample: a number, or a
            tensor that broadcasts to ``samples``, as from :func:`fit_noise`. Masks alone do not
            account for noise in the targets. With 0, the interval runs between the samples'
            quantiles, and is too narrow unless they number well over ``2 / (1 - level)``.

    Example:
        >>> samples = torch.linspace(0, 1, 101)[:, None].expand(-1, 4)
        >>> interval_coverage(samples, torch.tensor([0.01, 0.3, 0.6, 0.9]), level=0.9)
        tensor(0.7500)
    """
    _check_samples("interval_coverage", samples, target)
    low, high = interval(samples, level, noise_std)
    return ((low <= target) & (target <= high)).float().mean()
