"""Fine-tune a language model with LoRA, tune the adapters' drop rate, and publish it in the config.

    python examples/lora.py notes.txt

The file is any UTF-8 text. Its last tenth is held out. Needs lbd-kernels[huggingface] and peft.
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

import lbd
from lbd.integrations.huggingface import Trainer


def read(path: Path, tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    try:
        ids = tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} ({error}). Pass a UTF-8 text file.") from error
    if len(ids) < 10 * length:
        raise SystemExit(f"{path} has {len(ids)} tokens. Pass a text of {10 * length} or more.")
    pieces = (ids[start : start + length] for start in range(0, len(ids) - length + 1, length))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64, help="tokens in an example")
    parser.add_argument("--out", type=Path, default="lora-out")
    options = parser.parse_args()

    examples = read(options.text, hf.AutoTokenizer.from_pretrained(options.model), options.length)
    split = len(examples) * 9 // 10
    base = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    lbd.convert(model, "learnable", adapters=True)

    arguments = hf.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=max(options.steps // 5, 1),
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=examples[:split], held_out=examples[split:])
    trainer.train()
    print(trainer.tuner and trainer.tuner.report())

    model.save_pretrained(options.out / "resumable")  # With lbd.pt, which has each rate.
    print(*lbd.revert(model).notes, sep="\n")
    model.save_pretrained(options.out / "published")


if __name__ == "__main__":
    main()
