"""LeNet-300-100 and Caffe's LeNet-5, on any linear and convolution layers."""

from collections.abc import Callable

import torch
from torch import nn

Layer = Callable[..., nn.Module]


def lenet_300_100(linear: Layer, conv: Layer | None = None) -> nn.Module:
    return nn.Sequential(linear(784, 300), nn.ReLU(), linear(300, 100), nn.ReLU(), linear(100, 10))


def lenet_5(linear: Layer, conv: Layer) -> nn.Module:
    """Both nets take rows of 784 pixels."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(conv(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(conv(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), linear(800, 500), nn.ReLU(), linear(500, 10)),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


NETS: dict[str, Callable[[Layer, Layer], nn.Module]] = {
    "LeNet-300-100": lenet_300_100,
    "LeNet-5": lenet_5,
}
