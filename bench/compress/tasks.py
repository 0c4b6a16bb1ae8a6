"""The models, their data, and the layers that may shrink."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import lenets, pretrained
from bench.grid import data, nets
from bench.grid.data import Data, Sizes
from bench.papers.training import Schedule

_SIDE = 64


class Task(NamedTuple):
    source: Callable[[Path, Sizes, int, bool], Data]
    sizes: Sizes
    net: Callable[[Data, bool], nn.Module]
    schedule: Schedule
    keeps: tuple[float, ...]
    target: float  # The size that gets every seed. The others get one.
    groups: bool = True
    include: str | None = None  # The layers that are converted, if not all.
    dense_lr: float | None = None  # If it is not the schedule's.
    smoke: bool = False

    def for_smoke(self) -> "Task":
        schedule = replace(self.schedule, most_steps=6, batch=4)
        return self._replace(sizes=Sizes(None, 8, 8), schedule=schedule, smoke=True)

    def load(self, folder: Path, seed: int) -> Data:
        return self.source(folder, self.sizes, seed, self.smoke)


class Enlarged(nn.Module):
    """At 32 pixels, the last stage would see a single one."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, (_SIDE, _SIDE), mode="bilinear")
        return x.contiguous(memory_format=torch.channels_last)


def _resnet(data: Data, smoke: bool) -> nn.Module:
    model = pretrained.resnet(smoke)
    return nn.Sequential(Enlarged(), model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _lenet(name: str, data: Data, smoke: bool) -> nn.Module:
    return lenets.NETS[name](nn.Linear, nn.Conv2d)


def _digits(folder: Path, sizes: Sizes, seed: int, smoke: bool) -> Data:
    """Rows of pixels from 0 to 1, less their means."""
    parts = data.images("MNIST", folder, sizes, seed, smoke)
    mean = parts.train[0].mean(0)
    a, b, c = (((x - mean).flatten(1) / 4, y) for x, y in parts[:3])
    return Data(a, b, c)


def _digit_task(name: str, epochs: int, keep: float) -> Task:
    own = _digits, Sizes(None, 0, 10000), partial(_lenet, name)
    schedule = Schedule(epochs, 200, 0.004, 0.02, cosine=True)
    return Task(*own, schedule, (keep,), keep, groups=False, dense_lr=0.001)


TASKS = {
    "ResNet-18, CIFAR-10": Task(
        partial(data.images, "CIFAR-10"),
        Sizes(None, 0, 10000),
        _resnet,
        Schedule(1, 32, 0.003, 0.02, cosine=True),
        (0.5, 0.25, 0.1),
        0.25,
    ),
    "MiniLM, TREC": Task(
        partial(data.questions, pretrained.MINILM),
        Sizes(None, 0, 500),
        partial(nets.encoder, 0.1),
        Schedule(3, 32, 2e-4, 0.02, cosine=True),
        (0.3, 0.1, 0.03),
        0.1,
        include="**.intermediate.dense",
    ),
    "LeNet-300-100, MNIST": _digit_task("LeNet-300-100", 100, 1 / 100),
    "LeNet-5, MNIST": _digit_task("LeNet-5", 50, 1 / 280),
}
