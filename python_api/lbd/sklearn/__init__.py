"""Sparse linear models by variational dropout ARD, as scikit-learn estimators."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"lbd.sklearn needs scikit-learn 1.6 or later ({error}). "
        "Run: pip install 'scikit-learn>=1.6'"
    ) from error

from lbd.sklearn._estimators import VDARDClassifier, VDARDRegressor

__all__ = ["VDARDClassifier", "VDARDRegressor"]

# Pickles name the public path, so that they outlive any change to the private modules.
VDARDClassifier.__module__ = VDARDRegressor.__module__ = __name__
