"""A trained net's scores: in ``eval()``, after temperature scaling, and averaged over masks."""

import math
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

import lbd
from bench.grid.data import Data
from bench.grid.nets import nll

MASKS = 30


def _cooled(outputs: Tensor, y: Tensor, log_temperature: float) -> Tensor:
    """For a regression, the temperature scales the noise's variance."""
    if y.is_floating_point():
        return outputs + torch.tensor([0, log_temperature])
    return outputs / math.exp(log_temperature)


def _parts(x: Tensor, y: Tensor) -> zip:
    size = max(500 // y[0].numel(), 1)
    return zip(x.split(size), y.split(size), strict=True)


def _averaged(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    samples = lbd.mc_predict(model, x, samples=MASKS).samples
    return math.log(MASKS) - torch.stack([-nll(sample, y) for sample in samples]).logsumexp(0)


@torch.no_grad()
def score(model: nn.Module, data: Data, with_masks: bool) -> dict[str, float]:
    """NLLs are in nats for each example or token, in the target's own units."""
    model.eval()
    regression = data.test[1].is_floating_point()
    constant = math.log(2 * math.pi * data.unit**2) / 2 if regression else 0.0
    y = data.validation[1]
    outputs = torch.cat([model(x) for x, _ in _parts(*data.validation)])

    def validation(log_temperature: float) -> float:
        return nll(_cooled(outputs, y, log_temperature), y).mean().item()

    best = minimize_scalar(validation, bounds=(-3, 6), options={"xatol": 0.01}).x
    columns: dict[str, list[Any]] = {}
    for x, target in _parts(*data.test):
        own = model(x)
        found = {"nll": nll(own, target), "scaled_nll": nll(_cooled(own, target, best), target)}
        if regression:
            found["rmse"] = ((own[:, 0] - target) * data.unit).square()
        else:
            found["accuracy"] = own.argmax(-1) == target
        if with_masks:
            found["averaged_nll"] = _averaged(model, x, target)
        for name, values in found.items():
            columns.setdefault(name, []).append(values.flatten().double())
    means = {name: torch.cat(parts).mean().item() for name, parts in columns.items()}
    means["validation_nll"] = validation(0)
    means["validation_scaled_nll"] = validation(best)
    if with_masks:
        averaged = [_averaged(model, *part) for part in _parts(*data.validation)]
        means["validation_averaged_nll"] = torch.cat(averaged).mean().item()
    if regression:
        means["rmse"] = math.sqrt(means["rmse"])
    return {name: value + constant * name.endswith("nll") for name, value in means.items()}
