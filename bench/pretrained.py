"""Pretrained models and their tokenizers, from the Hugging Face hub.

The smoke preset gets tiny random stand-ins, and downloads nothing.
"""

from typing import Any

import torch

from bench.report import BenchError
from bench.vision import allow_torchvision

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
DINOV2, RESNET = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
_TINY = {"vocab_size": 257, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_STAND_INS: dict[str, tuple[str, dict[str, Any]]] = {
    MINILM: ("bert", {"intermediate_size": 40}),
    DINOV2: ("dinov2", {"image_size": 84}),
    DISTILGPT2: ("gpt2", {"bos_token_id": 1, "eos_token_id": 1}),
}


def transformers() -> Any:
    allow_torchvision()
    import transformers

    transformers.logging.set_verbosity_error()  # It would list each new head's weights.
    transformers.logging.disable_progress_bar()
    return transformers


def unavailable(name: str, error: Exception) -> BenchError:
    return BenchError(f"Cannot load {name} ({error}). It needs the Hugging Face hub, or its cache.")


def model(auto: str, name: str, smoke: bool, **config: Any) -> Any:
    """``auto`` names a class, such as "AutoModelForCausalLM"."""
    hf = transformers()
    if smoke:
        kind, sizes = _STAND_INS[name]
        return getattr(hf, auto).from_config(
            hf.AutoConfig.for_model(kind, **_TINY, **sizes, **config)
        )
    try:
        return getattr(hf, auto).from_pretrained(name, dtype=torch.float32, **config).train()
    except OSError as error:
        raise unavailable(name, error) from error


def resnet(smoke: bool, **options: Any) -> torch.nn.Module:
    """ResNet-18, with a new head for ten classes."""
    allow_torchvision()
    import timm

    if smoke:
        return timm.create_model("resnet18", num_classes=10, channels=(8, 8, 16, 16), **options)
    try:
        return timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=10, **options)
    except OSError as error:
        raise unavailable(RESNET, error) from error


def tokens(name: str, texts: list[str], smoke: bool) -> list[list[int]]:
    if smoke:
        return [[byte + 1 for byte in text.encode()] for text in texts]
    try:
        return transformers().AutoTokenizer.from_pretrained(name)(texts, verbose=False)["input_ids"]
    except OSError as error:
        raise unavailable(name, error) from error
