"""Finding the true features of sparse linear problems, beside scikit-learn's ARDRegression."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import ARDRegression

from lbd.sklearn import VDARDRegressor

TRUE_FEATURES = 10


class Problem(NamedTuple):
    rows: int
    features: int
    noise: float
    correlation: float = 0.0  # Between neighbouring features.


PROBLEMS = (
    Problem(200, 50, 0.1),
    Problem(200, 50, 1.0),
    Problem(200, 50, 10.0),
    Problem(1000, 100, 1.0),
    Problem(300, 100, 1.0, 0.8),
    Problem(100, 100, 1.0),
    Problem(100, 300, 1.0),
)


def recover(problem: Problem, draws: int) -> dict[str, dict[str, float]]:
    """Return each method's mean scores. True weights are between 1 and 3 in size."""
    rows, width, noise, correlation = problem
    methods = {
        "VDARDRegressor": VDARDRegressor(),
        "VDARDRegressor, threshold=5": VDARDRegressor(threshold=5),
        "ARDRegression": ARDRegression(),
    }
    scores: dict[str, list[list[float]]] = {name: [] for name in methods}
    covariance = correlation ** np.abs(np.subtract.outer(np.arange(width), np.arange(width)))
    for draw in range(draws):
        rng = np.random.default_rng([1, draw])
        x = rng.multivariate_normal(np.zeros(width), covariance, rows, method="cholesky")
        weights = np.zeros(width)
        sizes = rng.uniform(1, 3, TRUE_FEATURES) * rng.choice([-1, 1], TRUE_FEATURES)
        weights[rng.choice(width, TRUE_FEATURES, replace=False)] = sizes
        y = x @ weights + rng.normal(0, noise, rows)
        for name, model in methods.items():
            kept = model.fit(x, y).coef_ != 0
            error = float(np.linalg.norm(model.coef_ - weights))
            scores[name].append([kept[weights != 0].sum(), kept[weights == 0].sum(), error])
    return {
        name: dict(zip(("true", "false", "error"), np.mean(values, 0).tolist(), strict=True))
        for name, values in scores.items()
    }
