"""Each task's net, with stock dropout at one rate. It maps a batch to logits, classes last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import pretrained
from bench.grid.data import Data
from bench.texts import TREC_CLASSES
from bench.vision import allow_torchvision


class Gaussian(nn.Module):
    """Gives each mean the one learned log variance of the noise."""

    def __init__(self) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(1))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_variance.expand_as(mean)], 1)


def nll(outputs: Tensor, y: Tensor) -> Tensor:
    """For each example or token. A regression's lacks the constant."""
    if not y.is_floating_point():
        return F.cross_entropy(outputs.flatten(0, -2), y.flatten(), reduction="none").view(y.shape)
    mean, log_variance = outputs.unbind(1)
    return ((mean - y).square() * torch.exp(-log_variance) + log_variance) / 2


def mlp(p: float, data: Data, smoke: bool) -> nn.Module:
    x, y = data.train
    classify = not y.is_floating_point()
    width = 256 if classify else 50
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(x[0].numel(), width), nn.ReLU(), nn.Dropout(p)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(p)),
        *([nn.Linear(width, 10)] if classify else [nn.Linear(width, 1), Gaussian()]),
    )


def cnn(p: float, data: Data, smoke: bool) -> nn.Module:
    x = data.train[0]
    side = (x.shape[-1] - 3) // 4 - 2
    return nn.Sequential(
        *(nn.Conv2d(x.shape[1], 32, 5, stride=2), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(p)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(p)),
        *(nn.Linear(64 * side**2, 128), nn.ReLU(), nn.Dropout(p)),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _without_padding(tokens: Tensor) -> Tensor:
    return tokens[:, : int(tokens.count_nonzero(1).max())]


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = _without_padding(tokens)
        return self.model(tokens, attention_mask=tokens != 0).logits


class LanguageModel(Classifier):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def encoder(p: float, data: Data, smoke: bool, classes: int = TREC_CLASSES) -> nn.Module:
    """Its word embeddings are frozen: the few examples use hardly any of them."""
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p}
    auto = "AutoModelForSequenceClassification"
    model = pretrained.model(auto, pretrained.MINILM, smoke, num_labels=classes, **rates)
    model.get_input_embeddings().requires_grad_(False)
    return Classifier(model)


def _gpt2_rates(p: float) -> dict[str, Any]:
    return dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], p)


def lora(p: float, data: Data, smoke: bool) -> nn.Module:
    """The base model has no dropout of its own, like most that get adapters."""
    base = pretrained.model(
        "AutoModelForCausalLM", pretrained.DISTILGPT2, smoke, **_gpt2_rates(0.0)
    )
    import peft

    options = {"target_modules": "all-linear", "fan_in_fan_out": True}
    config = peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=p, **options)
    return LanguageModel(peft.get_peft_model(base, config))


def gpt(p: float, data: Data, smoke: bool) -> nn.Module:
    hf, letters = pretrained.transformers(), 1 + max(int(x.max()) for x in (*data[0], *data[1]))
    sizes = {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": data.train[0].shape[1]}
    words = {"vocab_size": max(letters, 128), "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(**sizes, **words, **_gpt2_rates(p), activation_function="gelu")
    return LanguageModel(hf.GPT2LMHeadModel(config))


def vit(p: float, data: Data, smoke: bool) -> nn.Module:
    allow_torchvision()
    from timm.models import VisionTransformer

    sizes: dict[str, Any] = {"embed_dim": 64, "depth": 4, "num_heads": 4, "mlp_ratio": 2}
    return VisionTransformer(32, 8, num_classes=10, **sizes, proj_drop_rate=p, drop_path_rate=p)


def resnet(p: float, data: Data, smoke: bool) -> nn.Module:
    model = pretrained.resnet(smoke, drop_rate=p, drop_path_rate=p)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Gru(nn.Module):
    """A language model of characters."""

    def __init__(self, p: float, data: Data, smoke: bool) -> None:
        super().__init__()
        self.embedding, self.first = nn.Embedding(128, 32), nn.Dropout(p)
        self.gru = nn.GRU(32, 160, batch_first=True)
        self.last, self.head = nn.Dropout(p), nn.Linear(160, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.last(self.gru(self.first(self.embedding(tokens)))[0]))


class Lstm(nn.Module):
    def __init__(self, p: float, data: Data, smoke: bool) -> None:
        super().__init__()
        words = 1 + max(int(x.max()) for x, _ in data[:3])
        self.embedding, self.first = nn.Embedding(words, 64), nn.Dropout(p)
        self.lstm = nn.LSTM(64, 96, 2, batch_first=True, dropout=p)
        self.last, self.head = nn.Dropout(p), nn.Linear(96, TREC_CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = _without_padding(tokens)
        states = self.lstm(self.first(self.embedding(tokens)))[0]
        return self.head(self.last(states.masked_fill(tokens[..., None] == 0, -1).amax(1)))
