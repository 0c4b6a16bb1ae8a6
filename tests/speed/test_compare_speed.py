"""compare_speed. The clock is a stand-in: speed itself belongs in the benchmarks."""

import copy
import json

import pytest
import torch
from torch import nn

import lbd
from bench.__main__ import main
from bench.speed import vision_models
from bench.speed.models import EVERY
from bench.speed.real_models import Size
from lbd._speed import compare
from tests.bench import datasets_on_disk


def build():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    return nn.Sequential(nn.BatchNorm1d(50), layer).eval()


@pytest.mark.parametrize("converted", [False, True])
def test_each_row_is_the_model_that_it_names_and_the_original_is_untouched(converted, monkeypatch):
    model, x, now = build(), torch.randn(3, 50, 8), [0.0]
    if converted:
        lbd.convert(model, "learnable")
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    classes = [*map(type, model.modules())]

    def loss(twin):
        rates = [m for m in twin.modules() if isinstance(m, lbd.LearnableDropout)]
        now[0] += 4 if not rates else 1 if not rates[0].p else 2 + (rates[0].keep_logit is not None)
        assert twin.training
        return twin(x).square()

    monkeypatch.setattr(compare.time, "perf_counter", lambda: now[0])
    with torch.no_grad():
        report = lbd.compare_speed(model, loss, rounds=5)
    ratios = {name: (t.ratio, *t.interval) for name, t in report.timings.items()}
    expected = {"stock": 1, "no dropout": 0.25, "frozen": 0.5, "learnable": 0.75}
    assert ratios == {name: (ratio,) * 3 for name, ratio in expected.items()}
    stock, none, frozen, learnable = (t.saved_bytes for t in report.timings.values())
    assert 0.97 * none < frozen < 1.03 * none < learnable < stock / 2
    assert "4 dropout sites" in str(report)
    assert "the step is faster than the stock one" in str(report)

    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert [*map(type, model.modules())] == classes
    assert not any(m.training or m._forward_pre_hooks for m in model.modules())
    assert all(p.grad is None for p in model.parameters())


def test_what_it_refuses():
    model, x = build(), torch.randn(3, 50, 8)
    for arguments, options, error, message in (
        ((model, lambda _: model(x).sum()), {}, ValueError, "ran the original model"),
        ((model, lambda m: m(x).sum().item()), {}, TypeError, "must return a tensor"),
        ((model, x), {}, TypeError, "a function of the model"),
        ((model, print), {"rounds": 2}, ValueError, "5 rounds or more"),
        ((nn.Linear(8, 8), print), {}, ValueError, "found nothing"),
    ):
        with pytest.raises(error, match=message):
            lbd.compare_speed(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("models", len(EVERY)), ("attention", 1)])
def test_the_benchmarks_write_their_tables(name, rows, tmp_path):
    assert main([name, "--preset", "smoke", "--threads", "1", "--out", str(tmp_path)]) == 0
    assert len(json.loads((tmp_path / f"{name}.json").read_text())["rows"]) == rows
    assert "no dropout" in (tmp_path / f"{name}.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("case", [*vision_models.CASES.values()][:3], ids=lambda case: case.family)
def test_the_peer_that_drops_a_fixed_count_is_the_same_model(case):
    stock, loss = case(Size(torch.device("cpu"), True))
    for module in stock.modules():
        if hasattr(module, "drop_prob"):
            module.drop_prob = 1e-20  # It keeps them all.
        if getattr(module, "gamma", None) is not None:
            nn.init.ones_(module.gamma)
    vision_models.drop_a_fixed_count(peer := copy.deepcopy(stock))
    torch.testing.assert_close(loss(peer), loss(stock))


@pytest.mark.slow
def test_the_fine_tuning_benchmark_writes_its_table(tmp_path):
    datasets_on_disk.cifar10(tmp_path, "binary")
    options = "--data", str(tmp_path), "--out", str(tmp_path), "--threads", "1"
    assert main(["finetune", "--preset", "smoke", *options]) == 0
    assert len(json.loads((tmp_path / "finetune.json").read_text())["runs"]) == 2
