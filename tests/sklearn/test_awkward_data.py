"""Outliers, offsets, weights and units."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectFromModel

from lbd.sklearn import VDARDClassifier, VDARDRegressor
from tests.sklearn.test_sklearn import both, problem


@both
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [9999, -1e30])
def test_an_outlying_cell_does_not_hide_its_column(kind, form, value):
    X, y = problem(kind)
    expected = kind(random_state=0).fit(X[1:], y[1:]).coef_
    X[0, 0] = value
    with pytest.warns(UserWarning, match="leaves out 1 of the rows, such as row 0"):
        found = kind(random_state=0).fit(form(X), y).coef_
    np.testing.assert_allclose(found[..., :3], expected[..., :3], rtol=0.15)


def test_heavy_tails_are_not_outliers():
    X = np.random.default_rng(0).standard_cauchy((300, 60))
    np.testing.assert_allclose(VDARDRegressor().fit(X, 2 * X[:, 0]).coef_[0], 2, rtol=1e-6)


@pytest.mark.parametrize("offset", [1e6, 1e10])
def test_sparse_features_with_a_large_offset_fit_as_dense_ones_do(offset):
    X, y = problem()
    X[:, [0, 5]] += offset
    dense, stored = (VDARDRegressor().fit(form(X), y) for form in (np.asarray, sparse.csr_array))
    assert stored.noise_std_ == pytest.approx(dense.noise_std_, rel=1e-4)
    assert stored.noise_std_ == pytest.approx(0.5, rel=0.1)
    spreads = [stored.predict(rows, return_std=True)[1] for rows in (X, sparse.csr_array(X))]
    np.testing.assert_allclose(*spreads, rtol=1e-6)


@both
@pytest.mark.parametrize("rows", [100, 700])
def test_a_weight_counts_as_repeated_rows(kind, rows):
    X, y = problem(kind, rows, noise=2)
    weights = np.random.default_rng(1).integers(4, size=rows)
    y[weights == 0] = y[0]
    weighted = kind(random_state=0).fit(X, y, sample_weight=weights)
    repeated = kind(random_state=0).fit(X.repeat(weights, 0), y.repeat(weights))
    rtol = 0.05 if (kind, rows) == (VDARDClassifier, 700) else 1e-6  # Its batches differ.
    np.testing.assert_allclose(weighted.coef_[..., :3], repeated.coef_[..., :3], rtol=rtol)


def test_class_weights_shift_the_odds():
    X, y = np.zeros((400, 1)), np.arange(400) < 40
    for class_weight, chance in ((None, 0.1), ("balanced", 0.5), ({True: 3}, 0.25)):
        model = VDARDClassifier(class_weight=class_weight, random_state=0).fit(X, y)
        assert model.predict_proba(X[:1])[0, 1] == pytest.approx(chance, abs=0.02)


@pytest.mark.parametrize("weights", [-np.ones(300), np.zeros(300), np.ones(5), [np.nan] * 300])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        VDARDRegressor().fit(*problem(), sample_weight=weights)


def test_weights_that_sum_to_one_get_a_warning():
    with pytest.warns(UserWarning, match="Multiply it by the number of rows"):
        VDARDRegressor().fit(*problem(), sample_weight=np.full(300, 1 / 300))


@both
def test_the_ranking_does_not_depend_on_units(kind):
    X, y = problem(kind)
    X[:, 1] *= 1e6
    options = {"max_features": 1, "importance_getter": "feature_importances_"}
    selector = SelectFromModel(kind(random_state=0), **options).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [1]
