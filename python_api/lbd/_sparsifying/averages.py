"""Finding the moving averages of a model's weights, which must lose what the model loses.

An average only shrinks a weight that has been cut, and never reaches zero.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lbd._layers.variational import VariationalLayer, copies

_FEWEST, _MOST = 8, 64  # Weights to judge a copy by.


def counterparts(model: nn.Module, other: nn.Module, layers: Sequence[Any]) -> dict[Any, Any]:
    """Return each layer's twin in another model, or nothing. Either model may have a wrapper."""
    names: dict[nn.Module, list[str]] = {m: name.split(".") for name, m in model.named_modules()}
    for start in range(min(len(names[layer]) for layer in layers) + 1):
        for root in other.modules():
            try:
                twins: Any = {m: root.get_submodule(".".join(names[m][start:])) for m in layers}
                if all(
                    type(m) is type(t) and m.weight.shape == t.weight.shape
                    for m, t in twins.items()
                ):
                    return twins
            except AttributeError:
                continue
    return {}


class Averages:
    """Watches the deep copies of a model. A teacher or a snapshot is left alone."""

    def __init__(self, model: nn.Module, layers: Sequence[VariationalLayer]) -> None:
        self._model, self._layers = model, layers
        self._samples: Any = weakref.WeakKeyDictionary()
        self.found: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def _nonzero_at_cuts(self, other: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for layer, twin in counterparts(self._model, other, self._layers).items():
            weight = twin.weight
            if twin is not layer and not weight.is_meta and weight.grad is None:
                cut = (layer.weight == 0).to(weight.device) & (weight != 0)
                if len(places := cut.flatten().nonzero()[:_MOST, 0]) >= _FEWEST:
                    yield weight, places, weight.flatten()[places].double()

    def look(self) -> None:
        """A copy is an average if its cut weights all shrink by one factor between looks."""
        for other in {*copies.get(self._layers[0], ())} - {*self.found}:
            if (sample := self._samples.get(other)) is not None:
                weight, places, before = sample
                factors = weight.flatten()[places] / before.to(weight.device)
                least, most = factors.min().item(), factors.max().item()
                spread = (1 - most) / 100 + 4 * torch.finfo(weight.dtype).eps
                if 0 < least <= most < min(least + spread, 1):
                    self.found.add(other)
            self._samples[other] = next(self._nonzero_at_cuts(other), None)
