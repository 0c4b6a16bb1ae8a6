"""The dropout between the layers of ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN``."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._layers import passes
from lbd._layers.calls import AtCall


class RecurrentDropout(AtCall, nn.Dropout):  # type: ignore[misc]
    """It runs torch's function for one layer at a time, and masks what passes between them."""

    def _knows(self, function: Any) -> bool:
        return True  # This layer is installed only in torch's own recurrent classes.

    def _stand_in(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        packed = type(args[4]) is bool  # A packed input has its batch sizes after it.
        x, *sizes = args[: 1 + packed]
        hidden, weights, biased, depth, passed, training, *options = args[1 + packed :]
        if (p := self._rate(owner, passed, training)) is None:
            return function(*args)
        if not p or (self.keep_logit is None and not x.is_cpu and not self._shared):
            on = training or p > 0  # cuDNN runs all of the layers at once.
            return function(x, *sizes, hidden, weights, biased, depth, p, on, *options)

        states, count, finals = (
            [hidden] if torch.is_tensor(hidden) else hidden,
            len(weights) // depth,
            [],
        )
        for i, own in enumerate(zip(*(state.chunk(depth) for state in states), strict=True)):
            if i:
                x = self._between(x, p, packed)
            given = own if len(own) > 1 else own[0], weights[i * count : (i + 1) * count]
            x, *final = function(x, *sizes, *given, biased, 1, 0.0, True, *options)
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))

    def _between(self, x: Tensor, p: float, packed: bool) -> Tensor:
        self._set_width(x.shape[-1])
        return self._drop(x, p, None)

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
