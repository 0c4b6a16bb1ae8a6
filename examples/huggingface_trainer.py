"""Fine-tune DistilBERT with learned drop rates, and time its step beside the unconverted model's.

    python examples/huggingface_trainer.py SST-2/train.tsv SST-2/dev.tsv

Each line of a file is a sentence, a tab and a class number, as in GLUE's SST-2
(https://gluebenchmark.com/tasks). A header is skipped. Needs lbd-kernels[huggingface].
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import lbd
from lbd.integrations import drop_rates
from lbd.integrations.huggingface import Trainer

Rows = list[dict[str, Any]]
# What lbd.convert is asked for, and the trainer's estimator.
SETTINGS = {
    "unconverted": (None, ""),
    "frozen": ("frozen", "arm"),
    "one pass": ("learnable", "one-pass"),
    "ARM": ("learnable", "arm"),
}


def read(path: Path, tokenizer: Any) -> Rows:
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Get SST-2 from https://gluebenchmark.com/tasks.")
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        sentence, _, label = line.rpartition("\t")
        if label.strip().isdecimal():
            rows.append(
                {**tokenizer(sentence, truncation=True, max_length=64), "labels": int(label)}
            )
        elif number > 1 and line.strip():
            raise SystemExit(f"Line {number} of {path} must be a sentence, a tab and a number.")
    if not rows:
        raise SystemExit(f"{path} is empty. Get SST-2 from https://gluebenchmark.com/tasks.")
    return rows


def make_trainer(options: Any, setting: str, train: Rows, tokenizer: Any, **overrides: Any) -> Any:
    hf.set_seed(options.seed)
    classes = max(2, 1 + max(row["labels"] for row in train))
    model = hf.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=classes)
    defaults = {
        "output_dir": options.out,
        "max_steps": options.steps,
        "per_device_train_batch_size": options.batch,
        "learning_rate": 5e-5,
        "weight_decay": 0.01,
        "logging_steps": max(options.steps // 5, 1),
        "save_strategy": "no",
        "seed": options.seed,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    arguments = hf.TrainingArguments(**defaults | overrides)
    common = {"args": arguments, "train_dataset": train, "processing_class": tokenizer}
    to, estimator = SETTINGS[setting]
    if to is None:
        return hf.Trainer(model, **common)
    lbd.convert(model, to)  # These two lines are all that lbd asks.
    return Trainer(model, **common, estimator=estimator)


def evaluate(model: Any, rows: Rows, tokenizer: Any, masks: int) -> None:
    served, sampled = [], []
    for start in range(0, len(rows), 32):
        batch = tokenizer.pad(rows[start : start + 32], return_tensors="pt").to(model.device)
        del batch["labels"]
        with torch.no_grad():
            served.append(model.eval()(**batch).logits.softmax(1).cpu())
        if masks:
            sampled.append(lbd.mc_predict(model, **batch, samples=masks, keep_samples=False))
    labels = torch.tensor([row["labels"] for row in rows])

    def score(probs: torch.Tensor, how: str) -> torch.Tensor:
        right, nll = probs.argmax(1) == labels, torch.nn.functional.nll_loss(probs.log(), labels)
        print(f"Accuracy {right.float().mean():.1%} and NLL {nll:.3f}, {how}")
        return right

    score(torch.cat(served), "in eval()")
    if masks:
        right = score(torch.cat([result.probs.cpu() for result in sampled]), f"from {masks} masks")
        entropy = torch.cat([result.predictive_entropy.cpu() for result in sampled])
        print(f"Entropy: {entropy[right].mean():.2f} if right, {entropy[~right].mean():.2f} if not")


class Stopwatch(hf.TrainerCallback):
    """Times whole steps: forward, backward, clipping and the optimiser."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = self.now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(self.now() - self.start)


def compare_speed(options: Any, train: Rows, tokenizer: Any) -> None:
    """Take turns, on the same batches, so that a change in the machine's speed hits all alike."""
    quiet = {"max_steps": 6, "logging_strategy": "no", "disable_tqdm": True}
    times: dict[str, list[float]] = {setting: [] for setting in SETTINGS}
    for _ in range(options.rounds):
        for setting, seconds in times.items():
            trainer, stopwatch = (
                make_trainer(options, setting, train, tokenizer, **quiet),
                Stopwatch(),
            )
            trainer.remove_callback(hf.PrinterCallback)
            trainer.add_callback(stopwatch)
            trainer.train()
            seconds += stopwatch.seconds[2:]  # The first steps allocate the optimiser's state.
    print("| Dropout | Median step | Ratio to unconverted, median (p20-p80) |\n| --- | --- | --- |")
    for setting, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds, times["unconverted"], strict=True)]
        low, *_, high = statistics.quantiles(ratios, n=5)
        spread = f"{statistics.median(ratios):.2f} ({low:.2f}-{high:.2f})"
        print(f"| {setting} | {statistics.median(seconds) * 1000:,.0f} ms | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--setting", choices=SETTINGS, default="ARM")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=6, help="of timing; 0 for none")
    parser.add_argument("--masks", type=int, default=10, help="for mc_predict; 0 for none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="trainer-out")
    options = parser.parse_args()

    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    train, validation = read(options.train, tokenizer), read(options.validation, tokenizer)
    trainer = make_trainer(options, options.setting, train, tokenizer)
    trainer.train()
    trainer.save_model()  # With lbd.pt, for lbd.load_conversion.
    for name, rate in drop_rates(trainer.model).items():
        print(f"{name}: {rate:.3f}")
    evaluate(trainer.model, validation, tokenizer, options.masks)
    if options.rounds:
        compare_speed(options, train, tokenizer)


if __name__ == "__main__":
    main()
