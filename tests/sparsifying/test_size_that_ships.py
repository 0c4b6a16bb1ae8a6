"""A best checkpoint, an early stop and a moving average all have the size that was asked for."""

import copy

import lightning
import pytest
import torch
import transformers as hf
from lightning.pytorch import callbacks
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import lbd
from lbd.integrations.huggingface import Trainer
from tests import models
from tests.integrations.test_trainers import QUIET
from tests.sparsifying.test_sparsifier import Module, X, Y, either_kind, net, start, train


def kept(model):
    return 1 - lbd.sparsity(model)


@either_kind
def test_moving_averages_get_the_cuts_and_other_copies_do_not(groups):
    model = net(groups)
    early = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    teacher, snapshot, by_hand = (copy.deepcopy(model) for _ in range(3))
    optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.05), lr=0.01)
    sparsifier = lbd.Sparsifier(model, keep=0.25, total_steps=60)
    late, shadow = AveragedModel(model), [p.detach().clone() for p in model.parameters()]
    for step in range(60):
        train(model, optimizer, sparsifier, 1)
        early.update_parameters(model)
        for own, other, p in zip(by_hand.parameters(), shadow, model.parameters(), strict=True):
            own.data.lerp_(p.data, 0.1)
            other.lerp_(p.data, 0.01)
        if step > 10 and step % 7 == 0:
            late.update_parameters(model)
        if step == 12:
            snapshot.load_state_dict(saved := copy.deepcopy(model.state_dict()))
    for average in early.module, late.module, by_hand:
        assert kept(average) == pytest.approx(kept(model), abs=0.005)
        small, _ = lbd.prune(average)
        assert not groups or repr(small) == repr(lbd.prune(model)[0])
    assert all(teacher[i].weight.all() for i in (0, 2, 5))
    torch.testing.assert_close(snapshot.state_dict(), saved, rtol=0, atol=0)

    for p, other in zip(model.parameters(), shadow, strict=True):
        p.data.copy_(other)
    with pytest.raises(ValueError, match=r"was to keep 0\.2.*sparsifier\.cut"):
        lbd.prune(model)
    sparsifier.cut(model)
    assert kept(model) == pytest.approx(0.25, rel=0.05)
    lbd.prune(model)
    with pytest.raises(ValueError, match="lacks the layers"):
        sparsifier.cut(nn.Linear(2, 2))


def test_an_averages_stock_readers_lose_their_inputs_too():
    first = lbd.VariationalConv1d(2, 16, 3, group_sparsity=True)
    model = nn.Sequential(first, nn.Sigmoid(), nn.Conv1d(16, 1, 3, padding=1))
    average, x = AveragedModel(model), torch.randn(8, 2, 9)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sparsifier = lbd.Sparsifier(model, keep=0.25, total_steps=20)
    for _ in range(20):
        optimizer.zero_grad()
        (model(x).square().mean() + sparsifier.penalty()).backward()
        optimizer.step()
        sparsifier.step()
        average.update_parameters(model)
    assert lbd.prune(average.module)[0][0].out_channels == 4


def test_a_run_may_stop_at_any_step_from_the_last_cut_on_but_not_before():
    model, _, sparsifier = parts = start(False, keep=0.5, steps=150)
    train(*parts, 12)
    assert not sparsifier.at_size
    with pytest.raises(ValueError, match=r"Train until sparsifier\.at_size"):
        lbd.prune(copy.deepcopy(model))
    lbd.prune(model, threshold=5)
    train(*parts, 78)
    for _ in range(3):
        assert sparsifier.at_size
        assert kept(model) == pytest.approx(0.5, abs=0.002)
        train(*parts, 20)


@pytest.mark.parametrize("patience", [pytest.param(None, marks=pytest.mark.slow), 2])
def test_the_trainers_best_model_has_the_size(tmp_path, patience):
    """The held-out loss only rises, so the first model would be the best."""
    lbd.convert(model := models.bert(), "variational", include="**.intermediate.dense")
    texts = torch.randint(3, 30, (8, 4))
    rows, held_out = ([{"input_ids": ids, "labels": label} for ids in texts] for label in (0, 1))
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
    quiet = {"disable_tqdm": True, "use_cpu": True, "report_to": []}
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=20, learning_rate=0.01, load_best_model_at_end=True, **every, **quiet
    )
    stoppers = [hf.EarlyStoppingCallback(patience)] if patience else []
    trainer = Trainer(model, arguments, None, rows, held_out, callbacks=stoppers, keep=0.25)
    trainer.train()
    assert trainer.state.best_global_step == 12
    assert trainer.state.global_step == (16 if patience else 20)
    assert kept(model) == pytest.approx(0.25, abs=0.002)


class Worsening(Module):
    def validation_step(self, batch):
        self.log("score", float(self.global_step))


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|callbacks used)")
def test_lightnings_best_checkpoint_early_stop_and_average_have_the_size(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", monitor="score")
    every = [saver, callbacks.EarlyStopping("score", patience=2), callbacks.EMAWeightAveraging()]
    options = {"max_epochs": 10, "accelerator": "cpu", "enable_checkpointing": True}
    trainer = lightning.Trainer(**QUIET | options, callbacks=every)
    loader = DataLoader([(X, Y)] * 3, batch_size=None)
    trainer.fit(module := Worsening(), loader, loader)
    assert (trainer.global_step, [path.name for path in tmp_path.iterdir()]) == (
        24,
        ["step=18.ckpt"],
    )
    for own in module, Worsening.load_from_checkpoint(saver.best_model_path):
        assert kept(own) == pytest.approx(0.3, abs=0.015)
