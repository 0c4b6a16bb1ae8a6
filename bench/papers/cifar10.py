"""VGG19 on CIFAR-10, with dropout after both hidden dense layers (Boluki et al. 2020)."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import lbd
from bench import report
from bench.models.vgg import Vgg19
from bench.papers import cifar10_data, comparison, scores, vgg_weights
from bench.papers.methods import Method
from bench.papers.mnist import Split
from bench.papers.training import Schedule, Training


@dataclass(frozen=True)
class Recipe(comparison.Recipe):
    image: int = 32
    width: int = 64
    hidden: int = 4096
    batch_norm: bool = False
    mirror: bool = False  # Half of the training images, left to right.
    pretrained: bool = False
    weights: str | None = field(default=None, repr=False)  # The runs depend on its contents alone.


PRESETS = {
    "paper": Recipe(Schedule(300, 100, 1e-5, 1e-5), seeds=1, image=224, pretrained=True),
    "reduced": Recipe(
        Schedule(5, 100, 3e-3, 0.01, cosine=True),
        seeds=2,
        width=16,
        hidden=512,
        batch_norm=True,
        mirror=True,
    ),
    "smoke": Recipe(
        Schedule(1, 20, 3e-3, 0.01, most_steps=3), seeds=1, width=2, hidden=16, batch_norm=True
    ),
}
# ImageNet's, which the pretrained net expects.
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def _inputs(pixels: Tensor, recipe: Recipe, device: torch.device) -> Tensor:
    x = ((pixels / 255 - _MEAN) / _DEVIATION).to(device)
    if recipe.image != x.shape[-1]:
        x = F.interpolate(x, recipe.image, mode="bilinear")
    return x.contiguous(memory_format=torch.channels_last)


def _training_size(data: Split) -> int:
    """The last tenth is for validation."""
    return len(data.train_y) * 9 // 10


def prepare(data: Split, recipe: Recipe, method: Method, device: torch.device) -> Training:
    model = Vgg19(
        method.dropout,
        image=recipe.image,
        width=recipe.width,
        hidden=recipe.hidden,
        batch_norm=recipe.batch_norm,
    )
    if recipe.weights is not None:
        vgg_weights.load(model, Path(recipe.weights))
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pixels, labels = torch.from_numpy(data.train_x), torch.from_numpy(data.train_y)
    size = _training_size(data)

    def loss(indices: Tensor, step: int) -> Tensor:
        x = pixels[indices]
        if recipe.mirror:
            x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)
        return method.loss(model, _inputs(x, recipe, device), labels[indices].to(device), size)

    return Training(model, loss, size, recipe.schedule)


@torch.no_grad()
def _predict(pixels: Tensor, recipe: Recipe, training: Training) -> Tensor:
    model: Any = training.model.eval()
    probs = []
    for batch in pixels.split(recipe.schedule.batch)[: recipe.schedule.most_steps]:
        (features,) = model.prefix(_inputs(batch, recipe, training.device))  # Once for all masks.
        head = model.classifier.others
        probs.append(lbd.mc_predict(head, features, samples=comparison.MASKS).probs.cpu())
    return torch.cat(probs)


def score(data: Split, recipe: Recipe, training: Training) -> dict[str, Any]:
    parts = data.train_x[_training_size(data) :], data.test_x
    held_out, probs = (_predict(torch.from_numpy(x), recipe, training) for x in parts)
    labels = torch.from_numpy(data.test_y)[: len(probs)]
    threshold = torch.special.entr(held_out).sum(1).mean().item()
    entropy = torch.special.entr(probs).sum(1)
    return {
        **scores.classification(probs, labels),
        **comparison.pavpu(probs.argmax(1), labels, entropy, threshold),
        "_reliability": [part.tolist() for part in scores.reliability(probs, labels)[:2]],
    }


def draw(results: comparison.Results) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    pavpu, reliability, rates = figure.subplots(1, 3)
    comparison.draw_pavpu(pavpu, results)
    for own in results.values():
        reliability.plot(*own[0]["_reliability"], ".-")
    reliability.plot([0, 1], [0, 1], ":", color="0.5")
    reliability.set(xlabel="Confidence", ylabel="Accuracy", title="Reliability, seed 0")
    comparison.draw_rates(rates, results)
    return figure


_COLUMNS = {
    "accuracy": ("Accuracy", ".2%"),
    "nll": ("NLL", ".3f"),
    "ece": ("ECE", ".2%"),
    "pavpu": ("PAvPU", ".2%"),
}


def run(arguments: Namespace) -> None:
    if arguments.data is None:
        raise report.BenchError(f"cifar10 needs --data. {cifar10_data.SOURCE}")
    recipe, digest = PRESETS[arguments.preset], b""
    if recipe.pretrained:
        digest = vgg_weights.digest(arguments.weights)
        recipe = replace(recipe, weights=str(arguments.weights))
    elif arguments.weights is not None:
        raise report.BenchError("Only the paper preset's net is pretrained. Leave out --weights.")
    data = cifar10_data.load(arguments.data)
    introduction = (
        f"# VGG19 on CIFAR-10\n\nThere are {_training_size(data):,} training images and "
        f"{len(data.test_y):,} test images. MC's fixed rate is 0.5, where the others start."
    )
    experiment = comparison.Experiment("cifar10", prepare, score, _COLUMNS, draw)
    arrays = [*data, np.frombuffer(digest, np.uint8)]
    comparison.compare(experiment, arguments, recipe, data, arrays, introduction)
