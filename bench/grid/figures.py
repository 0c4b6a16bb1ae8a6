"""The grid benchmark's pictures."""

import math

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

import lbd
from bench import report
from bench.grid import tables
from bench.grid.trials import GRID, NONE, RIVALS, TUNED

_COLOURS = "C0", "C9", "C4", "C1", "C2", "0.5"


def gaps(results: tables.Results) -> Figure:
    figure = Figure(figsize=(9, 1.3 + 0.42 * len(results)), layout="constrained")
    axes, labels = figure.subplots(), (*TUNED, *RIVALS)
    for i, (label, colour) in enumerate(zip(labels, _COLOURS, strict=True)):
        means, errors = np.transpose(
            [report.mean_and_error(tables.gaps(own, label)) for own in results.values()]
        )
        rows = np.arange(len(results)) + (i - len(labels) / 2 + 0.5) / (len(labels) + 3)
        marker = "o" if label in TUNED else "s"
        axes.errorbar(means, rows, xerr=errors, fmt=marker, ms=4, lw=1, color=colour, label=label)
    for row in range(0, len(results), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xscale("symlog", linthresh=0.2)
    ticks = [
        t for t in (-1, -0.2, -0.1, 0, 0.1, 0.2, 0.5, 1, 2, 5) if np.clip(t, *axes.get_xlim()) == t
    ]
    axes.set_xticks(ticks, [f"{t:g}" for t in ticks])
    axes.set_yticks(range(len(results)), [*map(tables.title, results)])
    axes.set(ylim=(len(results) - 0.5, -0.5))
    axes.set_xlabel("Test NLL minus the best of five fixed rates' (lower is better; linear to 0.2)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def details(results: tables.Results, labels: dict[str, Tensor]) -> Figure:
    """For the first seed: the tuned rates over training, and the classifiers' reliability."""
    classifiers = [name for name, own in results.items() if "_probs" in own[GRID][0]]
    rows = math.ceil(len(results) / 4)
    figure = Figure(figsize=(13, 3 * (rows + bool(classifiers))), layout="constrained")
    shape = rows + bool(classifiers), 4
    for i, (name, own) in enumerate(results.items()):
        epochs = zip(*(own[label][0]["_rates"] for label in TUNED), strict=True)
        history = [dict(zip(TUNED, rates, strict=True)) for rates in epochs]
        axes = lbd.plot.rates(history, ax=figure.add_subplot(*shape, i + 1, title=name))
        axes.axhline(own[GRID][0]["rate"], color="black", linestyle=":", label="The grid's pick")
        axes.set_xlabel("Epoch")
        axes.legend(fontsize="small").set_visible(i == 0)
    for i, name in enumerate(classifiers):
        axes = figure.add_subplot(*shape, 4 * rows + i + 1, title=name)
        for label in (next(iter(TUNED)), GRID, NONE):
            lbd.plot.reliability(
                results[name][label][0]["_probs"], labels[name], bins=10, label=label, ax=axes
            )
    return figure
