"""RateTunerCallback, on trainers that know nothing of lbd."""

import json
import re

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from lbd.integrations import drop_rates
from lbd.integrations.huggingface import RateTunerCallback
from tests import models
from tests.integrations.test_trainers import Trainer, hf, run_example, save_tokenizer

QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": []}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 12))
        lbd.convert(self, "learnable")

    def forward(self, x, labels=None):
        return self.net(x)


class Ctc(hf.Trainer):
    """Its loss is a sum over the batch. It takes the labels out, and keeps a tally."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tally = {"sizes": []}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        frames = model(**inputs).view(-1, 3, 4).log_softmax(-1).transpose(0, 1)
        self.tally["sizes"].append(len(labels))
        loss = F.ctc_loss(frames, labels, [3] * len(labels), [1] * len(labels), reduction="sum")
        return (loss, {}) if return_outputs else loss


def examples(count, seed, learnable=False):
    generator = torch.Generator().manual_seed(seed)
    x, y = (
        torch.randn(count, 20, generator=generator),
        torch.randint(3, (count,), generator=generator),
    )
    y = x[:, :3].argmax(1) if learnable else y
    return [{"x": a, "labels": b[None] + 1} for a, b in zip(x, y, strict=True)]


def tuned(folder, train=None, held_out=None, **arguments):
    defaults = QUIET | {"max_steps": 60, "per_device_train_batch_size": 32, "learning_rate": 0.02}
    held_out = held_out or examples(75, 1)
    arguments = hf.TrainingArguments(folder, **defaults | arguments)
    trainer = Ctc(Net(), arguments, train_dataset=train or examples(64, 0), eval_dataset=held_out)
    trainer.add_callback(callback := RateTunerCallback(trainer, held_out, every=4))
    return trainer, callback


def rate(trainer):
    return drop_rates(trainer.model)["net.2"]


def test_a_scalar_loss_raises_the_rate_of_a_net_that_overfits_and_leaves_no_trace(tmp_path):
    trainer, callback = tuned(tmp_path, logging_steps=60)
    trainer.train()
    assert callback.tuner.report().rows[0].last == pytest.approx(rate(trainer))
    assert trainer.state.log_history[0]["drop_rate"] == rate(trainer) > 0.3
    assert trainer.tally == {"sizes": [32] * 60}


def test_a_summed_loss_is_compared_on_batches_of_one_size(tmp_path):
    """Shorter held-out batches would hide a gap, and shorter training ones would feign one."""
    trainer, _ = tuned(tmp_path, held_out=examples(20, 1))
    trainer.train()
    assert rate(trainer) > 0.3
    trainer, _ = tuned(tmp_path, examples(4000, 0, True), examples(200, 1, True))
    trainer.train()
    assert rate(trainer) < 0.15


def test_columns_that_the_trainer_drops_do_not_reach_the_model(tmp_path):
    train, held_out = (
        datasets.Dataset.from_list([row | {"weight": 1.0} for row in examples(count, count)])
        for count in (64, 75)
    )
    trainer, callback = tuned(tmp_path, train, held_out, max_steps=2)
    trainer.train()
    assert callback.tuner.state_dict()["outcomes"]["used"] == 1


def test_it_resumes_bit_for_bit(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 22, "max_steps": 40, "weight_decay": 0.1}
    (whole, first), (resumed, second) = (tuned(tmp_path / name, **options) for name in "ab")
    whole.train()
    for _ in range(2):  # The second time, an earlier run has had the model.
        resumed.train(str(tmp_path / "a/checkpoint-22"))
        torch.testing.assert_close(
            *(t.model.state_dict() for t in (resumed, whole)), atol=0, rtol=0
        )
        assert second.tuner.state_dict() == first.tuner.state_dict()


def test_with_the_best_checkpoint_come_its_rate_and_its_report(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "greater_is_better": False}
    every = dict.fromkeys(["save_steps", "eval_steps", "logging_steps"], 15)
    trainer, callback = tuned(tmp_path, load_best_model_at_end=True, **options, **every)
    trainer.train()
    logged = [log["drop_rate"] for log in trainer.state.log_history if "drop_rate" in log]
    report = callback.tuner.report()
    assert rate(trainer) == logged[0] == pytest.approx(report.rows[0].highest) != logged[-1]
    assert "over 15 steps" in report.heading


def test_what_it_refuses(tmp_path):
    trainer, _ = tuned(tmp_path)
    with pytest.raises(ValueError, match="already sets the rates"):
        RateTunerCallback(trainer, examples(8, 0))
    with pytest.raises(TypeError, match="needs a transformers"):
        RateTunerCallback(trainer.model, examples(8, 0))
    stock = hf.Trainer(models.bert(), trainer.args)
    with pytest.raises(ValueError, match=r"lbd\.convert"):
        RateTunerCallback(stock, examples(8, 0))
    for held_out in (None, [], torch.utils.data.DataLoader(examples(8, 0))):
        with pytest.raises(ValueError, match="held_out must be a dataset"):
            RateTunerCallback(stock, held_out)
    with pytest.raises(ValueError, match="read only once"):
        RateTunerCallback(stock, iter(examples(8, 0)))
    trainer, _ = tuned(tmp_path, held_out={"a": examples(8, 0)})
    with pytest.raises(ValueError, match="training data's keys"):
        trainer.train()


def test_our_own_trainer_tunes_by_an_overridden_loss(tmp_path):
    arguments = hf.TrainingArguments(tmp_path, max_steps=60, learning_rate=0.02, **QUIET)
    own = type("Own", (Ctc, Trainer), {})
    trainer = own(Net(), arguments, train_dataset=examples(16, 0), held_out=examples(75, 1))
    trainer.train()
    assert trainer.tuner.report().rows[0].last == pytest.approx(rate(trainer))
    assert rate(trainer) > 0.2


def texts(count, seed, *columns):
    generator, words = torch.Generator().manual_seed(seed), ["good", "bad", "film", "a"]
    picks = torch.randint(4, (len(columns), count, 6), generator=generator).tolist()
    return datasets.Dataset.from_dict(
        {
            c: [" ".join(words[i] for i in row) for row in own]
            for c, own in zip(columns, picks, strict=True)
        }
    )


def sft(folder):
    import trl

    torch.manual_seed(0)
    save_tokenizer(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, eos_token="[SEP]")
    base = hf.LlamaForCausalLM(
        hf.LlamaConfig(**models.ENCODER, **models.WORDS, initializer_range=0.5)
    )
    options = QUIET | {"save_strategy": "steps", "save_steps": 14, "bf16": False}
    options |= {"max_steps": 20, "learning_rate": 0.05, "gradient_checkpointing": False}
    trainer = trl.SFTTrainer(
        base,
        trl.SFTConfig(folder, **options),
        train_dataset=texts(8, 0, "text"),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear"),
    )
    lbd.convert(trainer.model, "learnable", adapters=True)
    trainer.add_callback(RateTunerCallback(trainer, texts(24, 1, "text"), every=2))
    return trainer


def embedding(folder):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    save_tokenizer(folder)
    models.bert(hf.BertModel).save_pretrained(folder)
    model = st.SentenceTransformer(str(folder), device="cpu")
    lbd.convert(model, "learnable")
    train, held_out = (
        datasets.DatasetDict(
            {name: texts(count, count + i, "a", "b") for i, name in enumerate("xy")}
        )
        for count in (8, 24)
    )
    options = QUIET | {"save_strategy": "steps", "save_steps": 14, "max_steps": 20}
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(folder, learning_rate=0.02, **options),
        train_dataset=train,
        loss={name: losses.MultipleNegativesRankingLoss(model) for name in "xy"},
    )
    trainer.add_callback(RateTunerCallback(trainer, held_out, every=2))
    return trainer


@pytest.mark.parametrize("build", [sft, embedding])
@pytest.mark.slow
def test_other_libraries_trainers_tune_and_resume(build, tmp_path):
    whole, resumed = build(tmp_path / "a"), build(tmp_path / "b")
    whole.train()
    assert all(abs(p - 0.1) > 0.01 for p in drop_rates(whole.model).values())
    assert not getattr(whole, "_metrics", {}).get("eval")
    resumed.train(str(tmp_path / "a/checkpoint-14"))
    assert drop_rates(resumed.model) == pytest.approx(drop_rates(whole.model))


@pytest.mark.slow
def test_the_trl_example(tmp_path, monkeypatch, capsys):
    save_tokenizer(tmp_path)
    hf.AutoTokenizer.from_pretrained(tmp_path, eos_token="[SEP]").save_pretrained(tmp_path)
    hf.LlamaForCausalLM(hf.LlamaConfig(**models.ENCODER, **models.WORDS)).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("\n\n".join(texts(40, 0, "text")["text"]))
    options = ["--model", tmp_path, "--out", tmp_path / "out", "--steps", 3]
    run_example("trl_sft.py", monkeypatch, text, *options)
    last = re.search(r"adapter +\d+( +[\d.]+){4}", capsys.readouterr().out)[1]
    published = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert published["lora_dropout"] == pytest.approx(float(last), abs=1e-3)


@pytest.mark.slow
def test_the_sentence_transformers_example(tmp_path, monkeypatch, capsys):
    save_tokenizer(tmp_path)
    models.bert(hf.BertModel).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("\n".join(texts(80, 0, "text")["text"]))
    options = ["--model", tmp_path, "--out", tmp_path / "out", "--steps", 3]
    run_example("sentence_embeddings.py", monkeypatch, text, *options)
    assert "over 3 steps" in capsys.readouterr().out
    assert (tmp_path / "out/lbd.pt").exists()
