"""Noticing when rates that should be learning cannot move."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lbd._common.libraries import adapter_owner
from lbd._common.modules import name_in
from lbd._common.uncompiled import uncompiled
from lbd_kernels import torch_private

_PATIENCE = 50  # How many updates of the weights may pass with no update of a rate.
THAW = 'for rate in lbd.param_groups(model)[1]["params"]: rate.requires_grad_()'
_seen: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Models that have been checked.
_watches: "weakref.WeakKeyDictionary[nn.Module, _Watch | None]" = weakref.WeakKeyDictionary()


def _rates(modules: Sequence[Any]) -> dict[nn.Module, nn.Parameter]:
    """Return the parameters that an optimiser should move."""
    own = {m: m._parameters.get(getattr(type(m), "_rate_name", "")) for m in modules}
    return {
        m: rate
        for m, rate in own.items()
        if rate is not None and not getattr(m, "_tuned", False) and getattr(m, "p", None) != 0
    }


@uncompiled
def check_frozen(model: nn.Module) -> None:
    """Raise if peft has frozen drop rates. Warn once if other code has frozen them all."""
    if model in _seen:
        return
    rates = {m: x for m, x in _rates(list(model.modules())).items() if hasattr(m, "keep_logit")}
    frozen = [layer for layer, rate in rates.items() if not (rate.requires_grad or layer._held)]
    if frozen:
        fact = (
            f"{len(frozen)} of the {len(rates)} learnable drop rates will not be learned, such as "
            f"that of {name_in(model, frozen[0])}, which has requires_grad=False."
        )
        cure = f"If you meant that, call requires_grad_(False) on the layer. If not, run: {THAW}"
        if adapter_owner(model) is not None:
            raise ValueError(f"{fact} get_peft_model froze it: convert after that call. {cure}")
        if len(frozen) == len(rates):
            warnings.warn(f"{fact} {cure}", stacklevel=4)
    _seen.add(model)


def _some_of(rate: torch.Tensor) -> torch.Tensor:
    return rate.detach().flatten()[:256]


class _Watch:
    """Torch counts the writes to each tensor, which shows what an optimiser has updated."""

    def __init__(self, model: nn.Module, modules: Sequence[nn.Module]) -> None:
        rates = {m: x for m, x in _rates(modules).items() if x.requires_grad}
        own = set(rates.values())
        self.weights = [x for x in model.parameters() if x.requires_grad and x not in own][-4:]
        self.rates = [
            (name_in(model, m), x, torch_private.version_of(x), _some_of(x).clone())
            for m, x in rates.items()
        ]
        self.writes, self.updates = self._weight_writes(), 0

    def _weight_writes(self) -> int:
        return sum(map(torch_private.version_of, self.weights))

    def is_over(self) -> bool:
        writes = self._weight_writes()
        self.updates, self.writes = self.updates + (writes != self.writes), writes
        if self.updates < _PATIENCE:
            return False
        for name, rate, version, start in self.rates:
            unwritten = rate.grad is not None and torch_private.version_of(rate) == version
            # A fused optimiser's writes are not counted, but a Sparsifier's to the weights are.
            if unwritten and torch.equal(_some_of(rate), start.to(rate)):
                raise RuntimeError(
                    f"The weights have had {_PATIENCE} updates, and the rate of {name} none, so "
                    "it seems not to be in the optimiser. Build that after lbd.convert, from "
                    "lbd.param_groups(model). To hold a rate still, turn off its requires_grad."
                )
        return True


def watch_optimiser(model: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Call it in each step. It raises if the weights move and a rate does not."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if model not in _watches:
        plain = all(type(x) is nn.Parameter and not x.is_inference() for x in model.parameters())
        _watches[model] = _Watch(model, modules) if plain else None
    elif (watch := _watches[model]) is not None and watch.is_over():
        _watches[model] = None
