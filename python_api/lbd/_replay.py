"""Running a model once more without leaving a trace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from lbd._layers import BernoulliDropout, name_in

_CPU = torch.device("cpu")


def _accelerators(modules: Sequence[nn.Module]) -> set[torch.device]:
    """Return the devices, besides the CPU, whose generators the model may draw from."""
    if torch.accelerator.current_accelerator() is None:
        return set()
    devices = {p.device for m in modules for p in m._parameters.values() if p is not None}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in devices if device.type not in ("cpu", "meta")}


def rng_states(modules: Sequence[nn.Module]) -> dict[torch.device, Tensor]:
    states = {d: torch.get_device_module(d).get_rng_state(d) for d in _accelerators(modules)}
    return {_CPU: torch.get_rng_state(), **states}


def refuse_lazy(caller: str, model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """A lazy module's first call leaves a trace that cannot be put back."""
    for module in modules:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise RuntimeError(
                f"{caller} cannot undo the first call of the lazy {name_in(model, module)}. "
                "Run one batch through the model beforehand."
            )


def _lend_copies(owners: Sequence[nn.Module]) -> None:
    copies: dict[int, Tensor] = {}  # A buffer that modules share stays shared.
    for module in owners:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                if id(buffer) not in copies:
                    copies[id(buffer)] = buffer.clone()
                module._buffers[name] = copies[id(buffer)]


def _restore(mapping: Any, saved: dict[Any, Any]) -> None:
    if isinstance(mapping, dict):  # A scripted module's buffers are not, and have fixed names.
        mapping.clear()
    for name, value in saved.items():
        mapping[name] = value


@contextmanager
def traceless(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turn gradients off, and afterwards put back buffers and torch's RNG state, come what may.

    The block works on copies of the buffers. Restoring them in place instead would break the
    backward of earlier work that saved one.
    """
    # Our own layers change no buffer in an antithetic pass.
    owners = [m for m in modules if m._buffers and not isinstance(m, BernoulliDropout)]
    # Attributes go back with the buffers: a cache that grows keeps its length in one.
    mappings: list[Any] = [d for m in owners for d in (m.__dict__, m._buffers)]
    # What is computed without gradients must not be served from a cache to the pass with them.
    mappings.append(parametrize._cache)
    saved = [(mapping, dict(mapping.items())) for mapping in mappings]
    rngs = rng_states(modules)
    try:
        with torch.no_grad():
            _lend_copies(owners)
            yield
    finally:
        for mapping, contents in saved:
            _restore(mapping, contents)
        torch.clear_autocast_cache()
        torch.set_rng_state(rngs.pop(_CPU))
        for device, rng in rngs.items():
            torch.get_device_module(device).set_rng_state(rng, device)
