"""Training one task's net in one way, and scoring its mask-averaged prediction."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lbd
from bench.grid.tasks import Data, Examples, Task, nll
from bench.papers import scores, uci_model
from bench.papers.training import Training
from bench.speed import memory

MASKS = 30


class Way(NamedTuple):
    kind: str  # "fixed", "tuned", "ARM" or "Concrete".
    p: float
    per_layer: bool = False  # The tuner's option.


GRID, FIXED, NONE = "Grid", "One fixed rate", "No dropout"
TUNED = {
    "Tuned from 0.1": Way("tuned", 0.1),
    "Tuned from 0.5": Way("tuned", 0.5),
    "Per layer, from 0.1": Way("tuned", 0.1, per_layer=True),
}
RIVALS = "Paper's regulariser", "Concrete", NONE


def ways(task: Task) -> dict[str, Way]:
    start = task.rates[2]
    rivals = Way("ARM", start), Way("Concrete", start), Way("fixed", 0.0)
    fixed = {f"p={p}": Way("fixed", p) for p in task.rates}
    return fixed | TUNED | dict(zip(RIVALS, rivals, strict=True))


def _regulariser(model: nn.Sequential) -> Callable[[], Tensor]:
    """The paper's: the masks' entropy, and a term on the weights that read each one."""
    pairs = pairwise(model)
    weights = {drop: layer for drop, layer in pairs if isinstance(drop, lbd.LearnableDropout)}
    return partial(lbd.kl_divergence, model, weights=weights)


def _stem_and_head(model: nn.Sequential) -> tuple[nn.Module, nn.Module]:
    first = next(i for i, layer in enumerate(model) if isinstance(layer, nn.Dropout))
    return model[:first], model[first:]


def prepare(task: Task, data: Data, way: Way) -> tuple[Training, Callable[[], object]]:
    """Return the training, and what follows each of its steps."""
    kinds: dict[str, Callable[[float], nn.Module]] = {
        "fixed": partial(lbd.LearnableDropout, learn=False),
        "tuned": lbd.LearnableDropout,
        "ARM": partial(lbd.LearnableDropout, prior=0.5),
        "Concrete": partial(lbd.baselines.ConcreteDropout, prior=0.5),
    }
    x, y = data.train
    model = task.net(partial(kinds[way.kind], way.p), x, bool(task.images))
    (stem, head), kl = _stem_and_head(model), _regulariser(model)

    def loss(indices: Tensor, step: int) -> Tensor:
        h, targets = stem(x[indices]), y[indices]
        if way.kind == "ARM":
            return lbd.arm_loss(head, lambda: nll(head(h), targets)) + kl() / len(y)
        mean = nll(head(h), targets).mean()
        return mean + kl() / len(y) if way.kind == "Concrete" else mean

    training = Training(model, loss, len(y), task.schedule)
    if way.kind != "tuned":
        return training, lambda: None
    tuner = lbd.RateTuner(
        model,
        lambda batch: nll(model(batch[0]), batch[1]),
        [data.validation],
        total_steps=training.total,
        per_layer=way.per_layer,
    )
    return training, tuner.step


@torch.no_grad()
def _outputs(model: nn.Sequential, x: Tensor, random: bool) -> Tensor:
    """Return [masks, examples, outputs]."""
    stem, head = _stem_and_head(model)
    if not random:
        return model(x)[None]
    parts = (lbd.mc_predict(head, stem(part), samples=MASKS).samples for part in x.split(500))
    return torch.cat(list(parts), 1)


def _score(model: nn.Sequential, examples: Examples, unit: float, random: bool) -> dict[str, Any]:
    outputs, y = _outputs(model, examples[0], random).double(), examples[1]
    if not y.is_floating_point():
        probs = outputs.softmax(-1).mean(0)
        return scores.classification(probs, y) | {"_probs": probs}
    mean, log_variance = outputs.unbind(-1)
    own = uci_model.score(mean * unit, torch.exp(log_variance / 2) * unit, y * unit)
    own["nll"] = -own.pop("log_likelihood")
    return {name: value.item() for name, value in own.items()}


def run(task: Task, data: Data, way: Way, seed: int) -> dict[str, Any]:
    memory.keep_freed_memory()
    torch.manual_seed(seed)
    training, after_step = prepare(task, data, way)
    history = training.run(after_step=after_step)
    assert isinstance(training.model, nn.Sequential)
    score = partial(_score, training.model, unit=data.unit, random=way.p > 0)
    rates = [statistics.fmean(epoch.values() or [way.p]) for epoch in history.rates]
    result: dict[str, Any] = score(data.test) | {"rate": rates[-1], "_rates": rates}
    if (probs := result.pop("_probs", None)) is not None and seed == 0:
        result["_probs"] = probs.round(decimals=3).tolist()
    if way.kind == "fixed" and way.p:
        result["validation"] = score(data.validation)["nll"]
    return result


def total_seconds(task: Task, data: Data) -> dict[str, float]:
    """Time whole runs that take turns, an epoch at a time."""
    memory.keep_freed_memory()
    torch.manual_seed(0)
    every = ways(task)
    timed = {FIXED: Way("fixed", task.rates[2])} | {
        n: every[n] for n in (next(iter(TUNED)), *RIVALS[:2])
    }
    prepared = [(name, *prepare(task, data, way)) for name, way in timed.items()]
    seconds, first = dict.fromkeys(timed, 0.0), prepared[0][1]
    while first.steps < first.total:
        batches = first.batches()
        for i in torch.randperm(len(prepared)).tolist():
            (name, training, after_step), start = prepared[i], time.perf_counter()
            for indices in batches:
                training.step(indices)
                after_step()
            seconds[name] += time.perf_counter() - start
    return seconds
