"""Stochastic depth (Huang et al. 2016)."""

import functools
from typing import Any

import torch
from torch import Tensor

from lbd._layers.bernoulli import BernoulliDropout
from lbd_kernels import Fused, torch_drops_examples, torch_private


class LearnableDropPath(BernoulliDropout, torch_private.AnyDropout):
    """Drops a residual branch for whole examples, which lie along dimension 0.

    It takes the arguments of :class:`LearnableDropout` that make sense for one rate. A call can add
    the ``residual`` in the same kernel.

    Example:
        >>> x = torch.ones(1000, 3, 2)
        >>> LearnableDropPath(0.5)(x, residual=x).flatten(1).unique(dim=0)
        tensor([[1., 1., 1., 1., 1., 1.],
                [3., 3., 3., 3., 3., 3.]], grad_fn=<UniqueDimBackward0>)
    """

    _channel_masks = True
    _stock: tuple[type, dict[str, Any]] | None = None  # The class and attributes that it replaced.

    def __init__(
        self,
        p: float = 0.1,
        *,
        batch_dim: int | None = 0,
        learn: bool = True,
        prior: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(p, batch_dim=batch_dim, learn=learn, prior=prior, device=device)

    @property
    def drop_prob(self) -> Tensor:
        """The current drop rate, shape ``(1,)``. Assigning it sets ``p``, as timm's users do."""
        return super().drop_prob

    @drop_prob.setter
    def drop_prob(self, p: Any) -> None:
        self.p = p

    def _feature_dim(self, sizes: torch.Size) -> int:
        return 1 - len(sizes)

    def _fuse(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Fused:
        if bias is not None:
            raise TypeError("LearnableDropPath takes no bias. Add it beforehand.")
        return super()._fuse(x, None, residual)

    def _by_torch(self, x: Tensor, p: float) -> Tensor | None:
        """As other libraries have it. Channel masks would add two views to the graph."""
        if p == 1 or self._parameters.get("keep_logit", self) is not None:
            return None
        return x * x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - p).div_(1 - p)

    def _drop(self, x: Tensor, p: float, fused: Fused | None) -> Tensor:
        if not x.dim():
            raise ValueError("LearnableDropPath needs a batch, but got a scalar. Add a dimension.")
        lost = fused is None and self._own_logit() is None and torch_drops_examples(x)
        if lost and (y := self._by_torch(x, p)) is not None:
            return y
        if fused is not None and fused.residual is not None:
            fused = Fused(None, None, 0, fused.residual.unsqueeze(1))
        return super()._drop(x.unsqueeze(1), p, fused).squeeze(1)


@functools.cache
def in_place_of(stock: Any) -> type[LearnableDropPath]:
    """Return the layer's class for another library's drop path, of which it stays an instance."""

    def reduce(layer: LearnableDropPath, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), layer.__getstate__()

    names = {"__module__": __name__, "__reduce_ex__": reduce}
    return type(LearnableDropPath.__name__, (LearnableDropPath, stock), names)


def _blank(stock: type) -> LearnableDropPath:
    return object.__new__(in_place_of(stock))
