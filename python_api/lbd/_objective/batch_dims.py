"""Checking that each example's loss goes to its own masks.

A layer's batch dimension holds the examples, or an equal run of rows for each, as when windows or
heads have been merged into it. Its size usually shows a wrong one, but not examples that interact
later, as a graph's nodes do. So an experiment decides: dropping half of the examples must leave the
others' losses as they were.
"""

import random
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from lbd._common.losses import misfit
from lbd._common.modes import eagerly, modes
from lbd._common.modules import name_in
from lbd._common.replay import traceless
from lbd._common.sharding import world_size
from lbd._common.uncompiled import uncompiled
from lbd._layers.passes import Pass, Site
from lbd._objective.batch_norm import using_batch_statistics

_CURE = (
    "Set its batch_dim, which lbd.convert also takes: 1 for sequence-first tensors, or None if no "
    "dimension is the batch. Or return the mean loss from the closure, which is noisier."
)
# Each checked layer's batch dimension, and whether an example has several consecutive rows there.
# Calls of lbd.functional have no layer, so they are recorded under the model.
_settled: "weakref.WeakKeyDictionary[nn.Module, tuple[int | None, bool]]"
_settled = weakref.WeakKeyDictionary()


def site_name(model: nn.Module, site: Site) -> str:
    return "an lbd.functional call" if site.layer is None else name_in(model, site.layer)


def _rows(site: Site) -> int:
    return 1 if site.batch_dim is None else site.shape[site.batch_dim]


def _where(model: nn.Module, site: Site) -> str:
    return f"dimension {site.batch_dim} of the input {site.shape} of {site_name(model, site)}"


def _misfit(model: nn.Module, site: Site, losses: Tensor) -> ValueError:
    hint = f"If you do, the batch is not {_where(model, site)}. {_CURE}"
    return misfit("arm_loss", losses, _rows(site), hint)


def check_sizes(model: nn.Module, sites: Sequence[Site], losses: Tensor) -> None:
    """Raise unless each mask row belongs to one loss, or a single row serves all of them."""
    for site in sites if losses.dim() else ():
        rows, batch = _rows(site), len(losses)
        if losses.dim() > 1 or not (rows in (1, batch) or (0 < batch < rows and rows % batch == 0)):
            raise _misfit(model, site, losses)


def _halves(batch: int) -> list[list[int]]:
    """Split the examples in two at random, so that no regular pattern can hide.

    One half has an odd size, so if examples interact in pairs, some pair is split.
    """
    order, size = random.Random(0).sample(range(batch), batch), batch // 2 | 1
    return [order[:size], order[size:]]


@uncompiled
def _experiment(
    modules: Sequence[nn.Module],
    closure: Callable[[], Tensor],
    layers: Collection[nn.Module | None],
    sites: Sequence[Site],
    batch: int,
) -> Literal["apart", "mixed", "unknown", "erratic"]:
    """Return whether dropping some examples leaves the other examples' losses alone.

    A closure that does not repeat its calls and draws is not judged here: arm_loss reports that
    itself.
    """
    fingerprints, erratic = set[tuple[int | None, ...]](), []

    def run(dropped: list[int]) -> Tensor:
        def silence(layer: nn.Module | None, y: Tensor, dim: int) -> None:
            if dropped and layer in layers and y.shape[dim] > 1 and y.shape[dim] % batch == 0:
                y.transpose(0, dim).unflatten(0, (batch, -1))[dropped] = 0

        with traceless(modules), Pass("arm", extra=True, edit=silence).keep_turns(modules) as own:
            result = closure().clone()
        fingerprints.add(tuple(site.fingerprint for site in own.sites))
        same_calls = [(s.layer, s.shape) for s in own.sites] == [(s.layer, s.shape) for s in sites]
        erratic.append(result.shape != (batch,) or not same_calls)
        return result

    halves = _halves(batch)
    batch_norms = using_batch_statistics(modules)  # They have a warning of their own.
    if any(norm.running_mean is None for norm in batch_norms):
        return "unknown"
    with modes(dict.fromkeys(batch_norms, False)), eagerly():  # It is not worth compiling.
        base, *results = map(run, [[], [], *halves])
    if any(erratic) or len(fingerprints) > 1:
        return "erratic"
    if not layers or batch < 2:
        return "unknown"
    noise, *changes = ((other.float() - base.float()).abs().nan_to_num(0, 0) for other in results)
    floor = 8 * torch.finfo(base.dtype).eps * base.abs() + 10 * noise.max()
    for change, dropped, others in zip(changes, halves, halves[::-1], strict=True):
        if (change > floor + change[dropped].max() / 1000)[others].any():
            return "mixed"
    return "apart" if any((change > floor).any() for change in changes) else "unknown"


def check_dimensions(
    model: nn.Module,
    modules: Sequence[nn.Module],
    closure: Callable[[], Tensor],
    sites: Sequence[Site],
    losses: Tensor,
) -> None:
    """Raise if one example's masks reach another's loss. Each layer is checked once."""
    if not losses.dim():
        return
    batch = len(losses)

    def owner(site: Site) -> nn.Module:
        return model if site.layer is None else site.layer

    def has_runs(site: Site) -> bool:
        return _rows(site) > batch > 1

    def is_new(site: Site) -> bool:
        dim, runs = _settled.get(owner(site), (None, False))
        return dim != site.batch_dim or (has_runs(site) and not runs)

    per_example = [site for site in sites if site.batch_dim is not None]
    new = list(filter(is_new, per_example))
    if not new:
        return
    merged = list(filter(has_runs, new))
    doubtful = merged + [site for site in new if _rows(site) == batch > 1]
    # A forward pass may communicate, so all ranks must run the same number, whatever their shapes.
    together = world_size() > 1
    first_step = not any(owner(site) in _settled for site in per_example)
    verdict = "unknown"
    if first_step if together else doubtful:
        verdict = _experiment(modules, closure, {site.layer for site in doubtful}, sites, batch)
    if verdict == "erratic":
        return
    if merged and verdict == "mixed":
        raise _misfit(model, merged[0], losses)
    if merged and verdict == "unknown":
        raise ValueError(
            f"arm_loss got {batch} losses, and could not confirm that {_where(model, merged[0])} "
            f"holds a run of rows for each. {_CURE}"
        )
    if verdict == "mixed":
        alike = [site for site in doubtful if site.shape.count(batch) > 1]
        other = alike and f" Or the batch is not {_where(model, alike[0])}, or of a later layer."
        raise ValueError(
            "One example's masks change another's loss, so per-example losses would give the rates "
            "a wrong gradient. Examples may interact, as a graph's nodes or a contrastive loss's "
            "pairs do: then return the mean loss from the closure, or give lbd's Trainer "
            f"per_example=False.{other or ''} {_CURE if alike else ''}".rstrip()
        )
    if batch > 1 or together:
        _settled.update((owner(site), (site.batch_dim, False)) for site in new)
        _settled.update((owner(site), (site.batch_dim, True)) for site in merged)
