"""FC-DenseNet-103 (Jégou et al. 2017), with learned channel masks in its bottleneck."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.base import MakeDropout, Net, Spot

_P = 0.2
_FIXED = Spot(_P, channels=True, learn=False)


def _layer(inputs: int, outputs: int, kernel: int, dropout: nn.Module) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution, dropout)


class _Block(nn.ModuleList):
    def __init__(self, inputs: int, growth: int, dropouts: Sequence[nn.Module]) -> None:
        super().__init__(_layer(inputs + i * growth, growth, 3, d) for i, d in enumerate(dropouts))

    def forward(self, x: Tensor) -> Tensor:
        """Return the input's channels, and then each layer's."""
        for layer in self:
            x = torch.cat([x, layer(x)], 1)
        return x


class FcDenseNet(Net):
    """The defaults give the 103 layers. The label ``classes`` is void."""

    def __init__(
        self,
        dropout: MakeDropout,
        *,
        first: int = 48,
        growth: int = 16,
        depths: Sequence[int] = (4, 5, 7, 10, 12),
        bottleneck: int = 15,
        classes: int = 11,
    ) -> None:
        super().__init__()

        def block(inputs: int, depth: int, spot: Spot = _FIXED) -> _Block:
            return _Block(inputs, growth, [dropout(spot) for _ in range(depth)])

        self.first, widths = nn.Conv2d(3, first, 3, padding=1), [first]
        self.down, self.shrink = nn.ModuleList(), nn.ModuleList()
        for depth in depths:
            self.down.append(block(widths[-1], depth))
            widths.append(widths[-1] + depth * growth)
            self.shrink.append(_layer(widths[-1], widths[-1], 1, dropout(_FIXED)))
        self.bottleneck = block(widths[-1], bottleneck, Spot(_P, growth, channels=True))

        self.grow, self.up, new = nn.ModuleList(), nn.ModuleList(), bottleneck * growth
        for depth, skipped in zip(depths[::-1], widths[:0:-1], strict=True):
            self.grow.append(nn.ConvTranspose2d(new, new, 3, stride=2))
            self.up.append(block(new + skipped, depth))
            width, new = new + skipped + depth * growth, depth * growth
        self.last = nn.Conv2d(width, classes, 1)

    def prefix(self, x: Tensor) -> list[Tensor]:
        x, skips = self.first(x), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x))
            x = F.max_pool2d(shrink(skips[-1]), 2)
        return [x, *skips[::-1]]

    def rest(self, features: list[Tensor]) -> Tensor:
        x = self.bottleneck(features[0])
        for grow, block, skip in zip(self.grow, self.up, features[1:], strict=True):
            assert isinstance(grow, nn.ConvTranspose2d)
            x = grow(x[:, -grow.in_channels :])  # Only the last block's new channels go up.
            x = block(torch.cat([x[..., : skip.shape[2], : skip.shape[3]], skip], 1))
        return self.last(x)

    def losses(self, features: list[Tensor], target: Tensor) -> Tensor:
        logits, void = self.rest(features).float(), self.last.out_channels
        pixels = F.cross_entropy(logits, target, ignore_index=void, reduction="none")
        return pixels.sum((1, 2)) / (target != void).sum((1, 2)).clamp(min=1)
