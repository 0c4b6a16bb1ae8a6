"""lbd's Trainer with losses that it cannot know: it checks them, and does not guess."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from lbd.integrations.huggingface import Trainer
from tests import models
from tests.integrations.test_trainers import gradients_in, hf, rows, split, trainer_for


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


def gpt2():
    return models.gpt2(initializer_range=0.5)


LANGUAGE_MODELS = {
    "wrapped": lambda: Wrapper(gpt2()),
    "compiled": lambda: torch.compile(gpt2(), backend="eager"),
    "shifted already": lambda: hf.BartForCausalLM(models.bart(init_std=0.5).config),
    "tuned prompt": lambda: peft.get_peft_model(
        gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_each_tokens_loss_is_the_one_that_the_model_takes_the_mean_of(name, tmp_path):
    lbd.convert(model := LANGUAGE_MODELS[name]().eval(), "learnable")
    inputs = hf.default_data_collator(list(rows("words")))
    with torch.compiler.set_stance("force_eager"):
        nll, own = (
            trainer_for(model, "words", tmp_path).held_out_nll(model, inputs),
            model(**inputs),
        )
    assert nll.dim() == 2
    torch.testing.assert_close(nll.sum() / nll.count_nonzero(), own.loss)


class Focal(nn.Module):
    """Its outputs look like any classifier's."""

    def __init__(self):
        super().__init__()
        self.inner = models.bert(initializer_range=0.5)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.inner(input_ids, attention_mask).logits
        losses = F.cross_entropy(logits, labels, reduction="none")
        return {"loss": (losses * (1 - (-losses).exp())).mean(), "logits": logits}


def test_an_unknown_loss_serves_whole_or_is_refused_for_the_average(tmp_path):
    lbd.convert(model := Focal(), "learnable")
    inputs, options = hf.default_data_collator(list(rows("class"))), {"held_out": [*rows("class")]}
    trainer = trainer_for(model.eval(), "class", tmp_path, options=options)
    assert trainer.held_out_nll(model, inputs) == model(**inputs)["loss"]
    trainer.train()
    options["tuner_options"] = {"score": "average"}
    with pytest.raises(ValueError, match="likelihood of each label"):
        trainer_for(model, "class", tmp_path, options=options).train()


def overriding(loss_of, **methods):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = loss_of(outputs.logits, labels, self, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    return type("Own", (Trainer,), {"compute_loss": compute_loss, **methods})


WEIGHTS = torch.tensor([1.0, 4.0])


def each(logits, labels, weight=None):
    return F.cross_entropy(logits, labels, weight, reduction="none")


def weighted(logits, labels, *_):
    return F.cross_entropy(logits, labels, WEIGHTS)


# The trainer, and the closure of a plain loop that gives the same gradient.
OVERRIDES = {
    "plain": (overriding(lambda x, y, *_: each(x, y).mean()), each),
    "class weights": (overriding(weighted), weighted),
    "with their shares": (
        overriding(
            weighted,
            example_losses=lambda _, out, batch: each(out.logits, batch["labels"], WEIGHTS),
        ),
        lambda x, y: each(x, y, WEIGHTS) / WEIGHTS[y].mean(),
    ),
    "with wrong shares": (
        overriding(
            weighted, example_losses=lambda _, out, batch: each(out.logits, batch["labels"])
        ),
        weighted,
    ),
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_overridden_loss_keeps_arm_and_the_kl(name, tmp_path):
    cls, losses = OVERRIDES[name]
    model = models.bert(initializer_range=0.5)
    lbd.convert(model, "learnable", layer_options={"prior": 0.5})
    arguments = {"per_device_train_batch_size": 6, "train_sampling_strategy": "sequential"}
    trainer = trainer_for(
        copy.deepcopy(model), "class", tmp_path, cls, max_grad_norm=0, **arguments
    )
    actual = gradients_in(trainer)
    assert "compute_loss" not in vars(trainer)
    batch = hf.default_data_collator(list(rows("class")))
    torch.manual_seed(5)
    loss = lbd.arm_loss(model.train(), lambda: losses(model(**batch).logits, batch["labels"]))
    (loss + lbd.kl_divergence(model) / 6).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_an_overridden_loss_keeps_the_sparsifiers_penalty(tmp_path):
    lbd.convert(model := models.bert(), "variational", include="**.intermediate.dense")
    trainer_for(model, "class", tmp_path, overriding(weighted), {"keep": 0.5}, max_steps=12).train()
    assert lbd.sparsity(model) == pytest.approx(0.5, abs=0.05)


SCALED = {
    "the count ignored": Trainer,
    "divided by the count": overriding(lambda x, y, _, count: each(x, y).sum() / (count or len(y))),
    "divided by the batches": overriding(
        lambda x, y, own, _: each(x, y).mean() / own.args.gradient_accumulation_steps
    ),
}


@pytest.mark.parametrize("name", SCALED)
def test_the_kls_share_does_not_depend_on_accumulation(name, tmp_path):
    """The rates are so low that only the KL term moves them."""
    model = models.bert(initializer_range=0.5, attention_probs_dropout_prob=0.0)
    lbd.convert(model, "learnable", p=1e-6, layer_options={"prior": 0.5})

    def share(batches):
        sizes = {
            "per_device_train_batch_size": 6 // batches,
            "gradient_accumulation_steps": batches,
        }
        own = copy.deepcopy(model), "class", tmp_path, SCALED[name], {"kl_weight": 1e4}
        weights, rates = split(gradients_in(trainer_for(*own, max_grad_norm=0, **sizes)))
        norms = [nn.utils.get_total_norm(part.values()).item() for part in (rates, weights)]
        return norms[0] / norms[1]

    assert share(3) == pytest.approx(share(1), rel=0.02)


def test_a_rank_that_should_not_save_writes_nothing(tmp_path, monkeypatch):
    lbd.convert(model := Focal(), "learnable")
    monkeypatch.setattr(hf.TrainingArguments, "should_save", False)
    trainer_for(model, "class", tmp_path).save_model()
    assert not list(tmp_path.iterdir())
