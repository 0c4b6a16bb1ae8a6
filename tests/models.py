"""Small random configurations of real models, each with a batch and a loss per example."""

from collections.abc import Callable
from dataclasses import dataclass, field

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from lbd.integrations import sequence_losses

BATCH, LENGTH, VOCABULARY = 3, 7, 30


@dataclass
class Case:
    build: Callable
    inputs: Callable
    sites: int  # At least this many become learnable.
    options: dict = field(default_factory=dict)
    shift: bool = False

    def logits(self, model, inputs):
        result = model(**inputs)
        return getattr(result, "logits", result)

    def losses(self, model, inputs):
        logits = self.logits(model, inputs)
        if logits.dim() == 2:
            return F.cross_entropy(logits, torch.arange(BATCH) % 2, reduction="none")
        logits = logits if len(logits) == BATCH else logits.transpose(0, 1)
        labels = torch.arange(logits.shape[:2].numel()).view(BATCH, -1) % logits.shape[-1]
        return sequence_losses(logits, labels, shift=self.shift)


def text():
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [4], [5]])
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape), "attention_mask": mask.long()}


def two_texts():
    return text() | {"decoder_input_ids": torch.randint(3, VOCABULARY, (BATCH, 5))}


def images(name, size):
    return lambda: {name: torch.randn(BATCH, 3, size, size)}


def sequences(batch_first):
    def inputs():
        shapes = [(BATCH, n, 8) if batch_first else (n, BATCH, 8) for n in (LENGTH, 5)]
        padding = text()["attention_mask"] == 0
        return {
            "src": torch.randn(shapes[0]),
            "tgt": torch.randn(shapes[1]),
            "src_key_padding_mask": padding,
            "memory_key_padding_mask": padding,
        }

    return inputs


ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
WORDS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def bert(head=hf.BertForSequenceClassification, **options):
    return head(hf.BertConfig(**ENCODER, **WORDS, **options))


def distilbert():
    config = hf.DistilBertConfig(dim=16, n_layers=2, n_heads=2, hidden_dim=24, **WORDS)
    return hf.DistilBertForSequenceClassification(config)


def gpt2(**options):
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=16, **WORDS, **options)
    return hf.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **WORDS, decoder_start_token_id=0))


def bart(**options):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.BartConfig(d_model=16, max_position_embeddings=16, **halves, **WORDS, **options)
    return hf.BartForConditionalGeneration(config)


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=8, patch_size=4))


def swin():
    sizes = {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
    config = hf.SwinConfig(**sizes, image_size=8, patch_size=2, hidden_dropout_prob=0.1)
    return hf.SwinForImageClassification(config)


def resnet(drop_rate=0.2):
    sizes = {"channels": (8, 8, 16, 16), "stem_width": 8}
    return timm.create_model("resnet10t", num_classes=4, drop_rate=drop_rate, **sizes)


def convnext():
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16), "ls_init_value": 1.0}
    return timm.create_model("convnext_tiny", num_classes=4, **sizes)


def timm_vit():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=4, **sizes)


def transformer(batch_first):
    return nn.Transformer(8, 2, 1, 1, 12, batch_first=batch_first)


CASES = {
    "bert": Case(bert, text, 6),
    "distilbert": Case(distilbert, text, 4),
    "gpt2": Case(gpt2, text, 5, shift=True),
    "t5": Case(t5, two_texts, 9),
    "bart": Case(bart, two_texts, 7),
    "vit": Case(vit, images("pixel_values", 8), 3, {"p": 0.1}),
    "swin": Case(swin, images("pixel_values", 8), 2),
    "timm resnet": Case(resnet, images("x", 64), 1),
    "timm convnext": Case(convnext, images("x", 32), 9, {"p": 0.1}),
    "timm vit": Case(timm_vit, images("x", 8), 8, {"p": 0.1}),
    "batch-first transformer": Case(lambda: transformer(True), sequences(True), 7),
    "sequence-first transformer": Case(lambda: transformer(False), sequences(False), 7),
}
