"""What the layers share that stand for a dropout inside a larger function."""

from typing import Any

import torch
from torch import nn

from lbd._layers.bernoulli import BernoulliDropout


class InnerDropout(BernoulliDropout, nn.Dropout):
    """Dropout that happens inside a torch function, such as attention.

    ``convert`` turns a model's ``function(*args)`` into ``layer(function, *args)``. The layer's own
    rate and training flag then apply, and those among the arguments are ignored.
    """

    _channel_masks = False
    _shared = False  # For mc_predict: all examples get one mask.

    def _feature_dim(self, sizes: torch.Size) -> int:
        return -1

    def _is_on(self) -> bool:
        return self.training and self._p > 0

    def forward(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError
