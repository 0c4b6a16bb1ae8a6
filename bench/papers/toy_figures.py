"""The toy example's heat maps, and its gradients in training."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure, SubFigure

Results = dict[str, dict[str, Any]]
_MAPS = {"bias": "Bias", "deviation": "Standard deviation", "mse": "MSE"}


def _heat_maps(panel: SubFigure, results: Results) -> None:
    grid = panel.subplots(2 * len(_MAPS), len(results), squeeze=False, sharex=True, sharey=True)
    for (key, title), rows in zip(_MAPS.items(), np.split(grid, len(_MAPS)), strict=True):
        values = np.array([result[key] for result in results.values()])
        most, colours = abs(values).max(), "RdBu_r" if key == "bias" else "viridis"
        norm: Normalize = (
            SymLogNorm(0.1, vmin=-most, vmax=most) if key == "bias" else LogNorm(values.min(), most)
        )
        half = 0.4 / (values.shape[1] - 1)
        style = {"origin": "lower", "extent": (0.1 - half, 0.9 + half) * 2, "aspect": "auto"}
        for logit, row in enumerate(rows):
            for axes, own in zip(row, values, strict=True):
                image = axes.imshow(own[..., logit].T, cmap=colours, norm=norm, **style)
            row[0].set_ylabel(f"Logit {logit + 1}")
        panel.colorbar(image, ax=rows, fraction=0.02, label=title)
    for axes, name in zip(grid[0], results, strict=True):
        axes.set_title(name)
    panel.supxlabel("The first unit's keep probability across, and the second's up", size="medium")


def _traces(panel: SubFigure, results: Results) -> None:
    row = panel.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for axes, (name, result) in zip(row, results.items(), strict=True):
        estimate, exact = np.array(result["estimate"]), np.array(result["exact"])
        for logit in (0, 1):
            axes.plot(estimate[:, logit], color=f"C{logit}", alpha=0.35, linewidth=0.6)
            axes.plot(exact[:, logit], color=f"C{logit}", label=f"Logit {logit + 1}")
        axes.set(title=name, xlabel="Step")
    row[0].set_ylabel("Gradient")
    row[-1].legend(frameon=False)
    panel.suptitle("In training: each step's estimate (faint) and the exact gradient there")


def draw(results: Results) -> Figure:
    figure = Figure(figsize=(max(2 * len(results) + 1, 7), 13), layout="constrained")
    maps, traces = figure.subfigures(2, squeeze=False, height_ratios=[10, 3])[:, 0]
    _heat_maps(maps, results)
    _traces(traces, results)
    return figure
