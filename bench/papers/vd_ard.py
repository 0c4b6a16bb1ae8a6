"""The experiments of Molchanov et al. 2016, and the LeNets of their 2017 paper."""

import functools
import importlib.util
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import lbd
from bench import report
from bench.lenets import NETS
from bench.papers import mnist, runs, vd_figures, vd_lenet, vd_linear, vd_regression, vd_tables
from bench.papers.runs import Job
from bench.papers.vd_lenet import Recipe
from bench.speed import timing

LINEAR = ("MNIST, linear", "DIGITS", "DIGITS + noise")
CASES = (*NETS, *LINEAR, "Regression")


class Preset(NamedTuple):
    rows: int | None  # Of MNIST.
    splits: int  # Of DIGITS.
    draws: int  # Of each regression problem.
    seeds: int  # Of LeNet-300-100.
    epochs: tuple[int, int]  # Of each net.
    inverse_penalties: tuple[float, ...]


_PATH = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 3, 10, 30, 100)
PRESETS = {
    "smoke": Preset(200, 1, 1, 1, (1, 1), (0.01, 0.03)),
    "reduced": Preset(None, 2, 5, 1, (20, 4), _PATH[::2]),
    "paper": Preset(None, 5, 20, 3, (100, 50), _PATH),
}

# Case, method: a job, or its result, for each split or seed.
Plan = dict[str, dict[str, list[Any]]]


def _mnist(arguments: Namespace, preset: Preset) -> mnist.Split:
    if arguments.data is None:
        raise report.BenchError(
            f"vd-ard needs --data, or --only DIGITS Regression to do without it. {mnist.SOURCE}"
        )
    return mnist.Split(*(array[: preset.rows] for array in mnist.load(arguments.data)))


def _linear_jobs(case: str, splits: list[mnist.Split], preset: Preset) -> dict[str, list[Job]]:
    large = case == LINEAR[0]
    # On MNIST, L1 is slow to converge beyond C = 1, and the RVM's kernel matrix would be 29 GB.
    path = tuple(c for c in preset.inverse_penalties if c <= 1 or not large)
    jobs: dict[str, list[Job]] = {}
    for seed, data in enumerate(splits):
        methods: dict[str, tuple[Any, ...]] = {
            "VD-ARD": (vd_linear.vd_ard, seed),
            "L1": (vd_linear.l1, path, 3 if large else 5),
        }
        if not large and importlib.util.find_spec("fastrvm") and preset is not PRESETS["smoke"]:
            methods["RVM"] = (vd_linear.rvm,)
        for method, (function, *settings) in methods.items():
            job = Job(f"{case}-{method}", function, (data, *settings), settings, data)
            jobs.setdefault(method, []).append(job)
    return jobs


def _lenet_jobs(net: str, data: mnist.Split, preset: Preset, folder: Path) -> dict[str, list[Job]]:
    small = net == "LeNet-300-100"
    seeds = {"weights": preset.seeds if small else 1, "groups": int(small), "dense": 1}
    jobs: dict[str, list[Job]] = {}
    for method, count in seeds.items():
        for seed in range(count):
            recipe = Recipe(net, method, preset.epochs[0 if small else 1], seed)
            job = Job(f"{net}-{method}", vd_lenet.train_and_score, (), recipe, data)
            job = job._replace(arguments=(data, recipe, job.file(folder).with_suffix(".pt.gz")))
            jobs.setdefault(method, []).append(job)
    return jobs


def _plan(arguments: Namespace, folder: Path) -> Plan:
    preset, cases = PRESETS[arguments.preset], report.select(CASES, arguments.only)
    if {*NETS, LINEAR[0]} & set(cases):
        data = _mnist(arguments, preset)
    if set(LINEAR[1:]) & set(cases) and not importlib.util.find_spec("fastrvm"):
        print("Not running the RVM. For that, run: pip install fastrvm", file=sys.stderr)
    plan: Plan = {}
    for case in cases:
        if case in NETS:
            plan[case] = _lenet_jobs(case, data, preset, folder)
        elif case == LINEAR[0]:
            plan[case] = _linear_jobs(case, [data], preset)
        elif case in LINEAR:
            splits = [vd_linear.digits(seed, "noise" in case) for seed in range(preset.splits)]
            plan[case] = _linear_jobs(case, splits, preset)
        else:
            settings = [(problem, preset.draws) for problem in vd_regression.PROBLEMS]
            plan[case] = {"all": [Job(case, vd_regression.recover, s, s, ()) for s in settings]}
    return plan


def _load(job: Job) -> dict[str, nn.Module]:
    """Return the forms of a trained net to time, each under the key for its time."""
    _, recipe, file = job.arguments
    if recipe.method == "dense":
        return {"microseconds": recipe.build()}  # Its time does not depend on its values.
    try:
        model = lbd.load_pruned(recipe.build(), file)
    except (OSError, ValueError) as error:
        cure = f"Delete {job.file(file.parent)} to train it again."
        raise report.BenchError(f"{error} {cure}") from error
    return {"microseconds": model, "microseconds_skipping": lbd.skip_unused_inputs(model)}


def _time_inference(jobs: dict[str, list[Job]], results: dict[str, list[Any]], preset: str) -> None:
    """Add each net's times for a batch of 1,024 on one thread, and its recipe, to its results."""
    x = torch.randn(1024, 784)
    slots: dict[str, tuple[dict[str, Any], str]] = {}
    contenders: timing.Contenders = {}
    for method, some in jobs.items():
        for job, result in zip(some, results[method], strict=True):
            result["recipe"] = asdict(job.arguments[1])
            for key, model in _load(job).items():
                name = str(len(slots))
                contenders[name] = functools.partial(model.eval().requires_grad_(False), x)
                slots[name] = result, key
    for _ in timing.settings(["inference"], x.device, [1]):
        for name, time in timing.measure(contenders, x.device, preset).items():
            result, key = slots[name]
            result[key] = asdict(time)


def run(arguments: Namespace) -> None:
    folder = arguments.out / "vd-ard-runs"
    plan = _plan(arguments, folder)
    machine = report.environment(torch.device("cpu"))
    jobs = [job for methods in plan.values() for some in methods.values() for job in some]
    finished = iter(runs.complete(jobs, folder, arguments.jobs))
    results: Plan = {
        case: {method: [next(finished) for _ in some] for method, some in methods.items()}
        for case, methods in plan.items()
    }
    for net in NETS:
        if net in plan:
            _time_inference(plan[net], results[net], arguments.preset)

    linear = {case: results[case] for case in LINEAR if case in results}
    figure = vd_figures.draw(linear)
    for methods in linear.values():
        for result in methods["VD-ARD"]:
            del result["log_alpha"]  # The figure has them, and they would dwarf the rest.
    text = vd_tables.render(
        linear,
        {net: results[net] for net in NETS if net in results},
        results.get("Regression", {}).get("all", []),
    )
    data = {"preset": arguments.preset, "results": results}
    report.write(arguments.out, "vd-ard", machine, text, data, figure)
