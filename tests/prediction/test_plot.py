"""Each picture holds the numbers that it was given."""

import math
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from torch import nn

import lbd
from lbd import plot


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()
    assert not pyplot.get_fignums()


@pytest.fixture(autouse=True)
def _no_figures():
    pyplot.close("all")


def test_rates(ax):
    assert plot.rates([{"a": 0.1}, {"a": 0.2, "b": 0.5}], steps=range(0, 20, 10), ax=ax) is ax
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    np.testing.assert_equal(lines, {"a": [[0, 0.1], [10, 0.2]], "b": [[0, np.nan], [10, 0.5]]})


@pytest.mark.parametrize("shape", [(600,), (600, 1), (600, 3), (6, 3, 10, 10)], ids=str)
def test_reliability_matches_scikit_learn(ax, shape):
    binary = math.prod(shape) == 600
    probs = torch.rand(shape) if binary else torch.randn(shape).softmax(1)
    full = torch.stack([1 - probs.flatten(), probs.flatten()], 1) if binary else probs
    confidence, predicted = full.max(1)
    labels = torch.randint_like(predicted, full.shape[1])
    assert plot.reliability(probs.requires_grad_(), labels, bins=7, label="ours", ax=ax) is ax
    expected = calibration_curve((predicted == labels).flatten(), confidence.flatten(), n_bins=7)
    np.testing.assert_allclose(ax.lines[-1].get_data(), expected[::-1], rtol=1e-5)


def test_entropy_map(ax):
    entropy = torch.rand(1, 4, 5).bfloat16()
    assert plot.entropy_map(entropy, classes=3, ax=ax) is ax
    np.testing.assert_equal(ax.images[0].get_array().data, entropy[0].double().numpy())
    assert (ax.images[0].get_clim(), len(ax.figure.axes)) == ((0, math.log(3)), 2)


def test_log_alpha_counts_every_weight_and_marks_each_threshold(ax):
    first, second = lbd.VariationalLinear(3, 4), lbd.VariationalLinear(4, 2, group_sparsity=True)
    first.weight.data[0], second.threshold = 0, 3
    assert plot.log_alpha(nn.Sequential(first, second), ax=ax) is ax
    counts, edges, _ = ax.patches[0].get_data()
    assert (counts.sum(), counts[-1], edges[-1]) == (20, 3, 20)
    assert [line.get_xdata()[0] for line in ax.lines] == [3, 5]


def test_without_axes_a_figure_is_made():
    ax = plot.accuracy_vs_sparsity(np.array([0.5, 0.9])[::-1], torch.tensor([0.25, 0.5]))
    assert ax is pyplot.gca()
    assert ax.lines[0].get_xydata().tolist() == [[50, 50], [90, 25]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.rates({"a": 0.1}), "append lbd.integrations.drop_rates"),
        (lambda: plot.rates([{}]), "no rates"),
        (lambda: plot.rates([{"a": 0.1}], steps=[1, 2]), "one step"),
        (lambda: plot.reliability([[2.0, -1.0]], [0]), "not percentages or logits"),
        (lambda: plot.reliability([[0.5, 0.5]], [0, 1]), "classes second"),
        (lambda: plot.reliability([[0.5, 0.5]], [-100]), "padding or void"),
        (lambda: plot.reliability([[0.5, 0.5]], [0], bins=0), "bins must"),
        (lambda: plot.entropy_map(torch.ones(2, 3, 3)), "Pick one"),
        (lambda: plot.entropy_map([[math.nan]]), "has NaN"),
        (lambda: plot.log_alpha(nn.Linear(2, 2)), "no variational layer"),
        (lambda: plot.accuracy_vs_sparsity([0.5], [98]), "not percentages"),
        (lambda: plot.accuracy_vs_sparsity([0.5], [0.9, 0.8]), "one length"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not pyplot.get_fignums()


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.entropy_map([[0.5]])
