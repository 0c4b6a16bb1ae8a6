"""Checking that a closure's two passes differ in their learnable masks alone."""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lbd._common.readback import Readback
from lbd._common.replay import Ending
from lbd._common.uncompiled import uncompiled
from lbd._layers.passes import Site
from lbd._objective.batch_dims import site_name
from lbd_kernels import key_tensor

_checks = Readback()
_trusted: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Models that passed on a first step.
_repeated: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Models past their first flip step.
_THREADS = (
    "another thread is drawing from torch's default generator, which arm_loss has to rewind. Give "
    "that thread a torch.Generator of its own, or move its work into a DataLoader's workers"
)


def _any_compiled(sites: Sequence[Site]) -> bool:
    return any(site.fingerprint is None for site in sites)


def _stack_keys(sites: Sequence[Site]) -> Tensor:
    return torch.stack([key_tensor(site.key, sites[0].keep_logit.device) for site in sites])


class FirstPass:
    """A record of the first pass, which the second must match.

    Part of it is on the device. A model's first step waits for that part. Later steps on a GPU do
    not wait, so a mismatch raises one step late.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], losses: Tensor) -> None:
        _checks.poll()
        self.model, self.sites, self.shape = model, sites, losses.shape
        # A copy, because a CUDA graph reuses the memory of its outputs.
        self.keys = _stack_keys(sites) if _any_compiled(sites) else None

    def _require(self, condition: Tensor, message: str) -> None:
        def check(holds: Tensor) -> None:
            if not holds:
                raise RuntimeError(message)

        _checks.read(condition, check, wait=self.model not in _trusted)

    @uncompiled
    def check_calls(self, second: Sequence[Site], ending: Ending) -> None:
        """Call it as the second pass ends. ``ending`` is from the end of the first."""
        self._check_layers(second)
        self._check_noise(second)
        # Compiled calls have no fingerprint, so their keys are compared on the device.
        if self.keys is not None or _any_compiled(second):
            keys = _stack_keys(self.sites) if self.keys is None else self.keys
            self._require(
                _stack_keys(second).eq(keys).all(),
                "The compiled model drew different random numbers in the closure's two passes. "
                "Set torch._inductor.config.fallback_random = True, or run a step uncompiled to "
                "see why.",
            )
        if not ending.recurs():  # With the model on a GPU, the masks would not reveal this.
            raise RuntimeError(
                f"The two passes of this {type(self.model).__name__} drew different amounts of "
                f"random numbers. Unless the model did that itself, {_THREADS}."
            )
        _trusted.add(self.model)

    def check_losses(self, losses: Tensor) -> None:
        if losses.shape != self.shape:
            raise ValueError(
                f"The closure returned shape {tuple(self.shape)} in its first pass and "
                f"{tuple(losses.shape)} in its second. Make it compute the same thing each time."
            )

    def _check_layers(self, second: Sequence[Site]) -> None:
        def describe(sites: Sequence[Site], i: int) -> str:
            if i >= len(sites):
                return "missing"
            return f"{site_name(self.model, sites[i])} on {sites[i].shape}"

        first = self.sites
        for i in range(max(len(first), len(second))):
            if (
                i >= min(len(first), len(second))
                or first[i].layer is not second[i].layer
                or first[i].shape != second[i].shape
            ):
                raise RuntimeError(
                    f"The closure called different dropout layers in its two passes: call {i + 1} "
                    f"was {describe(first, i)}, then {describe(second, i)}. Fetch the batch and "
                    "make any random choice of layers before arm_loss, and do not branch on "
                    "masked values."
                )

    def _check_noise(self, second: Sequence[Site]) -> None:
        for a, b in zip(self.sites, second, strict=True):
            if a.fingerprint != b.fingerprint and None not in (a.fingerprint, b.fingerprint):
                raise RuntimeError(
                    "The closure's two passes drew different random numbers before "
                    f"{site_name(self.model, a)}. Something draws an amount that depends on the "
                    "masks, as nn.RReLU does, or only on its first call. Replace it, or move it "
                    "before arm_loss." + f" Or {_THREADS}." * (threading.active_count() > 1)
                )
            if a.layout != b.layout:
                raise RuntimeError(
                    f"The input of {site_name(self.model, a)} lay differently in memory in the "
                    "closure's two passes, so their masks do not pair up. Call .contiguous() on it."
                )
            if a.layer is None and a.keep_logit is not b.keep_logit:
                # Not exactly equal: torch may pick other kernels when gradients are off.
                logits = a.keep_logit.detach(), b.keep_logit.detach()
                self._require(
                    torch.isclose(*logits, rtol=1e-2, atol=1e-3, equal_nan=True).all(),
                    "An lbd.functional call got different logits in the closure's two passes, "
                    "which biases their gradient. Compute them from values that no learnable "
                    "dropout has masked.",
                )


@uncompiled
def must_show_that_it_repeats(model: nn.Module) -> bool:
    return model not in _repeated


@uncompiled
def check_repeat(model: nn.Module, losses: Tensor, repeated: Tensor, flipped: Tensor) -> None:
    """Raise if a repeat under the same masks changes the losses.

    Flip would take that change for one entry's effect, and multiply it by the number of entries.
    """
    noise, signal = ((other.float() - losses.detach()).norm() for other in (repeated, flipped))
    if noise > 1e-5 * losses.detach().float().norm() and noise > signal / 2:
        raise RuntimeError(
            "Run again under the same masks, the closure's losses changed about as much as a "
            "flipped entry changes them, so flip's gradient would be mostly error. Move draws from "
            "a generator of your own, and state that a call changes, out of the closure. If the "
            'cause is rounding, pass estimator="disarm".'
        )
    _repeated.add(model)
