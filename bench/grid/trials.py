"""Training one task's net in one way."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lbd
from bench.grid import scoring
from bench.grid.data import Data
from bench.grid.nets import nll
from bench.grid.tasks import Task
from bench.papers.training import Training
from bench.speed import memory

START = 0.1
_TUNERS: dict[str, dict[str, Any]] = {
    "tuned": {"score": "eval"},
    "per-layer": {"score": "eval", "per_layer": True},
    "averaged": {"score": "average"},
}
_RIVALS = {"ARM": lbd.LearnableDropout, "Concrete": lbd.baselines.ConcreteDropout}


class Way(NamedTuple):
    kind: str  # "fixed", or a key of one of the two tables above.
    p: float


class Prepared(NamedTuple):
    training: Training
    step: Callable[[Tensor], object]  # Takes a batch's indices.
    tuner: lbd.RateTuner | None = None


def _rival(model: nn.Module, task: Task, data: Data, way: Way) -> Prepared:
    """Boluki et al.'s regulariser: the masks' entropy, and a term on the weights that read them."""
    assert isinstance(model, nn.Sequential)
    places = [i for i, layer in enumerate(model) if isinstance(layer, nn.Dropout)]
    for i in places:
        model[i] = _RIVALS[way.kind](way.p, prior=0.5)
    weights = {a: b for a, b in pairwise(model) if isinstance(a, lbd.LearnableDropout)}
    stem, head, (x, y) = model[: places[0]], model[places[0] :], data.train

    def loss(indices: Tensor, step: int) -> Tensor:
        h, targets = stem(x[indices]), y[indices]
        losses = lambda: nll(head(h), targets)  # noqa: E731
        fit = lbd.arm_loss(head, losses) if way.kind == "ARM" else losses().mean()
        return fit + lbd.kl_divergence(model, weights=weights) / len(y)

    training = Training(model, loss, len(y), task.schedule)
    return Prepared(training, training.step)


def prepare(task: Task, data: Data, way: Way) -> Prepared:
    """A fixed rate runs on lbd's frozen kernels too, so that the tuner's cost is not flattered."""
    model = task.net(way.p, data, task.smoke).train()
    if way.kind in _RIVALS:
        return _rival(model, task, data, way)
    if way.kind != "fixed":
        lbd.convert(model, "learnable", learn="all")
    elif way.p:
        lbd.convert(model, "frozen")
    x, y = data.train
    training = Training(model, lambda i, step: nll(model(x[i]), y[i]).mean(), len(y), task.schedule)
    if way.kind == "fixed":
        return Prepared(training, training.step)
    held_out = list(zip(*(part.split(training.batch) for part in data.validation), strict=True))
    options: dict[str, Any] = _TUNERS[way.kind] | {"total_steps": training.total}
    if options["score"] == "eval":
        options["train"] = list(zip(x.split(training.batch), y.split(training.batch), strict=True))
    tuner = lbd.RateTuner(model, lambda batch: nll(model(batch[0]), batch[1]), held_out, **options)

    def step(indices: Tensor) -> None:
        training.step(indices)
        tuner.step()

    return Prepared(training, step, tuner)


def run(task: Task, data: Data, way: Way, seed: int) -> dict[str, Any]:
    """Every way of a seed starts from the same weights, and sees the same batches."""
    memory.keep_freed_memory()
    torch.manual_seed(seed)
    (training, step, tuner), history = prepare(task, data, way), []
    while training.steps < training.total:
        torch.manual_seed(hash((seed, training.steps)))
        for indices in training.batches():
            step(indices)
        if tuner is not None:
            history.append({row.kind: round(row.last, 4) for row in tuner.report().rows})
    with_masks = task.tiny and (way.kind != "fixed" or way.p in task.rates)
    scores = scoring.score(training.model, data, with_masks)
    rates = [*lbd.integrations.drop_rates(training.model).values()] or [way.p]
    last = mean = sum(rates) / len(rates)
    if tuner is not None:
        rows = tuner.report().rows
        mean = sum(row.mean * row.layers for row in rows) / sum(row.layers for row in rows)
    return scores | {"rate": last, "mean_rate": mean, "_rates": history}


def cost(task: Task, data: Data, ways: dict[str, Way]) -> dict[str, float]:
    """Return the seconds of whole runs that take turns, an epoch at a time."""
    memory.keep_freed_memory()
    torch.manual_seed(0)
    prepared = [(name, prepare(task, data, way)) for name, way in ways.items()]
    seconds, first = dict.fromkeys(ways, 0.0), prepared[0][1].training
    while first.steps < first.total:
        batches = first.batches()
        for i in torch.randperm(len(prepared)).tolist():
            (name, own), start = prepared[i], time.perf_counter()
            for indices in batches:
                own.step(indices)
            seconds[name] += time.perf_counter() - start
    return seconds
