"""A LoRA adapter's dropout, which saves no masked copy of its input.

Where it can, it runs the whole LoRA layer as one node. Where peft's own forward runs, as for DoRA,
a quantised layer or one with hooks, the dropout marks its output, and the first product then saves
the dropout's input in its place.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.modules import NARROW, refuse_narrowed
from lbd._layers import habits, passes
from lbd._layers.bernoulli import LearnableDropout
from lbd._layers.rates import keep_logit_of
from lbd_kernels import LoraAdapter, redrawing_linear


class LoraDropout(LearnableDropout):
    """It marks its output with the call that made it."""

    _has_adapted = False

    def _expect_edits(self, hints: list[bool]) -> None:
        """Copy the input only if some module above edits a tensor in place.

        That is rare, since an adapter without dropout also saves its input.
        """
        self._copies_input = any(hints)

    def _saves_input(self) -> bool:
        return torch.is_grad_enabled()

    def _mask(self, *arguments: Any) -> Tensor:  # type: ignore[override]
        return passes.dropout(self, *arguments, mark=True)  # type: ignore[misc]

    def _can_adapt(self) -> bool:
        """Whether it is on, and does no more than mask at one rate."""
        plain = self.num_features is None and self._activation is None and self.dim == -1
        return self.training and 0 < self._p < 1 and plain and not self.inplace

    def _adapt(self, x: Tensor, adapter: LoraAdapter) -> Tensor | None:
        """Return the LoRA layer's output, or None to leave the call to peft."""
        if self._own_logit() is not None and passes.is_extra():
            drop = partial(self._drop, p=self._p, fused=None)
            return None if torch.is_grad_enabled() else adapter.after(drop)
        if not self._has_adapted:
            self._has_adapted = True
            # Until now the layer may have watched peft's cast copy, and not the real input.
            if self._input_is_edited is False:
                self._copies_input, self._input_is_edited = True, None
        if not self._copies_input:
            return self._as_node(adapter, adapter.x)
        return habits.like_stock(
            self, x, self._p, False, lambda x: self._as_node(adapter, x.to(adapter.x.dtype))
        )

    def _as_node(self, adapter: LoraAdapter, x: Tensor) -> Tensor:
        keep_logit = self._own_logit()
        if keep_logit is None:
            return passes.dropout(self, x, keep_logit_of(self._p), None, False, adapter=adapter)
        if keep_logit.dtype in NARROW:
            refuse_narrowed("keep_logit", keep_logit)
        y = passes.dropout(self, x, keep_logit, (), False, self._batch_dim, adapter=adapter)
        if x.shape[-1] > self._width[0]:
            self._set_width(x.shape[-1])
        return y


class LoraLinear(nn.Linear):
    """Given a marked input, it saves the dropout's input, which all of a block's adapters share."""

    _stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        call = passes.take_mark(input)
        if call is None or self.bias is not None or not self.weight.requires_grad:
            return F.linear(input, self.weight, self.bias)
        return redrawing_linear(input, self.weight, call)
