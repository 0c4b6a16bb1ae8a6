"""Which rows a fit uses, and what each counts for."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from lbd.sklearn._features import Array

# A cell is outlying if it is this many times further from its column's median than nine in ten of
# the cells that differ from it. That needs enough such cells to judge by.
_FAR, _ENOUGH = 30, 20
_MOST_LEFT_OUT = 0.02  # Beyond this share of the rows, the data is heavy-tailed and not damaged.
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
    if rows > 10 and np.isclose(counts.sum(), 1):
        warnings.warn(
            "sample_weight sums to 1, which is the evidence of one row, so nearly every weight "
            "will be pruned. Multiply it by the number of rows.",
            stacklevel=4,
        )
    return counts


def _distances(X: Any) -> Iterator[tuple[Array, Array]]:
    """Yield each column's rows, and their distances from its median. Some zeros are left out."""
    every = np.arange(X.shape[0])
    if not sparse.issparse(X):
        for start in range(0, X.shape[1], 64):  # A single column would be slow to gather.
            for column in np.ascontiguousarray(X[:, start : start + 64].T, np.float64):
                yield every, np.abs(column - np.median(column))
        return
    columns = X.tocsc().astype(np.float64)
    for j in np.flatnonzero(np.diff(columns.indptr) >= _ENOUGH):
        own = slice(*columns.indptr[j : j + 2])
        if 2 * (own.stop - own.start) < len(every):
            yield columns.indices[own], np.abs(columns.data[own])
        else:
            yield from _distances(columns[:, [j]].toarray())


def _outlying_rows(X: Any) -> Array:
    """Return the rows that would set a column's scale all by themselves."""
    far = np.zeros(X.shape[0], bool)
    for rows, distances in _distances(X):
        if len(differing := distances[distances > 0]) >= _ENOUGH:
            beyond = distances / _FAR > np.quantile(differing, 0.9)
            squares = np.square(distances / distances.max())
            if squares[beyond].sum() > squares.sum() / 2:
                far[rows[beyond]] = True
    return np.flatnonzero(far)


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
    used = np.flatnonzero(counts)
    far = used[_outlying_rows(X if len(used) == len(y) else X[used])]
    if 0 < len(far) <= max(_MOST_LEFT_OUT * len(used), 1):
        warnings.warn(
            f"The fit leaves out {len(far)} of the rows, such as row {far[0]}. Each has a cell "
            f"over {_FAR} times further from its column's median than most, which would hide the "
            "rest of that column. Correct those cells, or transform the column if they are real.",
            stacklevel=4,
        )
        used = np.setdiff1d(used, far)
    if len(used) < len(y):
        X, y, counts = X[used], y[used], counts[used]
    return _merged(X, y, counts) if len(y) <= _SMALL else (X, y, counts)
