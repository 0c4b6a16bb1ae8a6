"""Noise from a generator of Python's or NumPy's is drawn anew for each sample."""

import collections
import functools
import importlib
import random
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import nn

import lbd
from lbd._prediction import generators
from tests.prediction.nets import Net

RNG = np.random.default_rng(0)
HELPERS = ModuleType("helpers")
HELPERS.rng = random.Random(0)


def a_draw():
    return RNG.random()


def after(calls):
    inner = after(calls - 1) if calls else a_draw
    return lambda *_: inner()


class Jitter(nn.Dropout):
    def forward(self, x):
        return super().forward(x) + a_draw()


class Tool:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng(0)

    @staticmethod
    def draw():
        return a_draw()


class Fresh:
    def __init__(self, seed):
        self.value = random.Random(seed).random()


class Chosen(Net):
    def draw(self):
        return a_draw()

    def validation_step(self, table):
        return np.random.default_rng().permutation(table)


def jittered(amount, **parts):
    return Net(lambda m, x, *rest: m.drop(x) + amount(m, *rest), drop=nn.Dropout(), **parts)


def hooked():
    model = nn.Sequential(nn.Dropout())
    model[0].register_forward_hook(lambda module, args, y: y + a_draw())
    return model


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), random.Random(0))


def innermost(value):
    return innermost(value[0]) if isinstance(value, list) else value


MODELS = {
    "attribute": lambda: jittered(lambda m: m.rng.random(), rng=np.random.default_rng(0)),
    "list": lambda: jittered(lambda m: m.rngs[0].rand(), rngs=[np.random.RandomState(0)]),
    "method": lambda: jittered(lambda m: m.draw(0, 1), draw=random.Random(0).uniform),
    "NumPy's method": lambda: jittered(lambda m: m.draw(), draw=np.random.default_rng(0).random),
    "object": lambda: jittered(lambda m: m.tool.rng.random(), tool=SimpleNamespace(rng=RNG)),
    "slot": lambda: jittered(lambda m: m.tool.rng.random(), tool=Tool()),
    "an object's code": lambda: jittered(lambda m: m.tool.draw(), tool=Tool()),
    "deque": lambda: jittered(lambda m: m.rngs[0].random(), rngs=collections.deque([RNG])),
    "last of many": lambda: jittered(lambda m: m.all[-1].random(), all=[*range(999), RNG]),
    "deep in data": lambda: jittered(lambda m: innermost(m.all).random(), all=nested(20)),
    "deep in calls": lambda: jittered(after(20)),
    "global": lambda: nn.Sequential(Jitter()),
    "another file's": lambda: jittered(lambda m: HELPERS.rng.random()),
    "a held file's": lambda: jittered(lambda m: m.helpers.rng.random(), helpers=HELPERS),
    "hook": hooked,
    "made in forward": lambda: jittered(lambda m: np.random.default_rng(m.calls).random()),
    "made by a class": lambda: jittered(lambda m: Fresh(m.calls).value),
    "by getattr": lambda: Chosen(lambda m, x: F.dropout(x) + getattr(m, m.name)(), name="draw"),
    "made of bits": lambda: jittered(lambda m: Generator(np.random.PCG64(m.calls)).random()),
    "bits": lambda: jittered(lambda m: Generator(m.bits).random(), bits=np.random.PCG64(0)),
    "subclass": lambda: jittered(
        lambda m: m.rng.random(), rng=type("Own", (random.Random,), {})(0)
    ),
    "the system's": lambda: jittered(lambda m: m.rng.random(), rng=random.SystemRandom()),
}


def count_distinct(model, *rest):
    return len(lbd.mc_predict(model, torch.zeros(1), *rest, samples=20).samples.unique())


@pytest.mark.parametrize("name", MODELS)
def test_wherever_the_model_keeps_it(name):
    assert count_distinct(MODELS[name]()) == 20


def test_an_argument():
    assert count_distinct(jittered(lambda m, rng: rng.random()), random.Random(0)) == 20
    assert count_distinct(jittered(lambda m, x: Generator(x).random()), np.random.PCG64(0)) == 20


def test_a_global_that_is_set_after_the_first_call(monkeypatch):
    model = nn.Sequential(Jitter())
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "a_draw", lambda: 0)
        assert count_distinct(model) == 1
    assert count_distinct(model) == 20


LIBRARY = """
import random
from torch import nn

RNG = random.Random(0)

def draw():
    return RNG.random()

class Base(nn.Dropout):
    def forward(self, x):
        return super().forward(x) + self.offset()
"""


def test_an_installed_library(tmp_path, monkeypatch, request):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "a_noisy_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    library = importlib.import_module("a_noisy_library")
    request.addfinalizer(lambda: sys.modules.pop(library.__name__))

    class Derived(library.Base):
        def offset(self):
            return a_draw()

    assert count_distinct(jittered(lambda m: library.draw())) == 20
    assert count_distinct(Derived()) == 20


def test_a_model_that_is_too_large_to_search_runs_whole(monkeypatch):
    monkeypatch.setattr(generators, "_MOST_OBJECTS", 10)
    assert count_distinct(MODELS["deep in data"]()) == 20


def test_a_generator_that_the_run_leaves_alone_costs_no_runs():
    model = jittered(lambda m: 0, rng=np.random.default_rng(0))
    assert count_distinct(model) == 1
    assert model.calls == 1


def test_a_method_that_forward_does_not_call_costs_no_runs():
    model = Chosen(lambda m, x: F.dropout(x))
    assert count_distinct(model) == 1
    assert model.calls == 1


@pytest.mark.parametrize("has_adapter", [False, True])
def test_generators_elsewhere_in_a_library_cost_no_runs(has_adapter):
    transformers, peft = map(pytest.importorskip, ["transformers", "peft"])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    calls = []
    model.classifier.register_forward_hook(lambda *_: calls.append(1))
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"]))
    for _ in range(2):  # The first call also looks for modules that drop only in training mode.
        calls.clear()
        lbd.mc_predict(model, torch.ones(1, 4, dtype=torch.long))
    assert len(calls) == 1
