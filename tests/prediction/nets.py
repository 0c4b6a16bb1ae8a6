"""Small models for the tests of mc_predict, and the plain loop that it must agree with."""

import copy
import functools

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_upper_left
from torchvision.ops import StochasticDepth

import lbd
from lbd.baselines import ConcreteDropout, GaussianDropout


class Net(nn.Module):
    """A model whose forward is ``function(self, *args)``. It counts its calls."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.calls = function, 0
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        self.calls += 1
        return self.function(self, *args, **kwargs)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Dropout(0.3)

    def forward(self, x):
        return self.inner(x) if self.training else x


class Attention(nn.Module):
    """Its output is linear in the masks."""

    def __init__(self, **options):
        super().__init__()
        self.rate, self.options = 0.3, options

    def forward(self, x):
        p = self.rate if self.training else 0.0
        kv = x[:, :1] if "enable_gqa" in self.options else x
        return F.scaled_dot_product_attention(x, kv, kv, dropout_p=p, **self.options)


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training)


class MultiHead(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.inner = nn.MultiheadAttention(4, 2, 0.3, batch_first=True)
        self.need_weights = need_weights

    def forward(self, x):
        x = x.flatten(1, 2)
        return self.inner(x, x, x, need_weights=self.need_weights)[0].reshape(-1, 2, 3, 4)


class OurFunctions(nn.Module):
    def __init__(self, attends):
        super().__init__()
        self.attends, self.logit = attends, nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, x):
        if self.attends:
            logit = self.logit[0] if self.training else None
            return lbd.functional.scaled_dot_product_attention(x, x, x, keep_logit=logit)
        options = {"channels": True, "activation": "relu", "residual": x}
        return lbd.functional.dropout(x, self.logit, training=self.training, **options)


def converted(build, **options):
    model = nn.Sequential(build())
    lbd.convert(model, "learnable" if options else "frozen", **options)
    return model


def with_rates(layer):
    layer.keep_logit.data = torch.linspace(0, 2, len(layer.keep_logit))
    return layer


def with_causal_bias(self, x):
    return F.scaled_dot_product_attention(x, *[x[:, :, 1:]] * 2, causal_upper_left(3, 2), 0.3)


def fused(self, x):
    return self.drop(x, bias=x.new_ones(4), residual=x)


_HIDDEN = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
# Each keeps the shape [N, 2, 3, 4], and its output is linear in its noise.
NOISES = {
    "Dropout": lambda: nn.Dropout(0.3),
    "in place": lambda: nn.Dropout(0.3, inplace=True),
    "Dropout2d": lambda: nn.Dropout2d(0.3),
    "Dropout3d, unbatched": lambda: nn.Dropout3d(0.3),
    "AlphaDropout": lambda: nn.AlphaDropout(0.3),
    "FeatureAlphaDropout": lambda: nn.FeatureAlphaDropout(0.3),
    "F.dropout": Functional,
    "F.dropout, converted": functools.partial(converted, Functional),
    "F.dropout, learned": functools.partial(converted, Functional, learn="all"),
    "functional.dropout": lambda: OurFunctions(False),
    "functional attention": lambda: OurFunctions(True),
    "under an if": Gated,
    "timm's DropPath": lambda: timm.layers.DropPath(0.3),
    "StochasticDepth": lambda: StochasticDepth(0.3, "row"),
    "attention": Attention,
    "causal attention": lambda: Attention(is_causal=True, scale=0.3),
    "masked attention": lambda: Attention(attn_mask=_HIDDEN),
    "attention with a CausalBias": lambda: Net(with_causal_bias),
    "grouped attention": lambda: Attention(enable_gqa=True),
    "attention, converted": functools.partial(converted, Attention),
    "attention, learned": functools.partial(converted, Attention, learn=["attention"]),
    "MultiheadAttention": lambda: MultiHead(False),
    "MultiheadAttention with weights": lambda: MultiHead(True),
    "LearnableDropout": lambda: with_rates(lbd.LearnableDropout(num_features=3, dim=2)),
    "fused": lambda: Net(fused, drop=lbd.LearnableDropout(0.3, activation="gelu")),
    "LearnableDropout2d": lambda: with_rates(lbd.LearnableDropout2d(num_features=2)),
    "LearnableDropPath": lambda: lbd.LearnableDropPath(0.3),
    "Gaussian": lambda: GaussianDropout(0.3, channels=True),
    "Concrete": lambda: with_rates(ConcreteDropout(temperature=0.7, num_features=4)),
    "VariationalLinear": lambda: lbd.VariationalLinear(4, 4, init_log_sigma2=-2),
    "VariationalConv2d": lambda: lbd.VariationalConv2d(2, 2, 3, padding=1, init_log_sigma2=-2),
    "in groups": lambda: lbd.VariationalLinear(4, 4, init_log_sigma2=-2, group_sparsity=True),
}
each_noise = pytest.mark.parametrize("noise", NOISES)


@torch.no_grad()
def in_training(model, *args, count=400, pick=lambda result: result, **kwargs):
    """Return samples from a plain loop in ``train()``, with batch statistics frozen."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval()
    runs = (model(*copy.deepcopy(args), **kwargs) for _ in range(count))
    return torch.stack([pick(result) for result in runs])


def assert_alike(result, samples, tolerance=0.15):
    """The result has the mean and variance of these samples, to within their own error."""
    variance = samples.var(0)
    assert variance.sum() > 0
    assert (result.mean - samples.mean(0)).square().sum() < tolerance**2 * variance.sum()
    assert (result.variance - variance).norm() < 2 * tolerance * variance.norm()
    assert float(result.variance.sum() / variance.sum()) == pytest.approx(1, abs=tolerance)
