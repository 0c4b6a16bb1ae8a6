"""When a rate cannot learn, the user is told."""

from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from torch import nn

import lbd
from lbd.integrations import _trainer_private, drop_rates
from tests import models
from tests.conversion.helpers import X, mlp
from tests.integrations.test_trainers import rows, trainer_for
from tests.tuning import test_tuner_in_trainers as lightning_case


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("arm", [False, True])
def test_an_optimiser_built_before_convert_is_refused(early, arm):
    model = mlp()
    weights = list(model.parameters())
    lbd.convert(model, "learnable")
    optimizer = torch.optim.SGD(weights if early else model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="not to be in the optim") if early else nullcontext():
        for _ in range(60):
            if arm:
                lbd.arm_loss(model, lambda: model(X).square().sum(1)).backward()
            else:
                (model(X).square().mean() + lbd.kl_divergence(model)).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_the_tuner_refuses_a_model_that_trains_in_eval():
    model = nn.Sequential(nn.Linear(5, 2), lbd.LearnableDropout(0.2)).eval()
    tuner = lbd.RateTuner(model, lambda x: model(x).square().sum(1), [X], score="average", every=1)
    before = drop_rates(model)
    with pytest.raises(RuntimeError, match=r"call model\.train\(\)"):
        tuner.step()
    assert drop_rates(model) == before
    model.train().eval()  # As when each step is followed by validation.
    tuner.step()
    assert drop_rates(model) != before


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_lightning_steps_the_tuner_after_an_overflow():
    from lightning.pytorch.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120)
    module = lightning_case.Module()
    weights = module.net[0].weight.clone()
    lightning_case.fit(module, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert torch.equal(module.net[0].weight, weights)
    assert module._rate_tuner_state["steps"] == 4


@pytest.mark.parametrize("name", _trainer_private.METHODS)
@pytest.mark.parametrize("change", [None, lambda self, a, b, c: None], ids=["gone", "arguments"])
def test_a_change_to_any_private_method_of_the_trainer_is_noticed(name, change):
    changed = type("Trainer", (hf.Trainer,), {name: change})
    assert name in _trainer_private.missing_methods(changed)


def test_a_regression_head_is_tuned_whatever_its_units(tmp_path):
    rates = []
    for unit in (1, 1000):
        torch.manual_seed(0)
        model = models.bert(num_labels=1)
        model.classifier.weight.data *= unit
        lbd.convert(model, "learnable")
        held_out = [row | {"labels": row["labels"] * unit / 50} for row in rows("number")]
        options = {"held_out": held_out, "tuner_options": {"every": 1, "score": "average"}}
        trainer_for(
            model, "number", tmp_path, options=options, max_steps=4, learning_rate=0
        ).train()
        rates.append(drop_rates(model)["dropout"])
    assert rates[0] == pytest.approx(rates[1], rel=1e-3)
    assert abs(rates[0] - 0.1) > 0.005
