"""kl_divergence and param_groups."""

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli

import lbd


def bernoulli_kl(logit, prior):
    return torch.distributions.kl_divergence(Bernoulli(logits=logit), Bernoulli(1 - prior))


def test_kl_sums_over_features_and_counts_a_shared_rate_for_each():
    each, shared = lbd.LearnableDropout(0.1, num_features=3), lbd.LearnableDropout2d(0.2, prior=0.5)
    model = nn.Sequential(each, shared, each, lbd.LearnableDropout(0.3, learn=False))
    each.keep_logit.data.normal_()
    with pytest.raises(RuntimeError, match=r"LearnableDropout2d '1'.*after a forward pass"):
        lbd.kl_divergence(model)
    for channels in (7, 4):
        model(torch.ones(2, channels, 5, 3))
    kl = lbd.kl_divergence(model)
    model(torch.ones(2, 9, 5, 3))  # Must not disturb the backward below.
    expected = (
        bernoulli_kl(each.keep_logit, 0.1).sum() + 7 * bernoulli_kl(shared.keep_logit, 0.5)[0]
    )
    torch.testing.assert_close(kl, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(value, parameters) for value in (kl, expected))
    )


def test_kl_is_zero_at_the_start_and_finite_at_the_ends():
    drop = lbd.LearnableDropout(0.1, num_features=2)
    assert lbd.kl_divergence(drop) == 0
    drop.keep_logit.data = torch.tensor([-200.0, 200.0])
    kl = lbd.kl_divergence(drop)
    kl.backward()
    assert kl.item() == pytest.approx(-torch.tensor([0.1, 0.9]).log().sum().item(), rel=1e-4)
    assert drop.keep_logit.grad.isfinite().all()


@pytest.mark.parametrize(
    ("consumer", "shape"),
    [
        (nn.Linear(4, 3, bias=False), (4,)),
        (nn.Conv1d(4, 6, 3, padding=2, groups=2, bias=False), (4, 1)),
        (nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), (4, 1, 1)),
    ],
)
def test_the_weight_term(consumer, shape):
    drop = lbd.LearnableDropout(0.2, num_features=4)
    drop.keep_logit.data.normal_()
    norms = consumer(torch.eye(4).view(4, *shape)).flatten(1).square().sum(1)  # Impulse responses.
    term = lbd.kl_divergence(drop, weights={drop: consumer}) - lbd.kl_divergence(drop)
    expected = (norms / (2 * drop.keep_logit.sigmoid())).sum()
    torch.testing.assert_close(term, expected)
    leaves = [drop.keep_logit, consumer.weight]
    torch.testing.assert_close(*(torch.autograd.grad(value, leaves) for value in (term, expected)))


def test_the_weight_term_of_a_frozen_rate():
    drop = lbd.LearnableDropout(0.2, learn=False)
    assert lbd.kl_divergence(drop) == 0
    assert lbd.kl_divergence(drop, weights={drop: torch.ones(2, 4)}) == 5


def test_bad_arguments_of_kl_divergence():
    drop, linear = lbd.LearnableDropout(0.2, num_features=4), nn.Linear(3, 4)
    with pytest.raises(ValueError, match="no lbd layer"):
        lbd.kl_divergence(linear)
    with pytest.raises(ValueError, match=r"has 4 features.*read 3"):
        lbd.kl_divergence(drop, weights={drop: linear})
    with pytest.raises(ValueError, match="keys of weights"):
        lbd.kl_divergence(drop, weights={linear: drop})
    with pytest.raises(TypeError, match="got ReLU"):
        lbd.kl_divergence(drop, weights={drop: nn.ReLU()})
    with pytest.raises(TypeError, match=r"weights=\{dropout"):
        lbd.kl_divergence(drop, weights=True)


def test_param_groups_keep_weight_decay_off_the_rates():
    drop = lbd.LearnableDropout(0.1)
    model = nn.Sequential(nn.Linear(2, 2), drop, drop)
    optimizer = torch.optim.SGD(lbd.param_groups(model, rate_lr=0.5), lr=0.1, weight_decay=1)
    weight, logit = model[0].weight.clone(), drop.keep_logit.clone()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    torch.testing.assert_close(model[0].weight, 0.9 * weight - 0.1)
    torch.testing.assert_close(drop.keep_logit, logit - 0.5)
    with pytest.raises(ValueError, match="rate_lr"):
        lbd.param_groups(model, rate_lr=-1)
