"""Table 1 of the supplement to Boluki et al. 2020, beside fixed drop rates."""

import hashlib
import json
import math
import multiprocessing
import statistics
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from bench import report
from bench.papers import uci_data
from bench.papers.uci_model import Recipe, train_and_score


class DataSet(NamedTuple):
    folder: str
    splits: int  # As many as the paper uses.
    paper_rmse: float  # Its LBD column.


DATA_SETS = {
    "Boston": DataSet("bostonHousing", 20, 3.35),
    "Concrete": DataSet("concrete", 20, 4.78),
    "Energy": DataSet("energy", 20, 1.07),
    "Naval": DataSet("naval-propulsion-plant", 5, 0.01),
    "Power": DataSet("power-plant", 20, 4.06),
    "Protein": DataSet("protein-tertiary-structure", 5, 4.05),
    "Wine": DataSet("wine-quality-red", 20, 0.64),
    "Yacht": DataSet("yacht", 20, 1.4),
}
METHODS = {"learned": None, "p=0": 0.0, "p=0.05": 0.05, "p=0.1": 0.1, "p=0.5": 0.5}
METRICS = {"rmse": "RMSE", "log_likelihood": "Log-likelihood", "coverage": "95% coverage"}
PRESETS = {"smoke": (1, 2), "reduced": (15, 5), "paper": (65, 20)}  # Epochs, most splits.

# Set, method, metric: the value on each split.
Scores = dict[str, dict[str, dict[str, list[float]]]]


class Run(NamedTuple):
    name: str
    method: str
    splits: list[uci_data.Split]
    recipe: Recipe

    def file(self, out: Path) -> Path:
        """Named for its data and recipe too, so that a change to either trains afresh."""
        digest = hashlib.sha256(repr(self.recipe).encode())
        for split in self.splits:
            for array in split:
                digest.update(array.tobytes())
        return out / "uci-runs" / f"{self.name}-{self.method}-{digest.hexdigest()[:12]}.json"


def _train(job: tuple[Run, Path]) -> None:
    run, file = job
    scores = train_and_score(run.splits, run.recipe, METHODS[run.method])
    scratch = file.with_suffix(".part")  # An interrupted run leaves no result.
    scratch.write_text(json.dumps(scores))
    scratch.replace(file)


def _train_all(jobs: list[tuple[Run, Path]], processes: int) -> Iterator[None]:
    if jobs:
        context = multiprocessing.get_context("spawn")
        with context.Pool(processes, torch.set_num_threads, (1,)) as pool:
            yield from pool.imap_unordered(_train, jobs)


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return statistics.fmean(values), error


def _cell(values: list[float]) -> str:
    mean, error = _mean_and_error(values)
    digits = 4 if 0 < mean < 0.02 else 3
    return f"{mean:.{digits}f}" + ("" if math.isnan(error) else f" ± {error:.{digits}f}")


def _gain(scores: Scores, name: str, method: str) -> list[float]:
    """Log-likelihood over that of no dropout, split by split."""
    ours, plain = (scores[name][m]["log_likelihood"] for m in (method, "p=0"))
    return [a - b for a, b in zip(ours, plain, strict=True)]


def _tables(scores: Scores) -> str:
    extras: dict[str, tuple[str, Any]] = {
        "rmse": ("Paper's LBD", lambda name: DATA_SETS[name].paper_rmse),
        "log_likelihood": ("learned - p=0, paired", lambda n: _cell(_gain(scores, n, "learned"))),
        "coverage": (
            "Mean learned rates",
            lambda name: ", ".join(
                f"{statistics.fmean(scores[name]['learned'][f'rate_{i}']):.3f}" for i in (1, 2)
            ),
        ),
    }
    sections = ["# UCI regression", "Means over the splits, with their standard errors."]
    for metric, title in METRICS.items():
        header, extra = extras[metric]
        rows = [
            [name, *(_cell(methods[m][metric]) for m in METHODS), extra(name)]
            for name, methods in scores.items()
        ]
        sections += [f"## {title}", report.table(["Set", *METHODS, header], rows)]
    return "\n\n".join(sections)


def _plot(scores: Scores) -> Figure:
    columns = min(len(scores), 4)
    rows = math.ceil(len(scores) / columns)
    figure = Figure(figsize=(max(3 * columns, 7), 2.6 * rows + 0.4), layout="constrained")
    methods = [method for method in METHODS if method != "p=0"]
    for i, name in enumerate(scores):
        axes = figure.add_subplot(rows, columns, i + 1, title=name)
        means, errors = zip(
            *(_mean_and_error(_gain(scores, name, m)) for m in methods), strict=True
        )
        axes.bar(methods, means, yerr=errors, color=["C0", "0.7", "0.7", "0.7"])
        axes.axhline(0, color="black", linewidth=0.8)
    figure.suptitle("Test log-likelihood over that of no dropout (nats; higher is better)")
    return figure


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"uci needs --data. {uci_data.SOURCE}")
    epochs, most_splits = PRESETS[arguments.preset]
    recipe = Recipe(epochs=epochs)
    runs = []
    for name in report.select(DATA_SETS, arguments.only):
        folder, count, _ = DATA_SETS[name]
        splits = uci_data.load(arguments.data, folder, min(count, most_splits))
        runs += [Run(name, method, splits, recipe) for method in METHODS]

    machine = report.environment(torch.device("cpu"))
    report.make_folder(arguments.out / "uci-runs")
    jobs = [(run, run.file(arguments.out)) for run in runs]
    pending = [(run, file) for run, file in jobs if not file.exists()]
    finished = _train_all(pending, arguments.jobs)
    for _ in tqdm(finished, "uci", len(jobs), initial=len(jobs) - len(pending), unit="run"):
        pass

    scores: Scores = {}
    for one, file in jobs:
        scores.setdefault(one.name, {})[one.method] = json.loads(file.read_text())
    data = {"preset": arguments.preset, "recipe": asdict(recipe), "scores": scores}
    report.write(arguments.out, "uci", machine, _tables(scores), data, _plot(scores))
