"""Segmentations under their entropy maps, as in Figure 2 of the supplement."""

from typing import Any

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import lbd
from bench.papers import comparison
from bench.papers.camvid_data import CLASSES, VOID, Part

_COLOURS = [
    *("lightskyblue", "firebrick", "gold", "dimgray", "silver", "forestgreen"),
    *("darkorange", "saddlebrown", "navy", "magenta", "cyan", "black"),
]


def shown(count: int) -> list[int]:
    """Pick test images by their place alone."""
    return sorted({count // 4, 3 * count // 4})


_STYLE: dict[str, Any] = {
    "cmap": ListedColormap(_COLOURS),
    "vmin": 0,
    "vmax": VOID,
    "interpolation": "nearest",
}


def draw(results: comparison.Results) -> Figure:
    """It holds only the nets' outputs, so that it can be shared without CamVid's terms."""
    count = len(next(iter(results.values()))[0]["_classes"])
    height = 4.2 * count + 0.6
    figure = Figure(figsize=(12, height + 3.4), layout="constrained")
    maps, curves = figure.subfigures(2, squeeze=False, height_ratios=[height, 3.4])[:, 0]
    grid = maps.subplots(2 * count, len(results), squeeze=False)
    for column, (method, (run, *_)) in zip(grid.T, results.items(), strict=True):
        for i, (above, below) in enumerate(column.reshape(-1, 2)):
            lbd.plot.entropy_map(run["_entropy"][i], classes=VOID, colorbar=False, ax=above)
            below.imshow(run["_classes"][i], **_STYLE)
            below.set_axis_off()
        column[0].set_title(method)
    maps.colorbar(grid[0, 0].images[0], ax=grid, fraction=0.02, label="Predictive entropy, nats")
    patches = [Patch(color=c, label=name) for c, name in zip(_COLOURS, CLASSES, strict=False)]
    maps.legend(handles=patches, loc="outside lower center", ncols=6, frameon=False)
    pavpu, rates = curves.subplots(1, 2)
    comparison.draw_pavpu(pavpu, results)
    comparison.draw_rates(rates, results)
    return figure


def draw_truth(test: Part, count: int) -> Figure:
    """Draw the same images and their labels, given how many were tested. Void is black."""
    figure, indices = Figure(figsize=(6, 4.6), layout="constrained"), shown(count)
    for index, row in zip(indices, figure.subplots(len(indices), 2, squeeze=False), strict=True):
        row[0].imshow(test[0][index].transpose(1, 2, 0))
        row[1].imshow(test[1][index], **_STYLE)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure
