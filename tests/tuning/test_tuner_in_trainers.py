"""RateTuner under Lightning and the Hugging Face Trainer."""

import copy
import json

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import lbd
from lbd.integrations import LightningMixin, drop_rates
from tests import models
from tests.integrations.test_trainers import HEADS, QUIET, hf, rows, trainer_for
from tests.tuning.test_tuner import X, Y, net, nll_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
BATCHES = list(zip(X.split(25), Y.split(25), strict=True))


class Module(LightningMixin, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch):
        torch.manual_seed(self.global_step)
        return nll_of(self.net)(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05, weight_decay=0.5)

    def configure_rate_tuner(self):
        torch.manual_seed(0)
        return lbd.RateTuner(
            self, nll_of(self.net), BATCHES, score="average", total_steps=4, every=1
        )


def fit(module, ckpt_path=None, **options):
    defaults = QUIET | {"max_epochs": 2, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    trainer = lightning.Trainer(**defaults | options)
    trainer.fit(module, DataLoader(BATCHES, batch_size=None), ckpt_path=ckpt_path)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_tunes_as_a_plain_loop_does(precision):
    module, twin = Module(), Module()
    fit(module, precision=precision)
    optimizer, tuner = twin.configure_optimizers(), twin.configure_rate_tuner()
    autocast = torch.autocast("cpu", enabled=precision != "32-true")
    for step in range(4):
        optimizer.zero_grad()
        for batch in BATCHES[step % 2 * 2 :][:2]:
            torch.manual_seed(step)
            (autocast(nll_of(twin.net))(batch).mean() / 2).backward()
        optimizer.step()
        autocast(tuner.step)()
    torch.testing.assert_close(copy.deepcopy(module).state_dict(), twin.state_dict())
    assert drop_rates(module) != drop_rates(Module())


def test_lightning_resumes_the_tuner(tmp_path):
    whole, resumed = Module(), Module()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(whole, callbacks=[saver], enable_checkpointing=True)
    fit(resumed, tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def hugging_face(folder, tuner_options=None, **arguments):
    torch.manual_seed(0)
    model = models.bert()
    lbd.convert(model, "learnable")
    tuner_options = tuner_options or {"every": 1, "examples": 2}
    options = {"held_out": list(rows("class", 5)), "tuner_options": tuner_options}
    defaults = {
        "max_steps": 4,
        "learning_rate": 0.03,
        "save_strategy": "steps",
        "save_steps": 2,
        "weight_decay": 0.1,
    }
    return trainer_for(model, "class", folder, options=options, **defaults | arguments)


@pytest.mark.parametrize("options", [None, {"every": 1}], ids=["average", "eval"])
def test_the_trainer_tunes_and_resumes(tmp_path, options):
    whole, resumed = hugging_face(tmp_path, options), hugging_face(tmp_path / "again", options)
    whole.train()
    assert all(abs(rate - 0.1) > 1e-4 for rate in drop_rates(whole.model).values())
    resumed.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    (tmp_path / "checkpoint-2" / "lbd_tuner.json").unlink()
    with pytest.raises(ValueError, match="saved with held_out"):
        whole.train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("head", [name for name, (*_, extra) in HEADS.items() if not extra])
def test_the_held_out_nll_is_the_models_own_loss(head, tmp_path):
    build, kind, _ = HEADS[head]
    lbd.convert(model := build(), "learnable")
    trainer = trainer_for(model.eval(), kind, tmp_path)
    inputs = hf.default_data_collator(list(rows(kind)))
    if kind == "number":
        errors = model(**inputs).logits.detach() - inputs["labels"][:, None]
        noise = torch.distributions.Normal(0, errors.square().mean().sqrt())
        torch.testing.assert_close(trainer.held_out_nll(model, inputs), -noise.log_prob(errors))
        return
    nll = trainer.held_out_nll(model, inputs)
    means = nll.sum(0) / nll.count_nonzero(0) if kind == "span" else nll[nll > 0]
    torch.testing.assert_close(means.mean(), model(**inputs).loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": []}, "some examples"),
        ({"held_out": [1], "estimator": "flip"}, "Leave out estimator"),
        ({"tuner_options": {"masks": 4}}, "Pass held_out"),
    ],
)
def test_the_trainer_refuses(options, message, tmp_path):
    lbd.convert(model := models.bert(), "learnable")
    with pytest.raises(ValueError, match=message):
        trainer_for(model, "class", tmp_path, options=options)


def losses_given(monkeypatch):
    step, given = lbd.RateTuner.step, []
    monkeypatch.setattr(lbd.RateTuner, "step", lambda self, x: (given.append(x), step(self, x)))
    return given


@pytest.mark.parametrize(("scaled", "window"), [(False, 2), (True, 2), (False, 3)])
def test_lightning_gives_the_tuner_each_steps_mean_loss(monkeypatch, scaled, window):
    class ForEval(Module):
        def training_step(self, batch):
            own.append(loss := super().training_step(batch))
            return loss

        def configure_rate_tuner(self):
            return lbd.RateTuner(self, nll_of(self.net), BATCHES)

    own, given = [], losses_given(monkeypatch)
    scaler = torch.GradScaler("cpu", init_scale=64.0)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fit(ForEval(), plugins=[plugin] * scaled, accumulate_grad_batches=window)
    windows = [part for epoch in torch.stack(own).view(2, 4) for part in epoch.split(window)]
    torch.testing.assert_close(given, [part.mean() for part in windows])


def test_a_trainers_checkpoint_goes_on_with_the_score_that_it_began_with(tmp_path):
    hugging_face(tmp_path).train()
    state = json.loads((path := tmp_path / "checkpoint-2" / "lbd_tuner.json").read_text())
    path.write_text(
        json.dumps({key: state[key] for key in ("steps", "rule", "place")} | {"format": 1})
    )
    resumed = hugging_face(tmp_path / "again", {"every": 1})
    resumed.train(str(path.parent))
    assert (resumed.tuner.score, resumed.tuner.state_dict()["rule"]["updates"]) == ("average", 3)


def test_the_trainer_replays_a_schedule(tmp_path):
    (tuned := hugging_face(tmp_path)).train()
    tuned.tuner.save_schedule(path := tmp_path / "rates.json")
    lbd.convert(model := models.bert(), "learnable")
    trainer_for(model, "class", tmp_path, options={"rate_schedule": path}, max_steps=6).train()
    assert drop_rates(model) == pytest.approx(drop_rates(tuned.model))
