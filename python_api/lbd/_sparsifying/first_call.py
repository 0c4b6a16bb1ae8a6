"""Catching the arguments of a model's first training pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from lbd._common.modules import PassingHook
from lbd._pruning.running import Example
from lbd._tuning.ranks import is_ddp
from lbd_kernels import torch_private


class _Hook(PassingHook):
    def __init__(self, call: Callable[[nn.Module, Example], None]) -> None:
        self._call = call

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled():
            self._call(module, Example(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """This hook gets keywords too, which ``{}.get`` would refuse."""
        return partial, (_ignore,)


def _ignore(*arguments: object) -> None:
    pass


def on_first_call(
    model: nn.Module, layers: Sequence[nn.Module], use: Callable[[nn.Module, Example], None]
) -> ExitStack:
    """Call ``use`` before the first training pass of the outermost module that holds the layers.

    That need not be the model itself: a ``LightningModule`` may call only its child.
    """
    hooks = ExitStack()

    def call(module: nn.Module, example: Example) -> None:
        hooks.close()
        use(module, example)

    for module in model.modules():
        is_wrapper = is_ddp(module) or torch_private.COMPILED_CHILD in module._modules
        if not is_wrapper and {*layers} <= {*module.modules()}:
            hooks.enter_context(module.register_forward_pre_hook(_Hook(call), with_kwargs=True))
    return hooks
