"""RateTuner: where it takes the rates, and what it leaves alone."""

import copy
import itertools
import json
import math
import pickle
from collections import UserDict, namedtuple
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lbd
from lbd._tuning.batches import Cycle
from lbd.integrations import drop_rates

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(1))
Y = (X[:, 0] > 0).long()
AVERAGE = {"score": "average", "total_steps": 20}


def net():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(4, 8), lbd.LearnableDropout(0.2, num_features=8), nn.BatchNorm1d(8)),
        *(nn.Linear(8, 8), nn.Tanh(), lbd.LearnableDropout(0.4), nn.Linear(8, 2)),
    )


def nll_of(model):
    return lambda batch: F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none")


def tuner_for(model, held_out=None, nll=None, **options):
    held_out = [(X, Y)] if held_out is None else held_out
    return lbd.RateTuner(model, nll or nll_of(model), held_out, **AVERAGE | options)


def train(model, optimizer, tuner, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nll_of(model)((X, Y)).mean().backward()
        optimizer.step()
        tuner.step()


@pytest.mark.parametrize(("start", "spread"), [(0.8, 0.1), (0.02, 0.2), (0.8, 0.2)])
def test_it_finds_the_rate_that_a_search_finds(start, spread):
    """The mean of 16 masked ones has to supply the noise that the likelihood lacks."""
    drop, y = lbd.LearnableDropout(start), 1 + spread * torch.randn(2000)

    def nll(y):
        return ((drop(torch.ones(len(y), 16)).mean(1) - y) / 0.08).square() / 2

    def objective(p):
        drop.p = p
        torch.manual_seed(0)
        return -(-nll(y.repeat(80))).view(8, -1).logsumexp(0).mean().item()

    with torch.no_grad():
        best = min(objective(p) for p in torch.linspace(0.02, 0.8, 14).tolist())
        assert objective(start) > best + 0.05
    tuner = lbd.RateTuner(drop, nll, [y], score="average", total_steps=300, every=1)
    for _ in range(300):
        tuner.step()
    assert objective(drop.drop_prob.item()) < best + 0.02


def test_the_gradient_is_that_of_the_mask_averaged_likelihood():
    """Where the masks hardly move the loss, the trapezoid rule is nearly exact."""
    drop, x, y = lbd.LearnableDropout(0.3), torch.tensor([0.15, 0.1]), 1.8

    def nll(h):
        return (h.sum(-1) - y) ** 2 / 2

    logit = drop.keep_logit.detach().clone().requires_grad_()
    k, masks = logit.sigmoid(), torch.tensor([*itertools.product((0, 1), repeat=4)]).view(-1, 2, 2)
    chances = torch.where(masks == 1, k, 1 - k).flatten(1).prod(1)
    (exact,) = torch.autograd.grad(
        chances @ -(-nll(x * masks / k)).logsumexp(1), logit, retain_graph=True
    )
    (single,) = torch.autograd.grad(chances @ nll(x * masks / k).mean(1), logit)
    count = 1_000_000
    held_out = [x.expand(count, 2)]
    tuner = lbd.RateTuner(
        drop, lambda b: nll(drop(b)), held_out, score="average", masks=2, examples=count
    )
    assert abs(tuner._gradients() / count - exact) < 0.15 * abs(single - exact)


def test_each_side_moves_only_its_own():
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    tuner, rates = tuner_for(model), drop_rates(model)
    nll_of(model)((X, Y)).mean().backward()
    optimizer.step()
    assert drop_rates(model) == rates
    model[4].eval()

    def rest():
        state = {k: v for k, v in model.state_dict().items() if "keep_logit" not in k}
        gradients = {name: p.grad for name, p in model.named_parameters()}
        return copy.deepcopy([state, gradients, [m.training for m in model.modules()]])

    before = rest()
    with torch.no_grad():
        tuner.step()
    torch.testing.assert_close(rest(), before, atol=0, rtol=0)
    assert torch.cat([model[1].drop_prob, model[5].drop_prob]).unique().numel() == 1
    assert drop_rates(model) != rates


def test_unfreezing_the_model_does_not_hand_the_rates_back_while_the_tuner_lives():
    model = net()
    tuner = tuner_for(model, total_steps=1)
    tuner.step()
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), lr=0.1, weight_decay=0.5)
    rates = drop_rates(model)
    train(model, optimizer, tuner, 2)
    assert drop_rates(model) == rates
    assert not model[5].keep_logit.grad.any()
    del tuner
    nll_of(model)((X, Y)).mean().backward()
    assert model[5].keep_logit.grad.all()


def test_a_second_tuner_takes_over_and_a_frozen_layer_stays():
    model = net()
    model[1].requires_grad_(False)
    first = tuner_for(model)
    for own in (model, pickle.loads(pickle.dumps(model))):
        second = tuner_for(own)
        assert second._gradients().ne(0).tolist() == [True]
        second.step()
        assert drop_rates(own)["1"] == pytest.approx(0.2)
    assert first.state_dict()["steps"] == 0


def test_per_layer_rates_part_where_the_data_asks():
    model = nn.ModuleList(lbd.LearnableDropout(0.2) for _ in range(2))
    y = 1 + torch.randn(1000, 2) * torch.tensor([0.01, 0.3])

    def nll(y):
        means = torch.stack([drop(torch.ones(len(y), 16)).mean(1) for drop in model], 1)
        return ((means - y) / 0.08).square() / 2

    tuner = lbd.RateTuner(
        model, nll, [y], score="average", total_steps=150, every=1, per_layer=True
    )
    for _ in range(150):
        tuner.step()
    assert 0.5 < model[0].keep_logit - model[1].keep_logit < 3


def test_a_resumed_run_repeats_a_whole_one():
    def start():
        model = net()
        loader = DataLoader(TensorDataset(X, Y), 17, shuffle=True)
        return model, torch.optim.Adam(model.parameters()), tuner_for(model, loader, every=1)

    whole = start()
    train(*whole, 14)
    first = start()
    train(*first, 7)
    saved, rng = [part.state_dict() for part in first], torch.get_rng_state()
    saved[2] = json.loads(json.dumps(saved[2]))
    second = start()
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    train(*second, 7)
    torch.testing.assert_close(second[0].state_dict(), whole[0].state_dict(), atol=0, rtol=0)
    assert second[2].state_dict() == whole[2].state_dict()


def test_a_state_of_format_1_opens():
    state = json.loads((Path(__file__).parents[1] / "data" / "tuner-format-1.json").read_text())
    tuner = tuner_for(net())
    tuner.load_state_dict(state)
    saved, state = state, tuner.state_dict()
    assert saved | {"format": 3} == {key: state[key] for key in saved}
    for bad, message in [
        (state | {"format": 4}, "upgrade"),
        (state | {"place": [1]}, "damaged"),
        (
            saved | {"rule": saved["rule"] | {"means": [0.0] * 6, "squares": [0.0] * 6}},
            "for 5 rates",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            tuner.load_state_dict(bad)
        assert tuner.state_dict() == state


def test_updates_stop_at_the_end_and_stay_few_in_a_long_run():
    model, calls = net(), []

    def nll(batch):
        calls.append(len(batch[0]))
        return nll_of(model)(batch)

    for total, steps, updates in [(8, 20, 2), (30_000, 201, 3)]:
        calls.clear()
        tuner = tuner_for(model, nll=nll, total_steps=total)
        for _ in range(steps):
            tuner.step()
        assert calls == [24 * 8] * updates


def test_batches_keep_their_form_and_every_example_has_its_turn():
    pair = namedtuple("Pair", "ids scale")
    batches = [
        UserDict(pair=pair(ids, torch.tensor(2.0)), names=[str(i) for i in ids.tolist()], none=None)
        for ids in torch.arange(7).split(4)
    ]
    cycle, seen = Cycle(batches, 0, whole=False), []
    for batch, count in [*cycle.take(3, 2), *cycle.take(5, 2)]:
        ids = batch["pair"].ids.tolist()
        assert (type(batch), batch["pair"].scale, batch["none"]) == (UserDict, 2, None)
        assert (ids, batch["names"]) == (ids[:count] * 2, [*map(str, ids)])
        seen += ids[:count]
    assert seen == [0, 1, 2, 3, 4, 5, 6, 0]


def test_any_batch_can_be_passed_whole():
    model, batches, seen = net(), [iter([]), iter([])], []

    def nll(batch):
        seen.append(batch)
        return nll_of(model)((X, Y))

    with pytest.raises(TypeError, match="examples=None"):
        tuner_for(model, batches, nll)
    tuner = tuner_for(model, batches, nll, examples=None, masks=2, every=1)
    for _ in range(3):
        tuner.step()
    assert seen == [batches[i] for i in (0, 0, 1, 1, 0, 0)]


@pytest.mark.parametrize("way", ["bfloat16", "float16", "checkpoint", "compile"])
def test_training_tools_give_the_plain_gradient(way):
    plain, model = net(), net()
    torch.manual_seed(3)
    expected = tuner_for(plain)._gradients()
    forward = {
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
        "compile": torch.compile(model, backend=lambda *_: pytest.fail("It compiled.")),
    }.get(way, model)
    torch.manual_seed(3)
    with torch.autocast("cpu", torch.float16 if way == "float16" else None, enabled="16" in way):
        found = tuner_for(model, nll=nll_of(forward))._gradients()
    torch.testing.assert_close(found, expected, atol=0.02 * ("16" in way), rtol=1e-5)


def test_training_with_a_gradient_scaler():
    model, scaler = net(), torch.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    tuner = tuner_for(
        model, nll=torch.autocast("cpu", torch.float16)(nll_of(model)), total_steps=60
    )
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nll_of(model)((X, Y)).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        tuner.step()
    assert loss < 0.3
    assert model[5].drop_prob < 0.25  # It is tuned on what it has learned by heart.


def test_a_gradient_that_is_not_finite_is_skipped_with_one_warning():
    model = net()
    tuner, rates = tuner_for(model, [(X * math.inf, Y)], every=1), drop_rates(model)
    with pytest.warns(UserWarning, match="skipped its update at step 0"):
        tuner.step()
    tuner.step()
    assert (drop_rates(model), tuner.state_dict()["rule"]["updates"]) == (rates, 0)


def test_a_low_tuned_rate_is_no_collapse():
    model = net()
    tuner_for(model)
    model[5].keep_logit.fill_(7)
    model.eval()  # A warning would be an error here.
    assert model[5].drop_prob < 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": 1}, "single mask"),
        ({"total_steps": 0}, "Count the optimiser's steps"),
        ({"every": 1.5}, "every must be a whole number"),
        ({"lr": 0}, "lr must be positive"),
        ({"held_out": []}, "no batches"),
        ({"held_out": DataLoader(TensorDataset(X, Y), 101, drop_last=True)}, "no batches"),
        ({"held_out": iter([(X, Y)])}, "again and again"),
        ({"held_out": (X, Y)}, "the examples themselves"),
        ({"held_out": TensorDataset(X, Y)}, "Pass a DataLoader"),
        ({"held_out": [(X, Y[:5])]}, r"sizes there are \[5, 100\]"),
        ({"held_out": [(X[:0], Y[:0])]}, r"sizes there are \[0\]"),
        ({"nll": 1}, "a module and a function"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = net()
    with pytest.raises((TypeError, ValueError), match=message):
        tuner_for(model, **options)
    assert all(p.requires_grad for p in model.parameters())


def test_a_model_with_no_learnable_rate_is_refused():
    off = lbd.LearnableDropout(0.1)
    off.p = 0
    with pytest.raises(ValueError, match=r"no learnable drop rate.*lbd\.convert"):
        tuner_for(nn.Sequential(nn.Dropout(), lbd.LearnableDropout(learn=False), off))


@pytest.mark.parametrize(
    ("nll", "message"),
    [
        (lambda model, batch: nll_of(model)(batch).mean(), r"shape \(192,\).*reduction"),
        (lambda model, batch: nll_of(model)((X, Y)), "from the batch that nll is given"),
        (lambda model, batch: 1.0, "floating-point tensor"),
        (lambda model, batch: nll_of(model)(batch).detach(), "does not depend"),
        (lambda model, batch: nll_of(model.eval())(batch), "does not depend"),
    ],
)
def test_a_wrong_nll_is_named_and_the_model_is_put_back(nll, message):
    model = net()
    tuner = tuner_for(model, nll=lambda batch: nll(model, batch))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        tuner.step()
    assert all(module.training for module in model.modules())
    assert not model[1].keep_logit.requires_grad


def test_rates_for_each_feature_keep_their_differences():
    model = lbd.LearnableDropout(0.2, num_features=3)
    start = model.keep_logit.data.copy_(torch.tensor([0.0, 1.0, 3.0])).clone()
    lbd.RateTuner(
        model, lambda x: model(x).square().sum(1), [torch.ones(9, 3)], score="average"
    ).step()
    moves = model.keep_logit - start
    assert moves[0] != 0
    torch.testing.assert_close(moves, moves[:1].expand(3))
