"""What the models share: how they ask for dropout, and how a step runs them."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class Spot(NamedTuple):
    """A place for dropout in a model."""

    p: float
    features: int | None = None  # If each has a rate of its own.
    channels: bool = False  # Whole channels of an image are dropped.
    learn: bool = True
    activation: str | None = None  # It comes before the mask.


# The module applies the activation and the mask, and adds the `residual` that it may be given.
MakeDropout = Callable[[Spot], nn.Module]


class Net(nn.Module):
    """A model in two parts, so that a second pass need not repeat the first."""

    def prefix(self, x: Tensor) -> list[Tensor]:
        """Do the work that comes before the first learned mask."""
        raise NotImplementedError

    def rest(self, features: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.prefix(x))

    def losses(self, features: list[Tensor], target: Tensor) -> Tensor:
        """Return the loss of each example, given the prefix's result."""
        return F.cross_entropy(self.rest(features).float(), target, reduction="none")
