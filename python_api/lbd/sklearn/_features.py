"""Standardised features, which stay sparse if they were."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

Array = NDArray[Any]


class Features:
    """The matrix ``stored + offset``, for a dense or sparse ``stored`` and a row ``offset``."""

    def __init__(self, stored: Any, offset: Array | None) -> None:
        self._stored, self._offset = stored, offset
        self.shape: tuple[int, int] = stored.shape

    def rows(self, index: Array) -> "Features":
        return Features(self._stored[index], self._offset)

    def columns(self, index: Array) -> "Features":
        offset = None if self._offset is None else self._offset[index]
        return Features(self._stored[:, index], offset)

    def squared(self) -> "Features":
        if self._offset is None:
            return Features(np.square(self._stored), None)
        stored = self._stored.copy()
        stored.data *= stored.data + 2 * self._offset[stored.indices]
        return Features(stored, np.square(self._offset))

    def times(self, weights: Array) -> Array:
        """Return ``self @ weights``."""
        product = self._stored @ weights
        return product if self._offset is None else product + self._offset @ weights

    def transpose_times(self, values: Array) -> Array:
        """Return ``self.T @ values``."""
        product = self._stored.T @ values
        if self._offset is None:
            return product
        return product + np.multiply.outer(self._offset, values.sum(0, dtype=np.float64))

    def gram(self, weights: Array) -> Array:
        """Return ``self.T @ diag(weights) @ self``, for features whose weighted mean is zero."""
        roots = np.sqrt(weights)[:, None]
        scaled = self._stored if (weights == 1).all() else self._stored * roots
        product = scaled.T @ scaled
        if self._offset is None:
            return product
        return product.toarray() - weights.sum() * np.outer(self._offset, self._offset)


def standardise(X: Any, mean: Array, scale: Array, dtype: DTypeLike) -> Features:
    """Return ``(X - mean) / scale``. ``X`` is an array or a CSR matrix, and is not changed.

    Sparse features are always float64, because their products cancel against the offset's. Columns
    that are mostly filled could cancel to nothing, and so are stored centred.
    """
    if sparse.issparse(X):
        stored = sparse.csr_array(X, dtype=np.float64, copy=True)
        stored.sum_duplicates()
        filled = np.bincount(stored.indices, minlength=len(mean)) > stored.shape[0] / 2
        if filled.any():
            shift = sparse.csr_array(np.where(filled, mean, 0)[None])
            stored = stored - sparse.csr_array(np.ones((stored.shape[0], 1))) @ shift
        stored.data /= scale[stored.indices]
        return Features(stored, np.where(filled, 0, -mean / scale))
    stored = np.empty(X.shape, dtype)
    for start in range(0, len(X), 4096):  # In float64, but not all at once.
        stored[start : start + 4096] = (X[start : start + 4096] - mean) / scale
    return Features(stored, None)
