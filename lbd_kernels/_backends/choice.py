"""Which backend runs a tensor."""

import ctypes
import functools
import os
import warnings

import torch

from lbd_kernels._backends import Backend
from lbd_kernels._backends.proof import KERNEL_DTYPES, QUICK_CASES, first_fault
from lbd_kernels._backends.reference import ReferenceBackend

NAMES = ("cpu", "triton", "cuda", "reference")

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
            from lbd_kernels._backends.triton.backend import TritonBackend
        except ImportError as error:
            raise Unavailable(
                f"Triton did not load ({error}). Install the version that your torch asks for."
            ) from error
        return TritonBackend()
    return _load_cuda() if name == "cuda" else ReferenceBackend()


def _load_cuda() -> Backend:
    from lbd_kernels._backends.cuda import backend as cuda
    from lbd_kernels._backends.cuda import build as cuda_build

    if torch.version.hip or not torch.cuda.is_available():
        raise Unavailable(
            "The CUDA kernels need an NVIDIA GPU, and torch sees none. "
            "Install a CUDA build of torch, or choose another backend."
        )
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    try:
        path = cuda_build.library(10 * major + minor for major, minor in capabilities)
        library = ctypes.CDLL(str(path))
    except cuda_build.BuildError as error:
        raise Unavailable(str(error)) from error
    except OSError as error:
        raise Unavailable(f"The CUDA kernels did not load ({error}). Delete that file.") from error
    return cuda.CudaBackend(library, torch._C._cuda_getCurrentRawStream)


def capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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
        return f"The kernels take float32, bfloat16 or float16, not {dtype}. Cast the input."
    if name != "cpu" and capturing():  # Raised, since it is no verdict to remember.
        raise RuntimeError(
            f"lbd checks its kernels at their first use in {dtype}, which a CUDA graph cannot "
            "record. Run one step before capturing."
        )
    try:
        backend = load(name)
    except Unavailable as error:
        return str(error)
    if name != "cpu" and (fault := first_fault(backend, device, dtype, QUICK_CASES)):
        return (
            f"The {name} kernels failed their first-use check on {device} ({fault}). "
            "Run `python -m lbd check` for details."
        )
    return None


@functools.cache
def _warn_once(name: str, obstacles: str) -> None:
    what = "CUDA kernels" if name == "cuda" else "pure-PyTorch reference, which is much slower"
    warnings.warn(
        f"lbd is running its {what}. {obstacles} "
        f'Or choose that backend, and silence this, with lbd.use_backend("{name}").',
        stacklevel=1,
    )


@functools.cache
def _select(chosen: str | None, device: torch.device, dtype: torch.dtype) -> tuple[str, Backend]:
    if chosen:
        if obstacle := _obstacle(chosen, device, dtype):
            raise Unavailable(
                f'lbd.use_backend("{chosen}") is in force and cannot be honoured. {obstacle} '
                "Or let lbd choose, with lbd.use_backend(None)."
            )
        return chosen, load(chosen)
    kernels = ("triton", "cuda") if device.type == "cuda" else ("cpu",)
    obstacles = []
    for name in (*kernels, "reference"):
        if (obstacle := _obstacle(name, device, dtype)) is None:
            break
        obstacles.append(obstacle)
    if obstacles:
        _warn_once(name, " ".join(dict.fromkeys(obstacles)))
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
