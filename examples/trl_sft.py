"""Tune LoRA's drop rate inside TRL's SFTTrainer.

    python examples/trl_sft.py notes.txt

The file is any UTF-8 text. Each paragraph is an example, and a tenth of them are held out. Needs
lbd-kernels[huggingface], peft and trl.
"""

import argparse
import re
from pathlib import Path

import datasets
import peft
import torch
import trl

import lbd
from lbd.integrations.huggingface import RateTunerCallback


def read(path: Path) -> datasets.Dataset:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} ({error}). Pass a UTF-8 text file.") from error
    paragraphs = [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]
    if len(paragraphs) < 20:
        raise SystemExit(f"{path} has {len(paragraphs)} paragraphs. Pass a text of 20 or more.")
    return datasets.Dataset.from_dict({"text": paragraphs})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in an example")
    parser.add_argument("--out", default="sft-out")
    options = parser.parse_args()

    data, on_gpu = read(options.text).train_test_split(0.1, seed=0), torch.cuda.is_available()
    arguments = trl.SFTConfig(
        options.out,
        max_steps=options.steps,
        max_length=options.length,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        save_strategy="no",
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
    )
    lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    trainer = trl.SFTTrainer(
        options.model, arguments, train_dataset=data["train"], peft_config=lora
    )

    lbd.convert(trainer.model, "learnable", adapters=True)  # After the trainer has added them.
    trainer.add_callback(tuning := RateTunerCallback(trainer, data["test"]))
    trainer.train()
    print(tuning.tuner and tuning.tuner.report())
    trainer.save_model()  # The adapter's config has the tuned rate.


if __name__ == "__main__":
    main()
