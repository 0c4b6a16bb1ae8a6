"""Asking for, and about, the code that runs the masks."""

from contextlib import AbstractContextManager

import torch

from lbd_kernels._backends import choice as _dispatch


def backend(device: torch.device | str = "cpu") -> str:
    """Return the backend that runs float32 tensors on a device.

    It is ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"reference"``. For a GPU this runs the first-use
    check.

    Example:
        >>> with use_backend("reference"):
        ...     backend("cpu")
        'reference'
    """
    # As a tensor reports it: "cuda" gains its index, and a missing device raises.
    return _dispatch.select(torch.empty(0, device=device).device, torch.float32)[0]


class _RestoreBackend:
    def __init__(self, previous: str | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _dispatch.choose(self._previous)


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Choose the backend for the whole process: from now on, or for the span of a ``with``.

    A backend chosen by name raises on a tensor that it cannot run, and never falls back.

    Args:
        name: ``"cpu"``, ``"triton"``, ``"cuda"``, ``"reference"``, or None for the automatic
            choice. The first use of ``"cuda"`` builds its kernels, with nvcc and ninja.
    """
    return _RestoreBackend(_dispatch.choose(name))
