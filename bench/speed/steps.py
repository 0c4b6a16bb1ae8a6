"""Whole training steps, Adam included: their time beside nn.Dropout's, and their memory."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import torch
from matplotlib.figure import Figure

from bench import report
from bench.speed import contenders, memory, timing
from bench.speed.contenders import BETWEEN, CONTENDERS, FLIP
from bench.speed.results import STOCK
from bench.speed.workloads import WORKLOADS

_SPARSE = "lbd flip every n-th step"


@dataclass
class Row:
    case: str
    threads: int
    every: int
    rounds: int
    microseconds: dict[str, timing.Time]
    multiples: dict[str, timing.Ratio]
    peak_bytes: dict[str, int]


def _measure(name: str, threads: int, device: torch.device, preset: str) -> Row:
    workload = WORKLOADS[name]
    names = [who for who in CONTENDERS if preset != "smoke" or "compiled" not in who]
    calls = contenders.steps(workload, contenders.available(names), device)
    samples = timing.measure_rounds(calls, device, preset)
    peaks = {who: memory.peak_bytes(call, device) for who, call in calls.items()}

    # A period has one step of the first kind and n - 1 of the second.
    samples[_SPARSE] = (samples[FLIP] + (workload.every - 1) * samples[BETWEEN]) / workload.every
    peaks[_SPARSE] = max(peaks[FLIP], peaks[BETWEEN])
    order = list(calls)
    order.insert(order.index(BETWEEN) + 1, _SPARSE)
    return Row(
        name,
        threads,
        workload.every,
        len(samples[STOCK]),
        {who: timing.Time.of(samples[who]) for who in order},
        {who: timing.Ratio.of(samples[who], samples[STOCK]) for who in order},
        {who: peaks[who] for who in order},
    )


def _times_table(rows: list[Row]) -> str:
    cells = [[f"{STOCK}, ms", *(f"{row.microseconds[STOCK].median / 1000:,.1f}" for row in rows)]]
    for who in list(rows[0].multiples)[1:]:
        cells.append([who, *(str(row.multiples[who]) for row in rows)])
    cells.append(["n", *(str(row.every) for row in rows)])
    cells.append(["Rounds", *(str(row.rounds) for row in rows)])
    return report.table(["", *(row.case for row in rows)], cells)


def _memory_table(rows: list[Row]) -> str:
    cells = [
        [who, *(f"{row.peak_bytes[who] / 1e6:,.2f}" for row in rows)] for who in rows[0].peak_bytes
    ]
    return report.table(["", *(row.case for row in rows)], cells)


def _plot(rows: list[Row], title: str) -> Figure:
    figure = Figure(figsize=(3.5 + 2.1 * len(rows), 5.5), layout="constrained")
    figure.suptitle(title)
    figure.supxlabel(f"Time as a multiple of the {STOCK} step, with its 95% interval")
    grid = figure.subplots(1, len(rows), sharey=True, squeeze=False)
    for axes, row in zip(grid[0], rows, strict=True):
        for i, (who, ratio) in enumerate(row.multiples.items()):
            colour = "C0" if who.startswith("lbd") else "0.4"
            axes.plot([ratio.low, ratio.high], [i, i], color=colour)
            axes.plot(ratio.median, i, "o", color=colour)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(row.case.replace(", ", "\n", 1), fontsize=9)
        axes.set_yticks(range(len(row.multiples)), list(row.multiples))
        axes.set_ylim(len(row.multiples) - 0.5, -0.5)
        axes.grid(color="0.9")
    return figure


def run(arguments: Namespace) -> None:
    device = timing.pick_device(arguments)
    smoke = arguments.preset == "smoke"
    names = report.select(WORKLOADS, arguments.only or (["small"] if smoke else None))
    report.make_folder(arguments.out)
    rows = [
        _measure(name, threads, device, arguments.preset)
        for threads, name in timing.settings(names, device, arguments.threads)
    ]

    groups = timing.by_threads(rows, device)
    sections = [
        "# Whole training steps",
        f"Multiples of the {STOCK} step: under 1 is faster. Each is the median over the rounds, "
        "with its 95% interval.",
    ]
    for heading, group in groups.items():
        sections += [f"## {heading}", _times_table(group)]
    heading, first = next(iter(groups.items()))
    sections += ["## Peak MB, beyond the weights and Adam's moments", _memory_table(first)]
    data = {"preset": arguments.preset, "rows": [asdict(row) for row in rows]}
    figure = _plot(first, f"Whole training steps, {heading}")
    text = "\n\n".join(sections)
    report.write(arguments.out, "steps", report.environment(device), text, data, figure)
