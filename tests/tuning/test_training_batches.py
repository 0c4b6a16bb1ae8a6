"""RateTuner's two sources of the training loss: ``train``, and the loss that ``step`` gets."""

import copy
import json

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lbd
from lbd.integrations import drop_rates
from tests.tuning.test_tuner import nll_of
from tests.tuning.test_tuner_for_eval import mlp, noisy_labels, train

SMALL, HELD_OUT = noisy_labels(128, 0), noisy_labels(320, 1)


def rate_after(steps, unit=1.0, given=lambda loss: loss, **options):
    model = mlp()
    tuner = lbd.RateTuner(
        model, lambda batch: unit * nll_of(model)(batch), HELD_OUT, every=8, **options
    )
    tuner.step = lambda loss, step=tuner.step: step(given(unit * loss))
    train(model, tuner, SMALL, steps)
    return drop_rates(model)["2"]


def test_with_train_the_loss_is_not_needed_and_not_read():
    expected = rate_after(60, given=lambda loss: None, train=SMALL)
    assert rate_after(60, given=lambda loss: 100 * loss, train=SMALL) == expected > 0.2
    assert rate_after(60) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("options", [{}, {"train": SMALL}], ids=["loss", "train"])
def test_the_losss_unit_does_not_matter(options):
    rates = [rate_after(60, unit, **options) for unit in (1, 1e-4, 1e4)]
    assert rates == pytest.approx(rates[:1] * 3, abs=1e-3)


def test_both_sets_are_scored_in_eval():
    model, modes = nn.Sequential(nn.BatchNorm1d(20), *mlp()), []

    def nll(batch):
        modes.append((any(batch is own for own in SMALL), model[0].training, model[3].training))
        return nll_of(model)(batch)

    lbd.RateTuner(model, nll, HELD_OUT, train=SMALL).step()
    assert modes == [(False, False, False), (True, False, False), (False, False, True)]


@pytest.mark.parametrize("factor", [1 / 4, 1 / 2, 2, 32])
def test_a_loss_on_another_scale_is_refused_before_it_moves_a_rate(factor):
    model = mlp()
    tuner = lbd.RateTuner(model, nll_of(model), HELD_OUT)
    tuner.step = lambda loss, step=tuner.step: step(factor * loss)
    with pytest.raises(ValueError, match=r"first training losses.*train="):
        train(model, tuner, noisy_labels(640, 0), 2, lr=1e-3)
    assert drop_rates(model)["2"] == pytest.approx(0.1)


@pytest.mark.parametrize("size", [1, 8])
def test_a_true_loss_is_not_refused_where_a_few_examples_make_most_of_it(size):
    """As when a good model is fine-tuned, on small batches."""
    for seed in range(25):
        torch.manual_seed(seed)
        model, x = nn.Sequential(nn.Linear(1, 1), lbd.LearnableDropout(0.1)), torch.rand(500, 1)
        nll = lambda x, model=model: x[:, 0] ** 20 + model(x)[:, 0].square() / 1000  # noqa: E731
        tuner = lbd.RateTuner(model, nll, list(x[100:].split(16)))
        train(model, tuner, x[:100].split(size), 3, nll=nll)


def test_total_steps_does_not_choose_the_score_and_the_last_rate_was_trained_with():
    model, used = mlp(), []
    tuner = lbd.RateTuner(model, nll_of(model), HELD_OUT, train=SMALL, total_steps=41, every=4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(41):
        used.append(drop_rates(model)["2"])
        train(model, tuner, SMALL[:1] if len(used) % 2 else SMALL[1:2], 1, optimizer=optimizer)
    report = tuner.report()
    assert tuner.score == "eval"
    assert report.rows[0].last == pytest.approx(used[-1])
    assert report.rows[0].mean == pytest.approx(sum(used) / 41)
    assert f"averaged {sum(used) / 41:.2f}" in report.verdict


def test_a_rate_that_keeps_the_net_at_chance_comes_down():
    x = torch.randn(3000, 6).sign()
    batches = list(zip(x.split(50), (x[:, :5].prod(1) > 0).long().split(50), strict=True))
    blocks = [[nn.Linear(n, 16), nn.ReLU(), lbd.LearnableDropout(0.5)] for n in (6, 16, 16, 16)]
    model = nn.Sequential(*sum(blocks, []), nn.Linear(16, 2))  # noqa: RUF017
    tuner = lbd.RateTuner(model, nll_of(model), batches[:20], train=batches[20:])
    train(model, tuner, batches[20:], 500, lr=0.005)
    assert tuner.report().rows[0].last < 0.35


def test_it_resumes_at_its_place_in_the_training_batches():
    def start():
        model = mlp()
        tuner = lbd.RateTuner(model, nll_of(model), HELD_OUT, train=noisy_labels(320, 0), every=2)
        return model, torch.optim.Adam(model.parameters(), lr=0.03), tuner

    def go(parts):
        torch.manual_seed(1)
        train(parts[0], parts[2], SMALL, 12, optimizer=parts[1])

    go(first := start())
    second = start()
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    second[2].load_state_dict(json.loads(json.dumps(first[2].state_dict())))
    go(first), go(second)
    assert second[2].state_dict() == first[2].state_dict()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_the_loader_that_is_being_trained_on_keeps_its_place():
    data = TensorDataset(*map(torch.cat, zip(*SMALL, strict=True)))
    loader, model = DataLoader(data, 16, num_workers=1, persistent_workers=True), mlp()
    tuner, seen = lbd.RateTuner(model, nll_of(model), HELD_OUT, train=loader, every=1), []
    for x, _ in loader:
        seen.append(x)
        tuner.step()
    assert torch.equal(torch.cat(seen), data.tensors[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": []}, "train has no batches"),
        ({"train": iter(SMALL)}, "train must be batches that can be read again"),
        ({"train": SMALL[0]}, "the examples themselves"),
        ({"train": SMALL, "score": "average"}, "Leave out train"),
        (
            {"train": accelerate.data_loader.prepare_data_loader(DataLoader(SMALL), None, 1, 0)},
            "from before",
        ),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        lbd.RateTuner(model, nll_of(model), HELD_OUT, **options)
    assert model[2].keep_logit.requires_grad
