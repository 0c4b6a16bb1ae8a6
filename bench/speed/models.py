"""``lbd.compare_speed`` on real models."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import transformers as hf
from matplotlib.figure import Figure

from bench import report
from bench.speed import memory, timing
from bench.speed.real_models import MODELS, Built, Size
from bench.speed.vision_models import CASES, PEER, drop_a_fixed_count
from bench.vision import allow_torchvision
from lbd._speed.compare import compare

EVERY: dict[str, Callable[[Size], Built]] = {**MODELS, **CASES}
_ROUNDS = {"smoke": 5, "reduced": 9, "paper": 21}
_OTHERS = "no dropout", "frozen", "learnable"
_LABELS = "No dropout at all", "lbd, frozen rates", "lbd, every rate learned"


def _measure(name: str, threads: int, size: Size, rounds: int) -> dict[str, Any]:
    try:
        model, loss = EVERY[name](size)
    except OSError as error:
        raise report.BenchError(
            f"Cannot load the model for {name} ({error}). "
            "It needs the Hugging Face hub, or its cache."
        ) from error

    def mixed(model: Any) -> torch.Tensor:
        with torch.autocast(size.device.type, torch.bfloat16, size.device.type != "cpu"):
            return loss(model)

    peers = {PEER: drop_a_fixed_count} if name in CASES else {}
    found = compare(model.to(size.device), mixed, rounds, peers)
    return {"case": name, "threads": threads, **asdict(found)}


def _closed(row: dict[str, Any]) -> str:
    """The share of the way from stock to no dropout that frozen rates go."""
    stock, none, frozen = (
        row["timings"][who]["ratio"] for who in ("stock", "no dropout", "frozen")
    )
    return f"{(stock - frozen) / (stock - none):.0%}" if stock > none else "no gap"


def _ratio(own: dict[str, Any]) -> str:
    return f"{own['ratio']:.2f} ({own['interval'][0]:.2f}-{own['interval'][1]:.2f})"


def _times_table(rows: list[dict[str, Any]]) -> str:
    cells = []
    for row in rows:
        timings = row["timings"]
        stock, others = timings["stock"]["seconds"], [_ratio(timings[who]) for who in _OTHERS]
        cells.append([row["case"], f"{stock * 1000:,.0f}", *others, _closed(row)])
    return report.table(["Model", "stock, ms", *_OTHERS, "Gap closed"], cells)


def _paths_table(rows: list[dict[str, Any]]) -> str:
    cells = []
    for row in rows:
        timings = row["timings"]
        others = [_ratio(timings[who]) for who in (*_OTHERS, PEER)]
        share = timings["frozen"]["ratio"] / timings["no dropout"]["ratio"]
        stock = f"{timings['stock']['seconds'] * 1000:,.0f}"
        cells.append([row["case"], stock, *others, f"{share:.2f}"])
    return report.table(["Model", "stock, ms", *_OTHERS, PEER, "frozen / no dropout"], cells)


def _memory_table(rows: list[dict[str, Any]]) -> str:
    cells = []
    for row in rows:
        sizes = [row["timings"][who]["saved_bytes"] for who in ("stock", *_OTHERS)]
        cells.append([row["case"], *(f"{size / 1e6:,.0f}" for size in sizes)])
    return report.table(["Model", "stock", *_OTHERS], cells)


def _plot(rows: list[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(9, 1.4 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, (who, colour) in enumerate(zip(_OTHERS, ("0.7", "C0", "C1"), strict=True)):
        ratios = np.array([row["timings"][who]["ratio"] for row in rows])
        bounds = np.array([row["timings"][who]["interval"] for row in rows]).T
        places = np.arange(len(rows)) + 0.27 * (i - 1)
        axes.barh(places, ratios, 0.25, xerr=abs(bounds - ratios), color=colour, label=_LABELS[i])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_xlabel("Time of a forward and backward, over that with stock dropout")
    axes.set_title(title, fontsize="small")
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def run(arguments: Namespace) -> None:
    size = Size(timing.pick_device(arguments), arguments.preset == "smoke")
    names = report.select(EVERY, arguments.only)
    report.make_folder(arguments.out)
    allow_torchvision()
    hf.logging.set_verbosity_error()  # It lists the weights of each layer that was cut.
    hf.logging.disable_progress_bar()
    if not size.smoke:
        memory.keep_freed_memory()
    rows = [
        _measure(name, threads, size, _ROUNDS[arguments.preset])
        for threads, name in timing.settings(names, size.device, arguments.threads)
    ]
    depth = f"Each model but timm's is cut to {size.depth} layers. " * bool(size.depth)
    sections = [
        "# Real models, forward and backward",
        f"{depth}Times are multiples of the stock step's, with 95% intervals: under 1 is faster. "
        "The gap is that between stock dropout and none, and frozen rates close it.",
    ]
    groups = {
        n: [row for row in rows if row["threads"] == n] for n in {row["threads"]: 0 for row in rows}
    }
    for threads, group in groups.items():
        heading = (
            f"{threads} CPU thread{'s' * (threads > 1)}"
            if size.device.type == "cpu"
            else size.device
        )
        sections.append(f"## {heading}")
        for table, names in ((_times_table, [*MODELS]), (_paths_table, [*CASES])):
            own = [row for row in group if row["case"] in names]
            sections += [table(own)] if own else []
    sections += ["## MB saved for backward", _memory_table(groups[rows[0]["threads"]])]
    machine, data = report.environment(size.device), {"preset": arguments.preset, "rows": rows}
    shown = [row for row in group if row["case"] not in [*CASES][3:]] or group
    figure = _plot(shown, f"{machine['hardware']}, {heading}")
    report.write(arguments.out, "models", machine, "\n\n".join(sections), data, figure)
