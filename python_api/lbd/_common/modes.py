"""Changing how a model runs for a while, in a way that calls on several threads may overlap."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lbd_kernels import torch_private

lock = threading.RLock()
# For each module in use: its original training flag, then the flag that each active call asked for,
# oldest first.
_flags: dict[nn.Module, dict[object, bool]] = {}


def _set(module: nn.Module, training: bool, forced: bool) -> None:
    if module.training != training:
        # nn.Module's __setattr__ is slow, so it is skipped unless a class overrides it.
        plain = type(module).__setattr__ is nn.Module.__setattr__
        (object.__setattr__ if plain else setattr)(module, "training", training)
    # A layer that replaces an F.dropout call follows the call's own flag unless it is forced.
    if hasattr(type(module), "_forced"):
        vars(module)["_forced"] = forced


@contextmanager
def modes(training: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Set each module's own flag, and put it back. ``train()`` may be overridden to do more.

    Of overlapping calls the latest counts, and the last to end restores the flag.
    """
    call = object()
    try:
        with lock:
            for module, flag in training.items():
                _flags.setdefault(module, {None: module.training})[call] = flag
                _set(module, flag, flag)
        yield
    finally:
        with lock:
            for module in training.keys() & _flags.keys():
                requests = _flags[module]
                requests.pop(call, None)
                flag = next(reversed(requests.values()))
                _set(module, flag, flag and len(requests) > 1)
                if len(requests) == 1:
                    del _flags[module]


class _PassThrough(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def no_fast_path(modules: Iterable[nn.Module]) -> AbstractContextManager[Any]:
    """Keep torch's transformer layers off their fused kernel, which calls no submodule.

    They avoid it whenever a torch function mode is active. A mode applies to one thread, whereas
    torch's own switch for the fast path applies to the whole process.
    """
    needed = any(isinstance(module, nn.MultiheadAttention) for module in modules)
    return _PassThrough() if needed else nullcontext()


class _ProcessWide:
    """A setting that torch has only for the whole process. It lasts until its last user ends."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting, self._users, self._stack = setting, 0, ExitStack()

    def __enter__(self) -> None:
        with lock:
            if not self._users:
                self._stack.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@contextmanager
def _cudnn_off() -> Iterator[None]:
    """Turn cuDNN off directly: ``cudnn.flags()`` raises if the newer TF32 settings are in use."""
    enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


no_cudnn = _ProcessWide(_cudnn_off)
_eager = _ProcessWide(lambda: torch.compiler.set_stance("force_eager"))


def eagerly() -> AbstractContextManager[Any]:
    """Set compiled graphs aside: they do not run hooks that were added after them."""
    # If the compiler is not loaded then nothing is compiled, and loading it is slow.
    return _eager if torch_private.COMPILER_MODULE in sys.modules else nullcontext()
