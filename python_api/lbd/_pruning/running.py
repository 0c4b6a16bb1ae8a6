"""Running a model on example inputs, as it would be served and leaving no trace."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lbd._common.modes import eagerly, modes, no_fast_path
from lbd._common.replay import traceless
from lbd._layers.variational import VariationalLayer
from lbd._pruning.flow import Flow, tensors_in
from lbd._pruning.units import Units


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> "Example":
        if isinstance(inputs, Mapping):
            return cls((), inputs)
        return cls(inputs if isinstance(inputs, tuple) else (inputs,), {})

    def _copied(self) -> "Example":
        """A model may overwrite its input."""

        def copy(x: Any) -> Any:
            return x.detach().clone() if isinstance(x, Tensor) else x

        return Example(tuple(map(copy, self.args)), {k: copy(x) for k, x in self.kwargs.items()})

    def run(self, model: nn.Module, threshold: float | None = None) -> list[Tensor]:
        args, kwargs = self._copied()
        with traceless(list(model.modules())), _serving(model, threshold):
            return [*tensors_in(model(*args, **kwargs))]

    def units(self, model: nn.Module) -> Units:
        args, kwargs = self._copied()
        # With no threshold, a variational layer uses its own weight and not a copy.
        with torch.random.fork_rng(devices=[]), _serving(model, math.inf):
            with Flow(model) as flow:
                outputs = model(*args, **kwargs)
            return flow.finish(outputs)


@contextmanager
def _serving(model: nn.Module, threshold: float | None) -> Iterator[None]:
    modules = list(model.modules())
    before = {m: m.threshold for m in modules if isinstance(m, VariationalLayer)}
    try:
        for layer, own in before.items():
            layer.threshold = own if threshold is None else threshold
        flags = dict.fromkeys(modules, False)
        with modes(flags), no_fast_path(modules), eagerly(), torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # Casts made under no_grad would stop gradients.
        for layer, own in before.items():
            layer.threshold = own


def agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Up to rounding, which is judged beside each output's largest value."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return False
    for a, b in zip(found, expected, strict=True):
        if not b.is_floating_point() or not b.numel():
            if not torch.equal(a, b):
                return False
            continue
        share = max(4 * torch.finfo(b.dtype).eps, 1e-4 if b.is_cpu else 5e-3)  # GPUs use TF32.
        largest = b.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(a, b, rtol=0, atol=share * largest, equal_nan=True):
            return False
    return True
