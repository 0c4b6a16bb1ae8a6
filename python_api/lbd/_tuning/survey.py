"""Watching one pass, to learn how much work it is and what kind of site each layer is."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import PassingHook
from lbd._layers.attention import AttentionDropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.lora import LoraDropout
from lbd._layers.recurrent import RecurrentDropout
from lbd_kernels import torch_private

_CLASSES = {
    AttentionDropout: "attention",
    LearnableDropPath: "drop path",
    RecurrentDropout: "recurrent",
    LoraDropout: "adapter",
}
KINDS = ("input", "hidden", *_CLASSES.values())


def kind_of(layer: BernoulliDropout) -> str:
    """Only a pass can tell an input's dropout from a hidden layer's."""
    return next((kind for cls, kind in _CLASSES.items() if isinstance(layer, cls)), "hidden")


class Meter(PassingHook):
    """Counts the elements that go into the layers with their noise on, until it is closed."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.elements = self.calls = 0
        self.with_gradient = 0  # The elements that need a gradient.
        self._hooks = ExitStack()
        for layer in layers:
            self._hooks.enter_context(layer.register_forward_pre_hook(self))

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not layer.training or torch_private.in_backward():
            return
        x = next((x for x in args if isinstance(x, Tensor) and not x.is_nested), None)
        if x is not None:
            self.calls += 1
            self.elements += x.numel()
            self.with_gradient += x.numel() * x.requires_grad

    def close(self) -> None:
        self._hooks.close()


class Inputs:
    """Finds the layers that run before any matrix product does: on the data, or on embeddings."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.is_input: dict[nn.Module, bool] = {}
        self._has_mixed, self._hooks = False, ExitStack()
        for layer in layers:
            self._hooks.enter_context(layer.register_forward_pre_hook(self._note_layer))
        for module in model.modules():
            mixes = any(p.dim() > 1 for p in module.parameters(recurse=False))
            if mixes and not isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
                self._hooks.enter_context(module.register_forward_hook(self._note_product))

    def _note_layer(self, layer: nn.Module, args: object) -> None:
        self.is_input.setdefault(layer, not self._has_mixed)

    def _note_product(self, *_: object) -> None:
        self._has_mixed = True

    def close(self) -> None:
        self._hooks.close()
