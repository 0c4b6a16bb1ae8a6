"""Starting VGG19 from the ImageNet weights that torchvision publishes."""

import hashlib
from pathlib import Path

import torch
from torch import nn

from bench.models.vgg import Vgg19
from bench.report import BenchError

SOURCE = (
    "The paper preset fine-tunes torchvision's VGG19. Get "
    "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth and pass it as --weights, or pass "
    "--preset reduced, which trains a small net from scratch."
)


def digest(path: Path | None) -> bytes:
    if path is None or not path.is_file():
        raise BenchError(f"There is no {path or '--weights'}. {SOURCE}")
    return hashlib.sha256(path.read_bytes()).digest()


def load(model: Vgg19, path: Path) -> None:
    """Set every layer but the last, whose classes differ."""
    try:
        state = dict(torch.load(path, map_location="cpu"))
    except Exception as error:  # What torch raises depends on where the damage is.
        raise BenchError(f"{path} is cut short or is not a state dict. {SOURCE}") from error
    dense = [module for module in model.classifier.modules() if isinstance(module, nn.Linear)]
    parts = {"features": model.convolutions, "classifier.0": dense[0], "classifier.3": dense[1]}
    own = {k: p for name, part in parts.items() for k, p in part.named_parameters(name)}
    for key, parameter in own.items():
        if getattr(state.get(key), "shape", None) != parameter.shape:
            raise BenchError(f"{path} has no {key} of shape {tuple(parameter.shape)}. {SOURCE}")
    with torch.no_grad():
        for key, parameter in own.items():
            parameter.copy_(state[key])
