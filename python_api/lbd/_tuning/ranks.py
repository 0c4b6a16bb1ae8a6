"""Tuning beside DistributedDataParallel, which expects every pass to be a training step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lbd._common.sharding import is_distributed
from lbd_kernels import torch_private

_FLAGS = ("require_backward_grad_sync", "require_forward_param_sync")


def is_ddp(module: nn.Module | None) -> bool:
    return isinstance(module, DistributedDataParallel)


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


@contextmanager
def unsynchronised(modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Iterator[None]:
    """Keep DDP from sending buffers, and from waiting for the weights' gradients."""
    saved: dict[nn.Module, list[bool]] = {}

    def hold(wrapper: nn.Module | None) -> None:
        if isinstance(wrapper, DistributedDataParallel) and wrapper not in saved:
            saved[wrapper] = [getattr(wrapper, flag) for flag in _FLAGS]
            for flag in _FLAGS:
                setattr(wrapper, flag, False)

    def hold_active(*_: Any) -> None:  # The tuner may have been given what the wrapper wraps.
        hold(torch_private.active_ddp())

    with ExitStack() as stack:
        try:
            if is_distributed():
                for module in modules:
                    hold(module)
                for layer in layers:
                    stack.enter_context(layer.register_forward_pre_hook(hold_active))
            yield
        finally:
            for wrapper, values in saved.items():
                for flag, value in zip(_FLAGS, values, strict=True):
                    setattr(wrapper, flag, value)


def mean_over_ranks(x: Tensor) -> Tensor:
    if is_distributed():
        dist.all_reduce(x)
        x /= dist.get_world_size()
    return x


def means(values: Sequence[float], device: torch.device) -> list[float]:
    if not is_distributed():
        return [*map(float, values)]
    return mean_over_ranks(torch.tensor(values, dtype=torch.float32, device=device)).tolist()
