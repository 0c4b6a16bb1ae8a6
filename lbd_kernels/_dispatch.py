"""Which backend runs a tensor."""

import functools
import os
import warnings

import torch

from lbd_kernels._backends import Backend
from lbd_kernels._backends.eager import ReferenceBackend
from lbd_kernels._check import KERNEL_DTYPES, QUICK_CASES, first_fault

NAMES = ("cpu", "triton", "reference")

_chosen: str | None = None


class Unavailable(RuntimeError):
    """A backend cannot run here. The message says why, and what to do about it."""


@functools.cache
def load(name: str) -> Backend:
    if name == "cpu":
        try:
            from lbd_kernels._backends.cpu import CpuBackend
        except ImportError as error:
            raise Unavailable(
                f"The C++ kernels did not load ({error}). Install a C++17 compiler and "
                "Python's headers, then reinstall lbd-kernels with pip's --no-cache-dir."
            ) from error
        return CpuBackend()
    if name == "triton":
        try:
            from lbd_kernels._backends.triton import TritonBackend
        except ImportError as error:
            raise Unavailable(
                f"Triton did not load ({error}). Install the version that your torch asks for."
            ) from error
        return TritonBackend()
    return ReferenceBackend()


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a backend cannot run such tensors, or None. A GPU kernel must first prove it."""
    if name == "reference":
        return None
    runs_on = "cpu" if name == "cpu" else "cuda"
    if device.type != runs_on and not (
        name == "triton" and device.type == "cpu" and interpreting()
    ):
        return f"The {name} backend runs {runs_on} tensors, not {device.type}. Use such a device."
    if dtype not in KERNEL_DTYPES:
        return f"The {name} kernels take float32, bfloat16 or float16, not {dtype}. Cast the input."
    try:
        backend = load(name)
    except Unavailable as error:
        return str(error)
    if name == "triton" and (fault := first_fault(backend, device, dtype, QUICK_CASES)):
        return (
            f"The Triton kernels failed their first-use check on {device} ({fault}). "
            "Run `python -m lbd check` for details."
        )
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"lbd is running its pure-PyTorch reference, which is much slower. {obstacle} "
        'Or choose the reference, and silence this, with lbd.use_backend("reference").',
        stacklevel=1,
    )


@functools.cache
def _select(chosen: str | None, device: torch.device, dtype: torch.dtype) -> tuple[str, Backend]:
    name = chosen or ("triton" if device.type == "cuda" else "cpu")
    if obstacle := _obstacle(name, device, dtype):
        if chosen:
            raise Unavailable(
                f'lbd.use_backend("{name}") is in force and cannot be honoured. {obstacle} '
                "Or let lbd choose, with lbd.use_backend(None)."
            )
        _warn_once(obstacle)
        name = "reference"
    return name, load(name)


def select(device: torch.device, dtype: torch.dtype) -> tuple[str, Backend]:
    """Return the backend for such tensors, and its name."""
    return _select(_chosen, device, dtype)


def choose(name: str | None) -> str | None:
    """Set the backend for the whole process (None is automatic), and return the previous one."""
    global _chosen
    if name is not None:
        if name not in NAMES:
            raise ValueError(
                f"Unknown backend {name!r}. Pass one of {', '.join(map(repr, NAMES))}, "
                "or None for the automatic choice."
            )
        load(name)
    previous, _chosen = _chosen, name
    return previous
