"""F.dropout calls become layers, and go back."""

import copy
import functools
import importlib.util
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import dropout2d as drop_channels

import lbd
from tests.conversion.helpers import picture


def logged(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        self.log.append(method.__name__)
        return method(self, *args, **kwargs)

    return wrapper


class Base(nn.Module):
    def head(self, x, *, scale=2):
        return drop_channels(input=x[..., None, None], training=self.training) * scale

    def forward(self, x):
        return x + 1

    tail = head


class Functional(Base):
    def __init__(self):
        super().__init__()
        self.rate, self.log, self.__gain = 0.25, [], 3
        self.linear = nn.Linear(4, 4)

    @logged
    @torch.enable_grad()
    def forward(self, x, rate=0.0):
        x = F.dropout(
            F.dropout(self.linear(x), self.rate, self.training), 0.1, self.training
        ).tanh()
        x = sum(
            [
                torch.nn.functional.dropout(x, p=float(self.rate), training=self.training)
                for _ in "ab"
            ]
        )
        x = F.dropout(x, rate, self.training)
        x = F.dropout(x, 0.0)
        return self.head(super().forward(x)) * self.__gain


def test_functional_calls_become_layers():
    model, other, x = Functional(), Functional(), torch.randn(6, 4)
    expected, before = model.eval()(x), picture(model)
    report = lbd.convert(model, "learnable")
    layers = [model.get_submodule(name) for name in lbd.integrations.drop_rates(model)]
    assert [layer.p for layer in layers] == [0.1, 0.25, 0.25, 0.5]
    assert isinstance(layers[-1], lbd.LearnableDropout2d)
    assert "known only at the call" in report.converted["dropout_call_3"]
    assert "might drop in eval() too" in report.skipped["dropout_call_4"]
    assert (type(model), other.eval()(x).shape, other._modules.keys()) == (
        Functional,
        expected.shape,
        {"linear"},
    )
    assert torch.equal(model(x), expected)
    assert model.log == ["forward", "forward"]

    calls = []
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: calls.append(layers.index(layer)))
    model.train()(x).sum().backward()
    assert calls == [1, 0, 2, 2, 3]
    assert all(layer.keep_logit.grad.any() for layer in layers)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    lbd.revert(model.eval())
    assert picture(model) == before
    assert twin.dropout_call_0.keep_logit is not layers[0].keep_logit


def test_functional_calls_convert_a_few_at_a_time():
    model = Functional()
    lbd.convert(model, "learnable", include="dropout_call_1")
    lbd.convert(model, "learnable", exclude="dropout_call_2")
    model(torch.randn(6, 4)).sum().backward()
    rates = {name: p.grad for name, p in model.named_parameters() if "keep_logit" in name}
    assert sorted(rates) == [f"dropout_call_{i}.keep_logit" for i in (0, 1, 5)]
    assert all(gradient.any() for gradient in rates.values())


def test_source_that_is_missing_or_has_changed_is_not_used(tmp_path):
    source = (
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n"
        "        return torch.nn.functional.dropout(x + 1, 0.1, self.training)\n"
    )
    namespace, path = {}, tmp_path / "net.py"
    exec(source, namespace)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("net", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(source.replace("x + 1", "x - 1"))
    for cls in (namespace["Net"], module.Net):
        with pytest.raises(ValueError, match="is missing, or has changed"):
            lbd.convert(cls(), "learnable")


def test_a_reverted_or_pruned_model_does_not_need_lbd():
    model = Functional()
    lbd.convert(model, "learnable", insert={"linear": 0.1})
    lbd.convert(model, "variational")
    small, _ = lbd.prune(model)
    lbd.revert(model)
    for net in (model, small):
        torch.save(net, file := io.BytesIO())
        assert b"lbd" not in file.getvalue()
        assert [name for name, _ in net.named_modules()] == ["", "linear"]
