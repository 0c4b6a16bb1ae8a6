"""The C++ kernels as a backend. Importing this fails if they were not built."""

import ctypes
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import _lbd_cpu as native
from lbd_kernels._runtime import stamp
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.torch_private import EXTENSION_FILE

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3}


def _find_parallel_for() -> int:
    """Return the address of torch's parallel loop, part of its stable C interface since 2.10.

    Calling it, rather than linking OpenMP, puts the kernels on torch's own threads whichever
    compiler built them.
    """
    library = EXTENSION_FILE  # A look-up here also searches the libraries that it links.
    if sys.platform == "win32":
        library = str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll")
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise ImportError(f"torch {torch.__version__} has no torch_parallel_for") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_PARALLEL_FOR = _find_parallel_for()


def is_stale() -> bool:
    """Return whether this is a checkout, and the binary was built from other sources."""
    return stamp.of_sources() not in (None, native.SOURCES)


def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor runs, fastest first."""
    return list(native.instruction_sets())


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        # Follow torch if it has been told to use an older one.
        cap = {"avx2": "avx2", "default": "portable"}.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
        own = instruction_sets()
        self.instruction_set = instruction_set or (cap if cap in own else None) or own[0]
        self._executor = native.instruction_sets()[self.instruction_set], _PARALLEL_FOR

    def function(self, name: str, *leading: Any) -> Any:
        """Return a function of the extension, with its leading arguments already set."""
        return partial(getattr(native, name), *self._executor, *leading)
