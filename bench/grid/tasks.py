"""Small data sets on which dropout matters, and a net for each."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.papers import cifar10_data, mnist, uci_data
from bench.papers.training import Schedule

Examples = tuple[Tensor, Tensor]
_VALIDATION, _TEST = 1000, 5000  # Images.


class Data(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples
    unit: float = 1.0  # What a standardised target's 1 is worth.


class Gaussian(nn.Module):
    """Gives each mean the one learned log variance of the noise."""

    def __init__(self) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(1))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_variance.expand_as(mean)], 1)


def nll(outputs: Tensor, y: Tensor) -> Tensor:
    """For each example. A regression's lacks the constant."""
    if not y.is_floating_point():
        return F.cross_entropy(outputs, y, reduction="none")
    mean, log_variance = outputs.unbind(1)
    return ((mean - y).square() * torch.exp(-log_variance) + log_variance) / 2


def mlp(drop: Callable[[], nn.Module], x: Tensor, classify: bool) -> nn.Sequential:
    width = 256 if classify else 50
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(x[0].numel(), width), nn.ReLU(), drop()),
        *(nn.Linear(width, width), nn.ReLU(), drop()),
        *([nn.Linear(width, 10)] if classify else [nn.Linear(width, 1), Gaussian()]),
    )


def cnn(drop: Callable[[], nn.Module], x: Tensor, classify: bool) -> nn.Sequential:
    side = (x.shape[-1] - 3) // 4 - 2
    return nn.Sequential(
        *(nn.Conv2d(x.shape[1], 32, 5, stride=2), nn.MaxPool2d(2), nn.ReLU(), drop()),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), drop()),
        *(nn.Linear(64 * side**2, 128), nn.ReLU(), drop()),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Task(NamedTuple):
    source: str  # "MNIST", "CIFAR-10", or a UCI set's folder.
    net: Callable[[Callable[[], nn.Module], Tensor, bool], nn.Sequential]
    schedule: Schedule
    development: bool  # The tuner's defaults were chosen on it.
    images: int = 0  # To train on.

    @property
    def rates(self) -> tuple[float, ...]:
        """The grid."""
        return (0.1, 0.3, 0.5, 0.65, 0.8) if self.images else (0.003, 0.02, 0.06, 0.15, 0.4)


def _images(
    source: str, net: Callable[..., nn.Sequential], count: int, epochs: int, development: bool
) -> Task:
    return Task(source, net, Schedule(epochs, 100, 0.002, 0.01, cosine=True), development, count)


def _uci(folder: str, development: bool) -> Task:
    return Task(folder, mlp, Schedule(100, 32, 0.01, 0.01, cosine=True), development)


TASKS = {
    "MNIST, CNN": _images("MNIST", cnn, 1000, 60, True),
    "CIFAR-10, MLP": _images("CIFAR-10", mlp, 5000, 25, True),
    "UCI Boston": _uci("bostonHousing", True),
    "UCI Energy": _uci("energy", True),
    "MNIST, MLP": _images("MNIST", mlp, 2000, 50, False),
    "CIFAR-10, CNN": _images("CIFAR-10", cnn, 3000, 30, False),
    "UCI Concrete": _uci("concrete", False),
    "UCI Wine": _uci("wine-quality-red", False),
}


@cache
def _whole(source: str, folder: Path) -> mnist.Split:
    if source == "CIFAR-10":
        return cifar10_data.load(folder)
    x, y, test_x, test_y = mnist.load(folder)
    return mnist.Split(x.reshape(-1, 1, 28, 28), y, test_x.reshape(-1, 1, 28, 28), test_y)


def load(task: Task, folder: Path, seed: int) -> Data:
    """Each seed has its own training and validation examples, and in UCI its own split."""
    split = (
        _whole(task.source, folder)
        if task.images
        else uci_data.load(folder, task.source, seed + 1)[seed]
    )
    x, y, test_x, test_y = (
        torch.from_numpy(np.require(array, requirements="W")) for array in split
    )
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    count = min(len(y) // 5, _VALIDATION if task.schedule.most_steps is None else 100)
    validation, train = order[:count], order[count:][: task.images or None]
    tested = torch.randperm(len(test_y), generator=torch.Generator().manual_seed(0))[
        : _TEST if task.schedule.most_steps is None else 100
    ]
    parts = [(x[train], y[train]), (x[validation], y[validation]), (test_x[tested], test_y[tested])]
    if task.images:
        images = [((a / 255 - 0.45) / 0.25, b) for a, b in parts]
        return Data(images[0], images[1], images[2])

    def standard(values: Tensor, trained: Tensor) -> Tensor:
        return ((values - trained.mean(0)) / trained.std(0).clamp(min=1e-9)).float()

    scaled = [(standard(a, x[train]), standard(b, y[train])) for a, b in parts]
    return Data(scaled[0], scaled[1], scaled[2], y[train].std().item())
