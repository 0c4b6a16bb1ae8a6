"""What each unit gives: how much examples' losses would change without it, to first order."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from lbd._common.modules import PassingHook
from lbd._common.uncompiled import uncompiled
from lbd._pruning.units import Units
from lbd._tuning.ranks import mean_over_ranks

# A batch is scored in at most this many parts, so in a larger one examples share a part.
_PARTS = 32


class _Watch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        ctx.note = note
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.note(ctx.saved_tensors[0].detach() * gradient.detach())
        return gradient, None


class _Reader(PassingHook):
    def __init__(self, note: Callable[[Tensor], None]) -> None:
        self._note = note

    @uncompiled
    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if args and args[0].requires_grad and torch.is_grad_enabled():
            return _Watch.apply(args[0], self._note), *args[1:]
        return None


class Saliency:
    """The mean square, over examples, of the gradient of a gate on each unit (Theis et al. 2018).

    At its optimum a unit's ``1 / alpha`` is in proportion to this, but takes far longer to get
    there than a fine-tuning run lasts.
    """

    def __init__(self, units: Units, candidates: Tensor, device: torch.device) -> None:
        """``candidates`` are the units that are scored, in that order."""
        places = torch.full((units.count,), len(candidates), device="cpu")
        places[candidates] = torch.arange(len(candidates), device="cpu")
        self.mean = torch.zeros(len(candidates), device=device)
        self._gates = torch.zeros(_PARTS, len(candidates) + 1, device=device)
        self._hooks = ExitStack()
        for product in units.products.values():
            own = None if product.columns is None else places[product.columns.labels]
            if own is not None and (own < len(candidates)).any():
                note = partial(self._note, own.to(device), product.layer.weight.dim() - 2)
                self._hooks.enter_context(product.layer.register_forward_pre_hook(_Reader(note)))

    def _note(self, places: Tensor, spatial: int, products: Tensor) -> None:
        if products.dim() == spatial + 1:
            products = products[None]
        channel = products.dim() - 1 - spatial
        others = [d for d in range(1, products.dim()) if d != channel]
        sums = products.sum(others, dtype=torch.float32) if others else products.float()
        parts = torch.arange(len(sums), device=places.device) * _PARTS // len(sums)
        by_part = sums.new_zeros(_PARTS, len(places), device=places.device)
        self._gates.index_add_(1, places, by_part.index_add_(0, parts, sums.to(places.device)))

    def end_step(self, kept: float) -> None:
        """Each step counts alike, whatever its loss was scaled by. One that overflowed does not."""
        gates = self._gates[:, :-1] / self._gates[:, :-1].abs().max()
        squares = gates.square().sum(0)
        self.mean.mul_(kept).add_((squares / squares.sum()).nan_to_num(0, 0, 0))
        self._gates.zero_()

    def agreed(self) -> Tensor:
        self.mean = mean_over_ranks(self.mean)
        return self.mean.cpu()

    def close(self) -> None:
        self._hooks.close()
