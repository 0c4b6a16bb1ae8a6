"""What a backend is, and how an op declares a kernel to it.

A kernel is bound to a *form*, which is everything about a call but its values and addresses, and to
a variant. All that depends on those is worked out once, at binding. Every tensor that a kernel gets
has passed the gate, is on the form's device and is not empty.
"""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Kernel = Callable[..., None]


@dataclass(frozen=True, eq=False)
class Entry:
    """One of an op's kernels, as every backend has it.

    The op's folder has a module for each backend that it supports, named as the backend is. There,
    the function of this name takes the backend, a form and a variant, and returns the kernel.
    """

    op: str
    name: str
    # Returns a small form that takes the same branches of the same machine code.
    shrink: Callable[[Any], Any]
    # Takes a proof.Values, a form and a variant. Returns the arguments of a trial call.
    operands: Callable[..., list[Any]]
    # Takes the kernel and those arguments, and makes the call.
    call: Callable[..., None] = lambda kernel, *operands: kernel(*operands)


class Backend:
    """This one is the reference, for any device and floating dtype. The others add a launcher."""

    name = "reference"

    def bind(self, entry: Entry, form: Any, variant: Any) -> Any:
        module = importlib.import_module(_module(entry.op, self.name))
        return getattr(module, entry.name)(self, form, variant)


def fill(outputs: Sequence[Tensor | None], values: Sequence[Any]) -> None:
    for output, value in zip(outputs, values, strict=True):
        if output is not None:
            output.copy_(value)


def _module(op: str, backend: str) -> str:
    return f"lbd_kernels._ops.{op}.{backend}"


def supports(op: str, backend: str) -> bool:
    return importlib.util.find_spec(_module(op, backend)) is not None
