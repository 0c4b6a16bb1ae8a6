"""convert reads a method's names as Python does, and leaves the model's classes alone."""

import abc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd

p = 0.9  # No method below means this one.


class Comprehension(nn.Module):
    def forward(self, x):
        return sum([F.dropout(x, p, self.training) for p in (0.1, 0.2)])


class Lambda(nn.Module):
    def forward(self, x):
        return sum(map(lambda p: F.dropout(x, p, self.training), (0.1, 0.2)))  # noqa: C417


class AnotherSelf(nn.Module):
    p = 0.9

    def forward(self, x, other):
        def inner(self):
            return F.dropout(x, self.p, self.training)

        return inner(other)


class Argument(nn.Module):
    p = 0.9

    def forward(self, x, rate=None):
        if rate is None:
            rate = self.p if self.training else 0.0
        return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)


@pytest.mark.parametrize("cls", [Comprehension, Lambda, AnotherSelf, Argument])
def test_a_rate_that_is_a_local_name_is_not_guessed(cls):
    report = lbd.convert(model := nn.ModuleList([cls(), nn.Dropout()]), "learnable", learn="all")
    assert list(lbd.integrations.drop_rates(model)) == ["1"]
    (line,) = [why for name, why in (report.converted | report.skipped).items() if name != "1"]
    assert ("more than one self" if cls is AnotherSelf else "known only at the call") in line
    if cls in (Comprehension, Lambda):
        assert (model[0](torch.ones(10**5)) == 0).float().mean() == pytest.approx(0.02, abs=0.003)


SEEN = []


class Meta(abc.ABCMeta):
    def __init__(cls, *args, **options):
        super().__init__(*args)
        SEEN.append(cls)


class Base(nn.Module, metaclass=Meta):
    def __init_subclass__(cls, *, label):
        SEEN.append(label)


class Block(Base, label="block"):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training)


def test_no_registry_hears_of_the_conversion():
    before, block = list(SEEN), Block()
    lbd.convert(block, "learnable")
    assert (SEEN, isinstance(block, Block)) == (before, True)
    assert (block(torch.ones(99)) == 0).any()

    class Later(Block, label="later"):
        pass

    assert SEEN[len(before) :] == ["later", Later]
