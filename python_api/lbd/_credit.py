"""Checking that each example's loss is credited to its own masks.

The size of a dropout's batch dimension nearly always shows a wrong one. If another dimension has
that size too, an experiment decides: dropping half of the examples must not affect the rest.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lbd._batch_norm import using_batch_statistics
from lbd._layers import name_in
from lbd._losses import fit, misfit
from lbd._modes import eagerly, modes
from lbd._passes import Pass, Site
from lbd._replay import traceless
from lbd._sharding import world_size
from lbd._uncompiled import uncompiled

_CURE = (
    "Set its batch_dim, which lbd.convert also takes: 1 for sequence-first tensors, or None if no "
    "dimension is the batch alone. Or return the mean loss from the closure, which is noisier."
)
# The batch dimension that each layer has been seen to get right. A model stands for its
# functional calls.
_settled: "weakref.WeakKeyDictionary[nn.Module, int | None]" = weakref.WeakKeyDictionary()


def site_name(model: nn.Module, site: Site) -> str:
    return "an lbd.functional call" if site.layer is None else name_in(model, site.layer)


def check_sizes(model: nn.Module, sites: Sequence[Site], losses: Tensor) -> None:
    for site in sites:
        examples = 1 if site.batch_dim is None else site.shape[site.batch_dim]
        if not fit(losses, examples):
            hint = (
                f"If you do, the batch is not dimension {site.batch_dim} of the input {site.shape} "
                f"of {site_name(model, site)}. {_CURE}"
            )
            raise misfit("arm_loss", losses, examples, hint)


def _leaks(losses: Tensor, base: Tensor, parity: int) -> bool:
    change = (losses.float() - base.float()).abs().nan_to_num(0, 0)
    rounding = 8 * torch.finfo(base.dtype).eps * base.abs()
    # Kernels that do not repeat exactly also move the others, but by far less.
    return bool((change > rounding + change[parity::2].max() / 10)[1 - parity :: 2].any())


@uncompiled
def _examples_are_apart(modules: Sequence[nn.Module], closure: Callable[[], Tensor]) -> bool:
    def run(parity: int | None) -> Tensor:
        with traceless(modules), Pass(antithetic=True, silenced=parity).keep_turns(modules):
            return closure().clone()

    batch_norms = using_batch_statistics(modules)  # They have a warning of their own.
    if any(norm.running_mean is None for norm in batch_norms):
        return True
    with modes(dict.fromkeys(batch_norms, False)), eagerly():  # It is not worth compiling.
        base, *trials = run(None), run(0), run(1)
    return len(base) < 2 or not any(_leaks(trials[parity], base, parity) for parity in (0, 1))


def check_dimensions(
    model: nn.Module,
    modules: Sequence[nn.Module],
    closure: Callable[[], Tensor],
    sites: Sequence[Site],
    losses: Tensor,
) -> None:
    """Raise if a batch dimension has the right size by coincidence. Each layer is checked once."""
    if not losses.dim():
        return
    batch = len(losses)
    owned = [(model if s.layer is None else s.layer, s) for s in sites if s.batch_dim is not None]
    new = [(owner, site) for owner, site in owned if _settled.get(owner) != site.batch_dim]
    if not new:
        return
    doubtful = [s for _, s in new if s.shape[s.batch_dim or 0] > 1 and s.shape.count(batch) > 1]
    # A forward pass may communicate, so all ranks must run the same number, whatever their shapes.
    together = world_size() > 1
    experiment = len(new) == len(owned) if together else bool(doubtful)
    if experiment and not _examples_are_apart(modules, closure) and doubtful:
        raise ValueError(
            "One example's masks change another's loss, so per-example losses would give the rates "
            f"a wrong gradient. Either examples interact, or the batch is not dimension "
            f"{doubtful[0].batch_dim} of the input {doubtful[0].shape} of "
            f"{site_name(model, doubtful[0])}, or of a later layer. {_CURE}"
        )
    if batch > 1 or together:
        _settled.update((owner, site.batch_dim) for owner, site in new)
