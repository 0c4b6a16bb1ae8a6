"""mc_predict reads each usual head, and gives a regression's intervals."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli

import lbd
from tests import models
from tests.prediction.test_mc_predict import Function


@pytest.mark.parametrize("labels", [1, 5])
@pytest.mark.parametrize(
    "head", [nn.Sigmoid(), torch.sigmoid, lambda h: h.sigmoid_().double().view(6, -1).float()]
)
def test_a_sigmoids_outputs_are_probabilities(head, labels):
    result = lbd.mc_predict(Function(lambda h: head(h - 6)), torch.randn(6, labels) / 9)
    torch.testing.assert_close(result.probs, result.samples.mean(0))
    assert result.probs.max() < 0.01
    entropy = Bernoulli(result.probs).entropy().squeeze(1)
    torch.testing.assert_close(result.predictive_entropy, entropy)


def test_a_linear_layers_outputs_are_logits_even_between_0_and_1():
    model = Function(lambda h: F.linear(h, torch.full((2, 3), 0.1)))
    assert (lbd.mc_predict(model, torch.ones(4, 3)).probs == 0.5).all()


def test_outputs_that_could_be_either_are_not_guessed_at():
    model, x = Function(lambda h: h.clamp(0, 1)), torch.rand(6, 3)
    result = lbd.mc_predict(model, x)
    assert result.variance.all()
    with pytest.raises(ValueError, match='output_kind="binary_probs"'):
        _ = result.probs
    stated = lbd.mc_predict(model, x, output_kind="binary_probs")
    torch.testing.assert_close(stated.probs, stated.mean)


@pytest.mark.parametrize(
    ("kind", "head", "to_probs", "width"),
    [
        ("logits", torch.sigmoid, lambda y: y.softmax(-1), 3),
        ("probs", lambda h: h.softmax(1), torch.clone, 3),
        ("log_probs", lambda h: h.log_softmax(1), torch.exp, 3),
        ("log_probs", F.logsigmoid, torch.exp, 1),
        ("binary_logits", torch.clone, torch.sigmoid, 3),
    ],
)
def test_a_stated_kind(kind, head, to_probs, width):
    result = lbd.mc_predict(Function(head), torch.randn(6, width), output_kind=kind)
    torch.testing.assert_close(result.probs, to_probs(result.samples).mean(0))


@pytest.mark.parametrize("kind", ["probs", "log_probs", "binary_probs", "odds"])
def test_a_kind_that_the_outputs_cannot_be(kind):
    with pytest.raises(ValueError, match=f"{kind}'.*Pass"):
        lbd.mc_predict(Function(torch.clone), torch.randn(6, 3), output_kind=kind)


def test_a_hugging_face_config_states_the_kind():
    model = models.bert(problem_type="multi_label_classification")
    result = lbd.mc_predict(model, **models.text())
    torch.testing.assert_close(result.probs, result.samples.sigmoid().mean(0))
    model.config.problem_type = "regression"
    with pytest.raises(ValueError, match="regression's outputs have no probs"):
        _ = lbd.mc_predict(model, **models.text()).probs


def test_fitted_noise_gives_intervals_their_level():
    model, x, noise = (
        nn.Sequential(nn.Dropout(0.2), nn.Linear(30, 2)),
        torch.randn(4000, 30),
        [1, 5],
    )
    y = model(x).detach() + torch.randn(4000, 2) * torch.tensor(noise)
    held_out, test = (lbd.mc_predict(model, part) for part in x.chunk(2))
    std = lbd.metrics.fit_noise(held_out.samples, y[:2000])
    assert std.tolist() == pytest.approx(noise, rel=0.05)
    for level in (0.5, 0.95):
        low, high = test.interval(noise_std=std, level=level)
        inside = ((low < y[2000:]) & (y[2000:] < high)).float().mean(0)
        assert inside.tolist() == pytest.approx([level] * 2, abs=0.03)
    assert lbd.metrics.interval_coverage(test.samples, y[2000:]) < 0.5
