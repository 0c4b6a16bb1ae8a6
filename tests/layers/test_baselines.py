"""Concrete and Gaussian dropout, against their definitions."""

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal, RelaxedBernoulli, kl_divergence

import lbd
from lbd.baselines import ConcreteDropout, GaussianDropout

both = pytest.mark.parametrize("kind", [ConcreteDropout, GaussianDropout])


@pytest.mark.parametrize("learn", [True, False])
def test_the_noise_has_its_distribution(learn):
    ones, levels = torch.ones(200_000), torch.linspace(0.05, 0.95, 10)
    for layer, draws in (
        (
            ConcreteDropout(0.3, temperature=0.5, learn=learn),
            RelaxedBernoulli(0.5, torch.tensor(0.7)),
        ),
        (GaussianDropout(0.3, learn=learn), Normal(0.7, 0.21**0.5)),
    ):
        expected = draws.sample(ones.shape).quantile(levels) / 0.7
        torch.testing.assert_close(layer(ones).quantile(levels), expected, atol=0.015, rtol=0)


@both
def test_the_gradient_is_that_of_the_noise(kind):
    layer, x = kind(0.3, num_features=3), torch.randn(4, 3, dtype=torch.float64)

    def forward(logit):
        torch.manual_seed(1)
        return torch.func.functional_call(layer, {"keep_logit": logit}, x)

    assert torch.autograd.gradcheck(forward, torch.randn(3).double().requires_grad_())


@both
def test_channels_dtypes_and_eval(kind):
    x = torch.ones(6, 5, 4, 4, dtype=torch.bfloat16)
    layer = kind(0.5, num_features=5, channels=True).bfloat16()
    y = layer(x)
    assert (y.dtype, layer.keep_logit.dtype) == (torch.bfloat16, torch.float32)
    assert y.eq(y[:, :, :1, :1]).all()
    assert y.std(0).any()
    assert y.std(1).any()
    assert layer.eval()(x) is x


def test_the_package_treats_them_as_its_own():
    layers = ConcreteDropout(0.3, prior=0.5), GaussianDropout(0.2, num_features=4, prior=0.4)
    model, x = nn.Sequential(*layers, lbd.LearnableDropout(0.1, prior=0.2)), torch.randn(3, 4)
    model(x)
    pairs = [
        (Bernoulli(0.7), Bernoulli(0.5)),
        (Normal(1.0, (0.2 / 0.8) ** 0.5), Normal(1.0, (0.4 / 0.6) ** 0.5)),
        (Bernoulli(0.9), Bernoulli(0.8)),
    ]
    torch.testing.assert_close(lbd.kl_divergence(model), 4 * sum(kl_divergence(*p) for p in pairs))
    assert len(lbd.param_groups(model)[1]["params"]) == 3
    assert lbd.mc_predict(model[:2], x).variance.all()
    with pytest.raises(ValueError, match="temperature must be positive"):
        ConcreteDropout(temperature=0)
