"""``python -m bench grid``: which runs to make."""

from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import torch

from bench import report
from bench.grid import figures, tables, tasks, trials
from bench.grid.tasks import TASKS, Task
from bench.papers import runs

# Seeds for images, splits for UCI, and the most steps.
PRESETS = {"smoke": (1, 1, 4), "reduced": (1, 3, None), "paper": (3, 8, None)}


def _job(name: str, task: Task, data: tasks.Data, way: trials.Way, seed: int) -> runs.Job:
    arrays = [tensor.numpy() for part in data[:3] for tensor in part]
    title = f"{name.replace(',', '').replace(' ', '-')}-{way.kind}-{way.p}-{seed}"
    return runs.Job(title, trials.run, (task, data, way, seed), (task.schedule, way), arrays)


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(
            "grid needs --data: a folder that holds mnist, cifar10 and uci, or as many of them as "
            "the tasks in --only need."
        )
    seeds, splits, most_steps = PRESETS[arguments.preset]
    chosen = {name: TASKS[name] for name in report.select(TASKS, arguments.only)}
    chosen = {
        n: t._replace(schedule=replace(t.schedule, most_steps=most_steps))
        for n, t in chosen.items()
    }
    data = {
        name: [tasks.load(task, arguments.data, i) for i in range(seeds if task.images else splits)]
        for name, task in chosen.items()
    }
    machine = report.environment(torch.device("cpu"))
    plan = [
        (name, label, _job(name, task, own, way, seed))
        for name, task in chosen.items()
        for seed, own in enumerate(data[name])
        for label, way in trials.ways(task).items()
    ]
    done = runs.complete([job for *_, job in plan], arguments.out / "grid-runs", arguments.jobs)
    results: tables.Results = {name: {} for name in chosen}
    for (name, label, _), result in zip(plan, done, strict=True):
        results[name].setdefault(label, []).append(result)

    seconds = {}
    for name, task in chosen.items():
        fixed = [own for own in results[name].values() if "validation" in own[0]]
        best = [min(each, key=lambda run: run["validation"]) for each in zip(*fixed, strict=True)]
        results[name][trials.GRID] = best
        with runs.one_thread():
            seconds[name] = trials.total_seconds(task, data[name][0])

    def brief(run: dict[str, Any]) -> dict[str, Any]:
        return {key: float(f"{value:.5g}") for key, value in run.items() if key[0] != "_"}

    document = {
        "preset": arguments.preset,
        "schedules": {name: asdict(task.schedule) for name, task in chosen.items()},
        "scores": {
            name: {label: [*map(brief, own)] for label, own in ways.items()}
            for name, ways in results.items()
        },
        "seconds": seconds,
    }
    text, figure = tables.render(results, seconds), figures.gaps(results)
    report.write(arguments.out, "grid", machine, text, document, figure)
    labels = {name: own[0].test[1] for name, own in data.items()}
    figures.details(results, labels).savefig(arguments.out / "grid-details.png", dpi=100)
