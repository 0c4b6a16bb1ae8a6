"""With BatchNorm after a mask, per-example losses still give the rates their exact gradient."""

import itertools

import pytest
import torch
from torch import nn

import lbd

X, Y = torch.tensor([[1.0], [2.0], [3.0], [4.0]]), torch.tensor([2.0, 1.0, 2.0, 3.0])


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + self.eps).sqrt()


def exact_gradients(norm):
    """For a rate of one half on each side of the norm."""
    logits = torch.zeros(2, requires_grad=True)
    keep, total = logits.sigmoid()[:, None, None], 0
    for bits in itertools.product((0.0, 1.0), repeat=8):
        z = torch.tensor(bits).view(2, 4, 1)
        first, second = z / keep
        loss = ((norm(X * first) * second)[:, 0] - Y).square().mean()
        total = total + (z * keep + (1 - z) * (1 - keep)).prod() * loss
    return torch.autograd.grad(total, logits)[0]


@pytest.mark.parametrize("estimator", ["arm", pytest.param("flip", marks=pytest.mark.slow)])
def test_the_gradient_is_exact_on_both_sides_of_the_norm(estimator):
    norm = nn.BatchNorm1d(1, eps=0.1)
    model = nn.Sequential(lbd.LearnableDropout(0.5), norm, lbd.LearnableDropout(0.5))
    logits, found = [model[0].keep_logit, model[2].keep_logit], []
    for _ in range(1500):
        loss = lbd.arm_loss(model, lambda: (model(X)[:, 0] - Y).square(), estimator=estimator)
        found.append(torch.cat(torch.autograd.grad(loss, logits)))
    errors = torch.stack(found).std(0) / 1500**0.5
    assert ((torch.stack(found).mean(0) - exact_gradients(norm)).abs() < 4 * errors).all()
    assert errors.max() < 0.2  # Crediting each example alone is off by over 1.


def credits(model, forward=None):
    """For each rate: whether it gets just the gradient that the mean loss gives it."""
    x, gradients = torch.randn(6, 4), []
    logits = [m.keep_logit for m in model.modules() if isinstance(m, lbd.LearnableDropout)]
    for reduce in (torch.clone, torch.mean):
        torch.manual_seed(1)
        loss = lbd.arm_loss(model, lambda f=reduce: f((forward or model)(x).sin().sum(1)))
        gradients.append(torch.autograd.grad(loss, logits))
    return [torch.allclose(a, b, atol=1e-5) for a, b in zip(*gradients, strict=True)]


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False).eval(), ByHand(4)],
    ids=["training", "untracked", "by hand"],
)
def test_only_masks_before_a_norm_answer_for_the_batch(norm):
    model = nn.Sequential(lbd.LearnableDropout(0.3), norm, lbd.LearnableDropout(0.3))
    assert credits(model) == [True, False]


def test_a_norm_may_start_and_stop_training():
    model = nn.Sequential(nn.BatchNorm1d(4), lbd.LearnableDropout(0.3), nn.BatchNorm1d(4))
    for training in (False, True, False):
        model[2].train(training)
        assert credits(model) == [training]


def test_a_norm_that_is_skipped_in_the_first_step_counts():
    model = nn.Sequential(nn.BatchNorm1d(4), lbd.LearnableDropout(0.3))
    assert credits(model, model[1]) == [False]  # As when it runs before the closure.
    model = nn.Sequential(lbd.LearnableDropout(0.3), nn.BatchNorm1d(4))
    credits(model, model[0])
    assert credits(model) == [True]


@pytest.mark.slow
def test_a_model_that_was_compiled_before_the_first_step():
    model = nn.Sequential(lbd.LearnableDropout(0.3), nn.BatchNorm1d(4), lbd.LearnableDropout(0.3))
    compiled = torch.compile(model, backend="aot_eager")
    compiled(torch.randn(6, 4))
    assert credits(model, compiled) == [True, False]
