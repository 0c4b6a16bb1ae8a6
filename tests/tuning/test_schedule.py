"""RateSchedule: replaying a tuned run."""

import contextlib
import json

import pytest
import torch

import lbd
from lbd.integrations import drop_rates
from tests.tuning.test_tuner import nll_of
from tests.tuning.test_tuner_for_eval import DATA, mlp, noisy_labels, train


@pytest.mark.parametrize("stretch", [1, 3])
def test_a_schedule_replays_the_tuned_rates(tmp_path, stretch):
    def record(model, stepper, steps):
        optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5), []
        for _ in range(steps):
            seen.append(drop_rates(model)["2"])
            train(model, stepper, noisy_labels(32, 0), 1, optimizer=optimizer)
        return seen

    tuner = lbd.RateTuner(first := mlp(), nll_of(first), noisy_labels(320, 1), every=8)
    expected = record(first, tuner, 50)
    tuner.save_schedule(path := tmp_path / "rates.json")
    schedule = lbd.RateSchedule(torch.compile(second := mlp(0.4)), path, total_steps=50 * stretch)
    assert record(second, schedule, 50 * stretch)[::stretch] == pytest.approx(expected)
    assert len(set(expected)) > 3
    resumed = lbd.RateSchedule(third := mlp(), path, total_steps=50 * stretch)
    resumed.load_state_dict(schedule.state_dict())
    assert drop_rates(third) == drop_rates(second)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade"),
        (lambda text: text.replace('"2": [', '"2": [0.5, '), "a rate is missing"),
        (lambda text: text.replace('"2": [0.', '"2": [1.'), "damaged"),
        (lambda text: text.replace('"2"', '"5"'), "other dropout layers"),
    ],
)
def test_a_wrong_schedule_changes_nothing(tmp_path, change, message):
    (path := tmp_path / "rates.json").write_text(
        change((DATA / "schedule-format-1.json").read_text())
    )
    model = mlp(0.3)
    with pytest.raises(ValueError, match=message):
        lbd.RateSchedule(model, path)
    assert model[2].keep_logit.requires_grad
    assert drop_rates(model)["2"] == pytest.approx(0.3)


@pytest.mark.parametrize("what", ["schedule", "state"])
def test_a_flipped_bit_gives_the_same_or_a_refusal(tmp_path, what):
    tuner = lbd.RateTuner(model := mlp(), nll_of(model), noisy_labels(64, 1), every=4)
    train(model, tuner, noisy_labels(32, 0), 12)
    tuner.save_schedule(path := tmp_path / "rates.json")
    good = path.read_bytes() if what == "schedule" else json.dumps(tuner.state_dict()).encode()

    def load(contents):
        if what == "state":
            tuner.load_state_dict(json.loads(contents))
            return tuner.state_dict()
        path.write_bytes(contents)
        schedule = lbd.RateSchedule(model, path)
        return schedule._length, schedule._starts, schedule._points

    expected = load(good)
    for i in range(len(good)):
        with contextlib.suppress(ValueError):
            assert load(good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :]) == expected
