"""Changing what a module does for one thread, while others may be serving it in ``eval()``.

The module's ``training`` flag is never set. Its ``forward`` is replaced for a while, by one that
sends the sampling thread to a twin of the module that is in training mode.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lbd._common.modes import lock, modes

Forward = Callable[..., Any]


class _Switch:
    """Replaces a layer's ``forward`` while any thread samples it. Only those threads get noise."""

    def __init__(self, layer: nn.Module) -> None:
        self.usual, self.was_own = layer.forward, "forward" in vars(layer)
        self.routes: dict[object, tuple[int, Forward]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = threading.get_ident()
        own = [forward for thread, forward in list(self.routes.values()) if thread == current]
        return (own[-1] if own else self.usual)(*args, **kwargs)


@contextmanager
def routed(layer: nn.Module, forward: Forward) -> Iterator[None]:
    call = object()
    with lock:
        if not isinstance(switch := vars(layer).get("forward"), _Switch):
            switch = vars(layer)["forward"] = _Switch(layer)
        switch.routes[call] = threading.get_ident(), forward
    try:
        yield
    finally:
        with lock:
            del switch.routes[call]
            if not switch.routes and switch.was_own:
                vars(layer)["forward"] = switch.usual
            elif not switch.routes:
                del vars(layer)["forward"]


def twin_of(module: nn.Module, **attributes: Any) -> Any:
    """Return a module in training mode that shares this one's tensors and children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=True, **attributes)
    vars(twin).pop("forward", None)
    return twin


def in_training(module: nn.Module) -> Forward:
    """Return the module's forward in training mode. Its children keep their own modes."""
    own = vars(module).get("forward")
    if isinstance(own, _Switch):
        own = own.usual if own.was_own else None

    def forward(*args: Any, **kwargs: Any) -> Any:
        if own is not None:  # accelerate's, for instance, which is bound to the module itself.
            with modes({module: True}):
                return own(*args, **kwargs)
        twin = twin_of(module)
        before = vars(twin).copy()
        result = twin.forward(*args, **kwargs)
        # Its parent may read what it has stored.
        vars(module).update((k, v) for k, v in vars(twin).items() if before.get(k, twin) is not v)
        return result

    return forward
