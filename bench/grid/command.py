"""``python -m bench grid``: which runs to make."""

import json
import multiprocessing
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from bench import report
from bench.grid import figures, searches, tables, trials
from bench.grid.searches import AVERAGED, FIXED, TUNED
from bench.grid.tasks import TASKS
from bench.grid.trials import START, Way
from bench.papers import runs

PRESETS = {"smoke": (1, 1), "reduced": (1, 3), "paper": (3, 8)}  # Seeds, and splits for UCI.


def _seconds(trainer: searches.Trainer) -> dict[str, float]:
    ways = {FIXED: Way("fixed", START), TUNED: Way("tuned", START)}
    if trainer.task.tiny:
        ways[AVERAGED] = Way("averaged", START)
    recipe = trainer.task.schedule, ways
    job = runs.Job(
        f"{trainer.title}-seconds", trials.cost, (trainer.task, trainer.data, ways), recipe, []
    )
    return runs.result(job, trainer.folder)


def _earlier(path: Path | None, schedules: dict[str, Any], preset: str) -> dict[str, Any]:
    """Return each task's runs in an earlier grid.json, and the commit that made its searches."""
    if path is None:
        return {}
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        commit = saved["environment"]["commit"]
        return {
            name: (ways, saved.get("searched_at", {}).get(name, commit))
            for name, ways in saved["scores"].items()
            if (saved["preset"], saved["schedules"][name]) == (preset, schedules.get(name))
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise report.BenchError(f"Cannot read {path} ({error!r}). Pass a grid.json.") from error


def _train(plan: list[Any], processes: int) -> tables.Results:
    results: tables.Results = {name: {} for (name, *_), _ in plan}
    with ExitStack() as stack:
        each: Any = map
        if processes > 1:
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(processes))
            each = partial(pool.imap, chunksize=1)
        done = tqdm(each(searches.every_way, plan), "grid", len(plan), unit="seed", disable=None)
        for ((name, *_), _), ways in zip(plan, done, strict=True):
            for label, result in ways.items():
                results[name].setdefault(label, []).append(result)
    return results


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(
            "grid needs --data: a folder that holds mnist, cifar10, uci, trec, mpqa and "
            "tinyshakespeare, or as many of them as the tasks in --only need."
        )
    names, folder = report.select(TASKS, arguments.only), arguments.out / "grid-runs"
    (seeds, splits), smoke = PRESETS[arguments.preset], arguments.preset == "smoke"
    # Missing data is found now, and not after hours of training.
    trainers = {name: searches.Trainer(name, smoke, arguments.data, 0, folder) for name in names}
    report.make_folder(folder)
    machine = report.environment(torch.device("cpu"))
    schedules = {name: asdict(trainers[name].task.schedule) for name in names}
    earlier = _earlier(arguments.reuse, schedules, arguments.preset)

    def known(name: str, seed: int) -> dict[str, searches.Run]:
        return {label: own[seed] for label, own in earlier.get(name, [{}])[0].items()}

    plan = [
        ((name, smoke, arguments.data, seed, folder), known(name, seed))
        for name in names
        for seed in range(splits if TASKS[name].is_regression else seeds)
    ]
    results = _train(plan, arguments.jobs)
    seconds = {name: _seconds(trainer) for name, trainer in trainers.items()}

    def brief(run: dict[str, Any]) -> dict[str, Any]:
        return {key: float(f"{value:.5g}") for key, value in run.items() if key[0] != "_"}

    document = {
        "preset": arguments.preset,
        "schedules": schedules,
        "searched_at": {name: commit for name, (_, commit) in earlier.items()},
        "scores": {
            name: {label: [*map(brief, own)] for label, own in ways.items()}
            for name, ways in results.items()
        },
        "seconds": seconds,
    }
    text, figure = tables.render(results, seconds), figures.gaps(results)
    if commits := sorted({commit for _, commit in earlier.values()}):
        text += (
            f"\n\nFor {len(earlier)} of the {len(names)} tasks, the runs without the tuner are "
            f"from commit {' and '.join(commits)}, with the same data and starting weights."
        )
    report.write(arguments.out, "grid", machine, text, document, figure)
    figures.details(results).savefig(arguments.out / "grid-details.png", dpi=100)
