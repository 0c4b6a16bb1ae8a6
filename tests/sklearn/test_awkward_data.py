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
    with pytest.warns(UserWarning, match="takes 1 of the cells as unknown.*column 0"):
        found = kind(random_state=0).fit(form(X), y).coef_
    np.testing.assert_allclose(found[..., :3], expected[..., :3], rtol=0.15)


@pytest.mark.parametrize(
    "form", [np.asarray, pytest.param(sparse.csr_array, marks=pytest.mark.slow)]
)
def test_large_values_that_mark_a_rare_class_are_learned_beside_a_damaged_column(form):
    X, labels = np.random.default_rng(0).normal(size=(1000, 4)), np.zeros(1000, int)
    labels[X[:, 1] > 0], labels[::100] = 1, 2
    X[::100, 0] += 200
    damaged = X[:500].copy()
    damaged[1:6, 1] = 9999
    with pytest.warns(UserWarning, match="takes 5 of the cells as unknown.*column 1"):
        model = VDARDClassifier(random_state=0).fit(form(damaged), labels[:500])
    assert (model.predict(X[500::100]) == 2).all()
    assert model.score(X[500:], labels[500:]) > 0.95


def test_large_values_that_the_target_follows_are_fitted_as_they_are():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    X[:3, 0] = 1e4, 2e4, -3e4
    y = 0.01 * X[:, 0] + X[:, 1] + rng.normal(size=300)
    assert VDARDRegressor().fit(X, y).coef_[0] == pytest.approx(0.01, rel=0.01)


def test_a_row_with_a_wild_cell_still_counts():
    X, y = problem()
    X[0, 0], X[:, 11], X[0, 11], y[0] = 9999, 0, 1, y[0] + 50  # Only that row has this feature.
    X[1, 0] = 9999
    with pytest.warns(UserWarning, match="takes 2 of the cells"):
        assert VDARDRegressor().fit(X, y).coef_[11] == pytest.approx(50, rel=0.15)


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


@both
@pytest.mark.parametrize("total", [1, 1e-9, 20])
def test_weights_that_are_shares_fit_as_if_their_mean_were_one(kind, total):
    X, y = problem(kind)
    shares = np.random.default_rng(1).dirichlet(np.full(300, 9.0))
    small, counts = (kind(random_state=0).fit(X, y, sample_weight=n * shares) for n in (total, 300))
    np.testing.assert_allclose(small.coef_[..., :3], counts.coef_[..., :3], rtol=0.02)
    assert small.score(X, y) > 0.85


def test_small_class_weights_do_not_erase_the_fit():
    X, y = problem(VDARDClassifier)
    model = VDARDClassifier(class_weight={"high": 1e-3, "low": 1e-3}, random_state=0)
    assert model.fit(X, y).score(X, y) > 0.85


@both
def test_the_ranking_does_not_depend_on_units(kind):
    X, y = problem(kind)
    X[:, 1] *= 1e6
    options = {"max_features": 1, "importance_getter": "feature_importances_"}
    selector = SelectFromModel(kind(random_state=0), **options).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [1]
