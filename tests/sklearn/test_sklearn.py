import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import ARDRegression, LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import lbd
from lbd.sklearn import VDARDClassifier, VDARDRegressor, _least_squares, _logistic
from lbd.sklearn._features import standardise
from lbd_kernels import reference

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
both = pytest.mark.parametrize("kind", [VDARDClassifier, VDARDRegressor])


def problem(kind=VDARDRegressor, rows=300, width=12, noise=0.5, seed=0):
    """Features 0, 1 and 2 matter, and two thirds of all values are zero."""
    rng = np.random.default_rng(seed)
    X = rng.normal(2, 1, (rows, width)) * (rng.random((rows, width)) < 1 / 3)
    y = X[:, :3] @ [2.0, -3.0, 1.5] + 4 + rng.normal(0, noise, rows)
    return X, y if kind is VDARDRegressor else np.where(y > 4.3, "high", "low")


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([VDARDClassifier(), VDARDRegressor()])
@pytest.mark.slow
def test_scikit_learns_own_checks(estimator, check):
    with warnings.catch_warnings():
        if "class_weight_classifiers" in repr(check):  # It lowers max_iter.
            warnings.simplefilter("ignore", ConvergenceWarning)
        check(estimator)


def test_digits_is_as_accurate_and_sparse_as_in_the_paper():
    X, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(7).permutation(len(X)), [1200])
    model = VDARDClassifier(random_state=0).fit(X[train], y[train])
    assert model.score(X[test], y[test]) > 0.948 - 3 * 0.009  # Standard errors, on 597 rows.
    assert np.mean(model.coef_ == 0) > 0.754
    assert np.array_equal(model.coef_ == 0, model.log_alpha_ > 5)
    assert np.isfinite(model.log_alpha_).all()
    assert not model.coef_[:, X[train].std(0) == 0].any()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_written_out_gradient_is_autograds(classes, form):
    X, labels = problem(rows=20, width=4)[0], np.arange(20) % classes
    features = standardise(form(X), X.mean(0), X.std(0), np.float32)
    objective = _logistic.Objective(features, classes)
    objective.parameters[:] = np.random.default_rng(0).normal(size=objective.parameters.shape)
    batch = features.rows(np.arange(5))
    value = objective.evaluate(batch, batch.squared(), labels[:5], np.ones(5, np.float32), key=9)

    parameters = torch.tensor(objective.parameters, dtype=torch.float64, requires_grad=True)
    weight, log_sigma2, bias = parameters.split(4)
    z = torch.tensor((X - X.mean(0)) / X.std(0))[:5]
    eps = reference.normals(torch.tensor(9), bias.numel() * 5).view(-1, 5).T
    logits = z @ weight + bias + eps * (z.square() @ log_sigma2.exp()).sqrt()
    logits = torch.nn.functional.pad(logits, (int(classes == 2), 0))
    expected = 20 * torch.nn.functional.cross_entropy(logits, torch.tensor(labels[:5]))
    (expected := expected + reference.kl_forward(weight, log_sigma2).sum()).backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(objective.gradient, parameters.grad, rtol=1e-3, atol=1e-4)


def test_the_regressor_stops_where_the_bound_is_flat():
    X, y = problem()
    model = VDARDRegressor(threshold=5, tol=1e-8).fit(X, y)
    kept = model.coef_ != 0
    weight, log_alpha, log_noise = (
        torch.tensor(x, requires_grad=True)
        for x in (model.coef_[kept], model.log_alpha_[kept], 2 * np.log(model.noise_std_))
    )
    x, sigma2 = torch.tensor((X - X.mean(0))[:, kept]), log_alpha.exp() * weight.square()
    errors = (torch.tensor(y - y.mean()) - x @ weight).square().sum() + (x.square() @ sigma2).sum()
    kl = reference.kl_forward(weight, sigma2.log()).sum()
    bound = len(y) * log_noise / 2 + errors / (2 * log_noise.exp()) + kl
    assert all(
        g.abs().max() < 1e-5 for g in torch.autograd.grad(bound, [weight, log_alpha, log_noise])
    )


@pytest.mark.parametrize(("rows", "width"), [(200, 40), (60, 90)])
def test_the_regressor_finds_the_true_features_as_well_as_ard_regression(rows, width):
    problems = [problem(rows=rows, width=width, seed=seed) for seed in range(5)]
    ours, theirs = (
        np.array([model.fit(X, y).coef_ for X, y in problems])
        for model in (VDARDRegressor(), ARDRegression())
    )
    assert ours[:, :3].all()
    assert np.count_nonzero(ours[:, 3:]) <= np.count_nonzero(theirs[:, 3:])
    truth = np.pad([2.0, -3.0, 1.5], (0, width - 3))
    assert np.linalg.norm(ours - truth) <= np.linalg.norm(theirs - truth)


def test_predicted_deviations_are_calibrated_and_grow_away_from_the_data():
    X, y = problem(rows=5000)
    model = VDARDRegressor().fit(X[:500], y[:500])
    mean, std = model.predict(X[500:], return_std=True)
    assert model.noise_std_ == pytest.approx(0.5, rel=0.1)
    assert np.mean(abs(y[500:] - mean) < 1.96 * std) == pytest.approx(0.95, abs=0.02)
    assert model.predict(np.full((1, 12), 100), return_std=True)[1] > 5 * std.max()
    np.testing.assert_allclose(model.predict(sparse.csr_array(X[500:]), True), (mean, std))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_conjugate_gradients_find_what_cholesky_finds(monkeypatch, form):
    X, y = problem()
    expected = VDARDRegressor(tol=1e-6).fit(X, y).coef_
    monkeypatch.setattr(_least_squares, "_WIDEST_GRAM", 0)
    np.testing.assert_allclose(VDARDRegressor(tol=1e-6).fit(form(X), y).coef_, expected, rtol=1e-5)


def test_a_signal_in_the_difference_of_similar_features_is_found():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 500))
    model = VDARDRegressor().fit(np.c_[a, a + b / 100], b + noise / 10)
    np.testing.assert_allclose(model.coef_, [-100, 100], rtol=0.02)


@pytest.mark.parametrize("width", [60, 99, 200])
@pytest.mark.parametrize("gap", [0.1, 0.01])
def test_it_is_found_with_few_rows_too(width, gap):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, width))
    y = X[:, 1] + X[:, 5] + rng.normal(0, 0.1, 100)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    coef = VDARDRegressor().fit(X, y).coef_
    np.testing.assert_allclose(coef[[0, 1, 5]], [-1 / gap, 1 / gap, 1], rtol=0.1)


def test_the_search_for_differences_does_not_fit_the_noise_of_many_features():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 300))
    X[:, 21::2] = X[:, 20::2] + 0.3 * X[:, 21::2]
    model = VDARDRegressor().fit(X, 2 * X[:, :10].sum(1) + rng.normal(size=100))
    assert model.coef_[:10].all()
    assert np.count_nonzero(model.coef_[10:]) < 40


def test_exact_constant_and_collinear_regressions():
    X, y = problem(noise=0)
    exact = VDARDRegressor().fit(X, y)
    np.testing.assert_allclose(exact.coef_, np.pad([2.0, -3.0, 1.5], (0, 9)), rtol=1e-9)
    flat = VDARDRegressor().fit(X, np.full(len(X), 7))
    assert (flat.coef_.any(), flat.intercept_) == (False, 7)
    twice = np.hstack([X, X, np.ones((len(X), 1))])
    np.testing.assert_allclose(VDARDRegressor().fit(twice, y).predict(twice), y, atol=1e-6)


@both
def test_units_offsets_and_sparse_storage_do_not_change_the_model(kind):
    X, y = problem(kind)
    scale = np.logspace(-9, 9, 12)
    plain = kind(random_state=0).fit(X, y)
    halves = sparse.csr_array(X / 2)  # Each entry is stored twice, which CSR allows.
    twice = sparse.csr_matrix(
        (np.repeat(halves.data, 2), np.repeat(halves.indices, 2), 2 * halves.indptr), X.shape
    )
    for other, factor in [((X + 1000) * scale, scale), (sparse.coo_array(X), 1), (twice, 1)]:
        model = kind(random_state=0).fit(other, y)
        rtol = 0.1 if kind is VDARDClassifier else 1e-6
        np.testing.assert_allclose((model.coef_ * factor)[..., :3], plain.coef_[..., :3], rtol=rtol)
        assert model.score(other, y) == pytest.approx(plain.score(X, y), abs=0.01)
    assert twice.nnz == 2 * halves.nnz


def test_a_wide_sparse_matrix_is_never_made_dense():
    X = sparse.random_array((20_000, 1_000_000), density=2e-6, format="csr", rng=0)  # 160 GB dense.
    y = np.arange(20_000) % 2
    for model in (VDARDClassifier(max_iter=2), VDARDRegressor(max_iter=1)):
        with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
            assert model.fit(X, y).predict(X).shape == y.shape


@both
def test_data_frames_pipelines_selection_and_pickle(kind):
    X, y = problem(kind)
    X = pd.DataFrame(X, columns=list("abcdefghijkl"))
    selector = SelectFromModel(kind(random_state=0), threshold=1e-30)
    pipeline = make_pipeline(selector, kind(random_state=0)).fit(X, pd.Series(y))
    names = selector.get_feature_names_out().tolist()
    assert names[:3] == ["a", "b", "c"]
    assert len(names) == np.count_nonzero(selector.estimator_.coef_) < 8
    assert pipeline.score(X, y) > 0.85
    assert np.array_equal(pickle.loads(pickle.dumps(pipeline)).predict(X), pipeline.predict(X))


@both
def test_the_fitted_attributes_are_plain_data(kind):
    """Pickles from a release must open in every later one, so they hold no private class."""
    X, y = problem(kind)
    stream = pickle.dumps(kind().fit(X, y), protocol=0)
    assert [line for line in stream.split(b"\n") if b"lbd" in line] == [b"(clbd.sklearn"]


def test_random_state_alone_decides_the_fit_and_torch_is_left_alone():
    X, y = problem(VDARDClassifier, rows=600)
    rng = torch.get_rng_state()
    first, other = (VDARDClassifier(random_state=seed).fit(X, y) for seed in (0, 1))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        again = clone(first).fit(X, y)
    assert torch.equal(torch.get_rng_state(), rng)
    assert np.array_equal(first.coef_, again.coef_)
    assert not np.array_equal(first.coef_, other.coef_)


def test_the_classifier_runs_on_the_reference():
    X, y = problem(VDARDClassifier)
    with pytest.warns(ConvergenceWarning):
        fast = VDARDClassifier(max_iter=20, random_state=0).fit(X, y)
    with pytest.warns(ConvergenceWarning), lbd.use_backend("reference"):
        slow = clone(fast).fit(X, y)
    np.testing.assert_allclose(slow.coef_, fast.coef_, atol=1e-4)


@both
def test_bad_input_raises_and_keeps_the_last_fit(kind):
    X, y = problem(kind)
    model = kind(random_state=0).fit(X, y)
    expected = model.predict(X)
    bad = [
        (np.where(X == 0, np.nan, X)[:, :5], y, "Input X contains NaN"),
        (X[:, :5], y[1:], "inconsistent numbers of samples"),
        (X[:, :5] * 1e200, y, "squares overflow"),
    ]
    if kind is VDARDClassifier:
        bad += [(X[:, :5], ["a"] * 300, "only one class: 'a'"), (X, X[:, 0], "Unknown label type")]
    for features, target, message in bad:
        with pytest.raises(ValueError, match=message), np.errstate(all="ignore"):
            model.fit(features, target)
        assert np.array_equal(model.predict(X), expected)
    with pytest.raises(ValueError, match=r"X has 5 features, but .* is expecting 12"):
        model.predict(X[:, :5])
    with pytest.raises(NotFittedError):
        kind().predict(X)
    for name, value in [("tol", np.nan), ("tol", -1), ("max_iter", 0), ("threshold", np.nan)]:
        with pytest.raises(ValueError, match=name):
            kind(**{name: value}).fit(X, y)


def test_strong_weights_are_not_shrunk():
    X, y = problem()
    np.testing.assert_allclose(
        VDARDRegressor().fit(X[:, :3], y).coef_,
        LinearRegression().fit(X[:, :3], y).coef_,
        rtol=1e-3,
    )


def test_scikit_learn_loads_on_first_use_and_its_absence_is_explained():
    code = (
        "import sys, lbd; assert 'sklearn' not in sys.modules; sys.modules['sklearn'] = None; "
        "lbd.sklearn"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'scikit-learn>=1.6'" in result.stderr.splitlines()[-1]


def test_a_gpus_backend_has_no_say_in_the_classifier(monkeypatch):
    pytest.importorskip("lbd_kernels._runtime.triton.backend", exc_type=ImportError)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = np.random.default_rng(0).normal(size=(60, 2))
    with lbd.use_backend("triton"):
        assert VDARDClassifier(random_state=0).fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) > 0.9
