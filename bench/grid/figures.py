"""The grid benchmark's pictures."""

import math

import numpy as np
from matplotlib.figure import Figure

import lbd
from bench import report
from bench.grid import tables
from bench.grid.searches import DEFAULT, GRID, OPTUNA, TUNED

_COLOURS = {TUNED: "C0", OPTUNA: "C1", DEFAULT: "0.5"}


def gaps(results: tables.Results) -> Figure:
    figure = Figure(figsize=(9, 1.3 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    for i, (label, colour) in enumerate(_COLOURS.items()):
        means, errors = np.transpose(
            [report.mean_and_error(tables.gaps(own, label)) for own in results.values()]
        )
        rows, marker = np.arange(len(results)) + (i - 1) / 4, "o" if label == TUNED else "s"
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
    axes.set_xlabel("Test NLL in eval(), minus the grid's (lower is better; linear to 0.2)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def details(results: tables.Results) -> Figure:
    """For the first seed: each kind of site's tuned rate over training."""
    rows = math.ceil(len(results) / 4)
    figure = Figure(figsize=(13, 2.8 * rows), layout="constrained")
    for i, (name, own) in enumerate(results.items()):
        axes = lbd.plot.rates(own[TUNED][0]["_rates"], ax=figure.add_subplot(rows, 4, i + 1))
        axes.axhline(own[GRID][0]["rate"], color="black", linestyle=":", label="The grid's pick")
        axes.set(title=name, xlabel="Epoch")
        axes.legend(fontsize="small")
    return figure
