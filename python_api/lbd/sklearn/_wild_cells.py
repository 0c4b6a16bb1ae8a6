"""Cells so large that they would hide the rest of their column.

One may be a code for "unknown", or may be the very signal. The fit to all of the rows decides.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from lbd.sklearn._features import Array

# A cell is wild if it is this many times further from its column's median than nine in ten of the
# cells that differ from it. That needs enough such cells to judge by.
_FAR, _ENOUGH = 30, 20
_EVIDENCE = 5  # The nats that a fit must gain before cells are treated as unknown.
_TRIALS = 4  # The most sets of columns to judge. With more columns, several share a set.
Fit = TypeVar("Fit")


class Wild(NamedTuple):
    column: int
    rows: Array
    median: float


def _columns(X: Any) -> Iterator[tuple[int, Array, Array, float]]:
    """Yield each column's number, rows, values and median. Some zeros are left out."""
    every = np.arange(X.shape[0])
    if not sparse.issparse(X):
        for start in range(0, X.shape[1], 64):  # A single column would be slow to gather.
            block = np.ascontiguousarray(X[:, start : start + 64].T, np.float64)
            yield from ((j, every, own, np.median(own)) for j, own in enumerate(block, start))
        return
    columns = X.tocsc().astype(np.float64)
    for j in np.flatnonzero(np.diff(columns.indptr) >= _ENOUGH).tolist():
        own = slice(*columns.indptr[j : j + 2])
        if 2 * (own.stop - own.start) < len(every):
            yield j, columns.indices[own], columns.data[own], 0.0
        else:
            values = columns[:, [j]].toarray()[:, 0]
            yield j, every, values, np.median(values)


def _find(X: Any) -> Iterator[Wild]:
    """Yield the cells that would set their column's scale all by themselves."""
    for j, rows, values, median in _columns(X):
        distances = np.abs(values - median)
        if len(differing := distances[distances > 0]) >= _ENOUGH:
            beyond = distances / _FAR > np.quantile(differing, 0.9)
            squares = np.square(distances / distances.max())
            if squares[beyond].sum() > squares.sum() / 2:
                yield Wild(j, rows[beyond], median)


def _tamed(X: Any, cells: list[Wild]) -> Any:
    X = X.tolil() if sparse.issparse(X) else X.copy()
    for column, rows, median in cells:
        X[rows, column] = median
    return X.tocsr() if sparse.issparse(X) else X


def fit_robustly(X: Any, fit: Callable[[Any], tuple[float, Fit]]) -> tuple[Fit, list[Wild]]:
    """Return the best fit, and the cells that it takes as unknown: as their columns' medians.

    ``fit`` gives a model's summed negative log-likelihood, and the model.
    """
    plain_loss, plain = fit(X)
    if not (doubted := [*_find(X)]):
        return plain, []
    loss, best = fit(_tamed(X, doubted))
    for own in np.array_split([cells.column for cells in doubted], min(len(doubted), _TRIALS)):
        fewer = [cells for cells in doubted if cells.column not in own]
        other_loss, other = fit(_tamed(X, fewer)) if fewer else (plain_loss, plain)
        if other_loss < loss + _EVIDENCE:
            loss, best, doubted = other_loss, other, fewer
    return (best, doubted) if loss + _EVIDENCE < plain_loss else (plain, [])
