"""Drawing gradients of a model's rates on one batch, and summarising them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lbd
from bench.models.base import Net


@dataclass
class Draws:
    """Gradients, one in each row, split into what every step has and what a second pass adds."""

    base: Tensor
    extra: Tensor

    @property
    def mean(self) -> Tensor:
        return (self.base + self.extra).mean(0)

    def _squares(self, every: int) -> Tensor:
        # One step in n has base + n * extra and the rest have base, so the mean square is that of
        # base + extra, plus n - 1 times that of extra.
        count, deviations = len(self.base), self.base + self.extra - self.mean
        spread = deviations.square().sum(1) * count / (count - 1)
        return spread + (every - 1) * self.extra.square().sum(1)

    def variance(self, every: int = 1) -> float:
        """Return the variance of a step's gradient, summed over the rates."""
        return self._squares(every).mean().item()

    def relative_error(self, every: int = 1) -> float:
        """Return the standard error of that variance, as a share of it."""
        squares = self._squares(every)
        return (squares.std() / squares.mean()).item() / math.sqrt(len(squares))

    def longest_period(self, variance: float) -> int:
        """Return the largest ``every`` at which this is no noisier, or 0 if there is none."""
        slope = self.variance(2) - self.variance()
        return max(math.floor(1 + (variance - self.variance()) / slope), 0)


class Sampler:
    """Holds a model's weights, and the work before its first mask, fixed."""

    def __init__(
        self, model: Net, x: Tensor, y: Tensor, dtype: torch.dtype = torch.float32
    ) -> None:
        weights, self.rates = (group["params"] for group in lbd.param_groups(model))
        for weight in weights:
            weight.requires_grad_(False)
        self.model, self.y = model, y
        self.precision = torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32)
        with self.precision:
            self.features = model.prefix(x)

    def losses(self) -> Tensor:
        return self.model.losses(self.features, self.y)

    def _gradients(self, loss: Callable[[], Tensor], seeds: range) -> Tensor:
        rows = []
        for seed in seeds:
            torch.manual_seed(seed)
            with self.precision:
                value = loss()
            rows.append(torch.cat(torch.autograd.grad(value, self.rates)))
        return torch.stack(rows).cpu().double()

    def one_pass(self, seeds: range) -> Draws:
        gradients = self._gradients(lambda: self.losses().mean(), seeds)
        return Draws(gradients, torch.zeros_like(gradients))

    def unbiased(
        self, estimator: str, seeds: range, *, split: bool = True, scalar: bool = False
    ) -> Draws:
        """Without ``split``, half the work is saved, and the result serves only ``every=1``."""
        closure = (lambda: self.losses().mean()) if scalar else self.losses

        def gradients(**setting: Any) -> Tensor:
            return self._gradients(
                lambda: lbd.arm_loss(self.model, closure, estimator=estimator, **setting), seeds
            )

        whole = gradients()
        base = gradients(every=2, step=1) if split else whole
        return Draws(base, whole - base)
