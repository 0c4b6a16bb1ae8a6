"""The three sparse linear classifiers of Table 1 in Molchanov et al. 2016."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.special import log_softmax
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold

from bench.papers.mnist import Split
from lbd.sklearn import VDARDClassifier

Array = NDArray[Any]


def digits(seed: int, noisy: bool) -> Split:
    """1,200 random rows train. The noisy form has 64 more columns, of N(0, 5^2)."""
    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    train, test = np.split(rng.permutation(len(x)), [1200])
    if noisy:
        x = np.hstack([x, rng.normal(0, 5, x.shape)])
    return Split(x[train], y[train], x[test], y[test])


def _score(weights: Array, bias: Array, x: Array, y: Array) -> dict[str, float]:
    accuracy = np.mean((x @ weights.T + bias).argmax(1) == y)
    return {"accuracy": float(accuracy), "sparsity": float(np.mean(weights == 0))}


def _centred(data: Split) -> tuple[Array, Array]:
    """Pixels share a unit, so they share a scale. Their own would inflate the rare ones."""
    mean = data.train_x.mean(0)
    scale = np.sqrt(data.train_x.var(0).mean())
    return (data.train_x - mean) / scale, (data.test_x - mean) / scale


def vd_ard(data: Split, seed: int) -> dict[str, Any]:
    """With its defaults, on raw pixels."""
    start = time.perf_counter()
    model = VDARDClassifier(random_state=seed).fit(data.train_x, data.train_y)
    seconds = time.perf_counter() - start
    scores = _score(model.coef_, model.intercept_, data.test_x, data.test_y)
    return scores | {"seconds": seconds, "log_alpha": model.log_alpha_.round(2).tolist()}


def l1_path(x: Array, y: Array, penalties: Array) -> list[tuple[Array, Array]]:
    """Minimise the mean cross-entropy plus each penalty times the L1 norm, in turn.

    scikit-learn's only solver for this, SAGA, would take hours over MNIST's path. Here a weight
    is the difference of two parts that are not negative, and L-BFGS-B finds exact zeros.
    """
    classes, (rows, width) = y.max() + 1, x.shape
    size, right = classes * width, (y, np.arange(rows))
    unit = 1 / np.maximum(x.std(0), 0.1)  # For the solver's sake. The problem stays the same.
    z = (x * unit).astype(np.float32)

    def unpack(p: Array) -> tuple[Array, Array]:
        return (p[:size] - p[size : 2 * size]).reshape(classes, width), p[2 * size :]

    def objective(p: Array, costs: Array) -> tuple[float, Array]:
        weights, bias = unpack(p)
        log_p = log_softmax(weights.astype(np.float32) @ z.T + bias[:, None], axis=0)
        residual = np.exp(np.maximum(log_p, -60))
        residual[right] -= 1
        slope = (residual.astype(np.float32) @ z).ravel()
        gradient = np.concatenate([slope, -slope, residual.sum(1)]) + rows * costs
        return -log_p[right].sum() + rows * costs @ p, gradient

    p, path = np.zeros(2 * size + classes), []
    bounds = Bounds(np.concatenate([np.zeros(2 * size), np.full(classes, -np.inf)]), np.inf)
    for penalty in penalties:
        costs = np.concatenate([np.tile(penalty * unit, 2 * classes), np.zeros(classes)])
        options = {"ftol": 1e-7, "maxiter": 5000}
        p = minimize(objective, p, costs, "L-BFGS-B", True, bounds=bounds, options=options).x
        weights, bias = unpack(p)
        path.append((weights * unit, bias))
    return path


def l1(data: Split, inverse_penalties: tuple[float, ...], folds: int) -> dict[str, Any]:
    """The test scores along the path, and those of the penalty that cross-validation picks."""
    start = time.perf_counter()
    (x, test_x), y = _centred(data), data.train_y
    penalties = 1 / (len(x) * np.array(inverse_penalties))  # These are scikit-learn's C.
    validation = [
        [_score(*fit, x[held], y[held])["accuracy"] for fit in l1_path(x[rest], y[rest], penalties)]
        for rest, held in StratifiedKFold(folds, shuffle=True, random_state=0).split(x, y)
    ]
    path = l1_path(x, y, penalties)
    seconds = time.perf_counter() - start
    curve = [_score(*fit, test_x, data.test_y) for fit in path]
    best = int(np.mean(validation, axis=0).argmax())
    return curve[best] | {"seconds": seconds, "C": inverse_penalties[best], "curve": curve}


def rvm(data: Split) -> dict[str, Any]:
    """fastrvm's classifier, one class against the rest, with the features as its basis.

    It takes a basis only as a square kernel matrix, so the features are padded with zeros.
    """
    from fastrvm import RVC

    start = time.perf_counter()
    x, test_x = _centred(data)
    basis = np.pad(x, [(0, 0), (0, len(x) - x.shape[1])])
    classes = data.train_y.max() + 1
    weights, bias = np.zeros((classes, x.shape[1])), np.zeros(classes)
    for label in range(classes):
        model = RVC(kernel="precomputed", fit_intercept=True).fit(basis, data.train_y == label)
        weights[label, model.relevance_], bias[label] = model.dual_coef_[0], model.intercept_[0]
    return _score(weights, bias, test_x, data.test_y) | {"seconds": time.perf_counter() - start}
