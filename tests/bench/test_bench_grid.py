"""The comparison of RateTuner with a grid search."""

import json

import numpy as np
import pytest
import torch

from bench import tables, texts
from bench.__main__ import main
from bench.grid import searches
from bench.grid.tasks import TASKS
from bench.grid.trials import Way
from bench.report import BenchError
from tests.bench import datasets_on_disk as disk
from tests.bench.test_bench import data  # noqa: F401


def test_the_searches_pick_on_validation_data(data, tmp_path):  # noqa: F811
    data.parent.rename(data.parent.with_name("energy"))
    disk.trec(tmp_path / "trec")
    command = ["grid", "--data", str(tmp_path), "--out", str(tmp_path), "--preset", "smoke"]
    assert main([*command, "--only", "Energy", "LSTM"]) == 0
    document = json.loads((tmp_path / "grid.json").read_text())
    assert list(document["scores"]) == ["LSTM, TREC", "UCI Energy"]
    for ways in document["scores"].values():
        fixed = [runs[0] for label, runs in ways.items() if label.startswith("p=")]
        assert len(fixed) == 5
        for score in ("nll", "scaled_nll"):
            best = min(fixed, key=lambda run: run[f"validation_{score}"])
            assert ways[searches.GRID][0][score] == best[score]
            assert best["validation_scaled_nll"] <= best["validation_nll"] + 1e-3
    assert document["scores"]["UCI Energy"][searches.AVERAGED][0]["rate"] != pytest.approx(0.1)
    for name in ("grid.png", "grid-details.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")

    document["scores"]["UCI Energy"][searches.GRID][0]["nll"] = 7.0
    document["scores"]["UCI Energy"][searches.TUNED][0]["nll"] = 8.0
    (earlier := tmp_path / "earlier.json").write_text(json.dumps(document))
    assert main([*command, "--only", "Energy", "--reuse", str(earlier)]) == 0
    ways = json.loads((tmp_path / "grid.json").read_text())["scores"]["UCI Energy"]
    assert (ways[searches.GRID][0]["nll"], ways[searches.TUNED][0]["nll"] == 8) == (7, False)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("LoRA on DistilGPT2, Shakespeare", {"adapter"}),
        ("ViT, CIFAR-10", {"hidden", "drop path"}),
        ("LSTM, TREC", {"input", "recurrent", "hidden"}),
        ("MiniLM, TREC", {"input", "attention", "hidden"}),
        ("GPT, Shakespeare", {"input", "attention", "hidden"}),
        ("CIFAR-10, CNN", {"hidden"}),
        ("ResNet-18, CIFAR-10", {"hidden", "drop path"}),
        ("MiniLM, MPQA", {"input", "attention", "hidden"}),
        ("GRU, Shakespeare", {"input", "hidden"}),
    ],
)
def test_the_tuner_reaches_every_kind_of_site_in_a_task(tmp_path, name, kinds):
    disk.trec(tmp_path / "trec")
    disk.mpqa(tmp_path / "mpqa")
    disk.shakespeare(tmp_path / "tinyshakespeare")
    disk.cifar10(tmp_path / "cifar10", "binary")
    run = searches.Trainer(name, True, tmp_path, 0, tmp_path)(Way("tuned", 0.1))
    assert set(run["_rates"][-1]) == kinds
    assert np.isfinite(run["nll"])


def test_a_tasks_parts_are_apart_and_scaled_by_the_training_part(data, tmp_path):  # noqa: F811
    data.parent.rename(data.parent.with_name("energy"))
    own = TASKS["UCI Energy"].load(tmp_path, 1)
    targets = [y for _, y in own[:3]]
    assert ([*map(len, targets)], len(torch.cat(targets).unique())) == ([128, 32, 40], 200)
    np.testing.assert_allclose([targets[0].mean(), targets[0].std()], [0, 1], atol=1e-6)
    assert own.test[0].abs().max() < 10  # A constant column stays small.


def test_trec_is_the_same_however_it_is_saved(tmp_path):
    disk.trec(tmp_path)
    clean = texts.trec(tmp_path)
    disk.trec(tmp_path, lambda label, text: f"{label.lower()}:x\t{text}\r\n")
    assert texts.trec(tmp_path) == clean
    disk.trec(tmp_path, lambda label, text: text)
    with pytest.raises(BenchError, match="6 classes"):
        texts.trec(tmp_path)


def test_no_phrase_of_mpqa_is_both_trained_and_tested_on(tmp_path):
    disk.mpqa(tmp_path)
    train, test = texts.mpqa(tmp_path)
    assert (len(train.texts), len(test.texts), len({*train.texts, *test.texts})) == (40, 10, 50)


def test_a_tables_column_of_names_is_left_out(tmp_path):
    (path := tmp_path / "data.csv").write_text("1,2.5,ash\n3,4.5,elm\n5,6.5,oak\n")
    assert tables.read(path).values.tolist() == [[1, 2.5], [3, 4.5], [5, 6.5]]


def test_the_grid_needs_data(capsys):
    assert main(["grid"]) == 2
    assert "needs --data" in capsys.readouterr().err
