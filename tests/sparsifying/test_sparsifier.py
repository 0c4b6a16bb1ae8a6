"""The Sparsifier: where it lands, what it keeps, and resuming it."""

import contextlib
import copy
import json
import math
import pickle
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lbd
from lbd._pruning.running import Example
from lbd._sparsifying.saliency import Saliency
from lbd._sparsifying.state import State, read_state
from lbd.integrations import LightningMixin
from tests import models
from tests.integrations.test_trainers import QUIET, trainer_for
from tests.pruning.helpers import Net

X = torch.randn(256, 10, generator=torch.Generator().manual_seed(1))
Y = (X[:, :1] - X[:, 1:2]).abs()
either_kind = pytest.mark.parametrize("groups", [False, True], ids=["weights", "groups"])


def net(groups):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(10, 60), nn.ReLU(), nn.Linear(60, 40), nn.BatchNorm1d(40), nn.ReLU()),
        nn.Linear(40, 1),
    )
    lbd.convert(model, "variational", layer_options={"group_sparsity": groups})
    return model


def start(groups, keep=0.1, steps=100, **options):
    model = net(groups)
    optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.05), lr=0.01)
    return model, optimizer, lbd.Sparsifier(model, keep=keep, total_steps=steps, **options)


def train(model, optimizer, sparsifier, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (F.mse_loss(model(X), Y) + sparsifier.penalty()).backward()
        optimizer.step()
        sparsifier.step()


@either_kind
@pytest.mark.parametrize("keep", [0.5, 0.1])
def test_it_lands_on_the_size_and_the_net_still_fits(groups, keep):
    train(*(parts := start(groups, keep, 150)), 150)
    model = parts[0]
    small, report = lbd.prune(model, example_inputs=X)
    kept = sum(layer.nonzero_weights for layer in report.layers.values())
    assert 1 - lbd.sparsity(model) == pytest.approx(keep, rel=0.05)
    assert kept <= 1.05 * keep * 3040  # prune also drops weights that lead nowhere.
    assert F.mse_loss(small(X), Y) < 0.05 * Y.var()
    if groups:
        assert (
            sum(small[i].weight.numel() for i in (0, 2, 5))
            == kept
            == round(3040 * (1 - lbd.sparsity(model)))
        )
    else:
        assert small[0].weight[:, :2].count_nonzero() > 0.2 * small[0].weight.count_nonzero()
    fresh = net(groups)  # It has the default threshold, and no Sparsifier.
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.eval()(X), small(X), rtol=1e-4, atol=1e-4)


def test_the_penalty_starts_small_whatever_the_models_size():
    lbd.convert(model := models.bert(), "variational")
    assert 0 < lbd.Sparsifier(model, keep=0.1, total_steps=100).penalty() < 0.02


@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_saliency_is_each_examples_squared_gate_gradient(way):
    first, second = nn.Conv1d(2, 4, 2), nn.Conv1d(4, 3, 2)
    model, x = nn.Sequential(first, nn.Tanh(), second), torch.randn(5, 2, 6, requires_grad=True)
    gates = torch.ones(5, 4, 1, requires_grad=True)
    (gradient,) = torch.autograd.grad(second(first(x).tanh() * gates).sin().sum(), gates)
    units = Example.of(x).units(model)
    saliency = Saliency(units, units.free.nonzero()[:, 0], x.device)
    y = model(x) if way == "plain" else checkpoint(model, x, use_reentrant=False)
    (1000 * y.sin().sum()).backward()
    saliency.end_step(0)
    expected = gradient.square().sum((0, 2))
    torch.testing.assert_close(saliency.mean, expected / expected.sum())
    (math.inf * model(x).sum()).backward()
    saliency.end_step(1)
    torch.testing.assert_close(saliency.mean, expected / expected.sum())


def test_of_two_units_that_give_as_much_the_one_with_more_work_goes():
    def forward(m, x):
        return m.b(m.a(x).mean(1)) + m.d(m.c(x.mean(1)))

    first, last = lbd.VariationalLinear(3, 4, group_sparsity=True), nn.Linear(4, 1)
    model = Net(forward, a=first, b=last, c=copy.deepcopy(first), d=copy.deepcopy(last))
    groups = lbd.Sparsifier(
        model, keep=0.75, total_steps=1, example_inputs=torch.ones(2, 9, 3)
    )._groups
    groups.saliency.mean.fill_(1)
    with torch.no_grad():
        groups.cut_to(0.75)
    assert [int(layer.weight.any(1).sum()) for layer in (model.a, model.c)] == [2, 4]


@either_kind
@pytest.mark.parametrize("stop", [0, 7, 15])
def test_a_resumed_run_repeats_a_whole_one(groups, stop):
    train(*(whole := start(groups, steps=20)), 20)
    train(*(first := start(groups, steps=20)), stop)
    saved, rng = [part.state_dict() for part in first], torch.get_rng_state()
    saved[2] = json.loads(json.dumps(saved[2]))
    for part, state in reversed([*zip(second := start(groups, steps=20), saved, strict=True)]):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    train(*second, 20 - stop)
    torch.testing.assert_close(second[0].state_dict(), whole[0].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_opens_and_a_wrong_one_changes_nothing(version):
    path = Path(__file__).parents[1] / f"data/sparsifier-format-{version}.json"
    state = json.loads(path.read_text())
    sparsifier = start(True, example_inputs=X)[2]
    sparsifier.load_state_dict(state)
    now = sparsifier.state_dict()
    assert (now["format"], now["steps"], now["groups"]) == (2, state["steps"], state["groups"])
    for bad, message in [
        (state | {"format": 3}, "upgrade"),
        (state | {"steps": -1}, "damaged"),
        (state | {"groups": state["groups"] | {"cut": [100]}}, "damaged"),
        (State(1, {"saliency": [0.0], "cut": []}).written(), "for 1 units"),
        (State(1, None).written(), "Only one"),
    ]:
        with pytest.raises(ValueError, match=message):
            sparsifier.load_state_dict(bad)
        assert sparsifier.state_dict() == now


def test_no_flipped_bit_gives_another_state():
    train(*(parts := start(True, steps=20)), 4)
    state = parts[2].state_dict()
    whole = json.dumps(state).encode()
    for place in [*range(80), *range(len(whole) - 80, len(whole))]:
        for bit in range(8):
            flipped = whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :]
            with contextlib.suppress(ValueError):
                assert read_state(json.loads(flipped)).written() == state


@pytest.mark.parametrize("example", [None, X[:, :4]])
def test_a_run_resumes_from_a_release_that_found_other_units(example):
    """That one could not narrow the layer before the gate."""
    stored = torch.load(Path(__file__).parents[1] / "data/sparsifier-run-format-1.pt")
    first, second = (lbd.VariationalLinear(4, n, group_sparsity=True) for n in (8, 24))
    model = nn.Sequential(first, nn.GLU(), second, nn.ReLU(), nn.Linear(24, 1))
    sparsifier = lbd.Sparsifier(model, keep=0.5, total_steps=20, example_inputs=example)
    sparsifier.load_state_dict(stored["sparsifier"])
    model.load_state_dict(stored["model"])
    assert sparsifier.state_dict() == stored["sparsifier"]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        (sparsifier.penalty() + F.mse_loss(model(X[:, :4]), Y)).backward()
        optimizer.step()
        sparsifier.step()
    assert not second.weight[stored["sparsifier"]["groups"]["cut"]].any()
    assert lbd.sparsity(model) == pytest.approx(0.5, abs=0.04)  # A unit is 3% or more.


@pytest.mark.parametrize("steps", [0, 3])
def test_a_model_can_be_copied_at_any_step(steps):
    train(*(parts := start(True, steps=20)), steps)
    for twin in (copy.deepcopy(parts[0]), pickle.loads(pickle.dumps(parts[0]))):
        twin(X).sum().backward()
        assert twin[0].weight.grad.any()


def test_what_is_wrong_is_named():
    for model, keep, message in [
        (net(True), 10, "For a quarter, pass 0.25"),
        (nn.Linear(2, 2), 0.5, "no variational layer"),
        (net(True).to("meta"), 0.5, "meta"),
        (net(True), 0.001, "out of reach.*'5', since they are the model's outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            lbd.Sparsifier(model, keep=keep, total_steps=5, example_inputs=X)
    model, optimizer, sparsifier = start(True)
    with pytest.raises(RuntimeError, match=r"Add sparsifier.penalty\(\)"):
        sparsifier.step()
    with pytest.raises(RuntimeError, match="or pass example_inputs"):
        train(model.eval(), optimizer, sparsifier, 1)


class Module(LightningMixin, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net(True)

    def training_step(self, batch):
        torch.manual_seed(self.global_step)
        return F.mse_loss(self.net(batch[0]), batch[1]) + self.sparsifier.penalty()

    def configure_optimizers(self):
        return torch.optim.Adam(lbd.param_groups(self, rate_lr=0.05), lr=0.01)

    def configure_sparsifier(self):
        return lbd.Sparsifier(self, keep=0.3, total_steps=self.trainer.estimated_stepping_batches)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|callbacks used)")
def test_lightning_sparsifies_and_resumes(tmp_path):
    def fit(module, path=None, **options):
        trainer = lightning.Trainer(**QUIET | {"max_epochs": 3, "accelerator": "cpu"} | options)
        trainer.fit(module, DataLoader([(X, Y)] * 3, batch_size=None), ckpt_path=path)
        return copy.deepcopy(module)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(Module(), callbacks=[saver], enable_checkpointing=True)
    assert lbd.sparsity(whole) == pytest.approx(0.7, abs=0.015)
    resumed = fit(Module(), tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@either_kind
def test_the_trainer_sparsifies_and_resumes(tmp_path, groups):
    def build(folder):
        torch.manual_seed(0)
        options = {"include": "**.intermediate", "layer_options": {"group_sparsity": groups}}
        lbd.convert(model := models.bert(), "variational", **options)
        arguments = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}
        return trainer_for(model, "class", folder, options={"keep": 0.25}, **arguments)

    (whole := build(tmp_path)).train()
    assert lbd.sparsity(whole.model) == 0.75
    (resumed := build(tmp_path / "again")).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_the_trainers_kl_warms_up(tmp_path):
    def losses(**options):
        torch.manual_seed(0)
        lbd.convert(model := models.bert(), "variational")
        arguments = {"max_steps": 4, "logging_steps": 1, "learning_rate": 0}
        trainer = trainer_for(
            model, "class", tmp_path, options={"rate_lr": 0, **options}, **arguments
        )
        trainer.train()
        return torch.tensor([row["loss"] for row in trainer.state.log_history[:4]])

    without = losses(kl_weight=0)
    shares = (losses(kl_warm_up=0.5) - without) / (losses(kl_warm_up=0) - without)
    assert shares.tolist() == pytest.approx([0, 0.5, 1, 1], abs=1e-3)


@either_kind
@pytest.mark.filterwarnings("error")
def test_a_fused_optimiser_is_not_taken_for_one_that_lacks_the_variances(groups):
    model, _, sparsifier = start(groups)
    train(model, torch.optim.Adam(lbd.param_groups(model), fused=True), sparsifier, 70)
    assert lbd.sparsity(model) == pytest.approx(0.9, abs=0.01)


def test_a_converted_groups_penalty_is_in_proportion_to_its_kl():
    model, _, sparsifier = start(True)
    rates = lbd.param_groups(model)[1]["params"]
    assert all((rate == rate[:, :1]).all() for rate in rates)
    penalty, kl = sparsifier.penalty(), lbd.kl_divergence(model)
    leaves = [*rates, model[0].weight]
    pairs = zip(*(torch.autograd.grad(x.log(), leaves) for x in (penalty, kl)), strict=True)
    for ours, expected in pairs:
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_units_can_go_through_a_rate_for_each_feature(activation):
    drop = lbd.LearnableDropout(0.1, num_features=20, activation=activation)
    model = nn.Sequential(
        lbd.VariationalLinear(10, 20, group_sparsity=True), drop, nn.Linear(20, 1)
    )
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, lbd.Sparsifier(model, keep=0.25, total_steps=4), 4)
    assert lbd.prune(model)[0][0].out_features == 5
