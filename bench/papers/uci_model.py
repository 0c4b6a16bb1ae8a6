"""Regression with two hidden layers of dropout, and Gaussian noise of learned variance.

A net this small spends its time in Python, so all the splits of a set train side by side: tensors
lead with a dimension of splits. The nets share no parameter, mask, batch or loss, and Adam treats
each number alone, so each trains as it would by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import lbd
from bench.papers.uci_data import Split


@dataclass(frozen=True)
class Recipe:
    """The paper gives the width and the epochs. The rest is one choice for every set and method."""

    hidden: int = 50
    epochs: int = 65
    batch: int = 32
    lr: float = 0.01
    long_run: int = 20_000  # Past this many steps, lr falls with their square root.
    rate_lr: float = 0.03  # Also that of the log noise variance.
    start: float = 0.1
    test_masks: int = 100


class Linears(nn.Module):
    """An ``nn.Linear`` for each split, initialised as that is."""

    def __init__(self, splits: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(splits, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(splits, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


# The layer that learns the rates, or a fixed rate.
Dropout = type[lbd.LearnableDropout] | float


class Regressors(nn.Module):
    def __init__(self, splits: int, inputs: int, recipe: Recipe, dropout: Dropout) -> None:
        super().__init__()
        width = recipe.hidden
        self.first, self.second = Linears(splits, inputs, width), Linears(splits, width, width)
        self.output = Linears(splits, width, 1)
        self.drop1, self.drop2 = (
            dropout(recipe.start, num_features=splits * width, prior=0.5)
            if isinstance(dropout, type)
            else lbd.LearnableDropout(dropout, learn=False)
            for _ in range(2)
        )
        self.log_variance = nn.Parameter(torch.zeros(splits, 1))

    @staticmethod
    def _drop(layer: lbd.LearnableDropout, h: Tensor) -> Tensor:
        if layer.keep_logit is None:
            return layer(h)
        if type(layer) is not lbd.LearnableDropout:
            return layer(h.transpose(0, 1).flatten(1)).unflatten(1, (len(h), -1)).transpose(0, 1)
        # Splits and batch merge into dimension 0, so that ARM credits a mask with its own loss.
        logits = layer.keep_logit.view(len(h), 1, -1).expand_as(h)
        return lbd.functional.dropout(h.flatten(0, 1), logits.flatten(0, 1)).view_as(h)

    def stem(self, x: Tensor) -> Tensor:
        """The work before the first dropout, which ARM need not repeat."""
        return self.first(x).relu()

    def head(self, h: Tensor) -> Tensor:
        h = self.second(self._drop(self.drop1, h)).relu()
        return self.output(self._drop(self.drop2, h)).squeeze(-1)

    def nll(self, h: Tensor, y: Tensor) -> Tensor:
        """For each example of each split, up to a constant."""
        error = self.head(h) - y
        return 0.5 * (error * error * torch.exp(-self.log_variance) + self.log_variance).flatten()

    def kl(self) -> Tensor:
        """The paper's regulariser. With a fixed rate, only its weight term is left."""
        pairs = (self.drop1, self.second), (self.drop2, self.output)
        weights = {drop: linears.weight.flatten(0, 1).T for drop, linears in pairs}
        return lbd.kl_divergence(self, weights=weights)


def _fit(model: Regressors, x: Tensor, y: Tensor, recipe: Recipe, arm: bool) -> None:
    splits, size = y.shape
    weights, rates = lbd.param_groups(model, rate_lr=recipe.rate_lr)
    weights["params"] = [p for p in weights["params"] if p is not model.log_variance]
    rates["params"].append(model.log_variance)
    steps = recipe.epochs * math.ceil(size / recipe.batch)
    lr = recipe.lr * min(1, recipe.long_run / steps) ** 0.5
    optimizer = torch.optim.Adam([weights, rates], lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for _ in range(recipe.epochs):
        order = torch.arange(splits)[:, None], torch.rand(splits, size).argsort()
        batches = x[order].split(recipe.batch, dim=1), y[order].split(recipe.batch, dim=1)
        for inputs, targets in zip(*batches, strict=True):
            closure = partial(model.nll, model.stem(inputs), targets)
            mean = lbd.arm_loss(model, closure) if arm else closure().mean()
            optimizer.zero_grad()
            (splits * mean + model.kl() / size).backward()  # The sum of the splits' objectives.
            optimizer.step()
            schedule.step()


def score(means: Tensor, deviation: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Score the equal mixture of the Gaussians whose ``means`` are [masks, ..., examples]."""
    mixture = torch.distributions.Normal(means, deviation)
    quantile = mixture.cdf(y).mean(0)
    return {
        "rmse": (means.mean(0) - y).square().mean(-1).sqrt(),
        "log_likelihood": mixture.log_prob(y).logsumexp(0).mean(-1) - math.log(len(means)),
        "coverage": ((quantile > 0.025) & (quantile < 0.975)).double().mean(-1),
    }


def _centre_and_spread(train: Tensor) -> tuple[Tensor, Tensor]:
    constant = train.amax(1, keepdim=True) == train.amin(1, keepdim=True)
    return train.mean(1, keepdim=True), torch.where(constant, 1.0, train.std(1, keepdim=True))


def train_and_score(
    splits: Sequence[Split], recipe: Recipe, dropout: Dropout
) -> dict[str, list[float]]:
    """Scores are by split, in the target's own units."""
    torch.manual_seed(0)
    x, y, test_x, test_y = (torch.tensor(np.stack(part)) for part in zip(*splits, strict=True))
    (x_centre, x_spread), (y_centre, y_spread) = _centre_and_spread(x), _centre_and_spread(y)
    x, test_x = (((part - x_centre) / x_spread).float() for part in (x, test_x))

    model = Regressors(len(splits), x.shape[-1], recipe, dropout)
    _fit(model, x, ((y - y_centre) / y_spread).float(), recipe, arm=dropout is lbd.LearnableDropout)

    with torch.no_grad():  # Still in training mode, so that each pass draws new masks.
        h = model.stem(test_x)
        means = torch.stack([model.head(h) for _ in range(recipe.test_masks)])
        deviation = torch.exp(model.log_variance / 2) * y_spread
    scores = score(means * y_spread + y_centre, deviation, test_y)
    if isinstance(dropout, type):
        for i, drop in enumerate((model.drop1, model.drop2), 1):
            scores[f"rate_{i}"] = drop.drop_prob.view(len(splits), -1).mean(1)
    return {name: [float(f"{v:.6g}") for v in values.tolist()] for name, values in scores.items()}
