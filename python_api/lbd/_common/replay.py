"""Running a model once more without leaving a trace."""

import copy
import pickle
import random
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lbd._common.modules import name_in
from lbd._common.uncompiled import uncompiled
from lbd._layers.bernoulli import BernoulliDropout
from lbd_kernels import torch_private

_CPU = torch.device("cpu")
# How to get and set the state of each default generator besides torch's.
_OTHERS: dict[str, tuple[Any, Any]] = {
    "Python": (random.getstate, random.setstate),
    "NumPy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
}
# For each model, the generators that another thread was seen to use. They are not rewound again.
_contested: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


def _accelerators(modules: Sequence[nn.Module]) -> set[torch.device]:
    """Return the devices, besides the CPU, whose generators the model may draw from."""
    if torch.accelerator.current_accelerator() is None:
        return set()
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    devices = {t.device for table in tables for t in table.values() if t is not None}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in devices if device.type not in ("cpu", "meta")}


def rng_states(modules: Sequence[nn.Module]) -> dict[torch.device, Tensor]:
    states = {d: torch.get_device_module(d).get_rng_state(d) for d in _accelerators(modules)}
    return {_CPU: torch.get_rng_state(), **states}


def _set_rng_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device == _CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@uncompiled
def _other_states(model: nn.Module) -> dict[str, Any]:
    spared = _contested.get(model, ())
    return {name: get() for name, (get, _) in _OTHERS.items() if name not in spared}


@uncompiled
def _set_other_states(states: dict[str, Any]) -> None:
    for name, state in states.items():
        _OTHERS[name][1](state)


class Ending:
    """Where a pass left the host's generators. If a second ends elsewhere, a thread drew too."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._alone = model, threading.active_count() == 1
        if not self._alone:
            self._torch, self._others = torch.get_rng_state(), _other_states(model)

    def recurs(self) -> bool:
        """Whether torch's generator has ended in the same state as after the first pass.

        If Python's or NumPy's has not, another thread uses it, so it is no longer rewound.
        """
        if self._alone:
            return True
        for name, state in _other_states(self._model).items():
            if pickle.dumps(state) != pickle.dumps(self._others.get(name)):
                _contested.setdefault(self._model, set()).add(name)
        return torch.equal(self._torch, torch.get_rng_state())


def restart_generators(modules: Sequence[nn.Module]) -> None:
    """Start a first pass as the second will start: just after the RNG states have been set.

    cuDNN's recurrent layers have a dropout state of their own. They seed it anew from torch's
    generator whenever that has been set, and otherwise carry it on.
    """
    if any(isinstance(module, nn.RNNBase) for module in modules):
        _set_rng_states(rng_states(modules))


def refuse_lazy(caller: str, model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """Raise for a lazy module: its first call creates parameters, which cannot be undone."""
    for module in modules:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise RuntimeError(
                f"{caller} cannot undo the first call of the lazy {name_in(model, module)}. "
                "Run one batch through the model beforehand."
            )


# A module's table of attributes or buffers, and what to put in it.
_Contents = list[tuple[Any, dict[Any, Any]]]


def _fill(tables: _Contents) -> None:
    for table, contents in tables:
        if isinstance(table, dict):  # Not cleared first: another thread may be reading it.
            table.update(contents)
            if len(table) > len(contents):
                for name in table.keys() - contents.keys():
                    del table[name]
        else:  # A scripted module's buffers, which have fixed names.
            for name, value in contents.items():
                table[name] = value


def _copy_buffers(tables: _Contents) -> _Contents:
    # By identity, so that a buffer that modules share stays shared.
    buffers = {id(b): b for _, contents in tables for b in contents.values() if b is not None}
    with torch.no_grad():
        copies: dict[int, Any] = {key: buffer.clone() for key, buffer in buffers.items()}
    return [(t, {name: copies.get(id(b)) for name, b in own.items()}) for t, own in tables]


class State:
    """The buffers, attributes and RNG states that a forward pass may change.

    It holds the buffers themselves, and not copies.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        # Our own layers change no buffer in an extra pass.
        owners = [m for m in modules if m._buffers and not isinstance(m, BernoulliDropout)]
        self.buffers: _Contents = [(m._buffers, dict(m._buffers.items())) for m in owners]
        # Attributes go back with the buffers: a cache that grows keeps its length in one.
        self.attributes: _Contents = [(m.__dict__, m.__dict__.copy()) for m in owners]
        # A parametrised weight that is cached without gradients must not serve a pass with them.
        cache = torch_private.parametrization_cache()
        self.attributes.append((cache, cache.copy()))
        self.rngs = rng_states(modules)
        self.others = _other_states(modules[0]) if modules else {}

    def with_copies(self) -> "State":
        state = copy.copy(self)
        state.buffers = _copy_buffers(self.buffers)
        return state

    def restore(self) -> None:
        _fill(self.attributes)
        _fill(self.buffers)
        _set_rng_states(self.rngs)
        _set_other_states(self.others)


@contextmanager
def traceless(modules: Sequence[nn.Module], start: State | None = None) -> Iterator[None]:
    """Turn gradients off, and afterwards put back buffers and the RNG states, come what may.

    The block works on copies of the buffers: of the present ones, or those in ``start``. Restoring
    them in place instead would break the backward of earlier work that saved one.
    """
    now = State(modules)
    try:
        if start is None:
            _fill(_copy_buffers(now.buffers))
        else:
            start.restore()
        with torch.no_grad():
            yield
    finally:
        now.restore()
        torch.clear_autocast_cache()


@contextmanager
def keeping_attributes(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put back what the modules have stored, such as an auxiliary loss that has a gradient."""
    saved: _Contents = [(module.__dict__, module.__dict__.copy()) for module in modules]
    try:
        yield
    finally:
        _fill(saved)
