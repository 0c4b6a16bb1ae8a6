"""VGG19 (Simonyan and Zisserman 2015), with learned dropout after both hidden dense layers."""

from torch import Tensor, nn

from bench.models.base import MakeDropout, Net
from bench.models.mlp import Mlp

# Each stage's number of convolutions, and its width as a multiple of the first's.
_STAGES = ((2, 1), (2, 2), (4, 4), (4, 8), (4, 8))


class Vgg19(Net):
    def __init__(
        self,
        dropout: MakeDropout,
        *,
        image: int = 32,
        width: int = 64,
        hidden: int = 4096,
        classes: int = 10,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.convolutions, channels = nn.Sequential(), 3
        for depth, multiple in _STAGES:
            for _ in range(depth):
                convolution = nn.Conv2d(channels, multiple * width, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
                channels = multiple * width
                norm = [nn.BatchNorm2d(channels)] * batch_norm
                self.convolutions.extend([convolution, *norm, nn.ReLU(inplace=True)])
            self.convolutions.append(nn.MaxPool2d(2))
        self.classifier = Mlp(dropout, (channels * (image // 32) ** 2, hidden, hidden, classes))

    def prefix(self, x: Tensor) -> list[Tensor]:
        return self.classifier.prefix(self.convolutions(x).flatten(1))

    def rest(self, features: list[Tensor]) -> Tensor:
        return self.classifier.rest(features)
