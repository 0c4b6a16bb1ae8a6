"""The tables of ``python -m bench vd-ard``."""

import statistics
from typing import Any

from bench import report
from bench.papers.vd_regression import PROBLEMS, TRUE_FEATURES

Results = dict[str, dict[str, list[dict[str, Any]]]]  # Case, method: each split or seed.

# Table 1 of Molchanov et al. 2016: accuracy and sparsity.
PAPER = {
    "MNIST, linear": {"VD-ARD": (0.926, 0.698), "L1": (0.919, 0.578)},
    "DIGITS": {"VD-ARD": (0.948, 0.754), "L1": (0.955, 0.380), "RVM": (0.945, 0.746)},
    "DIGITS + noise": {"VD-ARD": (0.930, 0.876), "L1": (0.937, 0.559), "RVM": (0.846, 0.857)},
}
_PAPER_2017 = {"LeNet-300-100": ("1.92%", "68x"), "LeNet-5": ("0.75%", "280x")}


def _percent(runs: list[dict[str, Any]], score: str) -> str:
    return report.cell([100 * run[score] for run in runs], ".1f")


def _linear(results: Results) -> str:
    rows = []
    for case, methods in results.items():
        for method in ("VD-ARD", "L1", "RVM"):
            paper = [f"{100 * x:.1f}" for x in PAPER[case].get(method, ())] or ["none"] * 2
            ours = ["not run"] * 3
            if runs := methods.get(method):
                seconds = statistics.fmean(run["seconds"] for run in runs)
                ours = [_percent(runs, "accuracy"), _percent(runs, "sparsity"), f"{seconds:.1f}"]
            rows.append([case, method, *ours, *paper])
    headers = ["Data", "Method", "Accuracy, %", "Sparsity, %", "Fit, s"]
    return report.table([*headers, "Paper's accuracy", "Paper's sparsity"], rows)


def _nets(results: Results) -> str:
    rows = []
    for net, methods in results.items():
        (dense,) = methods["dense"]
        for method in ("dense", "weights", "groups"):
            for run in methods.get(method, ()):
                size = run["compact_bytes"] or run["torch_bytes"]
                rows.append(
                    [
                        net,
                        f"{method}, seed {run['recipe']['seed']}",
                        f"{run['error']:.2%}",
                        f"{run['weights_before'] / max(run['weights'], 1):.1f}x",
                        "-".join(map(str, run["widths"])),
                        f"{size / 1000:,.1f} ({dense['torch_bytes'] / size:.1f}x)",
                        f"{run['torch_bytes'] / 1000:,.0f}",
                        " / ".join(
                            f"{dense['microseconds']['median'] / run[key]['median']:.2f}"
                            for key in ("microseconds", "microseconds_skipping")
                            if key in run
                        ),
                    ]
                )
        rows.append([net, "Molchanov et al. 2017", *_PAPER_2017[net], "", "", "", ""])
    headers = ["Net", "Relevances", "Test error", "Fewer weights", "Widths", "On disk, kB"]
    return report.table([*headers, "By torch.save, kB", "Speed-up"], rows)


def _regression(results: list[dict[str, dict[str, float]]]) -> str:
    rows = [
        [
            f"{p.rows} x {p.features}, noise {p.noise:g}"
            + (f", correlation {p.correlation}" if p.correlation else ""),
            *("{true:.1f} / {false:.1f} / {error:.3f}".format(**s) for s in methods.values()),
        ]
        for p, methods in zip(PROBLEMS, results, strict=True)
    ]
    return report.table(["Problem", *results[0]], rows)


def render(linear: Results, nets: Results, regression: list[Any]) -> str:
    sections = ["# Variational dropout ARD"]
    if linear:
        sections += [
            "## Linear classifiers",
            "Means over the splits, with their standard errors. L1's time includes its search.",
            _linear(linear),
        ]
    if nets:
        sections += [
            "## LeNets on MNIST",
            "Pruned nets are saved by `save_pruned`. Speed-ups are for a batch of 1,024 on one "
            "thread: after `prune` / after `skip_unused_inputs` too.",
            _nets(nets),
        ]
    if regression:
        sections += [
            "## Sparse regression",
            f"Means of: true features kept, of {TRUE_FEATURES} / false ones kept / "
            "distance from the true weights.",
            _regression(regression),
        ]
    return "\n\n".join(sections)
