"""peft's adapters, and a model's whole way from conversion to publication."""

import copy
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import lbd
from lbd.integrations import drop_rates
from tests import models
from tests.conftest import ROOT
from tests.integrations.test_trainers import rows, trainer_for

BATCH = {"input_ids": torch.arange(3, 24).view(3, 7)}


def base():
    torch.manual_seed(0)
    return models.bert()


def config(**options):
    own = {"r": 2, "target_modules": ["query", "value"], "init_lora_weights": False}
    return peft.LoraConfig(**own | options)


def adapted(before=False, **options):
    model = base()
    if before:
        lbd.convert(model, "learnable", adapters=True)
    model = peft.get_peft_model(model, config(**options))
    if not before:
        lbd.convert(model, "learnable", adapters=True)
    return model


def with_new_rates(model):
    for i, name in enumerate(drop_rates(model)):
        model.get_submodule(name).keep_logit.data.fill_(i / 2)
    return model


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("given", "start"), [(0.0, 0.1), (0.3, 0.3)])
def test_one_call_converts_the_adapters_alone(before, given, start):
    model = adapted(before, lora_dropout=given)
    stock = peft.get_peft_model(base(), config(lora_dropout=given))
    rates = drop_rates(model)
    assert [name.split(".")[-2] for name in rates] == ["lora_dropout"] * 4
    assert list(rates.values()) == pytest.approx([start] * 4)
    assert drop_rates(stock) == {}
    torch.testing.assert_close(model.eval()(**BATCH).logits, stock.eval()(**BATCH).logits)
    lbd.arm_loss(model.train(), lambda: model(**BATCH).logits[:, 0]).backward()
    assert all(model.get_submodule(name).keep_logit.grad != 0 for name in rates)


def test_an_adapter_that_applies_no_dropout_is_skipped():
    model = peft.get_peft_model(base(), config(target_modules=["query", "word_embeddings"]))
    report = lbd.convert(model, "learnable", adapters=True)
    assert (len(report.converted), ["word_embeddings" in name for name in report.skipped]) == (
        2,
        [True],
    )


def test_rates_that_peft_has_frozen_are_reported():
    model = base()
    lbd.convert(model, "learnable")
    model = peft.get_peft_model(model, config())
    with pytest.raises(ValueError, match="get_peft_model has frozen"):
        lbd.RateTuner(model, print, [BATCH], score="average", total_steps=9)
    with pytest.raises(ValueError, match="get_peft_model froze it"):
        lbd.arm_loss(model, lambda: model(**BATCH).logits[:, 0])


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy], ids=["itself", "a copy"])
def test_a_saved_adapter_is_stock_and_its_rates_lie_beside_it(tmp_path, duplicate):
    model = with_new_rates(duplicate(adapted()))
    model.save_pretrained(tmp_path)
    stock = peft.get_peft_model(base(), config())
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == set(
        peft.get_peft_model_state_dict(stock)
    )
    assert not stock.load_adapter(tmp_path, "default").unexpected_keys

    lbd.load_conversion(stock, tmp_path / "lbd.pt")
    waiting = base()
    lbd.convert(waiting, "learnable", adapters=True)
    for again in (stock, peft.PeftModel.from_pretrained(waiting, tmp_path)):
        assert drop_rates(again) == drop_rates(model)
        torch.testing.assert_close(again.eval()(**BATCH).logits, model.eval()(**BATCH).logits)


def test_each_adapter_gets_its_own_rates_back(tmp_path):
    model = adapted()
    model.add_adapter("second", config())
    lbd.convert(model, "learnable", adapters=True)
    saved = drop_rates(with_new_rates(model))
    model.save_pretrained(tmp_path)
    fresh = adapted()
    fresh.load_adapter(tmp_path / "second", "renamed")
    for name, rate in drop_rates(fresh).items():
        expected = saved[name.replace("renamed", "second")] if "renamed" in name else 0.1
        assert rate == pytest.approx(expected)


def test_merging_and_reverting_leave_nothing_of_lbd():
    expected = adapted().eval()(**BATCH).logits
    merged = adapted().merge_and_unload()
    assert merged.state_dict().keys() == base().state_dict().keys()
    torch.testing.assert_close(merged.eval()(**BATCH).logits, expected)
    lbd.revert(model := adapted())
    assert b"lbd" not in pickle.dumps(model)


@pytest.mark.parametrize("share_masks", [False, True])
def test_dora_is_sampled(share_masks):
    model = adapted(use_dora=True).eval()
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            module.p = 0.0
    assert (lbd.mc_predict(model, **BATCH, share_masks=share_masks).variance > 0).all()
    assert not any(module.training for module in model.modules())


def test_dora_is_tuned():
    model = adapted(use_dora=True).train()
    before = drop_rates(model)
    nll = lambda batch: -model(**batch).logits.log_softmax(1)[:, 0]  # noqa: E731
    lbd.RateTuner(model, nll, [BATCH], score="average", total_steps=9).step()
    assert drop_rates(model) != before


PUBLISH = """
import sys
from bench.vision import allow_torchvision
allow_torchvision()
import lbd, peft, transformers
for trained in sys.argv[2:]:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    lora = trained.endswith("lora")
    model = peft.PeftModel.from_pretrained(load(sys.argv[1]), trained) if lora else load(trained)
    lbd.load_conversion(model, f"{trained}/lbd.pt")
    lbd.revert(model)
    model.save_pretrained(f"{trained}/published")
"""


@pytest.mark.slow
def test_rates_go_from_training_through_a_new_process_into_the_published_config(tmp_path):
    base().save_pretrained(tmp_path / "base")
    plain, lora = base(), adapted(task_type="SEQ_CLS")
    lbd.convert(plain, "learnable")
    for name, model in (("plain", plain), ("lora", lora)):
        trainer = trainer_for(
            model, "class", tmp_path / name, options={"rate_lr": 0.3}, max_steps=4
        )
        trainer.train()
        trainer.save_model()
    folders = [tmp_path / name for name in ("base", "plain", "lora")]
    subprocess.run([sys.executable, "-c", PUBLISH, *folders], check=True, cwd=ROOT)

    def published(name, file):
        return json.loads((tmp_path / name / "published" / file).read_text())

    *hidden, head = drop_rates(plain).values()
    found = published("plain", "config.json")
    assert found["hidden_dropout_prob"] == pytest.approx(sum(hidden) / 5, rel=1e-4)
    assert found["classifier_dropout"] == pytest.approx(head, rel=1e-4)
    mean = sum(drop_rates(lora).values()) / 4
    assert published("lora", "adapter_config.json")["lora_dropout"] == pytest.approx(mean, rel=1e-4)
    assert min(abs(head - 0.1), abs(mean - 0.1)) > 1e-3

    stock, info = hf.BertForSequenceClassification.from_pretrained(
        tmp_path / "plain" / "published", output_loading_info=True
    )
    assert not any(info.values())
    for model, again in (
        (plain, stock),
        (lora, peft.PeftModel.from_pretrained(base(), tmp_path / "lora" / "published")),
    ):
        torch.testing.assert_close(again.eval()(**BATCH).logits, model.eval()(**BATCH).logits)


def test_a_trainer_resumes_an_adapters_rates(tmp_path):
    options = {"options": {"held_out": list(rows("class"))}, "max_steps": 2}
    first = adapted(task_type="SEQ_CLS")
    trainer_for(first, "class", tmp_path, save_strategy="steps", save_steps=1, **options).train()
    again = adapted(task_type="SEQ_CLS")
    trainer_for(again, "class", tmp_path, **options).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(again.state_dict(), first.state_dict())
