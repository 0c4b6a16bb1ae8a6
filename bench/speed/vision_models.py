"""timm's models with drop path, and a peer that drops a fixed count of examples.

The peer does as DINOv2's training code does (Oquab et al. 2023). That changes the distribution of
the masks, which lbd does not.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.speed.real_models import Built, Size

PEER = "fixed count"
# The model on a GPU, at 224 pixels; that on a CPU, at 128; and its options for the smoke preset.
_FAMILIES: dict[str, tuple[str, tuple[str, dict[str, Any]], dict[str, Any]]] = {
    "ViT": ("vit_base_patch16_224", ("vit_tiny_patch16_224", {}), {"depth": 2, "embed_dim": 12}),
    "Swin": (
        "swin_tiny_patch4_window7_224",
        ("swin_tiny_patch4_window7_224", {"embed_dim": 48, "window_size": 8}),
        {"depths": (2,), "embed_dim": 6},
    ),
    "ConvNeXt": (
        "convnext_tiny",
        ("convnext_femto", {}),
        {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    ),
}


class Case(NamedTuple):
    family: str
    rate: float  # The mean. timm's rates rise from 0 to twice this.
    batch: int = 32

    def __call__(self, size: Size) -> Built:
        import timm

        large, (name, options), tiny = _FAMILIES[self.family]
        side = 32 if size.smoke else 128 if size.device.type == "cpu" else 224
        if size.smoke or side == 224:
            name, options = (name, options | tiny) if size.smoke else (large, {})
        if self.family != "ConvNeXt":
            options = options | {"img_size": side}
        model = timm.create_model(name, num_classes=10, drop_path_rate=2 * self.rate, **options)
        x = torch.randn(min(self.batch, 4) if size.smoke else self.batch, 3, side, side)
        x, labels = x.to(size.device), torch.arange(len(x), device=size.device) % 10
        return model, lambda model: F.cross_entropy(model(x), labels)


CASES: dict[str, Any] = {
    f"timm's {family}, drop path {rate}{ending}": Case(family, rate, batch)
    for rate, batch, ending in ((0.2, 32, ""), (0.05, 32, ""), (0.2, 2, ", batch of 2"))
    for family in _FAMILIES
}


def _add(x: Tensor, path: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
    if not (p := getattr(path, "drop_prob", 0.0)):
        return x + branch(x)
    count = max(int(len(x) * (1 - p)), 1)
    rows = torch.randperm(len(x), device=x.device)[:count]
    return x.index_add(0, rows, branch(x[rows]).to(x.dtype), alpha=len(x) / count)


def _vit(block: Any, x: Tensor, **_: Any) -> Tensor:
    x = _add(x, block.drop_path1, lambda x: block.ls1(block.attn(block.norm1(x))))
    return _add(x, block.drop_path2, lambda x: block.ls2(block.mlp(block.norm2(x))))


def _swin(block: Any, x: Tensor) -> Tensor:
    x = _add(x, block.drop_path1, lambda x: block._attn(block.norm1(x)))
    return _add(x, block.drop_path2, lambda x: block.mlp(block.norm2(x)))


def _convnext(block: Any, x: Tensor) -> Tensor:
    """It indexes a view with the channels last, so that no layout is lost."""

    def branch(x: Tensor) -> Tensor:
        h = block.conv_dw(x.permute(0, 3, 1, 2))
        if block.use_conv_mlp:
            return block.mlp(block.norm(h)).permute(0, 2, 3, 1) * block.gamma
        return block.mlp(block.norm(h.permute(0, 2, 3, 1))) * block.gamma

    return _add(x.permute(0, 2, 3, 1), block.drop_path, branch).permute(0, 3, 1, 2)


def drop_a_fixed_count(model: nn.Module) -> None:
    forwards: Any = {"Block": _vit, "SwinTransformerBlock": _swin, "ConvNeXtBlock": _convnext}
    for block in model.modules():
        if forward := forwards.get(type(block).__name__):
            vars(block)["forward"] = partial(forward, block)
