"""Reading a value from a GPU without waiting for it."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lbd._common.uncompiled import uncompiled
from lbd_kernels import is_capturing


def _start_copy(tensor: Tensor) -> tuple[Tensor, Any]:
    """Return a copy on the host, and the event after which it is valid, if it is not yet."""
    if not tensor.is_cuda:
        return tensor.cpu(), None
    copy = tensor.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(tensor.device).record_event()


class Readback:
    """Values on their way to the host, each with the function that will look at it."""

    def __init__(self) -> None:
        self.pending = collections.deque[tuple[Tensor, Any, Callable[[Tensor], None]]]()

    @uncompiled
    def read(self, tensor: Tensor, use: Callable[[Tensor], None], *, wait: bool = False) -> None:
        """Call ``use`` now if that needs no wait, and otherwise in a later :meth:`poll`.

        A CUDA graph cannot report to the host, so nothing is read while one is being captured.
        """
        if tensor.is_meta or is_capturing():
            return
        copy, event = (tensor.cpu(), None) if wait else _start_copy(tensor.detach())
        if event is None:
            use(copy)
        else:
            self.pending.append((copy, event, use))

    @uncompiled
    def poll(self) -> None:
        """Use the values that have arrived. If one raises, the later ones are dropped."""
        while self.pending and not is_capturing() and self.pending[0][1].query():
            copy, _, use = self.pending.popleft()
            try:
                use(copy)
            except Exception:
                self.pending.clear()
                raise
