"""Noise that does not come from torch is drawn anew for each sample."""

import collections
import ctypes
import functools
import importlib
import random
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image
from torch import nn

import lbd
from lbd._prediction import search
from tests.prediction.nets import Net

RNG = np.random.default_rng(0)
LIBC = ctypes.CDLL(None)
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
    def forward(m, x, *rest):
        return m.drop(x).double() + amount(m, *rest)  # In float32, two draws could be equal.

    return Net(forward, drop=nn.Dropout(), **parts)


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
    "secrets": lambda: jittered(lambda m: int(secrets.token_hex(6), 16)),
    "a C library's": lambda: jittered(lambda m: LIBC.rand()),
    "a C function's": lambda: jittered(lambda m: m.draw(), draw=LIBC.rand),
    "an extension's": lambda: jittered(lambda m: np.std(Image.effect_noise((9, 9), 50))),
    "a sampler of SciPy's": lambda: jittered(
        lambda m: m.points.random()[0, 0], points=scipy.stats.qmc.Sobol(1, seed=0)
    ),
}


def count_distinct(model, *rest):
    LIBC.srand(0)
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


INNER = """
import ctypes, random

RNG = random.Random(0)

def kept():
    return RNG.random()

def made():
    return random.Random().random()

def compiled():
    return ctypes.CDLL(None).rand()
"""
OUTER = """
import random
import an_inner_library as inner
from torch import nn

RNG = random.Random(0)

def draw(how):
    return RNG.random() if how else 0

def kept(how):
    return inner.kept() if how else 0

def made(how):
    return inner.made() if how else 0

def compiled(how):
    return inner.compiled() if how else 0

class Base(nn.Dropout):
    def forward(self, x):
        return super().forward(x) + self.offset()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("env") / "site-packages").mkdir()
    (folder / "an_inner_library.py").write_text(INNER)
    (folder / "an_outer_library.py").write_text(OUTER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("an_outer_library")
    del sys.modules["an_inner_library"], sys.modules["an_outer_library"]


@pytest.mark.parametrize("name", ["draw", "kept", "made", "compiled"])
def test_a_library_costs_runs_only_in_the_calls_in_which_it_draws(library, name):
    model = jittered(lambda m, how: m.draw(how), draw=getattr(library, name))
    for draws in (False, True, False):
        model.calls = 0
        assert count_distinct(model, draws) == model.calls == (20 if draws else 1)


def test_a_library_that_calls_the_users_method(library):
    class Derived(library.Base):
        def offset(self):
            return a_draw()

    assert count_distinct(Derived()) == 20


def test_compiled_code_that_only_transformers_calls():
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    pieces = tokenizers.models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.5)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pieces))
    model = jittered(lambda m: len(m.tokenizer("aa " * 200).input_ids), tokenizer=tokenizer)
    assert count_distinct(model) > 1


def test_a_draw_on_another_thread(library):
    with ThreadPoolExecutor(1) as pool:
        assert count_distinct(jittered(lambda m: pool.submit(library.made, True).result())) == 20


def test_a_rare_draw_of_an_extension():
    """Two runs would usually agree."""
    LIBC.srand(0)
    model = jittered(lambda m: LIBC.rand() % 10 == 0)
    result = lbd.mc_predict(model, torch.zeros(1), samples=500)
    assert result.mean.item() == pytest.approx(0.1, abs=0.05)


def test_a_debuggers_trace_function_stays(library):
    def debugger(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert count_distinct(jittered(lambda m: library.made(True))) == 20
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


def test_tracing_ends_after_an_error():
    before = sys.gettrace()
    with pytest.raises(ZeroDivisionError):
        count_distinct(jittered(lambda m: LIBC.rand() / 0))
    assert sys.gettrace() is before


@torch.library.custom_op("lbd_tests::shaken", mutates_args=())
def shaken(x: torch.Tensor) -> torch.Tensor:
    return x + LIBC.rand()


def test_an_operator_before_the_first_dropout():
    model = Net(lambda m, x: torch.ops.lbd_tests.shaken(x) + F.dropout(x))
    assert count_distinct(model) == 20


def test_torchs_own_operators_cost_no_runs():
    marked = torch.profiler.record_function("all")
    model = Net(marked(lambda m, x: torch.ops.aten.neg.default(F.dropout(x))))
    assert count_distinct(model) == model.calls == 1


def test_compiled_code_that_the_model_only_holds_costs_no_runs():
    model = Net(lambda m, x: F.dropout(x), table=pytest.importorskip("pandas").DataFrame([1]))
    assert count_distinct(model) == model.calls == 1


def test_a_model_that_is_too_large_to_search_runs_whole(monkeypatch):
    monkeypatch.setattr(search, "_MOST_OBJECTS", 10)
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
    model.unused = np.random.default_rng(0)
    calls = []
    model.classifier.register_forward_hook(lambda *_: calls.append(1))
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"]))
    for _ in range(2):  # The first call also looks for modules that drop only in training mode.
        calls.clear()
        lbd.mc_predict(model, torch.ones(1, 4, dtype=torch.long))
    assert len(calls) == 1
