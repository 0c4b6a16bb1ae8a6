"""The comparison of RateTuner with a grid search."""

import json

import numpy as np
import torch

from bench.__main__ import main
from bench.grid import tasks
from tests.bench import datasets_on_disk as disk
from tests.bench.test_bench import data  # noqa: F401


def test_the_grid_picks_on_validation_data(data, tmp_path):  # noqa: F811
    data.parent.rename(data.parent.with_name("energy"))
    disk.cifar10(tmp_path / "cifar10", "binary")
    command = ["grid", "--data", str(tmp_path), "--out", str(tmp_path), "--preset", "smoke"]
    assert main([*command, "--only", "Energy", "CIFAR-10, CNN"]) == 0
    document = json.loads((tmp_path / "grid.json").read_text())
    assert list(document["scores"]) == ["UCI Energy", "CIFAR-10, CNN"]
    for ways in document["scores"].values():
        fixed = [runs[0] for label, runs in ways.items() if label.startswith("p=")]
        assert (len(fixed), ways["Grid"]) == (5, [min(fixed, key=lambda run: run["validation"])])
        assert ways["Tuned from 0.1"][0]["rate"] != 0.1
    for name in ("grid.png", "grid-details.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_a_tasks_parts_are_apart_and_scaled_by_the_training_part(data, tmp_path):  # noqa: F811
    own = tasks.load(tasks.TASKS["UCI Energy"]._replace(source="yacht"), tmp_path, 1)
    targets = [y for _, y in own[:3]]
    assert ([*map(len, targets)], len(torch.cat(targets).unique())) == ([128, 32, 40], 200)
    np.testing.assert_allclose([targets[0].mean(), targets[0].std()], [0, 1], atol=1e-6)
    assert own.test[0].abs().max() < 10  # A constant column stays small.


def test_the_grid_needs_data(capsys):
    assert main(["grid"]) == 2
    assert "needs --data" in capsys.readouterr().err
