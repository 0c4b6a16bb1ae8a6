"""Keeping the training loss off the logits."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lbd._common.sharding import is_distributed, is_sharded

# The ids of the logits in an update. A model may have an earlier tuner that is still alive.
_lifted: set[int] = set()
_blocks: "weakref.WeakValueDictionary[int, GradientBlock]" = weakref.WeakValueDictionary()


def is_blocked(logit: Tensor) -> bool:
    """Whether any gradient that the logit gets will be made zero."""
    return id(logit) in _blocks and id(logit) not in _lifted


class GradientBlock:
    """Turns off the logits' ``requires_grad``, unless DDP may be waiting for their gradients.

    Any gradient that they still get is made zero, and whatever an optimiser then does to them,
    such as weight decay, is undone.
    """

    def __init__(self, logits: Sequence[nn.Parameter]) -> None:
        self._logits = logits
        self._before: dict[int, Tensor] = {}
        for i, logit in enumerate(logits):
            expected = logit.requires_grad and is_distributed() and not is_sharded(logit)
            hook = logit.requires_grad_(True).register_hook(partial(_zero, weakref.ref(self), i))
            weakref.finalize(self, hook.remove)
            _blocks[id(logit)] = self
            logit.requires_grad_(expected).grad = None

    def undo(self) -> None:
        while self._before:
            i, value = self._before.popitem()
            self._logits[i].detach().copy_(value)

    @contextmanager
    def lifted(self) -> Iterator[Sequence[Tensor]]:
        flags = [logit.requires_grad for logit in self._logits]
        _lifted.update(map(id, self._logits))
        try:
            for logit in self._logits:
                logit.requires_grad_(True)
            yield self._logits
        finally:
            _lifted.difference_update(map(id, self._logits))
            for logit, flag in zip(self._logits, flags, strict=True):
                logit.requires_grad_(flag)


def _zero(
    reference: "weakref.ref[GradientBlock]", i: int, gradient: Tensor | None
) -> Tensor | None:
    block = reference()
    if block is None or id(block._logits[i]) in _lifted or gradient is None:
        return gradient
    block._before[i] = block._logits[i].detach().clone()
    return torch.zeros_like(gradient)
