"""The estimators: validation, units and scikit-learn's conventions, around the two solvers."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state, check_scalar
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lbd._formats import upgrades
from lbd._layers.variational import check_threshold
from lbd.sklearn import _least_squares, _logistic
from lbd.sklearn._features import Array, Features, standardise
from lbd.sklearn._posterior import Posterior
from lbd.sklearn._rows import check_weights, rows_to_fit
from lbd.sklearn._wild_cells import fit_robustly

_INPUT = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


class _VDARD(BaseEstimator):
    threshold: float
    max_iter: int
    tol: float
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(self, X: Any, y: Any, *, sample_weight: Any = None) -> Any:
        """Fit to an array, a DataFrame or a sparse matrix. If this fails, nothing changes.

        ``sample_weight`` counts the rows: one of weight 2 is evidence as two alike would be.
        Weights whose mean is under 1 are scaled up to that. A wildly outlying cell is taken as
        unknown, with a warning, if the data is fitted far better so. Its row still counts.
        """
        check_threshold(self.threshold)
        check_scalar(self.max_iter, "max_iter", numbers.Integral, min_val=1)
        if not check_scalar(self.tol, "tol", numbers.Real) >= 0:
            raise ValueError(f"tol must not be negative or NaN, but got {self.tol}. Try 0.001.")
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight, check_random_state(self.random_state))
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, weights: Any, random_state: np.random.RandomState) -> None:
        raise NotImplementedError

    def _adopt(self, X: Any, fit: Callable[[Any], tuple[float, dict[str, Any]]]) -> None:
        """``fit`` returns its loss, and the attributes to set with the posterior among them."""
        attributes, doubted = fit_robustly(X, fit)
        posterior: Posterior = attributes.pop("posterior")
        self.__dict__.update(attributes, n_iter_=posterior.iterations)
        if doubted:
            warnings.warn(
                f"The fit takes {sum(len(cells.rows) for cells in doubted)} of the cells as "
                f"unknown, such as the most extreme in column {doubted[0].column}. They are far "
                "from the rest, and the target does not follow them. Correct any such cells in "
                "the rows that you predict from.",
                stacklevel=4,
            )
        if not posterior.converged:
            warnings.warn(
                f"{type(self).__name__} did not converge in max_iter={self.max_iter} iterations, "
                "so it may keep weights that do not matter. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _validate(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_INPUT)


def _standardise(X: Any, counts: Array, dtype: DTypeLike) -> tuple[Features, Array, Array]:
    """Return the features, and the mean and scale that they had."""
    scaler = StandardScaler(with_mean=False)
    for start in range(0, X.shape[0], 8192):
        rows = X[start : start + 8192].astype(np.float64)  # A copy.
        scaler.partial_fit(rows, sample_weight=counts[start : start + 8192])
    if not np.isfinite(scaler.var_).all():
        raise ValueError("Input contains values whose squares overflow float64. Scale them down.")
    return standardise(X, scaler.mean_, scaler.scale_, dtype), scaler.mean_, scaler.scale_


class VDARDClassifier(ClassifierMixin, _VDARD):
    """Sparse logistic regression with no penalty to tune (Molchanov et al. 2016).

    Each weight has its own Gaussian dropout rate, and those whose rates go to 1 are set to zero.
    Features need no scaling, and sparse ones stay sparse.

    Args:
        threshold: Weights whose ``log_alpha`` is above this are zero.
        max_iter: The most steps of Adam, each on up to 512 rows.
        tol: The learning rate falls when the objective stops improving by this share of itself.
            The fit has converged when that has happened five times.
        class_weight: A dict from labels to factors on their rows' weights, or ``"balanced"``.
        random_state: Seeds the noise and the batches: an int, a ``RandomState`` or None.

    Attributes:
        coef_: ``(n_classes, n_features)``, or ``(1, n_features)`` for two classes.
        intercept_: ``(n_classes,)`` or ``(1,)``.
        log_alpha_: The log of each weight's variance over its square, shaped like ``coef_``.
        feature_importances_: Each feature's effect on the logits, for one standard deviation of it.
        classes_: The labels, sorted.
        n_iter_: The steps taken.

    Example:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(200, 3))
        >>> model = VDARDClassifier(random_state=0).fit(X, np.where(X[:, 0] > 0, "up", "down"))
        >>> model.predict([[2.0, 0.0, 0.0]]).tolist(), (model.coef_ != 0).tolist()
        (['up'], [[True, False, False]])
    """

    def __init__(
        self,
        *,
        threshold: float = 5.0,
        max_iter: int = 100_000,
        tol: float = 1e-3,
        class_weight: Any = None,
        random_state: Any = None,
    ) -> None:
        self.class_weight = class_weight
        self.threshold = threshold
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrades.classifier(state))

    def _class_factors(self, y: Array, labels: Array, counts: Array) -> Array:
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(labels, counts)
            return totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        if not (np.isfinite(factors).all() and (factors >= 0).all()):
            raise ValueError(f"class_weight must be finite and not negative: {self.class_weight}.")
        return factors

    def _fit(self, X: Any, y: Any, weights: Any, random_state: np.random.RandomState) -> None:
        X, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        counts = check_weights(weights, len(labels))
        counts = counts * self._class_factors(y, labels, counts)[labels]
        if len(present := np.unique(y[counts > 0]).tolist()) < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the data "
                f"contains only one class: {present[0] if present else None!r}, of rows with weight"
            )
        X, labels, counts = rows_to_fit(X, labels, counts)
        seed, classes = random_state.randint(2**31 - 1, size=4), len(self.classes_)

        def fit(X: Any) -> tuple[float, dict[str, Any]]:
            features, mean, scale = _standardise(X, counts, np.float32)
            rng = np.random.default_rng(seed)
            own = _logistic.fit(features, labels, counts, classes, rng, self.max_iter, self.tol)
            log_alpha = np.ascontiguousarray(own.log_alpha.T)
            coef = np.where(log_alpha > self.threshold, 0.0, own.weight.T / scale)
            logits = features.times((coef * scale).T.astype(np.float32)) + own.bias
            return _logistic.cross_entropy(logits.T, labels, counts)[0], {
                "posterior": own,
                "log_alpha_": log_alpha,
                "coef_": coef,
                "intercept_": own.bias - coef @ mean,
                "feature_importances_": np.abs(coef).sum(0) * scale,
            }

        self._adopt(X, fit)

    def decision_function(self, X: Any) -> Array:
        """Return the logits: ``(n_samples, n_classes)``, or ``(n_samples,)`` for two classes."""
        logits = self._validate(X) @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def _logits(self, X: Any) -> Array:
        logits = self.decision_function(X)
        return np.stack([np.zeros_like(logits), logits], axis=1) if logits.ndim == 1 else logits

    def predict(self, X: Any) -> Array:
        """Return the likeliest label of each row."""
        likeliest = self._logits(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_log_proba(self, X: Any) -> Array:
        """Return the log of :meth:`predict_proba`."""
        return log_softmax(self._logits(X), axis=1)

    def predict_proba(self, X: Any) -> Array:
        """Return each class's probability under ``coef_``, without the weights' noise."""
        return np.exp(self.predict_log_proba(X))


class VDARDRegressor(RegressorMixin, _VDARD):
    """Sparse linear regression by variational dropout ARD, with learned Gaussian noise.

    Neither the features nor the target need scaling, and sparse features stay sparse.

    Args:
        threshold: Weights whose ``log_alpha`` is above this are zero, and the rest are refitted.
            The default keeps those that are larger than their own deviation. The paper's 5, which
            it used for classifiers, also keeps up to a third of the irrelevant features.
        max_iter: The most iterations, each a ridge regression.
        tol: The fit has converged when no weight moves by this share of its standard error.
        random_state: Accepted as the classifier accepts it. This fit draws no random numbers.

    Attributes:
        coef_: ``(n_features,)``.
        intercept_: A float.
        log_alpha_: The log of each weight's variance over its square, shaped like ``coef_``.
        feature_importances_: Each feature's effect for one standard deviation of it, in the
            target's standard deviations.
        noise_std_: The learned deviation of the target around the model.
        n_iter_: The iterations run.

    Example:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(50, 3))
        >>> VDARDRegressor().fit(X, 2 * X[:, 1] + 1).coef_
        array([0., 2., 0.])
    """

    def __init__(
        self,
        *,
        threshold: float = 0.0,
        max_iter: int = 10_000,
        tol: float = 1e-3,
        random_state: Any = None,
    ) -> None:
        self.threshold = threshold
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def _fit(self, X: Any, y: Any, weights: Any, random_state: np.random.RandomState) -> None:
        X, y = validate_data(self, X, y, y_numeric=True, **_INPUT)
        X, y, counts = rows_to_fit(X, y.astype(np.float64), check_weights(weights, len(y)))
        column, (centre,), (unit,) = _standardise(y[:, None], counts, np.float64)
        target, self._rows = column.times(np.ones(1)), float(counts.sum())

        def fit(X: Any) -> tuple[float, dict[str, Any]]:
            features, mean, scale = _standardise(X, counts, np.float64)
            own, noise = _least_squares.fit(
                features, target, counts, self.threshold, self.max_iter, self.tol
            )
            log_alpha = own.log_alpha[:, 0]
            coef = np.where(log_alpha > self.threshold, 0.0, own.weight[:, 0] * unit / scale)
            return self._rows * np.log(noise) / 2, {
                "posterior": own,
                "log_alpha_": log_alpha,
                "coef_": coef,
                "intercept_": float(centre - coef @ mean),
                "noise_std_": float(unit * np.sqrt(noise)),
                "feature_importances_": np.abs(coef) * scale / unit,
                "_feature_mean": mean,
            }

        self._adopt(X, fit)

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the predictions and, with ``return_std``, their standard deviations.

        These count the noise, the intercept and each weight, but no correlation between weights.
        """
        X = self._validate(X)
        prediction = X @ self.coef_ + self.intercept_
        if not return_std:
            return prediction
        centred = standardise(X, self._feature_mean, np.ones_like(self.coef_), np.float64)
        of_weights = centred.squared().times(np.exp(self.log_alpha_) * np.square(self.coef_))
        of_noise = self.noise_std_**2 * (1 + 1 / self._rows)
        return prediction, np.sqrt(np.maximum(of_weights, 0) + of_noise)
