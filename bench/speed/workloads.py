"""The models whose steps are measured, each with a random batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.models.base import MakeDropout, Net
from bench.models.densenet import FcDenseNet
from bench.models.encoder import Encoder
from bench.models.mlp import Mlp
from bench.models.sivae import Sivae
from bench.models.vgg import Vgg19

_ITEMS = 3706  # As in MovieLens 1M, where a user has rated about one in 22.


class Workload(NamedTuple):
    build: Callable[[MakeDropout], Net]
    draw: Callable[[int], tuple[Tensor, Tensor]]  # Inputs and targets, for a batch of this size.
    batch: int
    every: int = 8  # For flip. The estimators benchmark shows it to be no noisier than ARM.


def _labelled(shape: tuple[int, ...], classes: int, batch: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, *shape), torch.randint(classes, (batch,))


def _scenes(batch: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, 96, 128), torch.randint(12, (batch, 96, 128))


def _interactions(batch: int) -> tuple[Tensor, Tensor]:
    x = (torch.rand(batch, _ITEMS) < 1 / 22).float()
    return x, x


def sentences(length: int, batch: int) -> tuple[Tensor, Tensor]:
    return torch.randint(1000, (batch, length)), torch.randint(2, (batch,))


def mlp(*widths: int, batch: int) -> Workload:
    return Workload(partial(Mlp, widths=widths), partial(_labelled, widths[:1], widths[-1]), batch)


MLP = "MLP 784-640-640-10, batch 256"
SMALL_MLP = "small MLP 13-50-50-10, batch 32"
WORKLOADS = {
    MLP: mlp(784, 640, 640, 10, batch=256),
    SMALL_MLP: mlp(13, 50, 50, 10, batch=32),
    "VGG19, 32 x 32, batch 32": Workload(Vgg19, partial(_labelled, (3, 32, 32), 10), 32),
    "FC-DenseNet-103, 96 x 128, batch 1": Workload(FcDenseNet, _scenes, 1, every=4),
    f"SIVAE, {_ITEMS:,} items, batch 100": Workload(
        partial(Sivae, items=_ITEMS), _interactions, 100
    ),
    "encoder, 4 layers of 256, 16 x 64 tokens": Workload(Encoder, partial(sentences, 64), 16),
}
