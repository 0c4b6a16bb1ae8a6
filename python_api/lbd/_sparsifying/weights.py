"""Cutting single weights, by their ``log_alpha``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lbd._layers.variational import VariationalLayer

QUIET = -20.0  # The log of a cut weight's variance.


class SingleWeights:
    """A cut weight is a zero, and so the model's own state says which they are."""

    def __init__(self, layers: Sequence[VariationalLayer]) -> None:
        self.layers, self.total = layers, sum(layer.weight.numel() for layer in layers)
        self.masks: list[Tensor] = []

    def recall(self) -> None:
        self.masks = [(layer.weight != 0).to(layer.weight.dtype) for layer in self.layers]

    def hold(self) -> None:
        """Undo what the optimiser has done to cut weights."""
        for layer, mask in zip(self.layers, self.masks, strict=False):
            layer.weight.mul_(mask)

    def cut_to(self, share: float) -> None:
        """Keep this share of all the layers' weights: those with the lowest ``log_alpha``."""
        device = self.layers[0].weight.device
        noise = [layer.log_alpha.masked_fill(layer.weight == 0, math.inf) for layer in self.layers]
        flat = torch.cat([own.flatten().to(device, torch.float32) for own in noise])
        stays = torch.zeros_like(flat, dtype=torch.bool)
        stays[flat.topk(max(round(share * self.total), 1), largest=False, sorted=False)[1]] = True
        stays &= flat < math.inf
        self.masks = []
        for layer, own in zip(self.layers, stays.split([x.numel() for x in noise]), strict=True):
            own = own.view(layer.weight.shape).to(layer.weight.device)
            layer.log_sigma2.masked_fill_(~own, QUIET)
            self.masks.append(torch.empty_like(layer.weight).copy_(own))
        self.hold()
