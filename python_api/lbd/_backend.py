"""Asking for, and about, the code that runs the masks."""

from contextlib import AbstractContextManager

import torch

from lbd_kernels import backend_name, choose_backend


def backend(device: torch.device | str = "cpu") -> str:
    """Return the backend that runs float32 tensors on a device.

    It is ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"reference"``. For a GPU this compiles and checks
    one kernel. torch's own kernels still run there wherever they are faster.

    Example:
        >>> with use_backend("reference"):
        ...     backend("cpu")
        'reference'
    """
    # As a tensor reports it: "cuda" gains its index, and a missing device raises.
    return backend_name(torch.empty(0, device=device).device)


class _RestoreBackend:
    def __init__(self, previous: str | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        choose_backend(self._previous)


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Choose the backend for the whole process: from now on, or for the span of a ``with``.

    A backend chosen by name raises on a tensor that it cannot run, and never falls back. On a GPU
    it runs whether or not it would win the race against torch's own kernels. Attention that it has
    no kernel for still goes to torch's function.

    Args:
        name: ``"cpu"``, ``"triton"``, ``"cuda"``, ``"reference"``, or None for the automatic
            choice. The first use of ``"cuda"`` builds its kernels, with nvcc and ninja.
    """
    return _RestoreBackend(choose_backend(name))
