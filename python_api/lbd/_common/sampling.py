"""Which modules must be in training mode for a model's noise, and nothing else, to be on."""

from collections.abc import Sequence

from torch import nn

from lbd._common.libraries import adapter_dropouts
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private


def is_noisy(module: nn.Module) -> bool:
    return isinstance(module, VariationalLayer) or (
        isinstance(module, torch_private.AnyDropout) and module.p > 0
    )


def eval_flags(modules: Sequence[nn.Module]) -> dict[nn.Module, bool]:
    """Return the flags of ``eval()``, but for peft's layers: DoRA's skip their dropout there."""
    return {m: any(is_noisy(dropout) for *_, dropout in adapter_dropouts(m)) for m in modules}
