"""Tune an embedding model's drop rates inside the trainer of sentence-transformers.

    python examples/sentence_embeddings.py notes.txt

The file is any UTF-8 text. The model learns to match each odd line with the next, and a fifth of
those pairs are held out. Needs lbd-kernels[huggingface] and sentence-transformers[train].
"""

import argparse
from pathlib import Path

import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import lbd
from lbd.integrations.huggingface import RateTunerCallback


def read(path: Path) -> datasets.Dataset:
    try:
        lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} ({error}). Pass a UTF-8 text file.") from error
    if len(lines) < 80:
        raise SystemExit(f"{path} has {len(lines)} lines. Pass a text of 80 or more.")
    return datasets.Dataset.from_dict({"anchor": lines[:-1:2], "positive": lines[1::2]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="embeddings-out")
    options = parser.parse_args()

    data = read(options.text).train_test_split(0.2, seed=0)
    model = st.SentenceTransformer(options.model)
    lbd.convert(model, "learnable", learn="all")

    arguments = st.SentenceTransformerTrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    loss = MultipleNegativesRankingLoss(model)  # One number for the batch, which is enough.
    trainer = st.SentenceTransformerTrainer(model, arguments, data["train"], loss=loss)
    trainer.add_callback(tuning := RateTunerCallback(trainer, data["test"]))
    trainer.train()
    print(tuning.tuner and tuning.tuner.report())
    trainer.save_model()


if __name__ == "__main__":
    main()
