"""The comparison of the Sparsifier with magnitude and Taylor pruning."""

import json

import pytest
import torch
from torch import nn

from bench.__main__ import main
from bench.compress import command as compress
from bench.compress.peers import PEERS, Peer
from bench.compress.tasks import TASKS
from bench.grid.data import Data
from lbd._sparsifying.schedule import Schedule
from tests.bench import datasets_on_disk as disk


@pytest.mark.slow
def test_every_method_lands_on_the_size(tmp_path):
    disk.trec(tmp_path / "trec")
    disk.cifar10(tmp_path / "cifar10", "binary")
    command = ["compress", "--data", str(tmp_path), "--out", str(tmp_path), "--preset", "smoke"]
    assert main([*command, "--only", "ResNet", "MiniLM"]) == 0
    for task in json.loads((tmp_path / "compress.json").read_text())["tasks"].values():
        dense, *rows = task["rows"]
        assert [row["method"] for row in rows] == ["Sparsifier", *PEERS]
        for row in rows:
            assert row["runs"][0]["kept"] == pytest.approx(row["keep"], rel=0.05)
            assert row["runs"][0]["parameters"] < dense["runs"][0]["parameters"]


def test_both_timed_steps_get_the_same_batch(tmp_path):
    seen, examples = set(), (torch.randn(100, 3), torch.zeros(100, dtype=torch.long))

    def net(data, smoke):
        model = nn.Sequential(nn.Linear(3, 2))
        model.register_forward_pre_hook(lambda _, args: seen.add(args[0].sum().item()))
        return model

    task = TASKS["LeNet-5, MNIST"].for_smoke()
    task = task._replace(net=net, source=lambda *_: Data(examples, examples, examples))
    (job,), _ = compress.plan("tiny", task, tmp_path, "smoke", tmp_path).values()
    compress._step(job, "smoke")
    assert len(seen) == 1


def test_a_job_follows_its_data_into_shared_memory(tmp_path):
    """Sending a job to a worker moves its tensors there, and frees their old memory."""
    examples = torch.randn(100, 3), torch.zeros(100, dtype=torch.long)
    task = TASKS["LeNet-5, MNIST"]._replace(source=lambda *_: Data(examples, examples, examples))
    (job,), _ = compress.plan("tiny", task, tmp_path, "smoke", tmp_path).values()
    assert torch.as_tensor(job.data[0]).data_ptr() == examples[0].data_ptr()
    examples[0].share_memory_()
    assert torch.as_tensor(job.data[0]).data_ptr() == examples[0].data_ptr()


@pytest.mark.parametrize(("name", "stays"), [("Magnitude", [1, 1, 0, 0]), ("Taylor", [0, 1, 1, 0])])
def test_each_peer_keeps_what_its_score_prefers(name, stays):
    model, x = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)), torch.ones(3, 1)
    model[0].weight.data[:, 0] = torch.tensor([-9.0, 3, 2, 1])  # The largest is never active.
    model[0].bias.data.zero_()
    model[2].weight.data.fill_(1)
    peer = Peer(name, model, [model[0]], x, Schedule(0.5, 1))
    model(x).sum().backward()
    peer.before_update()
    peer.step()
    assert model[2].weight.tolist() == [stays]


@pytest.mark.parametrize(("name", "widths"), [("Magnitude", [2, 8]), ("Uniform magnitude", [4, 4])])
def test_uniform_magnitude_cuts_each_layer_alike(name, widths):
    model = nn.Sequential(*(nn.Linear(*n) for n in ((1, 8), (8, 8), (8, 1))))
    for layer in model:
        layer.weight.data.fill_(1)
    model[0].weight.data[0] = model[1].weight.data[:, 0] = 9  # The rest are far below the mean.
    Peer(name, model, model[:2], torch.ones(3, 1), Schedule(0.28, 1)).step()
    kept = [int(layer.weight.any(1).sum()) for layer in model[:2]]
    assert kept == widths
