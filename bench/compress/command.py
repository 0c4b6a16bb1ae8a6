"""``python -m bench compress``: which runs to make, their timing, and the table."""

import functools
import statistics
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import lbd
from bench import report
from bench.compress import trials
from bench.compress.peers import PEERS
from bench.compress.tasks import TASKS, Task
from bench.compress.trials import DENSE, OURS, Way
from bench.papers import runs
from bench.speed import timing

_SEEDS = {"smoke": 1, "reduced": 1, "paper": 3}
_CPU = torch.device("cpu")
Jobs = dict[Way, list[runs.Job]]


def plan(name: str, task: Task, data: Path, preset: str, folder: Path) -> Jobs:
    keeps = task.keeps if preset == "paper" else [task.target]
    methods = [OURS, *PEERS] if task.groups else [OURS]
    ways = [Way(DENSE), *(Way(method, keep) for keep in keeps for method in methods)]
    jobs: Jobs = {way: [] for way in ways}
    for seed in range(_SEEDS[preset]):
        own = task.load(data, seed)
        tensors = [tensor for part in own[:3] for tensor in part]
        for way in ways if not seed else (w for w in ways if w.keep in (1, task.target)):
            title = f"{name.partition(',')[0]}-{way.method}-{way.keep:.3g}-{seed}"
            job = runs.Job(title, trials.run, (), (task.schedule, way), tensors)
            file = job.file(folder).with_suffix(".pt.gz")
            jobs[way].append(job._replace(arguments=(task, own, way, seed, file)))
    return jobs


def _ratios(contenders: timing.Contenders, preset: str) -> dict[str, timing.Ratio]:
    """To the first contender's time, on one thread."""
    with runs.one_thread():
        rounds = timing.measure_rounds(contenders, _CPU, preset)
    first = next(iter(rounds.values()))
    return {name: timing.Ratio.of(own, first) for name, own in rounds.items()}


def _inference(jobs: Jobs, preset: str) -> list[timing.Ratio]:
    """Each way's last model, on a training batch's worth of test examples."""
    contenders: timing.Contenders = {}
    for way, (*_, job) in jobs.items():
        task, data, *_, file = job.arguments
        try:
            model = lbd.load_pruned(task.net(data, task.smoke), file).requires_grad_(False)
        except (OSError, ValueError) as error:
            cure = f"Delete {job.file(file.parent)} to train it again."
            raise report.BenchError(f"{error} {cure}") from error
        contenders[str(way)] = functools.partial(model, data.test[0][: task.schedule.batch])
    return list(_ratios(contenders, preset).values())


def _step(job: runs.Job, preset: str) -> timing.Ratio:
    """A whole step with Adam and the Sparsifier, early in a run, beside a dense one."""
    task, data, *_ = job.arguments
    # Both get the same batch, since its longest text sets the length.
    batch = torch.arange(task.schedule.batch)
    contenders: timing.Contenders = {}
    for way in (Way(DENSE), Way(OURS, task.target)):
        training, _ = trials.prepare(task, data, way)
        contenders[way.method] = functools.partial(training.step, batch)
    return _ratios(contenders, preset)[OURS]


def _row(way: Way, own: list[dict[str, Any]], time: timing.Ratio) -> list[str]:
    def mean(key: str) -> float:
        return statistics.fmean(run[key] for run in own)

    return [
        way.method,
        f"{way.keep:.3g}",
        ", ".join(f"{run['kept']:.3g}" for run in own),
        report.cell([run["accuracy"] for run in own], ".2%"),
        f"{mean('parameters'):,.0f}",
        f"{mean('torch_bytes') / 1e6:.2f}",
        f"{mean('compact_bytes') / 1e6:.3f}",
        str(time),
    ]


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(
            "compress needs --data: a folder that holds cifar10, trec and mnist, or as many of "
            "them as the tasks in --only need."
        )
    preset, folder = arguments.preset, arguments.out / "compress-runs"
    tasks = {name: TASKS[name] for name in report.select(TASKS, arguments.only)}
    if preset == "smoke":
        tasks = {name: task.for_smoke() for name, task in tasks.items()}
    plans = {name: plan(name, task, arguments.data, preset, folder) for name, task in tasks.items()}
    every = [job for jobs in plans.values() for some in jobs.values() for job in some]
    machine, done = report.environment(_CPU), iter(runs.complete(every, folder, arguments.jobs))

    headers = ["Method", "keep", "Weights kept", "Test accuracy", "Parameters", "torch.save, MB"]
    headers += ["save_pruned, MB", "Inference time (95%)"]
    sections = [
        "# Cutting a model to a size\n\nEach seed's share of the converted layers' weights is "
        "listed. Times are over the dense model's, from turns on one thread."
    ]
    document: dict[str, Any] = {}
    for name, jobs in plans.items():
        results = {way: [next(done) for _ in some] for way, some in jobs.items()}
        times, step = _inference(jobs, preset), _step(jobs[Way(DENSE)][0], preset)
        rows = [(*item, time) for item, time in zip(results.items(), times, strict=True)]
        table = report.table(headers, [_row(*row) for row in rows])
        sections.append(f"## {name}\n\n{table}\n\nA training step takes {step} of a dense one.")
        document[name] = {
            "schedule": asdict(tasks[name].schedule),
            "step": asdict(step),
            "rows": [{**way._asdict(), "runs": own, "time": asdict(t)} for way, own, t in rows],
        }
    text = "\n\n".join([*sections, report.stamp(machine)])
    report.write_text(
        arguments.out, "compress", machine, text, {"preset": preset, "tasks": document}
    )
