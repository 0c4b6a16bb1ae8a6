"""How a step's time and memory grow with the batch, and whether memory grows with the steps."""

from argparse import Namespace
from dataclasses import asdict

import psutil
import torch
from matplotlib.figure import Figure
from tqdm import trange

from bench import report
from bench.speed import contenders, memory, timing
from bench.speed.contenders import BETWEEN, FLIP
from bench.speed.results import STOCK
from bench.speed.workloads import MLP, SMALL_MLP, WORKLOADS, Workload

_NAMES = (STOCK, "lbd frozen", "lbd one pass", "lbd ARM", FLIP, BETWEEN)
_STEPS = {"smoke": 20, "reduced": 2000, "paper": 10_000}
_READINGS = 20


def _growth(workload: Workload, device: torch.device, preset: str) -> dict[str, dict]:
    small, large = (
        contenders.steps(workload._replace(batch=batch), contenders.available(_NAMES), device)
        for batch in (workload.batch, 10 * workload.batch)
    )
    calls = small | {f"{who} x 10": call for who, call in large.items()}
    samples = timing.measure_rounds(calls, device, preset)
    return {
        who: {
            "time": asdict(timing.Ratio.of(samples[f"{who} x 10"], samples[who])),
            "memory": memory.peak_bytes(large[who], device) / memory.peak_bytes(small[who], device),
        }
        for who in small
    }


def _held_bytes(device: torch.device) -> int:
    accelerator = 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device)
    return psutil.Process().memory_info().rss + accelerator


def _readings(device: torch.device, steps: int) -> dict[str, list[int]]:
    """Return the process's memory after each twentieth of the steps."""
    readings: dict[str, list[int]] = {who: [] for who in _NAMES}
    calls = contenders.steps(WORKLOADS[SMALL_MLP], contenders.available(_NAMES), device)
    for who, call in calls.items():
        for step in trange(1, steps + 1, desc=who, leave=False, disable=None):
            call()
            if step % (steps // _READINGS) == 0:
                readings[who].append(_held_bytes(device))
    return readings


def run(arguments: Namespace) -> None:
    device, steps = timing.pick_device(arguments), _STEPS[arguments.preset]
    name = SMALL_MLP if arguments.preset == "smoke" else MLP
    report.make_folder(arguments.out)
    for _ in timing.settings([name], device, arguments.threads[:1]):
        readings = _readings(device, steps)  # First, so that a leak has no freed memory to fill.
        growth = _growth(WORKLOADS[name], device, arguments.preset)

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Steps", ylabel="kB gained", title=SMALL_MLP)
    cells = []
    for who, held in readings.items():
        gained = [(size - held[0]) / 1000 for size in held]
        axes.plot(range(steps // _READINGS, steps + 1, steps // _READINGS), gained, label=who)
        time = timing.Ratio(**growth[who]["time"])
        cells.append([who, time, f"{growth[who]['memory']:.2f}", f"{gained[-1]:,.0f}"])
    axes.legend()
    headers = ["", "Time at 10 times the batch", "Peak memory at 10 times the batch", "kB gained"]
    sections = [
        "# Scaling",
        f"The multiples are for the {name}. The last column is the growth of the process from "
        f"step {steps // _READINGS:,} to step {steps:,} of the {SMALL_MLP}.",
        report.table(headers, cells),
    ]
    data = {"preset": arguments.preset, "growth": growth, "held_bytes": readings}
    text = "\n\n".join(sections)
    report.write(arguments.out, "scaling", report.environment(device), text, data, figure)
