"""Runs the studies, and writes their tables and figure."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from matplotlib.figure import Figure

from bench import report
from bench.estimators import studies
from bench.estimators.studies import Rows
from bench.speed import timing
from bench.speed.workloads import SMALL_MLP, WORKLOADS

_SHARES = {"smoke": 0.002, "reduced": 0.2, "paper": 1.0}
_LENGTHS = (2, 8, 32, 128, 512)
_Results = dict[str, Rows]


def _number(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.12g}"


def _ratio(row: dict) -> str:
    return f"{_number(row['arm_over_flip'])} ± {row['relative_error']:.0%}"


def _errors(row: dict) -> list[str]:
    if row.get("every", 1) > 1:  # Its mean is that of the row above, by construction.
        return [row["estimator"], "", ""]
    return [row["estimator"], f"{row['error']:.1%}", f"{row['sampling_error']:.1%}"]


def _sections(results: _Results) -> list[str]:
    sections = ["# Estimators of the rates' gradient"]
    errors = ["Estimator", "Error of the mean", "Expected from sampling alone"]
    if rows := results["narrow"]:
        cells = [[*_errors(row), _number(row["variance"])] for row in rows]
        sections += [
            "## A narrow MLP, 64-6-6-10, against exact enumeration",
            report.table([*errors, "Variance / ARM's"], cells),
        ]
    if rows := results["wide"]:
        arm = next(row["variance"] * row["time"] for row in rows if row["estimator"] == "ARM")
        cells = [
            [
                *_errors(row),
                _number(row["variance"]),
                f"{row['time']:.2f}",
                _number(row["variance"] * row["time"] / arm),
            ]
            for row in rows
        ]
        headers = ["Variance / squared gradient", "Step / nn.Dropout's", "Variance x time / ARM's"]
        sections += [
            "## A wide MLP, 64-512-512-10, batch 128",
            report.table([*errors, *headers], cells),
        ]
    if rows := results["models"]:
        cells = [[row["case"], _ratio(row), _number(row["longest_period"])] for row in rows]
        headers = [
            "Model",
            "ARM's variance / flip's",
            "Largest `every` that is no noisier than ARM",
        ]
        sections += ["## The models of the step benchmark", report.table(headers, cells)]
    if rows := results["rounding"]:
        cells = [
            [f"{entries:,}", *(_ratio(row) for row in rows if row["entries"] == entries)]
            for entries in dict.fromkeys(row["entries"] for row in rows)
        ]
        headers = ["Mask entries for each example", *dict.fromkeys(row["dtype"] for row in rows)]
        sections += [
            "## Rounding: ARM's variance / flip's, on an encoder under autocast",
            report.table(headers, cells),
        ]
    return sections


def _plot(results: _Results) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set(yscale="log", title="A wide MLP; crosses are biased")
    left.set(xlabel="Step time / nn.Dropout's", ylabel="Variance / squared gradient")
    for row in results["wide"]:
        point, biased = (row["time"], row["variance"]), row["estimator"] in ("one pass", "Concrete")
        left.plot(*point, "x" if biased else "o", color="C0")
        below = row["estimator"].startswith(("DisARM", "one pass"))
        offset = (4, -10 if below else 3)
        left.annotate(row["estimator"], point, offset, textcoords="offset points", fontsize=9)
    left.margins(0.2, 0.1)
    right.set(xscale="log", yscale="log", title="Flip's advantage on an encoder")
    right.set(xlabel="Mask entries for each example", ylabel="ARM's variance / flip's")
    right.axhline(1, color="black", linewidth=0.8)
    for dtype in dict.fromkeys(row["dtype"] for row in results["rounding"]):
        own = [
            (r["entries"], r["arm_over_flip"]) for r in results["rounding"] if r["dtype"] == dtype
        ]
        right.plot(*zip(*own, strict=True), "o-", label=dtype)
        right.legend()
    return figure


def run(arguments: Namespace) -> None:
    smoke, share = arguments.preset == "smoke", _SHARES[arguments.preset]
    cases: dict[str, Callable[[], Rows]] = {
        "narrow": partial(studies.narrow, share),
        "wide": partial(studies.wide, share, arguments.preset),
    }
    for name in [SMALL_MLP] if smoke else WORKLOADS:
        cases[f"models: {name}"] = partial(studies.step_model, name, share)
    for length in _LENGTHS[:1] if smoke else _LENGTHS:
        cases[f"rounding: {length} tokens"] = partial(studies.rounding, length, share)
    names, cpu = report.select(cases, arguments.only), torch.device("cpu")
    report.make_folder(arguments.out)
    results: _Results = {"narrow": [], "wide": [], "models": [], "rounding": []}
    for _, name in timing.settings(names, cpu, arguments.threads[:1]):
        results[name.partition(":")[0]] += cases[name]()
    text, data = "\n\n".join(_sections(results)), {"preset": arguments.preset, **results}
    report.write(arguments.out, "estimators", report.environment(cpu), text, data, _plot(results))
