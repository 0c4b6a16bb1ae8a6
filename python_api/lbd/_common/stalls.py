"""Warning when rates that should be learning cannot move."""

import inspect
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lbd._common.libraries import adapter_owner, is_instance
from lbd._common.modules import name_in
from lbd_kernels import torch_private

_PATIENCE = 50  # Updates of the weights, without one of a rate.
THAW = 'for rate in lbd.param_groups(model)[1]["params"]: rate.requires_grad_()'
_seen: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Trainers and models that have been checked.
_watches: "weakref.WeakKeyDictionary[nn.Module, _Watch | None]" = weakref.WeakKeyDictionary()


def _rates(modules: Sequence[Any]) -> dict[nn.Module, nn.Parameter]:
    """Return the parameters that an optimiser should move."""
    own = {m: m._parameters.get(getattr(type(m), "_rate_name", "")) for m in modules}
    return {
        m: rate
        for m, rate in own.items()
        if rate is not None and not getattr(m, "_tuned", False) and getattr(m, "p", None) != 0
    }


def warn_if_frozen(model: nn.Module) -> None:
    """Warn once if every drop rate is frozen, or if peft may have frozen some."""
    if model in _seen:
        return
    _seen.add(model)
    rates = {m: x for m, x in _rates(list(model.modules())).items() if hasattr(m, "keep_logit")}
    frozen = [layer for layer, rate in rates.items() if not (rate.requires_grad or layer._held)]
    by_peft = bool(frozen) and adapter_owner(model) is not None
    if by_peft or (frozen and len(frozen) == len(rates)):
        cause = (
            "get_peft_model froze it: convert after that call, or run"
            if by_peft
            else "If you meant that, call requires_grad_(False) on the layer itself. If not, run"
        )
        warnings.warn(
            f"{len(frozen)} of the {len(rates)} learnable drop rates will not be learned, such as "
            f"that of {name_in(model, frozen[0])}, which has requires_grad=False. {cause}: {THAW}",
            stacklevel=3,
        )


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
                warnings.warn(
                    f"The weights have had {_PATIENCE} updates, and the rate of {name} none, so "
                    "it seems not to be in the optimiser. Build that after lbd.convert, from "
                    "lbd.param_groups(model).",
                    stacklevel=4,
                )
                break
        return True


def watch_optimiser(model: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Call it in each step. It warns if the weights move and a rate does not."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if model not in _watches:
        plain = all(type(x) is nn.Parameter and not x.is_inference() for x in model.parameters())
        _watches[model] = _Watch(model, modules) if plain else None
    elif (watch := _watches[model]) is not None and watch.is_over():
        _watches[model] = None


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "training_step":
            trainer = frame.f_locals.get("self")
            if is_instance(trainer, "transformers.trainer", "Trainer"):
                return trainer
        frame = frame.f_back
    return None


def warn_under_stock_trainer() -> None:
    """transformers' ``Trainer`` tells a model nothing, but calls its ``train()`` in each step."""
    if torch.compiler.is_compiling() or "transformers.trainer" not in sys.modules:
        return
    trainer = _calling_trainer()
    if trainer is None or trainer in _seen or trainer.optimizer is None:
        return
    _seen.add(trainer)
    warn_if_frozen(trainer.model)
    modules = list(trainer.model.modules())
    rates = {rate for rate in _rates(modules).values() if rate.requires_grad}
    ours = {x for m in modules if hasattr(type(m), "_rate_name") for x in m._parameters.values()}
    groups = [set(group["params"]) for group in trainer.optimizer.param_groups]
    if rates - set().union(*(group for group in groups if group <= ours)):
        warnings.warn(
            f"This {type(trainer).__name__} does not give lbd's rates a learning rate of their "
            "own, so they will hardly move. Use lbd.integrations.huggingface.Trainer, and build "
            "any optimiser of your own from lbd.param_groups. For fixed rates, convert to "
            '"frozen".',
            stacklevel=1,
        )
