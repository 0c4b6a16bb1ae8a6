"""The three functions to which ``sites.py`` reduces all of a model's noise.

Called plainly, each draws a sample. A torch function mode sees each as one call, and so can record
it, or put something else in its place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lbd._layers.rates import keep_logit_of
from lbd_kernels import prepare_dropout, stock_dropout, torch_drops

_F = TypeVar("_F", bound=Callable[..., Tensor])


def _seen_by_modes(function: _F) -> _F:
    @functools.wraps(function)
    def call(*args: Any) -> Tensor:
        if has_torch_function(args[:1]):
            return handle_torch_function(call, args[:1], *args)
        return function(*args)

    return cast(_F, call)


class Factors(NamedTuple):
    """The distribution of the independent numbers that a dropout multiplies by."""

    p: float
    keep_logit: Tensor | None = None  # If there is one, it gives the rates in place of p.
    logit_shape: tuple[int, ...] = ()  # In which it broadcasts to the factors.
    smooth: Any = None  # A layer of lbd.baselines. Without one the masks are binary.

    def logit(self, device: torch.device) -> Tensor:
        if self.keep_logit is None:
            return torch.full((), keep_logit_of(self.p), dtype=torch.float32, device=device)
        return self.keep_logit.detach().to(device).reshape(self.logit_shape)

    def times(self, x: Tensor) -> Tensor:
        """Return ``x``, with a new factor for each element."""
        if self.p == 1:
            return x * 0
        if self.smooth is not None:
            blank = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
            return x * self.smooth._noise(blank, self.logit(x.device)).to(x.dtype)
        if self.keep_logit is not None:
            return prepare_dropout(x, self.keep_logit, self.logit_shape).masked()
        if torch_drops(x, False, None):
            return stock_dropout(x, self.p, False, None)
        return prepare_dropout(x, keep_logit_of(self.p), None).masked()


@_seen_by_modes
def scale(x: Tensor, shape: Sequence[int], factors: Factors) -> Tensor:
    """Multiply by factors of a shape that has the rank of ``x``, and broadcasts to it."""
    return factors.times(x) if x.shape == shape else x * factors.times(x.new_ones(shape))


@_seen_by_modes
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, options: Any, layer: Any
) -> Tensor:
    """Attention with dropout, by a frozen ``AttentionDropout``.

    ``options`` holds torch's ``is_causal`` and a dict of its remaining keywords.
    """
    return layer._attend(query, key, value, mask, p, options[0], **options[1])


@_seen_by_modes
def sample_layer(x: Tensor, layer: Any) -> Tensor:
    """The output of a variational layer that is in training mode."""
    return layer.forward(x)


NOISE = frozenset({scale, attend, sample_layer})
