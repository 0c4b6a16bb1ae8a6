"""The grid benchmark's tables."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from bench import report
from bench.grid.searches import AVERAGED, DEFAULT, FIXED, GRID, OPTUNA, PER_LAYER, RIVALS, TUNED
from bench.grid.tasks import TASKS

Runs = dict[str, list[dict[str, Any]]]  # For each way, each seed's run.
Results = dict[str, Runs]
_SERVED = (TUNED, PER_LAYER, OPTUNA, DEFAULT)


def gaps(runs: Runs, label: str, score: str = "nll") -> list[float]:
    """Return a score minus the grid's, seed by seed."""
    return [a[score] - b[score] for a, b in zip(runs[label], runs[GRID], strict=True)]


def title(name: str) -> str:
    return name + " (held back)" * (not TASKS[name].development)


def _mean(runs: Sequence[dict[str, Any]], score: str) -> float:
    return statistics.fmean(run[score] for run in runs)


def _table(results: Results, labels: Sequence[str], cell: Callable[[Runs, str], str]) -> str:
    rows = [
        [title(name), *(cell(runs, label) if label in runs else "" for label in labels)]
        for name, runs in results.items()
    ]
    return report.table(["Task", *labels], rows)


def _paired(score: str) -> Callable[[Runs, str], str]:
    def cell(runs: Runs, label: str) -> str:
        own = score if score in runs[GRID][0] else "rmse"
        form = ".1%" if own == "accuracy" else ".3f"
        if label == GRID:
            return f"{_mean(runs[GRID], own):{form}}"
        return report.cell(gaps(runs, label, own), form)

    return cell


def _times(seconds: dict[str, dict[str, float]]) -> str:
    labels = TUNED, AVERAGED
    rows = [
        [
            title(name),
            f"{own[FIXED]:.1f} s",
            *(f"{own[x] / own[FIXED]:.2f}" if x in own else "" for x in labels),
        ]
        for name, own in seconds.items()
    ]
    return report.table(["Task", FIXED, *labels], rows)


def _fixed(results: Results) -> str:
    rows = [
        [
            title(name),
            *(f"{p}: {_mean(own, 'nll'):.3f}" for p, own in runs.items() if p[:2] == "p="),
        ]
        for name, runs in results.items()
    ]
    return report.table(["Task", *"12345"], rows)


def render(results: Results, seconds: dict[str, dict[str, float]]) -> str:
    tiny = {name: runs for name, runs in results.items() if TASKS[name].tiny}
    sections = {
        "Test NLL in eval()": _table(results, (GRID, *_SERVED), _paired("nll")),
        "Accuracy, or RMSE": _table(results, (GRID, *_SERVED), _paired("accuracy")),
        "Test NLL after temperature scaling": _table(
            results, (GRID, *_SERVED), _paired("scaled_nll")
        ),
        "Test NLL of the average over 30 masks": _table(
            tiny, (GRID, AVERAGED, TUNED, *RIVALS), _paired("averaged_nll")
        ),
        "Mean rate at the end": _table(
            results, (GRID, *_SERVED, AVERAGED), lambda runs, x: f"{_mean(runs[x], 'rate'):.3f}"
        ),
        "Mean rate over the run": _table(
            results,
            (TUNED, PER_LAYER, AVERAGED),
            lambda runs, x: f"{_mean(runs[x], 'mean_rate'):.3f}",
        ),
        "Training time over one fixed-rate run's": (
            "Each search makes five such runs. The times are of whole runs that took turns, an "
            "epoch at a time, on one thread.\n\n" + _times(seconds)
        ),
        "Test NLL in eval() at each fixed rate": _fixed(results),
    }
    counts = sorted({len(runs[GRID]) for runs in results.values()})
    introduction = (
        "# One tuned run against a grid search\n\nThe grid's column has its own score. The others "
        "have their difference from it, seed by seed: the mean and its standard error, over "
        f"{' or '.join(map(str, counts))} seeds. Each search picks its run by the same score on "
        "validation data. The tasks marked as held back were named before the tuner's rule was "
        "developed, and it ran on them only once it was final."
    )
    return "\n\n".join([introduction, *(f"## {key}\n\n{text}" for key, text in sections.items())])
