"""Changing how a model runs, for a while."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lbd_kernels import torch_private


@contextmanager
def modes(training: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Set each module's own flag, and put it back. ``train()`` may be overridden to do more."""
    saved = {module: module.training for module in training}
    try:
        for module, flag in training.items():
            module.training = flag
        yield
    finally:
        for module, flag in saved.items():
            module.training = flag


@contextmanager
def no_fast_path() -> Iterator[None]:
    """Keep torch's transformer layers off their fused kernel, which calls no submodule."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def no_cudnn() -> Iterator[None]:
    """Turn cuDNN off. ``cudnn.flags()`` would raise once the newer TF32 settings are in use."""
    enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def eagerly() -> AbstractContextManager[Any]:
    """Set compiled graphs aside: they do not run hooks that were added after them."""
    # If the compiler is not loaded then nothing is compiled, and loading it is slow.
    loaded = torch_private.COMPILER_MODULE in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()
