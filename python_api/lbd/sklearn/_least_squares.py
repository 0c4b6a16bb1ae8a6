"""Linear regression, whose evidence lower bound has a closed form and needs no sampling.

For ``n`` rows of standardised features ``Z`` and target ``y``, and a noise variance ``s``,
minus the bound is

    n log(s) / 2 + (|y - Z w|^2 + n sum(alpha w^2)) / (2 s) + sum(KL(alpha)).

The solver minimises it over each block in turn: over ``w`` it is a ridge regression with a penalty
of ``alpha`` on each weight.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, cg

from lbd.sklearn._features import Array, Features
from lbd.sklearn._posterior import Posterior
from lbd_kernels import reference

_WIDEST_GRAM = 1500  # Beyond this many features, conjugate gradients replace Cholesky.
# A feature is removed at once at this log_alpha, where its weight has shrunk a millionfold.
_GONE = 14.0
_LEAST_NOISE = 1e-12  # Of the target's variance. An exact fit would have no optimum.
_FREE = -20.0  # The log_alpha of a weight that starts with no penalty.
_SIMILAR = 0.8  # The correlation from which two features may hide their difference.
_MOST_PAIR_WORK = 1e11  # Multiplications, in the search for a pair of features.


class _Ridge:
    """Solves ``(Z^T Z / n + diag(alpha)) w = Z^T y / n`` over a shrinking set of features."""

    def __init__(self, features: Features, target: Array, counts: Array) -> None:
        self._features, self._shares = features, counts / counts.sum()
        self._counts = counts
        self._gram: Array | None = None
        self.correlation = features.transpose_times(self._shares * target)

    def keep(self, index: Array) -> None:
        self.correlation = self.correlation[index]
        if self._gram is None:
            self._features = self._features.columns(index)
        else:
            self._gram = self._gram[np.ix_(index, index)]

    def solve(self, alpha: Array, start: Array) -> Array:
        z, shares, width = self._features, self._shares, len(alpha)
        if width <= _WIDEST_GRAM:
            if self._gram is None:
                self._gram = z.gram(self._counts) / self._counts.sum()
            # Rounding can leave the Gram matrix of dependent features short of definite.
            system = self._gram + np.diag(np.maximum(alpha, 1e-13 * width))
            return linalg.cho_solve(linalg.cho_factor(system), self.correlation)
        shape = width, width
        system = LinearOperator(shape, lambda w: z.transpose_times(shares * z.times(w)) + alpha * w)
        diagonal = LinearOperator(shape, lambda w: w / (1 + alpha))
        # Stopping early still lowers the objective, and the next iteration goes on from there.
        return cg(system, self.correlation, start, rtol=1e-12, maxiter=30, M=diagonal)[0]


def _kl_slope(log_alpha: Array) -> Array:
    """Return minus the KL's derivative by ``log_alpha``."""
    log_sigma2 = torch.from_numpy(log_alpha)
    return -reference.kl_backward(torch.ones_like(log_sigma2), log_sigma2)[1].numpy()


class _Fit(NamedTuple):
    loss: float  # Minus the bound.
    posterior: Posterior
    noise: float


def fit(
    features: Features, target: Array, counts: Array, threshold: float, max_iter: int, tol: float
) -> tuple[Posterior, float]:
    """Return the posterior and the noise's variance, for a standardised target.

    Each row stands for ``counts`` of its kind. A heavy ridge loses, for good, a signal that lies in
    the difference of similar features, and with few rows a light one fits the noise. So with few
    rows it starts in several ways, and the bound chooses.
    """
    rows, width = float(counts.sum()), features.shape[1]

    def starting(free: Array | slice) -> _Fit:
        log_alphas = np.zeros(width)
        log_alphas[free] = _FREE
        return _descend(features, target, counts, log_alphas, threshold, max_iter, tol)

    def better(old: _Fit, new: _Fit) -> _Fit:
        """Prefer the new fit only by more than some pair of features would gain on pure noise."""
        return new if new.loss < old.loss - math.log(width**2) - 1 else old

    if rows > 2 * width:
        return starting(slice(None))[1:]
    best = starting(slice(0))
    if rows > width + 1:
        best = better(best, starting(slice(None)))
    free: list[int] = []
    while best.posterior.converged and width**2 * len(target) <= _MOST_PAIR_WORK:
        kept = best.posterior.log_alpha[:, 0] <= threshold
        residual = target - features.times(best.posterior.weight[:, 0] * kept)
        pairs = [i for own in (residual, target) for i in _best_pair(features, own, counts)]
        if {*pairs} <= {*free}:
            break
        free += pairs
        if (other := better(best, starting(np.array(free)))) is best:
            break
        best = other
    return best[1:]


def _best_pair(features: Features, residual: Array, counts: Array) -> list[int]:
    """Return the two similar features whose difference explains most, if there are any."""
    shares, width = counts / counts.sum(), features.shape[1]
    own, most, best = features.transpose_times(shares * residual), 0.0, []
    for block in np.array_split(np.arange(width), math.ceil(width / 256)):
        columns = features.columns(block).times(np.eye(len(block)))
        r = features.transpose_times(shares[:, None] * columns)
        gain = np.square(own[:, None] - np.sign(r) * own[block]) / np.maximum(1 - abs(r), 1e-12)
        gain[(abs(r) < _SIMILAR) | (abs(r) > 1 - 1e-12)] = 0
        i, j = np.unravel_index(gain.argmax(), gain.shape)
        if gain[i, j] > most:
            most, best = gain[i, j], [int(i), int(block[j])]
    return best


def _descend(
    features: Features,
    target: Array,
    counts: Array,
    log_alphas: Array,
    threshold: float,
    max_iter: int,
    tol: float,
) -> _Fit:
    """When the weights settle, those above the threshold leave and the rest are refitted."""
    rows, width = float(counts.sum()), features.shape[1]
    ridge, live, weights = _Ridge(features, target, counts), np.arange(width), np.zeros(width)
    power = noise = max(float(counts * target @ target) / rows, _LEAST_NOISE)
    iteration, converged = 0, False
    while iteration < max_iter and not converged:
        iteration += 1
        log_alpha = log_alphas[live]
        weight = ridge.solve(np.exp(log_alpha), weights[live])
        noise = max(power - float(ridge.correlation @ weight), _LEAST_NOISE)
        log_score = np.log(rows * np.square(weight) / noise + 1e-300)
        for _ in range(2):  # Towards alpha * score = 2 * slope. Half steps are stable.
            log_alpha = (log_alpha + np.log(2 * _kl_slope(log_alpha)) - log_score) / 2
            log_alpha = np.minimum(log_alpha, 2 * _GONE)

        settled = np.abs(weight - weights[live]).max() <= tol * math.sqrt(noise / rows)
        weights[live], log_alphas[live] = weight, log_alpha
        stays = log_alpha <= (min(threshold, _GONE) if settled else _GONE)
        converged = not stays.any() or bool(settled and stays.all())
        if not stays.all():
            live = live[stays]
            ridge.keep(np.flatnonzero(stays))

    posterior = Posterior(weights[:, None], log_alphas[:, None], np.zeros(1), iteration, converged)
    log_sigma2 = torch.from_numpy(log_alphas[live])
    kl = reference.kl_forward(torch.ones_like(log_sigma2), log_sigma2).sum().item()
    return _Fit(rows * math.log(noise) / 2 + kl, posterior, noise)
