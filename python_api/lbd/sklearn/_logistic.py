"""Logistic regression by the paper's scheme: local reparameterisation and Adam.

The gradients are written out, on the layers' kernels. Autograd would take several times as long
over a model this small, and could not keep centred features sparse.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from lbd.sklearn._features import Array, Features
from lbd.sklearn._posterior import Posterior
from lbd_kernels import KL, KL_CONSTANTS, SAMPLE, KlForm, SampleForm, host_kernel

_BATCH = 512
_PATIENCE = 3  # Rounds without progress, after which the rate falls to a quarter.
_STAGES = 5
_HOST = torch.device("cpu"), torch.float32


class Objective:
    """Minus the evidence lower bound, in nats. Two classes share one logit."""

    def __init__(self, features: Features, classes: int) -> None:
        self.rows, width = features.shape
        outputs = 1 if classes == 2 else classes
        # Each holds the weights' means, then their log variances, then a row of biases.
        self.parameters, self.gradient = np.zeros((2, 2 * width + 1, outputs), np.float32)
        self.weight, self.log_sigma2, self.bias = np.split(self.parameters, [width, 2 * width])
        self._gradients = np.split(self.gradient, [width, 2 * width])
        self._kl = torch.zeros((), dtype=torch.float32, device="cpu")
        self._kl_inputs = [torch.from_numpy(self.weight)], [torch.from_numpy(self.log_sigma2)]
        self._kl_gradients = [[torch.from_numpy(part)] for part in self._gradients[:2]]
        self._kl_kernel = host_kernel(KL, KlForm((self.weight.size,), *_HOST), True)

    def evaluate(self, x: Features, x2: Features, labels: Array, counts: Array, key: int) -> float:
        """Return an estimate from one batch and its squares, and leave that of ``gradient``."""
        sigma2 = np.exp(self.log_sigma2)
        # Outputs go first, since NumPy is slow to reduce along a short last axis.
        mean = _tensor((x.times(self.weight) + self.bias).T)
        variance = _tensor(x2.times(sigma2).T)
        form, sample = SampleForm(mean.numel(), *_HOST, torch.float32), torch.empty_like(mean)
        host_kernel(SAMPLE, form, False)(key, mean, variance, sample)
        loss, by_mean = cross_entropy(sample.numpy(), labels, counts)
        share = self.rows / len(labels)
        by_mean *= share
        host_kernel(SAMPLE, form, True)(key, _tensor(by_mean), variance, sample)

        self._kl_kernel(*self._kl_inputs, KL_CONSTANTS["2016"], self._kl, *self._kl_gradients)
        by_weight, by_log_sigma2, by_bias = self._gradients
        by_weight += x.transpose_times(by_mean.T)
        by_log_sigma2 += x2.transpose_times(sample.numpy().T) * sigma2
        by_bias[:] = by_mean.sum(1)
        return share * loss + self._kl.item()


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))


def cross_entropy(logits: Array, labels: Array, counts: Array) -> tuple[float, Array]:
    """Return the summed loss of ``(outputs, rows)`` logits, and its gradient."""
    binary = len(logits) == 1
    if binary:
        logits = np.concatenate([np.zeros_like(logits), logits])
    logits = logits - logits.max(0)
    gradient = np.exp(np.maximum(logits, -60))  # Subnormal numbers are slow.
    total = gradient.sum(0)
    right = labels, np.arange(len(labels))
    gradient /= total
    gradient[right] -= 1
    gradient *= counts
    loss = float((counts * (np.log(total) - logits[right])).sum())
    return loss, gradient[1:] if binary else gradient


def _batches(
    features: Features, labels: Array, counts: Array, rng: np.random.Generator
) -> Iterator[tuple[Features, Features, Array, Array]]:
    rows = len(labels)
    if rows <= _BATCH:
        whole = features, features.squared(), labels, counts
        while True:
            yield whole
    while True:
        for index in np.array_split(rng.permutation(rows), math.ceil(rows / _BATCH)):
            x = features.rows(index)
            yield x, x.squared(), labels[index], counts[index]


def _steps_in_a_round(rows: int) -> int:
    """Progress is judged over rounds of whole epochs, whose mean does not depend on the batches."""
    epoch = math.ceil(rows / _BATCH)
    return min(epoch * max(4, math.ceil(100 / epoch)), 1000)


def fit(
    features: Features,
    labels: Array,
    counts: Array,
    classes: int,
    rng: np.random.Generator,
    max_iter: int,
    tol: float,
) -> Posterior:
    """Step until the bound has stopped rising at each of five falling learning rates."""
    objective = Objective(features, classes)
    rows, width = features.shape
    # Start with little noise on a logit, however many features add to it.
    objective.log_sigma2[:] = -2 - math.log(width)
    first, second = np.zeros((2, *objective.parameters.shape), np.float32)  # Adam's moments.

    steps_in_a_round = _steps_in_a_round(rows)
    # A rare feature has a gradient once in an epoch. Adam must remember it for longer than that,
    # and step gently, or it clips those gradients and lets the feature's weights run away.
    first_rate, decay = 0.5 / math.sqrt(steps_in_a_round), 1 - 0.5 / steps_in_a_round
    total, best, waited, stage = 0.0, math.inf, 0, 0
    batches = _batches(features, labels, counts.astype(np.float32), rng)
    for step, batch in zip(range(1, max_iter + 1), batches, strict=False):
        total += objective.evaluate(*batch, int(rng.integers(2**63)))
        first += 0.1 * (objective.gradient - first)
        second += (1 - decay) * (np.square(objective.gradient) - second)
        rate = first_rate / 4**stage * math.sqrt(1 - decay**step) / (1 - 0.9**step)
        change = rate * first / (np.sqrt(second) + 1e-6)
        # A weight moves in units of its own size. With steps of one size for all, an irrelevant
        # weight would jitter by more than the threshold allows.
        change[:width] *= np.sqrt(np.square(objective.weight) + np.exp(objective.log_sigma2))
        objective.parameters -= change
        if step % steps_in_a_round == 0:
            loss, total = total / steps_in_a_round, 0.0
            best, waited = (loss, 0) if loss < best * (1 - tol) else (best, waited + 1)
            if waited == _PATIENCE:
                waited, stage = 0, stage + 1
                if stage == _STAGES:
                    break
    parts = objective.weight, objective.log_sigma2, objective.bias[0]
    weight, log_sigma2, bias = (part.astype(np.float64) for part in parts)
    log_alpha = log_sigma2 - 2 * np.log(np.maximum(np.abs(weight), np.finfo(np.float32).tiny))
    return Posterior(weight, log_alpha, bias, step, stage == _STAGES)
