"""The CUDA kernels as a backend.

A launch is one call through ctypes, with the fields of a job of ``csrc/cuda`` packed in order.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import GROUP

NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
EXTENT, KEY = "2q", "qQ"  # The fields of those structs.


def job_of(*members: str) -> struct.Struct:
    return struct.Struct("=qQ" + "".join(members))  # After the threads and the stream.


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def extent_fields(numel: int, aligned: bool) -> tuple[int, int]:
    return numel, numel - numel % GROUP if aligned else 0


def key_fields(key: Key) -> tuple[int, int]:
    return (key, 0) if isinstance(key, int) else (0, key.data_ptr())


class CudaBackend(Backend):
    """``stream`` gives the address of a device's current stream."""

    name = "cuda"

    def __init__(self, library: Any, stream: Callable[[int], int]) -> None:
        self.library, self.stream = library, stream
        library.describe_error.restype = ctypes.c_char_p

    def launcher(
        self, name: str, device: torch.device, threads: int, job: struct.Struct, *fixed: int
    ) -> Callable[..., None]:
        """Return a function that takes the job's fields after the ``fixed`` ones."""
        start, pack, size, stream = getattr(self.library, name), job.pack, job.size, self.stream
        index = device.index or 0
        several = device.type == "cuda" and torch.cuda.device_count() > 1

        def launch(*fields: Any) -> None:
            request = pack(threads, stream(index), *fixed, *fields)
            if several and torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    error = start(request, size)
            else:
                error = start(request, size)
            if error:
                raise RuntimeError(
                    f"The CUDA kernel {name} did not start: "
                    f"{self.library.describe_error(error).decode()}. If the driver is older than "
                    "nvcc, set CUDA_HOME to an older toolkit. If an earlier kernel may be at "
                    "fault, run with CUDA_LAUNCH_BLOCKING=1."
                )

        return launch
