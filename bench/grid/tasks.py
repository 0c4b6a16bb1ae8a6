"""The tasks: data, a net, a schedule, and the five rates of the grid."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import nn

from bench import pretrained, texts
from bench.grid import data, nets
from bench.grid.data import Data, Sizes
from bench.papers.training import Schedule

_Net = Callable[[float, Data, bool], nn.Module]


class Task(NamedTuple):
    source: Callable[[Path, Sizes, int, bool], Data]
    sizes: Sizes
    net: _Net
    schedule: Schedule
    rates: tuple[float, ...]
    default: float = 0.1  # The rate that the model's library gives it.
    development: bool = True  # The tuner's rule was developed on it.
    tiny: bool = False  # It is cheap enough to score with masks too, beside other ways to learn.
    smoke: bool = False

    @property
    def is_regression(self) -> bool:
        return getattr(self.source, "func", None) is data.uci

    def for_smoke(self) -> "Task":
        sizes, schedule = Sizes(self.sizes.train, 20, 20), replace(self.schedule, most_steps=24)
        return self._replace(sizes=sizes, schedule=replace(schedule, batch=4), smoke=True)

    def load(self, folder: Path, seed: int) -> Data:
        return self.source(folder, self.sizes, seed, self.smoke)


def _schedule(epochs: int, batch: int, lr: float) -> Schedule:
    return Schedule(epochs, batch, lr, 0.01, cosine=True)


def _images(source: str, net: _Net, count: int, epochs: int) -> Task:
    own = partial(data.images, source), Sizes(count, 1000, 5000), net
    return Task(*own, _schedule(epochs, 100, 0.002), (0.1, 0.3, 0.5, 0.65, 0.8), 0.5, tiny=True)


def _uci(folder: str) -> Task:
    own = partial(data.uci, folder), Sizes(None, 1000, 5000), nets.mlp
    return Task(*own, _schedule(100, 32, 0.01), (0.003, 0.02, 0.06, 0.15, 0.4), 0.5, tiny=True)


_LOW, _WIDE = (0.0, 0.1, 0.2, 0.3, 0.5), (0.0, 0.1, 0.3, 0.5, 0.8)
TASKS = {
    "ResNet-18, CIFAR-10": Task(
        partial(data.images, "CIFAR-10"),
        Sizes(640, 500, 2000),
        nets.resnet,
        _schedule(8, 32, 0.002),
        _LOW,
        default=0.0,
        development=False,
    ),
    "MiniLM, MPQA": Task(
        partial(data.questions, pretrained.MINILM, read=texts.mpqa, length=8),
        Sizes(400, 400, 1000),
        partial(nets.encoder, classes=2),
        _schedule(6, 16, 1e-4),
        _LOW,
        development=False,
    ),
    "CNN, mislabelled MNIST": Task(
        partial(data.mislabelled, "MNIST"),
        Sizes(2000, 1000, 5000),
        nets.cnn,
        _schedule(30, 100, 0.002),
        (0.1, 0.3, 0.5, 0.65, 0.8),
        default=0.5,
        development=False,
    ),
    "GRU, Shakespeare": Task(
        partial(data.passages, None),
        Sizes(1280, 200, 600),
        nets.Gru,
        _schedule(15, 32, 0.01),
        _LOW,
        default=0.0,
        development=False,
    ),
    "LoRA on DistilGPT2, Shakespeare": Task(
        partial(data.passages, pretrained.DISTILGPT2),
        Sizes(64, 32, 96),
        nets.lora,
        _schedule(5, 4, 0.001),
        _WIDE,
        default=0.0,
    ),
    "ViT, CIFAR-10": Task(
        partial(data.images, "CIFAR-10"),
        Sizes(2000, 1000, 5000),
        nets.vit,
        _schedule(25, 50, 0.002),
        _LOW,
        default=0.0,
    ),
    "LSTM, TREC": Task(
        partial(data.questions, None),
        Sizes(2000, 500, 500),
        nets.Lstm,
        _schedule(20, 50, 0.005),
        _WIDE,
        default=0.0,
    ),
    "MiniLM, TREC": Task(
        partial(data.questions, pretrained.MINILM),
        Sizes(320, 300, 500),
        nets.encoder,
        _schedule(8, 16, 2e-4),
        _LOW,
    ),
    "GPT, Shakespeare": Task(
        partial(data.passages, None), Sizes(640, 200, 600), nets.gpt, _schedule(30, 32, 0.003), _LOW
    ),
    "MLP, all of MNIST": Task(
        partial(data.images, "MNIST"),
        Sizes(None, 1000, 10000),
        nets.mlp,
        _schedule(2, 100, 0.002),
        _LOW,
        default=0.5,
    ),
    "MNIST, CNN": _images("MNIST", nets.cnn, 1000, 60),
    "MNIST, MLP": _images("MNIST", nets.mlp, 2000, 50),
    "CIFAR-10, CNN": _images("CIFAR-10", nets.cnn, 3000, 30),
    "CIFAR-10, MLP": _images("CIFAR-10", nets.mlp, 5000, 25),
    "UCI Boston": _uci("bostonHousing"),
    "UCI Energy": _uci("energy"),
    "UCI Concrete": _uci("concrete"),
    "UCI Wine": _uci("wine-quality-red"),
}
