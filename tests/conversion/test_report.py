"""Every dropout is converted, or else listed with a reason."""

import copy
import functools
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import lbd
from lbd.integrations import drop_rates


def drop_add(x, residual, rate, training):
    return residual + F.dropout(x, p=rate, training=training)


def bias_drop_add(x, bias, *, rate, on):
    return drop_add(x + bias, 0, rate, on)


def attend(x, rate):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)


class Base(nn.Module):
    rate = 0.25


class Helped(Base):
    def forward(self, x):
        return drop_add(x, 0, self.rate, self.training)


class Nested(Base):
    def forward(self, x):
        return bias_drop_add(x, 0, rate=self.rate, on=self.training)


class Attending(Base):
    def forward(self, x):
        eye = torch.eye(8).expand(len(x), 1, 8, 8)
        return attend(eye, self.rate if self.training else 0.0)[:, 0] * x[:, :8, None]


class Aliased(Base):
    def forward(self, x):
        drop = F.dropout
        return drop(x, self.rate, self.training)


class Importing(Base):
    def forward(self, x):
        import torch.nn.functional as functional

        return functional.dropout(x, self.rate, self.training)


class Inheriting(Helped):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("cls", [Helped, Nested, Attending, Aliased, Importing, Inheriting])
def test_a_call_that_is_made_indirectly_learns(cls):
    model, x = cls(), torch.ones(500, 40)
    example = x if cls is Inheriting else None
    assert not lbd.convert(model, "learnable", learn="all", example_inputs=example).skipped
    (name,) = drop_rates(model)
    for rate in (0.25, 0.5):
        assert (model(x) == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
        (logit := model.get_submodule(name).keep_logit).data.zero_()
    model(x).square().sum().backward()
    assert logit.grad != 0
    assert model.eval()(x).all()
    assert lbd.mc_predict(model, x[:9], samples=30).variance.min() > 0


class Holding(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Static(nn.Module):
    @staticmethod
    def noise(x):
        return F.dropout(x, 0.2)

    def forward(self, x):
        return self.noise(x)


class Building(nn.Module):
    def forward(self, x):
        return nn.Dropout(0.2)(x)


class Passing(nn.Module):
    def forward(self, x):
        return next(map(F.dropout, [x]))


class Alpha(nn.Module):
    def forward(self, x):
        return F.alpha_dropout(x, 0.2, self.training)


class OddDropPath(nn.Module):
    """Its rate is the chance of keeping."""

    def __init__(self):
        super().__init__()
        self.drop_prob = 0.2

    def forward(self, x):
        shape = len(x), *[1] * (x.dim() - 1)
        return x * (torch.rand(shape) < self.drop_prob) / self.drop_prob if self.training else x


OUT_OF_REACH = {
    "a function that the module holds": lambda: Holding(F.dropout),
    "the module holds": lambda: Holding(functools.partial(F.dropout, p=0.2)),
    "not a method": lambda: Holding(lambda x: F.dropout(x, 0.2)),
    "module holds": Static,
    "build new dropout layers": Building,
    "passed on as a value: F.dropout": Passing,
    "no counterpart: F.alpha_dropout": Alpha,
    "at its rate": OddDropPath,
}


@pytest.mark.parametrize("example", [None, torch.ones(3, 4)], ids=["from the code", "from a run"])
@pytest.mark.parametrize("reason", OUT_OF_REACH)
def test_dropout_that_is_out_of_reach_is_listed_once(reason, example):
    model = nn.Sequential(OUT_OF_REACH[reason](), nn.Dropout())
    ((name, found),) = lbd.convert(model, "frozen", example_inputs=example).skipped.items()
    assert (name[0], reason in found) == ("0", True)


def test_example_inputs_show_dropout_that_no_code_names():
    model = nn.Sequential(Holding(eval("lambda x: getattr(F, 'dropout')(x)")), nn.Dropout())
    report = lbd.convert(model, "frozen", example_inputs=torch.ones(3))
    assert "it ran on the example inputs" in report.skipped["0.dropout()"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["BOFT", "OFT"])
def test_an_adapter_whose_dropout_is_of_another_kind_is_left_alone(kind, rate):
    options = {"boft_block_size": 4, "boft_dropout": rate}
    if kind == "OFT":
        options = {"r": 0, "oft_block_size": 4, "module_dropout": rate}
    config = getattr(peft, f"{kind}Config")(target_modules=["0"], **options)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), config)
    with pytest.raises(ValueError, match="a dropout of its own"):
        lbd.convert(model, "learnable", adapters=True)


def test_the_work_grows_linearly_with_the_blocks():
    def calls(blocks):
        layer = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
        model, count = nn.Sequential(*(nn.Sequential(Helped(), layer) for _ in range(blocks))), [0]
        model = nn.Sequential(*(copy.deepcopy(block) for block in model))
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            lbd.convert(model, "learnable", learn="all")
            lbd.revert(model)
        finally:
            sys.setprofile(None)
        return count[0]

    calls(1)  # It reads the classes' code.
    assert calls(80) < 4.2 * calls(20)


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_a_plain_function_with_several_rates_is_entered_only_if_one_is_above_0(rate):
    attention = torchvision.models.swin_transformer.ShiftedWindowAttention
    model = nn.Sequential(attention(8, [2, 2], [0, 0], 2, dropout=rate), nn.Dropout())
    assert ("0.dropout_call_0" in lbd.convert(model, "frozen").converted) == (rate > 0)
    y = model[0](torch.randn(50, 4, 4, 8))
    assert (y == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
