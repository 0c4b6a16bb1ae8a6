"""Which backend runs a call. A GPU's kernel must first prove itself."""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lbd_kernels._runtime import keys, proof, torch_private
from lbd_kernels._runtime.backend import KERNEL_DTYPES, Backend, Entry, supports

GPU_NAMES = ("triton", "cuda")  # In order of preference.
NAMES = ("cpu", *GPU_NAMES, "reference")

chosen: str | None = None  # The user's choice. Whatever caches a kernel has this in its key.
# The calls, by their exact shapes, whose race torch has won. They skip the look-up, so that a model
# which gains nothing from our kernels loses no time either.
left_to_torch: set[object] = set()


class Unavailable(RuntimeError):
    """A backend cannot run here. The message says why, and what to do about it."""


@functools.cache
def load(name: str) -> Backend:
    if name == "cpu":
        try:
            from lbd_kernels._runtime.cpu import CpuBackend, is_stale
        except ImportError as error:
            raise Unavailable(
                f"The C++ kernels did not load ({error}). Install a C++17 compiler and "
                "Python's headers, then install lbd-kernels with pip's -v and --no-cache-dir."
            ) from error
        if is_stale():
            raise Unavailable(
                "The C++ kernels were built from other sources than this checkout's. Install it "
                "again, with pip or make."
            )
        return CpuBackend()
    if name == "triton":
        try:
            from lbd_kernels._runtime.triton.backend import TritonBackend
        except ImportError as error:
            raise Unavailable(
                f"Triton did not load ({error}). Install the version that your torch asks for."
            ) from error
        return TritonBackend()
    return _load_cuda() if name == "cuda" else Backend()


def _load_cuda() -> Backend:
    from lbd_kernels._runtime.cuda import backend, build

    if torch.version.hip or not torch.cuda.is_available():
        raise Unavailable(
            "The CUDA kernels need an NVIDIA GPU, and torch sees none. "
            "Install a CUDA build of torch, or choose another backend."
        )
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    try:
        path = build.library(10 * major + minor for major, minor in capabilities)
        library = ctypes.CDLL(str(path))
    except build.BuildError as error:
        raise Unavailable(str(error)) from error
    except OSError as error:
        raise Unavailable(f"The CUDA kernels did not load ({error}). Delete that file.") from error
    return backend.CudaBackend(library, torch_private.stream_getter())


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _unfit(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a backend has no kernels for such tensors, or None."""
    if keys.is_gpu(device):
        fits = name != "cpu"
    else:
        fits = device.type == "cpu" and (name == "cpu" or (name == "triton" and interpreting()))
    if not fits:
        runs_on = "cpu" if name == "cpu" else "cuda"
        return f"The {name} backend runs {runs_on} tensors, not {device.type}. Use such a device."
    if dtype not in KERNEL_DTYPES:
        return f"The kernels take float32, bfloat16 or float16, not {dtype}. Cast the input."
    try:
        load(name)
    except Unavailable as error:
        return str(error)
    return None


@functools.cache
def _failure(name: str, trial: proof.Trial) -> str | None:
    if keys.is_capturing():  # Raised and not returned, so that it is not cached as a failure.
        raise RuntimeError(
            "lbd checks each kernel at its first use, which a CUDA graph cannot record. "
            "Run one step of each kind before capturing."
        )
    fault = proof.fault(load(name), trial)
    return fault and (
        f"A {name} kernel failed its first-use check on {trial.form.device} ({fault}). "
        "Run `python -m lbd check` for details."
    )


def _obstacle(name: str, entry: Entry, form: Any, variant: Any) -> str | None:
    if name == "reference":
        return None
    if not supports(entry.op, name):
        return f"The {name} backend has no kernels for {entry.op}."
    unfit = _unfit(name, form.device, form.dtype)
    if unfit or name == "cpu":
        return unfit
    return _failure(name, proof.Trial(entry, entry.shrink(form), variant))


@functools.cache
def _warn_once(name: str, obstacles: str) -> None:
    what = "CUDA kernels" if name == "cuda" else "pure-PyTorch reference, which is much slower"
    warnings.warn(
        f"lbd is running its {what}. {obstacles} "
        f'Or choose that backend, and silence this, with lbd.use_backend("{name}").',
        stacklevel=1,
    )


_thread = threading.local()


@contextmanager
def kernels_only() -> Iterator[None]:
    """In this thread, raise ``Unavailable`` in place of falling back to the reference."""
    _thread.strict = True
    try:
        yield
    finally:
        _thread.strict = False


def select(named: str | None, entry: Entry, form: Any, variant: Any) -> Backend:
    """Return the backend for a kernel. Backends agree on masks, so they may mix."""
    if named:
        if obstacle := _obstacle(named, entry, form, variant):
            raise Unavailable(
                f'lbd.use_backend("{named}") is in force and cannot be honoured. {obstacle} '
                "Or let lbd choose, with lbd.use_backend(None)."
            )
        return load(named)
    obstacles, names = [], GPU_NAMES if keys.is_gpu(form.device) else ("cpu",)
    for name in (*(name for name in names if supports(entry.op, name)), "reference"):
        if (obstacle := _obstacle(name, entry, form, variant)) is None:
            break
        obstacles.append(obstacle)
    reasons = " ".join(dict.fromkeys(obstacles))
    if name == "reference" and getattr(_thread, "strict", False):
        raise Unavailable(reasons)
    if obstacles:
        _warn_once(name, reasons)
    return load(name)


def has_kernel(named: str | None, entry: Entry, form: Any, variant: Any) -> bool:
    """Whether the named backend has the op. With none named, whether a compiled kernel can run."""
    if named:
        return supports(entry.op, named)
    names = GPU_NAMES if keys.is_gpu(form.device) else ("cpu",)
    return any(_obstacle(name, entry, form, variant) is None for name in names)


@functools.lru_cache(maxsize=4096)
def bind(named: str | None, entry: Entry, form: Any, variant: Any) -> Any:
    """Return a kernel. ``named`` is the value of ``chosen``."""
    return select(named, entry, form, variant).bind(entry, form, variant)


def chosen_backend() -> str | None:
    return chosen


def chosen_for_host() -> str | None:
    """As ``chosen``, for work that is on the CPU. A GPU's backend has no say in it."""
    return None if chosen in GPU_NAMES else chosen


def host_kernel(entry: Entry, form: Any, variant: Any) -> Any:
    return bind(chosen_for_host(), entry, form, variant)


def choose_backend(name: str | None) -> str | None:
    """Set the backend for the whole process (None is automatic), and return the previous one."""
    global chosen
    if name is not None:
        if name not in NAMES:
            raise ValueError(
                f"Unknown backend {name!r}. Pass one of {', '.join(map(repr, NAMES))}, "
                "or None for the automatic choice."
            )
        load(name)
    previous, chosen = chosen, name
    left_to_torch.clear()
    return previous
