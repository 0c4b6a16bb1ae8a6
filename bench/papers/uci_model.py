"""One regression run: two hidden layers with dropout, and Gaussian noise of learned variance."""

import math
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
    rate_lr: float = 0.03  # Also that of the log noise variance.
    start: float = 0.1
    test_masks: int = 100


class Regressor(nn.Module):
    def __init__(self, inputs: int, recipe: Recipe, fixed_rate: float | None) -> None:
        super().__init__()
        width = recipe.hidden
        if fixed_rate is None:
            dropout = partial(lbd.LearnableDropout, recipe.start, num_features=width, prior=0.5)
        else:
            dropout = partial(lbd.LearnableDropout, fixed_rate, learn=False)
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, width)
        self.output = nn.Linear(width, 1)
        self.drop1, self.drop2 = dropout(), dropout()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def stem(self, x: Tensor) -> Tensor:
        """The work before the first dropout, which ARM need not repeat."""
        return self.first(x).relu()

    def head(self, h: Tensor) -> Tensor:
        return self.output(self.drop2(self.second(self.drop1(h)).relu())).squeeze(-1)

    def nll(self, h: Tensor, y: Tensor) -> Tensor:
        """Per example, up to a constant."""
        error = self.head(h) - y
        return 0.5 * (error * error * torch.exp(-self.log_variance) + self.log_variance)


def _fit(model: Regressor, x: Tensor, y: Tensor, recipe: Recipe, learn: bool) -> None:
    weights, rates = lbd.param_groups(model, rate_lr=recipe.rate_lr)
    weights["params"] = [p for p in weights["params"] if p is not model.log_variance]
    rates["params"].append(model.log_variance)
    optimizer = torch.optim.Adam([weights, rates], lr=recipe.lr, fused=True)
    steps = recipe.epochs * math.ceil(len(x) / recipe.batch)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    consumers = {model.drop1: model.second, model.drop2: model.output}

    for _ in range(recipe.epochs):
        for rows in torch.randperm(len(x)).split(recipe.batch):
            closure = partial(model.nll, model.stem(x[rows]), y[rows])
            loss = lbd.arm_loss(model, closure) if learn else closure().mean()
            optimizer.zero_grad()
            (loss + lbd.kl_divergence(model, weights=consumers) / len(x)).backward()
            optimizer.step()
            schedule.step()


def score(means: Tensor, deviation: Tensor, y: Tensor) -> dict[str, float]:
    """Score the equal mixture of the Gaussians whose ``means`` are [masks, examples]."""
    mixture = torch.distributions.Normal(means, deviation)
    quantile = mixture.cdf(y).mean(0)
    return {
        "rmse": (means.mean(0) - y).square().mean().sqrt().item(),
        "log_likelihood": mixture.log_prob(y).logsumexp(0).mean().item() - math.log(len(means)),
        "coverage": ((quantile > 0.025) & (quantile < 0.975)).double().mean().item(),
    }


def train_and_score(
    split: Split, recipe: Recipe, fixed_rate: float | None, seed: int
) -> dict[str, float]:
    """Learn the rates if ``fixed_rate`` is None. Scores are in the target's own units."""
    torch.manual_seed(seed)
    centre = split.train_x.mean(0)
    spread = np.where(np.ptp(split.train_x, axis=0) > 0, split.train_x.std(0), 1.0)
    y_centre, y_spread = float(split.train_y.mean()), float(split.train_y.std())
    x, test_x = (torch.tensor((a - centre) / spread).float() for a in (split.train_x, split.test_x))

    model = Regressor(x.shape[1], recipe, fixed_rate)
    y = torch.tensor((split.train_y - y_centre) / y_spread).float()
    _fit(model, x, y, recipe, learn=fixed_rate is None)

    with torch.no_grad():  # Still in training mode, so that each pass draws new masks.
        h = model.stem(test_x)
        means = torch.stack([model.head(h) for _ in range(recipe.test_masks)]).double()
        deviation = torch.exp(model.log_variance.double() / 2) * y_spread
    return {
        **score(means * y_spread + y_centre, deviation, torch.tensor(split.test_y)),
        "rate_1": model.drop1.drop_prob.mean().item(),
        "rate_2": model.drop2.drop_prob.mean().item(),
    }
