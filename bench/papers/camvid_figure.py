"""Segmentations under their entropy maps, as in Figure 2 of the supplement."""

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


def draw(test: Part, results: comparison.Results) -> Figure:
    indices = next(iter(results.values()))[0]["_shown"]
    height = 3.8 * len(indices) + 0.6
    figure = Figure(figsize=(12, height + 3.4), layout="constrained")
    maps, curves = figure.subfigures(2, squeeze=False, height_ratios=[height, 3.4])[:, 0]
    grid = maps.subplots(2 * len(indices), 1 + len(results), squeeze=False)
    style = {"cmap": ListedColormap(_COLOURS), "vmin": 0, "vmax": VOID, "interpolation": "nearest"}
    for i, (index, above, below) in enumerate(zip(indices, grid[::2], grid[1::2], strict=True)):
        above[0].imshow(test[0][index].transpose(1, 2, 0))
        below[0].imshow(test[1][index], **style)
        for column, own in enumerate(results.values(), 1):
            lbd.plot.entropy_map(
                own[0]["_entropy"][i], classes=VOID, colorbar=False, ax=above[column]
            )
            below[column].imshow(own[0]["_classes"][i], **style)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, title in zip(grid[0], ["Image and labels", *results], strict=True):
        axes.set_title(title)
    maps.colorbar(grid[0, 1].images[0], ax=grid, fraction=0.02, label="Predictive entropy, nats")
    names = [*CLASSES, "void"]
    patches = [Patch(color=c, label=name) for c, name in zip(_COLOURS, names, strict=True)]
    maps.legend(handles=patches, loc="outside lower center", ncols=6, frameon=False)
    pavpu, rates = curves.subplots(1, 2)
    comparison.draw_pavpu(pavpu, results)
    comparison.draw_rates(rates, results)
    return figure
