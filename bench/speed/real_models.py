"""Models that people train, each with a random batch of a usual shape.

On a CPU, those that have a name are pretrained, and come from the Hugging Face hub. On a GPU they
have the same sizes but random weights, and the smoke preset makes them tiny. Neither downloads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Size(NamedTuple):
    device: torch.device
    smoke: bool

    @property
    def depth(self) -> int | None:
        """A CPU gets two layers, so that a step takes about a second."""
        return 1 if self.smoke else 2 if self.device.type == "cpu" else None

    def tokens(self, length: int) -> Tensor:
        """A batch has 1,024 tokens on a CPU, and 8,192 on a GPU."""
        total = 1024 if self.device.type == "cpu" else 8192
        shape = (2, 8) if self.smoke else (total // length, length)
        return torch.randint(5, 30, shape, device=self.device)


Built = tuple[nn.Module, Callable[[Any], Tensor]]
_TINY = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


# Where they differ from the library's defaults.
_SIZES = {
    MINILM: {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    LLAMA: {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
}


def _load(auto: Any, name: str, kind: str, size: Size, **config: Any) -> Any:
    if size.smoke:
        return auto.from_config(hf.AutoConfig.for_model(kind, **_TINY, **config))
    if size.device.type != "cpu":
        return auto.from_config(hf.AutoConfig.for_model(kind, **_SIZES.get(name, {}), **config))
    depth = {"num_hidden_layers": size.depth}
    if kind == "t5":
        depth["num_decoder_layers"] = size.depth
    return auto.from_pretrained(name, dtype=torch.float32, **depth, **config)


def _padding(tokens: Tensor) -> Tensor:
    """The lengths run evenly from half of the longest to all of it."""
    batch, length = tokens.shape
    lengths = torch.linspace(length, length // 2, batch, device=tokens.device)
    return (torch.arange(length, device=tokens.device) < lengths[:, None]).long()


def _encoder(name: str, length: int, size: Size) -> Built:
    tokens = size.tokens(length)
    batch = {"attention_mask": _padding(tokens), "labels": tokens[:, 0] % 2}
    model = _load(hf.AutoModelForSequenceClassification, name, "bert", size)
    return model, lambda model: model(tokens, **batch).loss


def _hidden_states(tokens: Tensor, **batch: Tensor) -> Callable[[Any], Tensor]:
    """There is no head over the vocabulary: with the depth cut, it would be most of the step."""
    return lambda model: model(tokens, use_cache=False, **batch).last_hidden_state.mean()


def _gpt2(size: Size) -> Built:
    return _load(hf.AutoModel, "openai-community/gpt2", "gpt2", size), _hidden_states(
        size.tokens(512)
    )


def _t5(size: Size) -> Built:
    tokens = size.tokens(256)
    batch = {"attention_mask": _padding(tokens), "decoder_input_ids": tokens[:, :64]}
    return _load(hf.AutoModel, "google-t5/t5-small", "t5", size), _hidden_states(tokens, **batch)


def _lora_llama(size: Size) -> Built:
    import peft

    small = {"num_key_value_heads": 1, "intermediate_size": 16} if size.smoke else {}
    config = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear")
    model = peft.get_peft_model(_load(hf.AutoModel, LLAMA, "llama", size, **small), config)
    return model, _hidden_states(size.tokens(256))


def _small_heads(size: Size) -> Built:
    layer = nn.TransformerEncoderLayer(128, 8, 512, batch_first=True)
    x = torch.randn(*size.tokens(256).shape, 128, device=size.device)
    return nn.TransformerEncoder(layer, size.depth or 6), lambda model: model(x).square().mean()


def _vit(size: Size) -> Built:
    """Its checkpoint has no dropout, so it gets BERT's."""
    side = 32 if size.smoke else 224
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "image_size": side}
    model = _load(
        hf.AutoModelForImageClassification, "google/vit-base-patch16-224", "vit", size, **rates
    )
    labels = size.tokens(256)[:, 0] % 2
    x = torch.randn(len(labels), 3, side, side, device=size.device)
    return model, lambda model: F.cross_entropy(model(x).logits, labels)


MODELS: dict[str, Callable[[Size], Built]] = {
    "BERT-base, 128 tokens": partial(_encoder, BERT, 128),
    "BERT-base, 512 tokens": partial(_encoder, BERT, 512),
    "MiniLM, 128 tokens": partial(_encoder, MINILM, 128),
    "MiniLM, 512 tokens": partial(_encoder, MINILM, 512),
    "GPT-2, 512 tokens": _gpt2,
    "T5-small, 256 tokens to 64": _t5,
    "nn.TransformerEncoder, 8 heads of 16, 256 tokens": _small_heads,
    "ViT-base, 197 tokens": _vit,
    "LoRA on SmolLM2, a Llama, 256 tokens": _lora_llama,
}
