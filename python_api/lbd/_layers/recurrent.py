"""The dropout between the layers of ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN``."""

from typing import Any

import torch
from torch import Tensor

from lbd._layers import passes
from lbd._layers.inner import InnerDropout


class RecurrentDropout(InnerDropout):
    """It runs torch's function for one layer at a time, and masks what passes between them."""

    def forward(self, function: Any, /, *args: Any) -> Any:  # type: ignore[override]
        packed = type(args[4]) is bool  # A packed input has its batch sizes after it.
        x, *sizes = args[: 1 + packed]
        hidden, weights, biased, depth, _, training, *options = args[1 + packed :]
        on = self._is_on()
        if not on or (self.keep_logit is None and not x.is_cpu and not self._shared):
            p = self._p if on else 0.0  # cuDNN runs all of the layers at once.
            return function(x, *sizes, hidden, weights, biased, depth, p, training or on, *options)

        states, count, finals = (
            [hidden] if torch.is_tensor(hidden) else hidden,
            len(weights) // depth,
            [],
        )
        for i, own in enumerate(zip(*(state.chunk(depth) for state in states), strict=True)):
            if i:
                x = self._between(x, packed)
            given = own if len(own) > 1 else own[0], weights[i * count : (i + 1) * count]
            x, *final = function(x, *sizes, *given, biased, 1, 0.0, True, *options)
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))

    def _between(self, x: Tensor, packed: bool) -> Tensor:
        self._set_width(x.shape[-1])
        if self._shared:
            if packed or self._batch_dim is None:
                raise ValueError("A packed sequence cannot share its masks. Leave out share_masks.")
            return x * self._drop(torch.ones_like(x.narrow(self._batch_dim, 0, 1)), self._p, None)
        return self._drop(x, self._p, None)

    def _mask(
        self,
        x: Tensor,
        keep_logit: Any,
        logit_shape: tuple[int, ...] | None,
        channels: bool,
        batch_dim: int | None = 0,
        fused: Any = None,
    ) -> Tensor:
        # No dimension of a packed sequence holds the examples.
        return passes.dropout(
            self, x, keep_logit, logit_shape, False, batch_dim if x.dim() > 2 else None
        )
