"""A LoRA adapter's dropout and first product, which between them save no copy of their input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._layers import passes
from lbd._layers.bernoulli import LearnableDropout
from lbd_kernels import redrawing_linear


class LoraDropout(LearnableDropout):
    """It marks its output with the call that made it."""

    def _expect_edits(self, hints: list[bool]) -> None:
        """Few models need a copy even at first: an adapter without dropout saves its input too."""
        self._copies_input = any(hints)

    def _saves_input(self) -> bool:
        return torch.is_grad_enabled()

    def _mask(self, *arguments: Any) -> Tensor:  # type: ignore[override]
        return passes.dropout(self, *arguments, mark=True)  # type: ignore[misc]


class LoraLinear(nn.Linear):
    """Given a marked input, it saves the dropout's input, which all of a block's adapters share."""

    _stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        call = passes.take_mark(input)
        if call is None or self.bias is not None or not self.weight.requires_grad:
            return F.linear(input, self.weight, self.bias)
        return redrawing_linear(input, self.weight, call)
