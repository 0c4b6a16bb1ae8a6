"""Training one recommender with one setting, on one fold."""

import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lbd
from bench.models.sivae import MultVae, Sivae
from bench.papers import ranking
from bench.papers.methods import MC, METHODS
from bench.papers.ratings import Fold
from bench.papers.training import Schedule, Training

POPULARITY, EASE, MULT_VAE = "Popularity", "EASE", "Mult-VAE"
SIVAES = {f"SIVAE, {name}": method for name, method in METHODS.items()}
_VALIDATION_MASKS, _TEST_MASKS, _BETA = 10, 50, 0.25


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    folds: int
    held_out: int  # The most users for validation, and for each test.
    ramp: int  # The steps over which beta rises.
    rates: tuple[float, ...]  # To try: the fixed rate, or the one that learning starts from.
    penalties: tuple[float, ...] = (10, 30, 100, 300, 1000)  # EASE's, to try.
    hidden: int = 600
    latent: int = 200

    def settings(self, name: str) -> tuple[float, ...]:
        return {POPULARITY: (0,), EASE: self.penalties}.get(name, self.rates)


def prepare(fold: Fold, recipe: Recipe, name: str, p: float, device: torch.device) -> Training:
    users, items = fold.train.shape
    kind, method = (MultVae, METHODS[MC]) if name == MULT_VAE else (Sivae, SIVAES[name])
    model = kind(method.dropout, items, hidden=recipe.hidden, latent=recipe.latent, p=p).to(device)

    def loss(indices: Tensor, step: int) -> Tensor:
        model.beta = _BETA * min(step / recipe.ramp, 1)
        x = ranking.dense(fold.train[indices.numpy()]).to(device)
        return method.loss(model, x, x)

    return Training(model, loss, users, recipe.schedule)


@torch.no_grad()
def _recommend(training: Training, masks: int, given: Tensor) -> Tensor:
    model, x = training.model, given.to(training.device)
    if isinstance(model, MultVae):
        return model.eval()(x)
    return lbd.mc_predict(model, x, samples=masks, keep_samples=False).probs


def run(
    fold: Fold, recipe: Recipe, name: str, setting: float, device: torch.device, checkpoint: Path
) -> dict[str, Any]:
    torch.manual_seed(0)
    score = partial(ranking.score, most_batches=recipe.schedule.most_steps)

    def validate(recommend: ranking.Recommender) -> float:
        return statistics.fmean(score(recommend, fold.validation)["ndcg_100"])

    if name in (POPULARITY, EASE):
        train = fold.train
        recommend = ranking.ease(train, setting) if name == EASE else ranking.popularity(train)
        return {"validation": [validate(recommend)], "test": score(recommend, fold.test)}
    training = prepare(fold, recipe, name, setting, device)
    quick, full = (partial(_recommend, training, n) for n in (_VALIDATION_MASKS, _TEST_MASKS))
    history = training.run(checkpoint, validate=partial(validate, quick))
    return {
        "validation": history.validation,
        "test": score(full, fold.test),
        "rates": [rate for epoch in history.rates for rate in epoch.values()],
    }
