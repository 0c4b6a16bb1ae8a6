"""Measuring memory, and keeping the allocator out of timings."""

import ctypes
import os
import platform
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def saved_bytes(call: Callable[[], object]) -> int:
    """Return the size of the distinct storages that autograd keeps during a call."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call()
    return sum(storages.values())


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most that the call's tensors hold at once, beyond what existed before it."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        call()
        return module.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with profiler:
        call()
    events = (event for event in profiler.kineto_results.events() if event.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0))


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the system, for the rest of this process.

    Faulting them back in can take a quarter of a large step and most of a layer's call, in amounts
    that depend on which contender ran before.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
