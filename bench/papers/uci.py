"""Table 1 of the supplement to Boluki et al. 2020, with its baselines."""

import math
import statistics
from argparse import Namespace
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

import lbd
from bench import report
from bench.papers import runs, uci_data
from bench.papers.uci_model import Dropout, Recipe, train_and_score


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
METHODS: dict[str, Dropout] = {
    "learned": lbd.LearnableDropout,
    "Concrete": lbd.baselines.ConcreteDropout,
    "Gaussian": lbd.baselines.GaussianDropout,
    **{f"p={p}": p for p in (0, 0.05, 0.1, 0.5)},
}
METRICS = {"rmse": "RMSE", "log_likelihood": "Log-likelihood", "coverage": "95% coverage"}
PRESETS = {"smoke": (1, 2), "reduced": (15, 5), "paper": (65, 20)}  # Epochs, most splits.

# Set, method, metric: the value on each split.
Scores = dict[str, dict[str, dict[str, list[float]]]]


class Run(NamedTuple):
    name: str
    method: str
    splits: list[uci_data.Split]
    recipe: Recipe

    def job(self) -> runs.Job:
        arguments = self.splits, self.recipe, METHODS[self.method]
        arrays = [array for split in self.splits for array in split]
        return runs.Job(
            f"{self.name}-{self.method}", train_and_score, arguments, self.recipe, arrays
        )


def _cell(values: list[float]) -> str:
    return report.cell(values, ".4f" if 0 < statistics.fmean(values) < 0.02 else ".3f")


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
    figure = Figure(figsize=(max(3 * columns, 7), 3 * rows + 0.4), layout="constrained")
    methods = [method for method in METHODS if method != "p=0"]
    for i, name in enumerate(scores):
        axes = figure.add_subplot(rows, columns, i + 1, title=name)
        means, errors = zip(
            *(report.mean_and_error(_gain(scores, name, m)) for m in methods), strict=True
        )
        axes.bar(methods, means, yerr=errors, color=["C0", "C1", "C2", "0.7", "0.7", "0.7"])
        axes.tick_params("x", labelrotation=45)
        axes.axhline(0, color="black", linewidth=0.8)
    figure.suptitle("Test log-likelihood over that of no dropout (nats; higher is better)")
    return figure


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"uci needs --data. {uci_data.SOURCE}")
    epochs, most_splits = PRESETS[arguments.preset]
    recipe = Recipe(epochs=epochs)
    plan = []
    for name in report.select(DATA_SETS, arguments.only):
        folder, count, _ = DATA_SETS[name]
        splits = uci_data.load(arguments.data, folder, min(count, most_splits))
        plan += [Run(name, method, splits, recipe) for method in METHODS]

    machine = report.environment(torch.device("cpu"))
    results = runs.complete([one.job() for one in plan], arguments.out / "uci-runs", arguments.jobs)
    scores: Scores = {}
    for one, result in zip(plan, results, strict=True):
        scores.setdefault(one.name, {})[one.method] = result
    data = {"preset": arguments.preset, "recipe": asdict(recipe), "scores": scores}
    report.write(arguments.out, "uci", machine, _tables(scores), data, _plot(scores))
