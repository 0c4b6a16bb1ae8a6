"""Training one image model with each kind of dropout, over several seeds, and tabulating it."""

import statistics
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

import lbd
from bench import report
from bench.papers import runs
from bench.papers.methods import MC, METHODS, Method
from bench.papers.training import Schedule, Training
from bench.speed import memory, timing

Results = dict[str, list[dict[str, Any]]]  # For each method, what each seed's run returned.
MASKS = 10


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    seeds: int


class Experiment(NamedTuple):
    name: str
    prepare: Callable[[Any, Any, Method, torch.device], Training]  # From the data and the recipe.
    score: Callable[[Any, Any, Training], dict[str, Any]]  # Keys that start with _ are only drawn.
    columns: Mapping[str, tuple[str, str]]  # A score's heading and format.
    draw: Callable[[Results], Figure]


def pavpu(
    prediction: Tensor, target: Tensor, entropy: Tensor, threshold: float, **options: Any
) -> dict[str, Any]:
    """Score it at the given threshold, and at others for the figure."""
    limits = torch.cat([torch.tensor([threshold]), torch.linspace(0, 2.4, 25)])
    scores = lbd.metrics.pavpu(prediction, target, entropy, threshold=limits, **options).tolist()
    return {"pavpu": scores[0], "_pavpu": [limits[1:].tolist(), scores[1:]]}


def draw_pavpu(axes: Axes, results: Results) -> None:
    for method, own in results.items():
        axes.plot(*torch.tensor([run["_pavpu"] for run in own]).mean(0), label=method)
    axes.set(xlabel="Threshold of entropy, nats", ylabel="PAvPU", title="PAvPU, mean of the seeds")
    axes.legend(frameon=False)


def draw_rates(axes: Axes, results: Results) -> None:
    for i, (method, own) in enumerate(results.items()):
        if METHODS[method].learns:
            axes.ecdf(own[0]["_rates"], color=f"C{i}", label=method)
    axes.set(xlabel="Drop rate", ylabel="Share of rates below it", title="Learned rates, seed 0")


def _run(
    experiment: Experiment,
    data: Any,
    recipe: Recipe,
    method: str,
    seed: int,
    device: torch.device,
    checkpoint: Path,
) -> dict[str, Any]:
    memory.keep_freed_memory()
    torch.manual_seed(seed)
    training = experiment.prepare(data, recipe, METHODS[method], device)
    history = training.run(checkpoint)
    result = experiment.score(data, recipe, training)
    result |= {"minutes": history.seconds / 60, "training_loss": history.loss}
    if logits := lbd.param_groups(training.model)[1]["params"]:
        rates = torch.sigmoid(-torch.cat(logits).detach())
        result |= {"rate": rates.mean().item(), "_rates": rates.tolist()}
    return result


class Cost(NamedTuple):
    minutes: float
    ratio: timing.Ratio


COST_HEADERS = "Minutes", "Time over MC's"
COST_NOTE = (
    "Times are from steps that took turns: the minutes are the median step times a run's number of "
    "steps, and the ratio has its 95% interval."
)


def costs(trainings: Mapping[str, Training], baseline: str, preset: str) -> dict[str, Cost]:
    """Time steps that take turns. The runs' own times depend on what else the machine did."""
    steps = {name: partial(t.step, torch.arange(t.batch)) for name, t in trainings.items()}
    with runs.one_thread():
        rounds = "smoke" if preset == "smoke" else "paper"
        times = timing.measure_rounds(steps, trainings[baseline].device, rounds)
    return {
        name: Cost(
            statistics.median(own) * trainings[name].total / 60e6,
            timing.Ratio.of(own, times[baseline]),
        )
        for name, own in times.items()
    }


def cost_cells(cost: Cost | None) -> list[str]:
    return ["", ""] if cost is None else [f"{cost.minutes:.2f}", str(cost.ratio)]


def cost_document(timed: Mapping[str, Cost]) -> dict[str, Any]:
    return {name: {"minutes": c.minutes, "ratio": asdict(c.ratio)} for name, c in timed.items()}


def _table(experiment: Experiment, results: Results, timed: Mapping[str, Cost]) -> str:
    columns = {**experiment.columns, "rate": ("Mean learned rate", ".3f")}
    rows = [
        [
            method,
            *(
                report.cell([run[key] for run in own], form) if key in own[0] else ""
                for key, (_, form) in columns.items()
            ),
            *cost_cells(timed.get(method)),
        ]
        for method, own in results.items()
    ]
    headers = ["Dropout", *(h for h, _ in columns.values()), *COST_HEADERS]
    return report.table(headers, rows)


def compare(
    experiment: Experiment,
    arguments: Namespace,
    recipe: Recipe,
    data: Any,
    arrays: Sequence[NDArray[Any]],
    introduction: str,
) -> None:
    """Run it and write its results. A change to ``arrays`` makes earlier runs out of date."""
    device, methods = timing.pick_device(arguments), report.select(METHODS, arguments.only)
    if arguments.trial:
        schedule = replace(recipe.schedule, most_steps=arguments.trial)
        recipe = replace(recipe, schedule=schedule, seeds=1)
        introduction += f" This is a trial: {arguments.trial} steps, and as many test batches."
    machine = report.environment(device)
    plan = [(method, seed) for seed in range(recipe.seeds) for method in methods]
    jobs = [
        runs.Job(
            f"{method}-{seed}",
            _run,
            (experiment, data, recipe, method, seed, device),
            replace(recipe, seeds=1),
            arrays,
            checkpoints=True,
        )
        for method, seed in plan
    ]
    done = runs.complete(jobs, arguments.out / f"{experiment.name}-runs", arguments.jobs)
    results: Results = {}
    for (method, _), result in zip(plan, done, strict=True):
        results.setdefault(method, []).append(result)

    timed = {}
    if MC in methods and len(methods) > 1 and not arguments.trial:
        trainings = {m: experiment.prepare(data, recipe, METHODS[m], device) for m in methods}
        timed = costs(trainings, MC, arguments.preset)
    notes = (
        f"The {arguments.preset} preset: means over {recipe.seeds} seed{'s' * (recipe.seeds > 1)}, "
        f"with their standard errors. Predictions average {MASKS} masks. {COST_NOTE}"
    )
    text = "\n\n".join([introduction, notes, _table(experiment, results, timed)])
    document = {
        "preset": arguments.preset,
        "recipe": asdict(recipe),
        "scores": {
            method: [{k: v for k, v in run.items() if not k.startswith("_")} for run in own]
            for method, own in results.items()
        },
        "costs": cost_document(timed),
    }
    figure = experiment.draw(results)
    report.write(arguments.out, experiment.name, machine, text, document, figure)
