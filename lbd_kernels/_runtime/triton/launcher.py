"""Launching a Triton kernel again and again, without the work that its first launch needs.

Triton's own call works out afresh each time which compiled form fits the arguments. That takes
several times as long as the launch. Here the form is looked up once, and then started as Triton
starts it. All of the reliance on Triton's inner workings is in this file.
"""

import contextlib
import copy
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

_PATIENCE = 2.0  # Seconds of compiling, in all, before the user is told.


class _Notice:
    def __init__(self) -> None:
        self.waited, self.given = 0.0, False

    def give(self) -> None:
        if not self.given:
            self.given = True
            print(
                "lbd is compiling and checking the GPU kernels that this model uses. "
                "Triton keeps them, so later runs start sooner.",
                file=sys.stderr,
            )

    @contextlib.contextmanager
    def if_slow(self) -> Iterator[None]:
        if self.given:
            yield
            return
        timer, start = threading.Timer(_PATIENCE - self.waited, self.give), time.monotonic()
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.waited += time.monotonic() - start


_notice = _Notice()


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, triton.JITFunction)


def stream_getter(kernel: Any) -> Callable[[int], int]:
    if is_interpreted(kernel):
        return lambda device: 0
    return triton.runtime.driver.active.get_current_stream


class Launcher:
    """One kernel on one grid, with its trailing arguments ``fixed``.

    A call gives the leading ones: first the swept tensors, whose alignment matters, and then the
    rest, which the kernel must declare that it is not specialised on. Their dtypes, and which of
    them are None, must be the same in every call.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        device: torch.device,
        fixed: dict[str, Any],
        **options: Any,
    ) -> None:
        self.kernel, self.grid, self.device = kernel, grid, device
        self.fixed, self.options = fixed, options
        self._index = device.index or 0
        self._compiled: Any = None
        self._starters: dict[int, Callable[[tuple[Any, ...]], None]] = {}  # By stream.

    def by_triton(self, *arguments: Any) -> Any:
        """Launch by Triton's own call, which takes anything. Return the compiled kernel."""
        with torch.cuda.device(self._index if self.device.type == "cuda" else -1):
            return self.kernel[self.grid](*arguments, **self.fixed, **self.options)

    def first_call(self, *arguments: Any) -> Any:
        """As :meth:`by_triton`, for a call that may have to compile."""
        with contextlib.nullcontext() if is_interpreted(self.kernel) else _notice.if_slow():
            return self.by_triton(*arguments)

    def _bind(self, compiled: Any) -> None:
        driver, names = triton.runtime.driver.active, self.kernel.arg_names
        fixed = [self.fixed[name] for name in names[-len(self.fixed) :]]
        self._trailing = tuple(v.data_ptr() if isinstance(v, Tensor) else v for v in fixed)
        self._stream, self._current_device = driver.get_current_stream, driver.get_current_device
        self._compiled = compiled

    def _starter(self, stream: int) -> Callable[[tuple[Any, ...]], None]:
        """Return Triton's C launch function, with all but the kernel's own arguments bound.

        Those vary with Triton's version and the GPU's maker, so they are captured from a call of
        its own wrapper.
        """
        compiled, calls, marker = self._compiled, [], object()
        wrapper = copy.copy(compiled.run)
        start, wrapper.launch = wrapper.launch, lambda *arguments: calls.append(arguments)
        # After the metadata come the three slots that Triton has for profilers.
        handles = compiled.function, compiled.packed_metadata, None, None, None
        wrapper(*self.grid, stream, *handles, marker)
        ((*leading, own),) = calls
        bound = functools.partial(start, *leading)
        self._starters[stream] = (lambda arguments: bound(*arguments)) if own is marker else bound
        return self._starters[stream]

    def __call__(self, swept: Sequence[Tensor | None], *rest: Any) -> None:
        addresses, bits, index = [], 0, self._index
        for tensor in swept:
            address = 0 if tensor is None else tensor.data_ptr()
            addresses.append(address)
            bits |= address
        if bits % 16 or (self._compiled is not None and self._current_device() != index):
            self.by_triton(*swept, *rest)
        elif self._compiled is not None:
            stream = self._stream(index)
            start = self._starters.get(stream) or self._starter(stream)
            start((*addresses, *rest, *self._trailing))
        elif compiled := self.first_call(*swept, *rest):  # The interpreter returns nothing.
            self._bind(compiled)
