"""What each row of a fit counts for."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from lbd.sklearn._features import Array

_SMALL = 512


def check_weights(weights: Any, rows: int) -> Array:
    if weights is None or np.isscalar(weights):
        weights = np.full(rows, 1.0 if weights is None else weights)
    counts = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if counts.shape != (rows,):
        raise ValueError(f"sample_weight needs one number for each of {rows} rows: {counts.shape}.")
    if (counts < 0).any() or not counts.any():
        raise ValueError(
            "sample_weight must not be negative, and the weights must not all be zero."
        )
    return counts


def _merged(X: Any, y: Array, counts: Array) -> tuple[Any, Array, Array]:
    """Sort the rows and merge the equal ones, so that the fit's noise follows the data alone."""
    if sparse.issparse(X):
        spans = map(slice, X.indptr, X.indptr[1:])
        keys = [X.indices[span].tobytes() + X.data[span].tobytes() for span in spans]
    else:
        keys = [row.tobytes() for row in X]
    labelled = np.array([key + label.tobytes() for key, label in zip(keys, y, strict=True)], object)
    _, first, places = np.unique(labelled, return_index=True, return_inverse=True)
    return X[first], y[first], np.bincount(places, counts)


def rows_to_fit(X: Any, y: Array, counts: Array) -> tuple[Any, Array, Array]:
    if sparse.issparse(X):
        X = sparse.csr_array(X, copy=True)
        X.sum_duplicates()
    if len(used := np.flatnonzero(counts)) < len(y):
        X, y, counts = X[used], y[used], counts[used]
    counts = counts / min(counts.mean(), 1)  # Smaller weights are shares, and not counts.
    return _merged(X, y, counts) if len(y) <= _SMALL else (X, y, counts)
