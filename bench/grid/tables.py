"""The grid benchmark's tables."""

import statistics
from collections.abc import Callable
from typing import Any

from bench import report
from bench.grid.tasks import TASKS
from bench.grid.trials import FIXED, GRID, RIVALS, TUNED

Runs = dict[str, list[dict[str, Any]]]  # For each way, each seed's run.
Results = dict[str, Runs]
_SHOWN = (GRID, *TUNED, *RIVALS)


def gaps(runs: Runs, label: str) -> list[float]:
    """Return test NLL over the grid's, seed by seed."""
    return [a["nll"] - b["nll"] for a, b in zip(runs[label], runs[GRID], strict=True)]


def title(name: str) -> str:
    return name + " (development)" * TASKS[name].development


def _scores(runs: Runs, label: str, forms: dict[str, str]) -> str:
    key = next((key for key in forms if key in runs[label][0]), None)
    return "" if key is None else report.cell([run[key] for run in runs[label]], forms[key])


def _time(seconds: dict[str, float], label: str) -> str:
    return f"{seconds[label] / seconds[FIXED]:.2f}" if label in seconds else ""


def render(results: Results, seconds: dict[str, dict[str, float]]) -> str:
    def table(cell: Callable[[str, str], str], labels: tuple[str, ...] = _SHOWN) -> str:
        rows = [[title(name), *(cell(name, label) for label in labels)] for name in results]
        return report.table(["Task", *labels], rows)

    def scores(**forms: str) -> str:
        return table(lambda name, label: _scores(results[name], label, forms))

    def fixed(name: str) -> list[str]:
        own = {label: runs for label, runs in results[name].items() if label.startswith("p=")}
        return [
            f"{p}: {statistics.fmean(run['nll'] for run in runs):.3f}" for p, runs in own.items()
        ]

    def time(name: str, label: str) -> str:
        return f"{seconds[name][FIXED]:.1f} s" if label == FIXED else _time(seconds[name], label)

    counts = sorted({len(runs[GRID]) for runs in results.values()})
    sections = {
        "Test NLL minus the grid's, paired": table(
            lambda name, label: report.cell(gaps(results[name], label), ".3f"), _SHOWN[1:]
        ),
        "Test NLL": scores(nll=".3f"),
        "Accuracy, or RMSE": scores(accuracy=".1%", rmse=".3f"),
        "Calibration: ECE, or coverage of the 95% interval": scores(ece=".1%", coverage=".1%"),
        "Mean rate at the end": scores(rate=".3f"),
        "Training time over one fixed-rate run's": (
            "The grid makes five such runs. The times are of whole runs that took turns, an epoch "
            "at a time, on one thread.\n\n"
            + table(time, (FIXED, *[x for x in _SHOWN if x in next(iter(seconds.values()))]))
        ),
        "Test NLL at each fixed rate": report.table(
            ["Task", *"12345"], [[title(name), *fixed(name)] for name in results]
        ),
    }
    introduction = (
        "# One tuned run against a grid search\n\nMeans over seeds, with their standard errors: "
        f"{' or '.join(map(str, counts))} for a task. For each seed, the grid is the fixed rate "
        "with the best validation NLL. The tuner's defaults were chosen on the development tasks."
    )
    return "\n\n".join([introduction, *(f"## {key}\n\n{text}" for key, text in sections.items())])
