"""RateTuner with score="eval": where it takes the rates, its cost, and what it reports."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lbd
from lbd._tuning.rule import rate_of
from lbd.integrations import drop_rates
from tests import models
from tests.tuning.test_tuner import X, Y, net, nll_of

DATA = Path(__file__).parents[1] / "data"


def mlp(p=0.1, width=128):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(20, width), nn.ReLU(), lbd.LearnableDropout(p), nn.Linear(width, 2)
    )


def noisy_labels(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 20, generator=generator)
    y = (x[:, 0] + torch.randn(count, generator=generator) > 0).long()
    return list(zip(x.split(32), y.split(32), strict=True))


def train(model, tuner, batches, steps, lr=0.01, nll=None, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=lr)
    for step in range(steps):
        loss = (nll or nll_of(model))(batches[step % len(batches)]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if tuner is not None:
            tuner.step(loss)


def tuned(model, batches, steps, lr=0.01, **options):
    tuner = lbd.RateTuner(model, nll_of(model), noisy_labels(320, 1), **options)
    train(model, tuner, batches, steps, lr)
    return tuner


@torch.no_grad()
def served(model):
    return torch.cat([nll_of(model.eval())(batch) for batch in noisy_labels(3200, 2)]).mean()


def test_a_net_that_overfits_gets_more_dropout_and_a_better_score():
    def deep(drop):
        return nn.Sequential(
            *mlp()[:2], drop(0.1), nn.Linear(128, 128), nn.ReLU(), drop(0.1), nn.Linear(128, 2)
        )

    batches, model, fixed = noisy_labels(320, 0), deep(lbd.LearnableDropout), deep(nn.Dropout)
    report = tuned(model, batches, 400, lr=0.001).report()
    train(fixed, None, batches, 400, lr=0.001)
    assert served(model) < served(fixed) - 0.1
    (row,) = report.rows
    assert (row.kind, row.first, row.last) == (
        "hidden",
        pytest.approx(0.1),
        pytest.approx(drop_rates(model)["2"]),
    )
    assert row.last > 0.5
    assert report.learned
    assert "overfit" in report.verdict


def test_the_report_says_when_the_rate_has_reached_its_limit():
    """On so few examples it memorises at any rate, and the noise costs it little."""
    report = tuned(mlp(), noisy_labels(32, 0), 300).report()
    assert 0.35 < report.rows[0].last < 0.6
    assert "near the tuner's limit" in report.verdict


def test_a_net_that_underfits_loses_its_dropout():
    model, x = mlp(0.3, 8), torch.randn(32 * 610, 20)
    batches = list(zip(x.split(32), (x[:, 0] * x[:, 1] > 0).long().split(32), strict=True))
    tuner = lbd.RateTuner(model, nll_of(model), batches[:10])
    train(model, tuner, batches[10:], 600)
    assert drop_rates(model)["2"] < 0.1
    assert "lowered" in tuner.report().verdict


def test_with_weights_that_stand_still_the_rate_stays_and_the_report_says_so():
    model = mlp()
    report = tuned(model, noisy_labels(3200, 0), 500, 0).report()
    assert drop_rates(model)["2"] == pytest.approx(0.1)
    assert not report.learned
    assert report.verdict.startswith("Nothing was learned")
    assert "weights did not change" in report.verdict


def test_noise_alone_leaves_the_rate_low():
    (row,) = tuned(mlp(), noisy_labels(3200, 0), 500, 1e-6).report().rows
    assert row.mean < 0.12
    assert row.highest < 0.2


@pytest.mark.parametrize("options", [{}, {"score": "average"}])
def test_dropout_that_the_loss_does_not_feel_stays(options):
    """As in a LoRA adapter whose second matrix is still zero."""
    model = mlp()
    model[3].weight.requires_grad_(False).zero_()
    report = tuned(model, noisy_labels(64, 0), 100, **options).report()
    assert drop_rates(model)["2"] == pytest.approx(0.1)
    assert "dropout makes no difference" in report.verdict


def test_the_loss_may_be_negative_or_a_number():
    def run(offset, convert):
        model = mlp()
        nll = lambda batch: nll_of(model)(batch) + offset  # noqa: E731
        tuner = lbd.RateTuner(model, nll, noisy_labels(320, 1))
        tuner.step = lambda loss, step=tuner.step: step(convert(loss))
        train(model, tuner, noisy_labels(64, 0), 80, nll=nll)
        return drop_rates(model)["2"]

    assert run(-5, torch.Tensor.item) == pytest.approx(run(0, lambda loss: loss), abs=0.005)


@pytest.mark.parametrize(
    ("training", "held_out", "options"),
    [(4, 4, {}), (32, 32, {}), (4, 320, {}), (32, 8, {}), (4, 40, {"examples": None})],
)
def test_the_tuners_passes_are_a_tenth_of_the_work(training, held_out, options):
    model, rows = mlp(width=2500), []  # A tiny net gets fewer updates.
    x, y = torch.randn(320, 20), torch.randint(2, (320,))

    def nll(batch):
        rows.append(len(batch[0]))
        return nll_of(model)(batch)

    batches = list(zip(x.split(held_out), y.split(held_out), strict=True))
    tuner = lbd.RateTuner(model, nll, batches, **options)
    train(model, tuner, [(x[:training], y[:training])], 2, lr=1e-4)
    rows.clear()
    train(model, tuner, [(x[:training], y[:training])], 200, lr=1e-4)
    assert 0.015 < sum(rows) / (3 * 200 * training) <= 0.1  # A step is three passes.


def test_the_average_holds_its_cost_down_too_and_needs_no_total():
    model, rows = mlp(), []

    def nll(batch):
        rows.append(len(batch[0]))
        return nll_of(model)(batch)

    tuner = lbd.RateTuner(model, nll, noisy_labels(320, 1), score="average")
    train(model, tuner, [(x[:8], y[:8]) for x, y in noisy_labels(320, 0)], 320)
    assert 0.4 < 2 * sum(rows) / (3 * 320 * 8) <= 0.5
    assert drop_rates(model)["2"] != pytest.approx(0.1)


def test_a_training_step_saves_what_a_frozen_one_does():
    def saved(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(torch.ones(32, 20))
        return sum(sizes)

    model, frozen = mlp(), mlp()
    frozen[2], learning = lbd.LearnableDropout(0.1, learn=False), saved(model)
    tuner = tuned(model, noisy_labels(64, 0), 3)
    assert saved(model) == saved(frozen) < learning
    assert tuner.score == "eval"


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first = nn.Embedding(30, 16), nn.Dropout(0.1)
        self.rnn = nn.GRU(16, 16, 2, batch_first=True, dropout=0.1)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)
        self.paths = nn.ModuleList(lbd.LearnableDropPath(p) for p in (0.05, 0.15))
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        x = self.block(self.rnn(self.first(self.embedding(tokens)))[0])
        for path in self.paths:
            x = x + path(x.tanh())
        return self.head(x.mean(1))


def test_each_kind_of_site_gets_its_own_rate_and_layers_keep_their_differences():
    torch.manual_seed(0)
    lbd.convert(model := Everything(), "learnable", learn="all")
    batches = [(torch.randint(30, (16, 6)), torch.randint(2, (16,))) for _ in range(6)]
    before = model.paths[0].keep_logit - model.paths[1].keep_logit
    tuner = lbd.RateTuner(model, nll_of(model), batches[:4], every=2)
    train(model, tuner, batches[4:], 60)
    rows = {row.kind: row for row in tuner.report().rows}
    assert {kind: row.layers for kind, row in rows.items()} == {
        "input": 1, "recurrent": 1, "attention": 1, "hidden": 3, "drop path": 2
    }  # fmt: skip
    assert len({round(row.last, 3) for row in rows.values()}) == 5
    assert rows["attention"].last > rows["input"].last  # The loss feels it far less.
    torch.testing.assert_close(model.paths[0].keep_logit - model.paths[1].keep_logit, before)


def test_rates_for_each_feature_keep_their_differences():
    model = mlp()
    model[2] = lbd.LearnableDropout(0.1, num_features=128)
    start = model[2].keep_logit.data.add_(torch.randn(128)).clone()
    tuned(model, noisy_labels(64, 0), 80)
    moves = model[2].keep_logit - start
    assert moves[0] < -0.2
    torch.testing.assert_close(moves, moves[:1].expand(128))


def test_an_update_changes_only_the_rates():
    model = net()
    tuner = lbd.RateTuner(model, nll_of(model), [(X, 1 - Y)], every=1)
    train(model, tuner, [(X, Y)], 30)
    model[4].eval()
    model[0].bias.data += 0.01

    def rest():
        state = {k: v for k, v in model.state_dict().items() if "keep_logit" not in k}
        gradients = {name: p.grad for name, p in model.named_parameters()}
        return copy.deepcopy([state, gradients, [m.training for m in model.modules()]])

    before, rates = rest(), drop_rates(model)
    tuner.step(0.1)
    torch.testing.assert_close(rest(), before, atol=0, rtol=0)
    assert drop_rates(model) != rates
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_an_open_autocast_still_trains_after_an_update():
    model = mlp()
    tuner = lbd.RateTuner(model, nll_of(model), noisy_labels(32, 1))
    with torch.autocast("cpu"):
        tuner.step(0.7)
        nll_of(model)(noisy_labels(32, 0)[0]).mean().backward()
    assert model[0].weight.grad.any()


def test_padding_does_not_count():
    def run(padding):
        model = mlp()
        nll = lambda batch: F.pad(nll_of(model)(batch)[:, None], (0, padding))  # noqa: E731
        train(model, lbd.RateTuner(model, nll, noisy_labels(320, 1)), noisy_labels(64, 0), 60)
        return drop_rates(model)["2"]

    assert run(3) == pytest.approx(run(0), abs=1e-4)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("options", [{}, {"score": "average", "total_steps": 40}])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_batches_tune_as_dense_ones_do(layout, options):
    def run(form):
        model = mlp()
        nll = lambda batch: nll_of(model)((batch[0].to_dense(), batch[1]))  # noqa: E731
        held_out = [(form(x.relu()), y) for x, y in noisy_labels(96, 1)]
        train(model, lbd.RateTuner(model, nll, held_out, **options), noisy_labels(64, 0), 80)
        return drop_rates(model)["2"]

    assert run(lambda x: x.to_sparse(layout=layout)) == run(lambda x: x) != pytest.approx(0.1)


@pytest.mark.parametrize("stop", [1, 2, 21])
@pytest.mark.parametrize("size", [32, 200])
def test_a_resumed_run_repeats_a_whole_one(stop, size):
    x, y = map(torch.cat, zip(*noisy_labels(320, 1), strict=True))

    def start():
        model = mlp()
        model.insert(0, lbd.LearnableDropout(0.1))
        loader = DataLoader(TensorDataset(x, y), size, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        return model, optimizer, lbd.RateTuner(model, nll_of(model), loader)

    def go(parts, steps):
        train(parts[0], parts[2], noisy_labels(32, 0), steps, optimizer=parts[1])

    go(whole := start(), 60)
    go(first := start(), stop)
    saved, rng = [part.state_dict() for part in first], torch.get_rng_state()
    saved[2] = json.loads(json.dumps(saved[2]))
    for part, state in zip(second := start(), saved, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    go(second, 60 - stop)
    torch.testing.assert_close(second[0].state_dict(), whole[0].state_dict(), atol=0, rtol=0)
    assert second[2].state_dict() == whole[2].state_dict()
    assert str(second[2].report()) == str(whole[2].report())


def test_a_model_can_be_pickled_at_any_step():
    model = mlp()
    tuner = tuned(model, noisy_labels(32, 0), 1)  # It is now measuring a training step.
    x = torch.randn(3, 20)
    assert torch.equal(pickle.loads(pickle.dumps(model)).eval()(x), model.eval()(x))
    del tuner
    assert not model[2]._forward_pre_hooks


def test_a_stored_state_and_schedule_open():
    model, old = mlp(), json.loads((DATA / "tuner-format-2.json").read_text())
    tuner = lbd.RateTuner(model, nll_of(model), noisy_labels(320, 1))
    tuner.load_state_dict(old)
    state, gap, price = tuner.state_dict(), old["rule"]["gap"], old["rule"]["price"]
    assert {key: state[key] for key in old} == old | {"format": 3, "rule": state["rule"]}
    rule = tuner._progress.rule  # That gap was to the training loss under noise.
    assert rule.gap.mean == pytest.approx(sum(x["total"] / x["weight"] for x in (gap, price)))
    assert rule.error == pytest.approx(math.sqrt(gap["spread"]) / gap["weight"])
    for bad, message in [
        (state | {"history": [[1.0]]}, "damaged"),
        (state | {"losses": [math.nan]}, "damaged"),
        (state | {"rule": state["rule"] | {"offsets": []}}, "damaged"),
        (json.loads((DATA / "tuner-format-1.json").read_text()), 'score="average"'),
    ]:
        with pytest.raises(ValueError, match=message):
            tuner.load_state_dict(bad)
        assert tuner.state_dict() == state
    lbd.RateSchedule(model, DATA / "schedule-format-1.json", total_steps=1).step()
    assert model[2].keep_logit.item() == pytest.approx(state["history"][-1][1])
    train(model, tuner, noisy_labels(32, 0), 30)
    assert tuner.report().rows[0].last > rate_of(state["history"][-1][1])


def test_a_long_run_keeps_a_short_history():
    progress = lbd.RateTuner(model := mlp(), nll_of(model), noisy_labels(32, 1))._progress
    for step in range(0, 10**6, 8):
        progress.record(step, [0.0])
    assert 200 < len(progress.history) < 700
    assert progress.history[-1][0] == step


def test_what_is_wrong_is_named(tmp_path):
    model, held_out = mlp(), noisy_labels(64, 1)
    for options, message in [({"score": "best"}, "Unknown score"), ({"masks": 4}, "are for score")]:
        with pytest.raises(ValueError, match=message):
            lbd.RateTuner(model, nll_of(model), held_out, **options)
    tuner = lbd.RateTuner(model, nll_of(model), held_out)
    for loss in (None, torch.ones(3), "1"):
        with pytest.raises(TypeError, match=r"tuner.step\(loss\)"):
            tuner.step(loss)
    with pytest.raises(RuntimeError, match="no record"):
        tuner.save_schedule(tmp_path / "rates.json")
    for nll, message in [
        (lambda batch: nll_of(mlp())(batch), "does not depend"),
        (lambda batch: nll_of(model.eval())(batch), "does not depend"),
        (lambda batch: nll_of(model.train())(batch), r"Take train\(\) out"),
        (lambda batch: nll_of(model)(batch).mean(), "reduction"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            lbd.RateTuner(model, nll, held_out).step(0.7)
        assert all(module.training for module in model.modules())


def test_a_real_transformer_has_three_kinds_of_site():
    lbd.convert(model := models.bert().train(), "learnable", learn="all")
    tuner = lbd.RateTuner(
        model, lambda x: model(x).logits.square().sum(1), [torch.ones(2, 5).long()]
    )
    tuner.step(0.0)
    assert [row.kind for row in tuner.report().rows] == ["input", "attention", "hidden"]
