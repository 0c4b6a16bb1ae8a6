"""Pictures of rates, uncertainty and sparsity. They need matplotlib.

Each function draws on ``ax``, or on a new figure, and returns the axes. Values may be tensors on
any device, arrays or lists.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lbd._common.sharding import whole
from lbd._layers.variational import check_threshold, variational_layers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["accuracy_vs_sparsity", "entropy_map", "log_alpha", "rates", "reliability"]

_LEGEND_LINES = 12
_LOG_ALPHA_LIMIT = 20


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("lbd.plot needs matplotlib. Run: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained")[1]


def _values(name: str, value: Any, *, shares: bool = False) -> Tensor:
    x = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if not x.numel() or x.isnan().any():
        raise ValueError(f"{name} is empty or has NaN. Pass some numbers.")
    if shares and not 0 <= x.min() <= x.max() <= 1.0001:
        raise ValueError(
            f"{name} must be from 0 to 1, but runs from {x.min():g} to {x.max():g}. "
            "Pass shares or probabilities, not percentages or logits."
        )
    return x.double()


def _check_bins(bins: int) -> None:
    if not isinstance(bins, numbers.Integral) or bins < 1:
        raise ValueError(f"bins must be a whole number from 1 up, but got {bins!r}. Leave it out.")


def rates(
    history: Sequence[Mapping[str, float]], *, steps: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw each layer's drop rate over training.

    Args:
        history: Results of :func:`lbd.integrations.drop_rates`, in order.
        steps: The step of each. By default they are numbered from 1.
        ax: Where to draw.

    Example:
        >>> rates([{"hidden": 0.1}, {"hidden": 0.3}], steps=[0, 100]).get_ylabel()
        'Drop rate'
    """
    if not isinstance(history, Sequence) or not all(isinstance(x, Mapping) for x in history):
        raise TypeError(
            f"history must be a list of dicts, but got {history!r:.80}. As training goes on, "
            "append lbd.integrations.drop_rates(model) to a list."
        )
    names = list(dict.fromkeys(name for entry in history for name in entry))
    if not names:
        raise ValueError("history has no rates. Record some from a model with learnable dropout.")
    x = torch.arange(1, len(history) + 1) if steps is None else _values("steps", steps)
    if x.shape != (len(history),):
        raise ValueError(
            f"history has {len(history)} entries, but steps has shape {tuple(x.shape)}. "
            "Give each entry one step."
        )
    ax = _axes(ax)
    for name in names:
        ax.plot(x, [entry.get(name, math.nan) for entry in history], label=name)
    ax.set(xlabel="Record" if steps is None else "Step", ylabel="Drop rate")
    if len(ax.lines) <= _LEGEND_LINES:
        ax.legend(frameon=False)
    return ax


def reliability(
    probs: Any, labels: Any, *, bins: int = 15, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw accuracy against confidence. A calibrated model lies on the diagonal.

    Args:
        probs: Shaped ``(examples, classes, ...)``, as ``mc_predict(...).probs`` is for a classifier
            or a segmenter. A single column is the chance of class 1.
        labels: The true classes, shaped ``(examples, ...)``.
        bins: Equal ranges of confidence. Each that holds an example gets a point.
        label: The line's name, for several on one axes.
        ax: Where to draw.

    Example:
        >>> reliability([[0.9, 0.1], [0.1, 0.9]], [0, 0]).lines[-1].get_xydata().tolist()
        [[0.9, 0.5]]
    """
    p, y = _values("probs", probs, shares=True), _values("labels", labels)
    _check_bins(bins)
    p = p[:, None] if p.dim() == 1 else p
    if p.dim() < 2 or p.shape[:1] + p.shape[2:] != y.shape:
        raise ValueError(
            "reliability needs probs shaped (examples, classes, ...) and labels shaped (examples, "
            f"...), but got {tuple(p.shape)} and {tuple(y.shape)}. Put the classes second."
        )
    p = torch.cat([1 - p, p], 1) if p.shape[1] == 1 else p
    if not torch.isin(y, torch.arange(p.shape[1])).all():
        raise ValueError(
            f"labels must be classes from 0 to {p.shape[1] - 1}, but run from {y.min():g} to "
            f"{y.max():g}. Leave out the examples that are padding or void."
        )
    confidence, predicted = (x.flatten() for x in p.max(1))
    index = (confidence * bins).long().clamp(max=bins - 1)
    counts, right = index.bincount(), (predicted == y.flatten()).double()
    ax = _axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], ":", color="0.5")
    ax.plot(
        *((index.bincount(x) / counts)[counts > 0] for x in (confidence, right)), ".-", label=label
    )
    ax.set(xlabel="Confidence", ylabel="Accuracy")
    if label is not None:
        ax.legend(frameon=False)
    return ax


def entropy_map(
    entropy: Any, *, classes: int | None = None, colorbar: bool = True, ax: "Axes | None" = None
) -> "Axes":
    """Draw one image's uncertainty.

    Args:
        entropy: In nats, shaped ``(height, width)``: an example's ``predictive_entropy`` or
            ``mutual_information`` from :func:`lbd.mc_predict`.
        classes: Their number. The colours then reach the greatest entropy that there can be, so
            that maps can be compared. By default they reach this map's greatest.
        colorbar: Put the scale beside the map.
        ax: Where to draw.

    Example:
        >>> entropy_map([[0.1, 0.5]], classes=2).images[0].get_clim()
        (0.0, 0.6931471805599453)
    """
    x = _values("entropy", entropy)
    if x.dim() < 2 or x.shape[:-2].numel() != 1:
        raise ValueError(
            f"entropy_map draws one image, shaped (height, width), but got {tuple(x.shape)}. "
            "Pick one, as in result.predictive_entropy[0]."
        )
    if classes is not None and not classes >= 2:
        raise ValueError(f"classes must be their number, from 2 up, not {classes!r}. Leave it out.")
    ax = _axes(ax)
    image = ax.imshow(x.reshape(x.shape[-2:]).numpy(), vmin=0, vmax=classes and math.log(classes))
    ax.set_axis_off()
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="Entropy, nats")
    return ax


def log_alpha(
    model: Any, *, threshold: float | None = None, bins: int = 80, ax: "Axes | None" = None
) -> "Axes":
    """Draw the histogram of ``log_alpha``, and the threshold above which weights are pruned.

    Values beyond 20 either way count in the outermost bins.

    Args:
        model: A module with variational layers, or the values themselves, such as an estimator's
            ``log_alpha_``.
        threshold: By default each layer's own, or 5 for bare values.
        bins: Their number.
        ax: Where to draw.

    Example:
        >>> import lbd
        >>> log_alpha(lbd.VariationalLinear(8, 4, threshold=3)).lines[0].get_label()
        'Threshold 3'
    """
    thresholds = {5.0}
    if isinstance(model, nn.Module):
        if not (layers := variational_layers(model)):
            raise ValueError(
                f"This {type(model).__name__} has no variational layer. Pass the model as it was "
                "trained, before lbd.prune."
            )
        thresholds = {layer.threshold for layer in layers}
        with torch.no_grad():  # A group's weights each count, as they do in lbd.sparsity.
            parts = [whole(m.log_alpha).expand(m.log_sigma2.shape).flatten().cpu() for m in layers]
        model = torch.cat(parts)
    x = _values("log_alpha", model).flatten().clamp(-_LOG_ALPHA_LIMIT, _LOG_ALPHA_LIMIT)
    thresholds = thresholds if threshold is None else {check_threshold(threshold)}
    _check_bins(bins)
    ax = _axes(ax)
    ax.stairs(*np.histogram(x.numpy(), bins), fill=True)
    for value in sorted(thresholds):
        ax.axvline(value, color="black", linestyle="--", label=f"Threshold {value:g}")
    ax.set(xlabel="log alpha", ylabel="Weights")
    ax.legend(frameon=False)
    return ax


def accuracy_vs_sparsity(
    sparsity: Any, accuracy: Any, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw what pruning costs, in percent.

    Args:
        sparsity: Shares from 0 to 1, as from :func:`lbd.sparsity` at several thresholds.
        accuracy: The accuracy at each, from 0 to 1.
        label: The line's name, for several on one axes.
        ax: Where to draw.

    Example:
        >>> accuracy_vs_sparsity([0.75, 0.5], [0.5, 1.0]).lines[0].get_xydata().tolist()
        [[50.0, 100.0], [75.0, 50.0]]
    """
    x, y = _values("sparsity", sparsity, shares=True), _values("accuracy", accuracy, shares=True)
    if x.dim() != 1 or x.shape != y.shape:
        raise ValueError(
            f"sparsity and accuracy must be lists of one length, but have shapes {tuple(x.shape)} "
            f"and {tuple(y.shape)}. Give each sparsity its accuracy."
        )
    x, order = x.sort(stable=True)
    ax = _axes(ax)
    ax.plot(100 * x, 100 * y[order], ".-", label=label)
    ax.set(xlabel="Sparsity, %", ylabel="Accuracy, %")
    if label is not None:
        ax.legend(frameon=False)
    return ax
