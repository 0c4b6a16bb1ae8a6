"""Each estimator of the rates' gradient beside the exact one, as in the paper's toy example."""

import math
from argparse import Namespace
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lbd
from bench import report
from bench.models import dropouts
from bench.models.base import MakeDropout
from bench.papers import runs, toy_figures
from bench.papers.methods import TEMPERATURE
from bench.papers.toy_model import EXAMPLES, Toy, data
from bench.papers.training import Schedule, Training

# The layer, and arm_loss's estimator if it needs one.
ESTIMATORS: dict[str, tuple[MakeDropout, str | None]] = {
    "ARM": (dropouts.learned, "arm"),
    "DisARM": (dropouts.learned, "disarm"),
    "Flip": (dropouts.learned, "flip"),
    "One pass": (dropouts.learned, None),
    **{f"Concrete {t}": (dropouts.concrete_at(t), None) for t in (TEMPERATURE, 0.1)},
}


@dataclass(frozen=True)
class Recipe:
    points: int  # Keep probabilities on each axis.
    samples: int
    steps: int


PRESETS = {
    "paper": Recipe(17, 200, 400),
    "reduced": Recipe(9, 200, 400),
    "smoke": Recipe(2, 5, 5),
}


def _loss(model: Toy, estimator: str | None, x: Tensor, y: Tensor) -> Tensor:
    closure = partial(model.losses, model.prefix(x), y)
    return lbd.arm_loss(model, closure, estimator=estimator) if estimator else closure().mean()


def errors(name: str, keep_probs: tuple[float, float], samples: int) -> Tensor:
    """Return estimates minus the exact gradient, shaped (samples, 2)."""
    (dropout, estimator), (x, y) = ESTIMATORS[name], data()
    model = Toy(dropout, keep_probs)
    losses = (_loss(model, estimator, x, y) for _ in range(samples))
    draws = torch.stack([torch.autograd.grad(loss, model.keep_logit)[0] for loss in losses])
    return draws - model.exact_gradient(x, y)


def _trace(name: str, steps: int) -> dict[str, list[list[float]]]:
    """Train the weights and the rates, with no regulariser, and note each step's gradients."""
    (dropout, estimator), (x, y) = ESTIMATORS[name], data()
    model = Toy(dropout, (0.3, 0.6))
    trace: dict[str, list[list[float]]] = {"exact": [], "estimate": []}

    def loss(indices: Tensor, step: int) -> Tensor:
        trace["exact"].append(model.exact_gradient(x, y).tolist())
        return _loss(model, estimator, x, y)

    def note() -> None:
        assert model.keep_logit.grad is not None
        trace["estimate"].append(model.keep_logit.grad.tolist())

    Training(model, loss, EXAMPLES, Schedule(steps, EXAMPLES, 0.002, 0.01)).run(after_step=note)
    return trace


def _study(name: str, recipe: Recipe) -> dict[str, Any]:
    """The maps are shaped (first keep probability, second, logit)."""
    torch.manual_seed(list(ESTIMATORS).index(name))
    axis = np.linspace(0.1, 0.9, recipe.points).tolist()
    cells = [errors(name, point, recipe.samples) for point in product(axis, axis)]
    error = torch.stack(cells).unflatten(0, (recipe.points, -1))
    maps = {"bias": error.mean(2), "deviation": error.std(2), "mse": error.square().mean(2)}
    return {k: v.tolist() for k, v in maps.items()} | _trace(name, recipe.steps)


def _summary(result: dict[str, Any], samples: int) -> dict[str, float]:
    bias, deviation, mse = (np.array(result[key]) for key in ("bias", "deviation", "mse"))
    z = bias / deviation * math.sqrt(samples)
    summary = {
        "bias": abs(bias).mean(),
        "z": np.sqrt(np.square(z).mean()),
        "beyond": (abs(z) > 2).mean(),
        "deviation": deviation.mean(),
        "mse": mse.mean(),
    }
    return {key: float(value) for key, value in summary.items()}


_COLUMNS = {
    "bias": ("Size of the bias", ".4f"),
    "z": ("Bias in standard errors, RMS", ".2f"),
    "beyond": ("Beyond two of them", ".1%"),
    "deviation": ("Standard deviation", ".3f"),
    "mse": ("MSE", ".3f"),
}


def run(arguments: Namespace) -> None:
    recipe, names = PRESETS[arguments.preset], report.select(ESTIMATORS, arguments.only)
    machine = report.environment(torch.device("cpu"))
    jobs = [runs.Job(name.replace(" ", "-"), _study, (name, recipe), recipe, []) for name in names]
    done = runs.complete(jobs, arguments.out / "toy-runs", arguments.jobs)
    results = dict(zip(names, done, strict=True))
    summaries = {name: _summary(result, recipe.samples) for name, result in results.items()}
    rows = [
        [name, *(format(summary[key], form) for key, (_, form) in _COLUMNS.items())]
        for name, summary in summaries.items()
    ]
    text = (
        f"# Toy gradients\n\nMeans over both logits at {recipe.points} x {recipe.points} keep "
        f"probabilities, from {recipe.samples} samples at each. Without a bias, the RMS is near 1 "
        "and about 5% lie beyond two standard errors. Concrete's number is its temperature.\n\n"
    ) + report.table(["Estimator", *(heading for heading, _ in _COLUMNS.values())], rows)
    document = {"preset": arguments.preset, "recipe": asdict(recipe), "scores": summaries}
    report.write(arguments.out, "toy", machine, text, document, toy_figures.draw(results))
