"""Lightning and the Hugging Face Trainer, and their examples."""

import copy
import csv
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lbd
from lbd.integrations import LightningMixin, clip_grad_norm_, drop_rates, sequence_losses
from lbd.integrations.huggingface import Seq2SeqTrainer, Trainer
from tests import models

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


@pytest.mark.parametrize("shift", [False, True])
def test_sequence_losses_keep_the_mean_over_tokens_and_their_examples_apart(shift):
    logits, labels = torch.randn(3, 6, 5, requires_grad=True), torch.randint(5, (3, 6))
    labels[0, 2:], labels[2] = -100, -100
    losses = sequence_losses(logits, labels, shift=shift, label_smoothing=0.1)
    a, b = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
    torch.testing.assert_close(losses.mean(), F.cross_entropy(a.mT, b, label_smoothing=0.1))
    (gradient,) = torch.autograd.grad(losses[0], logits)
    assert gradient.flatten(1).any(1).tolist() == [True, False, False]
    assert not sequence_losses(logits, torch.full((3, 6), -100)).any()
    with pytest.raises(ValueError, match="Put the batch first"):
        sequence_losses(logits, labels.T)


def test_clipping_apart():
    model = nn.Sequential(nn.Linear(4, 1, bias=False), lbd.LearnableDropout(0.5))
    model[0].weight.grad, model[1].keep_logit.grad = torch.full((1, 4), 0.25), torch.tensor([99.0])
    assert clip_grad_norm_(model, 2.0) == 0.5
    assert (model[0].weight.grad == 0.25).all()
    assert model[1].keep_logit.grad.item() == pytest.approx(2)


def rows(kind, count=6):
    """Sequences of different lengths, with the labels of a kind of head."""
    generator = torch.Generator().manual_seed(2)
    for i in range(count):
        ids = torch.randint(3, models.VOCABULARY, (models.LENGTH,), generator=generator)
        mask = torch.arange(models.LENGTH) < 3 + i % 5
        labels = {
            "class": {"labels": torch.tensor(i % 2)},
            "number": {"labels": torch.tensor(i / 3)},
            "tags": {"labels": torch.tensor([i % 2, 1.0])},
            "words": {"labels": ids.where(mask, -100)},
            "tokens": {"labels": (ids % 2).where(mask, -100)},
            "span": {
                "start_positions": torch.tensor(i % 3),
                "end_positions": torch.tensor(2 + 3 * i),
            },
        }[kind]
        yield {"input_ids": ids, "attention_mask": mask.long(), **labels}


def trainer_for(model, kind, folder, cls=Trainer, options=None, **arguments):
    defaults = {
        "per_device_train_batch_size": 3,
        "max_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    build = hf.Seq2SeqTrainingArguments if cls is Seq2SeqTrainer else hf.TrainingArguments
    arguments = build(folder, **defaults | arguments)
    return cls(model, arguments, train_dataset=list(rows(kind)), **options or {})


class Recorder(hf.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        torch.manual_seed(5)

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.gradients = {
            n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None
        }


def gradients_in(trainer):
    recorder = Recorder()
    trainer.add_callback(recorder)
    trainer.train()
    return recorder.gradients


def split(gradients):
    return [{n: g for n, g in gradients.items() if ("keep_logit" in n) == rate} for rate in (0, 1)]


HEADS = {
    "classes": (models.bert, "class", {}),
    "smoothed": (models.bert, "class", {"label_smoothing_factor": 0.2}),
    "regression": (lambda: models.bert(num_labels=1), "number", {}),
    "several labels": (models.bert, "tags", {}),
    "tokens": (lambda: models.bert(hf.BertForTokenClassification), "tokens", {}),
    "answers": (lambda: models.bert(hf.BertForQuestionAnswering), "span", {}),
    "masked words": (lambda: models.bert(hf.BertForMaskedLM), "words", {}),
    "gpt2": (models.gpt2, "words", {}),
    "gpt2 accumulated": (models.gpt2, "words", {"gradient_accumulation_steps": 2}),
    "t5 accumulated": (models.t5, "words", {"gradient_accumulation_steps": 2}),
    "bart checkpointed": (models.bart, "words", {"gradient_checkpointing": True}),
    "bfloat16": (models.gpt2, "words", {"bf16": True}),
}


@pytest.mark.parametrize("estimator", ["disarm", "flip"])
@pytest.mark.parametrize("steps", [1, 2], ids=["two passes", "between"])
def test_the_other_estimators_give_a_plain_loops_gradient(estimator, steps, tmp_path):
    model = models.bert(initializer_range=0.5)
    lbd.convert(model, "learnable")
    setting, batches = {"estimator": estimator, "every": 2}, []

    class Noting(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append((dict(inputs), torch.get_rng_state()))
            return super().compute_loss(model, inputs, *args, **kwargs)

    options = {**setting, "kl_weight": 0, "rate_lr": 0}
    arguments = {"max_grad_norm": 0, "max_steps": steps, "learning_rate": 0}
    actual = gradients_in(trainer_for(model, "class", tmp_path, Noting, options, **arguments))
    batch, state = batches[-1]
    torch.set_rng_state(state)
    model.train().zero_grad()

    def closure():
        return F.cross_entropy(model(**batch).logits, batch["labels"], reduction="none")

    lbd.arm_loss(model, closure, step=steps - 1, **setting).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.slow
def test_the_weights_get_the_stock_trainers_gradient_and_the_kl_counts_once(head, tmp_path):
    build, kind, arguments = HEADS[head]
    model = build()
    lbd.convert(model, "learnable", layer_options={"prior": 0.5})

    def run(cls, **options):
        twin = copy.deepcopy(model)
        trainer = trainer_for(twin, kind, tmp_path, cls, options, max_grad_norm=0, **arguments)
        return split(gradients_in(trainer))

    cls = Seq2SeqTrainer if model.config.is_encoder_decoder else Trainer
    stock, one_pass = run(hf.Trainer)
    (weights, rates), (_, bare) = run(cls), run(cls, kl_weight=0)
    torch.testing.assert_close(weights, stock)
    torch.testing.assert_close(run(cls, estimator="flip")[0], stock)
    assert not any(torch.equal(bare[name], one_pass[name]) for name in bare)
    torch.testing.assert_close(run(cls, kl_weight=0, estimator="one-pass")[1], one_pass)

    model(**hf.default_data_collator(list(rows(kind))))
    means = 2 if head == "t5 accumulated" else 1  # It ignores the count, so its losses are summed.
    (means * lbd.kl_divergence(model) / 6).backward()
    kl = {name: model.get_parameter(name).grad for name in rates}
    torch.testing.assert_close({name: rates[name] - bare[name] for name in rates}, kl)


@pytest.mark.parametrize("per_example", [True, False])
def test_the_rates_get_arm_losss_gradient(per_example, tmp_path):
    model = models.gpt2(initializer_range=0.5)
    lbd.convert(model, "learnable")
    options = {"kl_weight": 0, "per_example": per_example}
    arguments = {"per_device_train_batch_size": 6, "train_sampling_strategy": "sequential"}
    twin = copy.deepcopy(model)
    trainer = trainer_for(twin, "words", tmp_path, Trainer, options, max_grad_norm=0, **arguments)
    trainer.model_accepts_loss_kwargs = False  # Or it would count the labels that are shifted out.
    actual = split(gradients_in(trainer))[1]

    batch = hf.default_data_collator(list(rows("words")))

    def closure():
        losses = sequence_losses(model(**batch).logits, batch["labels"], shift=True)
        return losses if per_example else losses.mean()

    torch.manual_seed(5)
    lbd.arm_loss(model, closure).backward()
    expected = {name: model.get_parameter(name).grad for name in actual}
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_rates_are_logged_clipped_apart_and_spared_weight_decay(tmp_path):
    model = models.bert()
    lbd.convert(model, "learnable", layer_options={"prior": 0.5})
    arguments = {"max_grad_norm": 0.01, "weight_decay": 0.3, "logging_steps": 1}
    trainer = trainer_for(model, "class", tmp_path, options={"rate_lr": 0.2}, **arguments)
    for part in split(gradients_in(trainer)):
        assert nn.utils.get_total_norm(part.values()) == pytest.approx(0.01, rel=1e-3)
    *others, group = trainer.optimizer.param_groups
    assert (group["initial_lr"], group["weight_decay"], len(group["params"])) == (0.2, 0, 6)
    assert sum(len(g["params"]) for g in others) + 6 == len(list(model.parameters()))
    log = trainer.state.log_history[0]
    assert log["drop_rate/dropout"] == drop_rates(model)["dropout"] > 0.11
    assert trainer.evaluate(list(rows("class")))["eval_loss"] == pytest.approx(0.69, abs=0.02)


@pytest.mark.parametrize("to", ["learnable", "variational"])
def test_the_trainer_resumes_bit_for_bit_and_saves_the_conversion(to, tmp_path):
    def run(folder, **options):
        torch.manual_seed(len(folder))
        model = models.bart()
        lbd.convert(model, to)
        arguments = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
        trainer_for(model, "words", tmp_path / folder, **arguments).train(**options)
        return model.state_dict()

    expected = run("whole")
    actual = run("resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    loaded = hf.BartForConditionalGeneration.from_pretrained(tmp_path / "whole/checkpoint-5")
    lbd.load_conversion(loaded, tmp_path / "whole/checkpoint-5/lbd.pt")
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("learn", ["attention", "all"])
def test_the_trainer_learns_attentions_rates(learn, tmp_path):
    model = models.bert(initializer_range=0.5)
    lbd.convert(model, "learnable", learn=learn)
    trainer_for(model, "class", tmp_path, max_steps=2).train()
    rates = [rate for name, rate in drop_rates(model).items() if "attention_call" in name]
    assert rates
    assert all(abs(rate - 0.1) > 1e-4 for rate in rates)


def test_what_the_trainer_refuses(tmp_path):
    model = models.bert(initializer_range=0.5)
    with pytest.raises(ValueError, match=r"Call lbd\.convert"):
        trainer_for(model, "class", tmp_path)
    lbd.convert(model, "learnable")
    with pytest.raises(ValueError, match="one-pass"):
        trainer_for(model, "class", tmp_path, options={"estimator": "two"})

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return rows("class")

    trainer = trainer_for(model, "class", tmp_path)
    trainer.train_dataset = Stream()
    with pytest.raises(ValueError, match="Pass kl_weight"):
        trainer.train()


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def save_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a"]
    hf.DistilBertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)


def test_the_lora_example(tmp_path, monkeypatch):
    save_tokenizer(tmp_path)
    hf.LlamaForCausalLM(hf.LlamaConfig(**models.ENCODER, **models.WORDS)).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("a good film a bad film " * 30)
    options = ["--model", tmp_path, "--out", tmp_path / "out", "--steps", 6, "--length", 8]
    run_example("lora.py", monkeypatch, text, *options)
    published = json.loads((tmp_path / "out/published/adapter_config.json").read_text())
    assert 0 < published["lora_dropout"] < 1
    assert (tmp_path / "out/resumable/lbd.pt").exists()


def test_the_trainer_example(tmp_path, monkeypatch, capsys):
    save_tokenizer(tmp_path)
    models.distilbert().save_pretrained(tmp_path)
    data = tmp_path / "data.tsv"
    data.write_text("sentence\tlabel\r\n" + "a good film\t1\r\nbad\t0\r\n" * 8)
    options = ["--model", tmp_path, "--out", tmp_path / "out", "--steps", 3, "--rounds", 1]
    run_example("huggingface_trainer.py", monkeypatch, data, data, *options)
    printed = capsys.readouterr().out
    assert re.findall(r"\| ([\w ]+) \| [\d,]+ ms", printed) == [
        *("unconverted", "frozen", "one pass", "ARM")
    ]
    assert float(re.search(r"distilbert.embeddings.dropout: ([\d.]+)", printed)[1]) != 0.1
    assert (tmp_path / "out/lbd.pt").exists()
    data.write_text("good\t1\nbad")
    with pytest.raises(SystemExit, match="Line 2"):
        run_example("huggingface_trainer.py", monkeypatch, data, data, *options)


def test_the_lightning_example(tmp_path, monkeypatch, capsys):
    run_example("lightning_digits.py", monkeypatch, "--epochs", 5, "--out", tmp_path)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 85
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        logged = [row["drop_rate/net.3"] for row in csv.DictReader(file)]
    assert len(set(filter(None, logged))) == 14


class Module(LightningMixin, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        lbd.convert(self, "learnable")

    def training_step(self, x):
        torch.manual_seed(self.global_step)
        return lbd.arm_loss(self, lambda: self.net(x).float().square().sum(1))

    def configure_optimizers(self):
        return torch.optim.SGD(lbd.param_groups(self, rate_lr=0.5), lr=0.1, weight_decay=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_takes_the_steps_of_a_plain_loop(precision):
    model, data = Module(), list(torch.randn(3, 6, 5))
    twin = copy.deepcopy(model)
    lightning.Trainer(
        max_epochs=1, gradient_clip_val=0.05, accelerator="cpu", precision=precision, **QUIET
    ).fit(model, torch.utils.data.DataLoader(data, batch_size=None))

    optimizer = twin.configure_optimizers()
    for step, x in enumerate(data):
        optimizer.zero_grad()
        torch.manual_seed(step)
        with torch.autocast("cpu", enabled=precision != "32-true"):
            loss = lbd.arm_loss(twin, lambda x=x: twin.net(x).float().square().sum(1))
        loss.backward()
        clip_grad_norm_(twin, 0.05)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.slow
def test_the_examples_imports_work_in_a_new_process(tmp_path):
    """This one has had conftest's help with torchvision."""
    code = "import runpy, sys; [runpy.run_path(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *EXAMPLES.glob("*.py")], cwd=tmp_path, check=True)
