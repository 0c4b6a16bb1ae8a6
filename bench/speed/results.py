"""The table, JSON and plot of a timing benchmark."""

import math
from argparse import Namespace
from dataclasses import asdict, dataclass, field

import torch
from matplotlib.figure import Figure

from bench import report
from bench.speed.timing import Time, by_threads

STOCK = "nn.Dropout"


@dataclass
class Row:
    """The first contender is the baseline. A row may lack some of the others."""

    case: str
    threads: int
    microseconds: dict[str, Time]
    saved_bytes: dict[str, int] = field(default_factory=dict)

    def speed_up(self, contender: str) -> float:
        if contender not in self.microseconds:
            return math.nan
        return next(iter(self.microseconds.values())).median / self.microseconds[contender].median


def _contenders(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.microseconds))


def _times_table(rows: list[Row]) -> str:
    baseline, *others = _contenders(rows)
    cells = [
        [row.case, row.microseconds[baseline]]
        + [f"{row.speed_up(name):.2f}" if name in row.microseconds else "" for name in others]
        for row in rows
    ]
    return report.table(["Case", f"{baseline}, µs (p20-p80)", *others], cells)


def _plot(rows: list[Row], title: str) -> Figure:
    baseline, *others = _contenders(rows)
    figure = Figure(figsize=(10, 1.8 + 0.55 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", title=title)
    for i, name in enumerate(others):
        ours = name.startswith("lbd")
        heights = [j + 0.1 * (i - (len(others) - 1) / 2) for j in range(len(rows))]
        speed_ups = [row.speed_up(name) for row in rows]
        axes.plot(speed_ups, heights, "o" if ours else "x", label=name, markersize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set_yticks([j + 0.5 for j in range(len(rows))], minor=True)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"Speed-up over {baseline} (right is faster)")
    low, high = axes.get_xlim()
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50] if high > 4 * low else [i / 10 for i in range(99)]
    ticks = [tick for tick in ticks if low < tick < high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(axis="x", color="0.9")
    axes.grid(axis="y", which="minor", color="0.8")
    axes.tick_params(axis="y", which="both", length=0)
    figure.legend(loc="outside lower center", ncols=len(others), frameon=False)
    return figure


def write(
    arguments: Namespace, name: str, title: str, device: torch.device, rows: list[Row]
) -> None:
    groups = by_threads(rows, device)
    baseline = _contenders(rows)[0]
    sections = [f"# {title}", f"Speed-ups over {baseline}, from median times: above 1 is faster."]
    for heading, group in groups.items():
        sections += [f"## {heading}", _times_table(group)]
    heading, first = next(iter(groups.items()))
    if first[0].saved_bytes:
        cells = [[row.case, *(f"{n:,}" for n in row.saved_bytes.values())] for row in first]
        sections += [
            "## Bytes saved for backward",
            report.table(["Case", *first[0].saved_bytes], cells),
        ]
    data = {"preset": arguments.preset, "rows": [asdict(row) for row in rows]}
    figure = _plot(first, f"{title}, {heading}")
    report.write(
        arguments.out, name, report.environment(device), "\n\n".join(sections), data, figure
    )
