"""The kinds of dropout that a model can be built with."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench.models.base import MakeDropout, Spot


class Between(nn.Module):
    """A dropout between stock operators."""

    def __init__(self, activation: str | None, dropout: nn.Module) -> None:
        super().__init__()
        self.activation = None if activation is None else getattr(F, activation)
        self.dropout = dropout

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.dropout(x if self.activation is None else self.activation(x))
        return y if residual is None else y + residual


def stock_layer(spot: Spot) -> nn.Module:
    return nn.Dropout2d(spot.p) if spot.channels else nn.Dropout(spot.p)


def _bernoulli(spot: Spot, **options: Any) -> nn.Module:
    kind = lbd.LearnableDropout2d if spot.channels else lbd.LearnableDropout
    return kind(spot.p, num_features=spot.features, learn=spot.learn, **options)


def where_learned(layer: Callable[[Spot], nn.Module]) -> MakeDropout:
    """Use ``layer`` where a rate is learned, and stock dropout where it is fixed."""
    return lambda spot: Between(spot.activation, (layer if spot.learn else stock_layer)(spot))


def stock(spot: Spot) -> nn.Module:
    return Between(spot.activation, stock_layer(spot))


def none(spot: Spot) -> nn.Module:
    return Between(spot.activation, nn.Identity())


def frozen(spot: Spot) -> nn.Module:
    return Between(spot.activation, _bernoulli(spot._replace(learn=False)))


def learned(spot: Spot) -> nn.Module:
    return Between(spot.activation, _bernoulli(spot))


def fused(spot: Spot) -> nn.Module:
    """As :func:`learned`, with the activation and the residual in the same kernel."""
    return _bernoulli(spot, activation=spot.activation)


def _baseline(kind: type[nn.Module], **options: Any) -> MakeDropout:
    return where_learned(
        lambda s: kind(s.p, num_features=s.features, channels=s.channels, **options)
    )


def concrete_at(temperature: float) -> MakeDropout:
    return _baseline(lbd.baselines.ConcreteDropout, temperature=temperature)


concrete = _baseline(lbd.baselines.ConcreteDropout)
gaussian = _baseline(lbd.baselines.GaussianDropout)
