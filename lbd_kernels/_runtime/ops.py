"""What an op declares about itself, for ``lbd check``, the audit and the GPU command.

They find each folder of ``lbd_kernels._ops`` by themselves, and read ``OP`` from its ``op.py``.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from lbd_kernels import _ops
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.proof import Trial
from lbd_kernels._runtime.race import Contest


class Sweep(NamedTuple):
    """A call for the audit, of kernels whose speed is set by memory. Its tensors hold none."""

    call: Callable[[Backend], None]
    numel: int
    read: int  # Bytes for each element.
    written: int
    aligned: bool = True  # Whether 128-bit accesses are possible.
    budget: int | None = None  # Instructions for each element, if less than its bytes would allow.


class Product(NamedTuple):
    """A call for the audit, of Triton kernels whose speed is set by loops of matrix products."""

    call: Callable[[Backend], None]
    # By kernel: the most instructions on sm_90 for each element of a tile, in its main loop.
    budgets: Mapping[str, float] = {}
    always: bool = False  # If not, only the full audit has it.


def hollow(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a tensor without memory, for the audit."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Op(NamedTuple):
    # For a backend's name, a device and a dtype. Between them they take each branch of the kernels.
    trials: Callable[[str, torch.device, torch.dtype], Mapping[str, Sequence[Trial]]]
    audits: Callable[[], Mapping[str, Sweep | Product]]
    # Races at the sizes that models have.
    contests: Callable[[torch.device], Sequence[Contest]]


@functools.cache
def every_op() -> dict[str, Op]:
    names = [module.name for module in pkgutil.iter_modules(_ops.__path__)]
    return {name: importlib.import_module(f"{_ops.__name__}.{name}.op").OP for name in names}
