"""Checking that each example's loss goes to its own masks.

A layer's batch dimension holds the examples, or an equal run of rows for each, as when windows or
heads have been merged into it. Its size usually shows a wrong one, but not examples that interact
later, as a graph's nodes do. So an experiment decides: dropping half of the examples must leave the
others' losses as they were.

A mask that comes before a BatchNorm does change every loss. Its entries are credited with the whole
batch's loss, which is unbiased.
"""

import random
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lbd._common.losses import misfit
from lbd._common.modes import eagerly
from lbd._common.modules import name_in
from lbd._common.replay import traceless
from lbd._common.sharding import world_size
from lbd._common.uncompiled import uncompiled
from lbd._layers.passes import Pass, Site
from lbd._objective.batch_norm import layers_before_a_norm, using_batch_statistics

_CURE = (
    "Set its batch_dim, which lbd.convert also takes: 1 for sequence-first tensors, or None if no "
    "dimension is the batch. Or return the mean loss from the closure, which is noisier."
)


class ExamplesInteract(ValueError):
    """Per-example losses cannot be used, but their mean can."""


class _Finding(NamedTuple):
    """What was found about a layer. It holds until one of the first three fields changes."""

    batch_dim: int | None
    has_runs: bool  # An example has several consecutive rows there.
    norms: tuple[int, ...]  # The ids of the BatchNorms that took batch statistics.
    before_a_norm: bool


# Calls of lbd.functional have no layer, so they are recorded under the model.
_settled: "weakref.WeakKeyDictionary[nn.Module, _Finding]" = weakref.WeakKeyDictionary()


def site_name(model: nn.Module, site: Site) -> str:
    return "an lbd.functional call" if site.layer is None else name_in(model, site.layer)


def _rows(site: Site) -> int:
    return 1 if site.batch_dim is None else site.shape[site.batch_dim]


def _where(model: nn.Module, site: Site) -> str:
    return f"dimension {site.batch_dim} of the input {site.shape} of {site_name(model, site)}"


def _misfit(model: nn.Module, site: Site, losses: Tensor) -> ValueError:
    hint = f"If you do, the batch is not {_where(model, site)}. {_CURE}"
    return ExamplesInteract(*misfit("arm_loss", losses, _rows(site), hint).args)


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


def _experiment(
    model: nn.Module,
    modules: Sequence[nn.Module],
    closure: Callable[[], Tensor],
    layers: Collection[nn.Module | None],
    sites: Sequence[Site],
    batch: int,
) -> tuple[Literal["apart", "mixed", "unknown", "erratic"], set[nn.Module | None]]:
    """Return whether dropping some examples leaves the other examples' losses alone.

    The layers that come before a BatchNorm are left out, and returned too. A closure that does not
    repeat its calls and draws is not judged here: arm_loss reports that itself.
    """
    fingerprints, erratic = set[tuple[int | None, ...]](), []
    norms, early = using_batch_statistics(modules), set[nn.Module | None]()

    def run(dropped: list[int]) -> Tensor:
        def silence(layer: nn.Module | None, y: Tensor, dim: int) -> None:
            tested = dropped and layer in layers and layer not in early
            if tested and y.shape[dim] > 1 and y.shape[dim] % batch == 0:
                y.transpose(0, dim).unflatten(0, (batch, -1))[dropped] = 0

        own = Pass("arm", extra=True, edit=silence).keep_turns(modules)
        with traceless(modules), own, layers_before_a_norm(model, norms, own) as found:
            result = closure().clone()
        early.update(found)
        fingerprints.add(tuple(site.fingerprint for site in own.sites))
        same_calls = [(s.layer, s.shape) for s in own.sites] == [(s.layer, s.shape) for s in sites]
        erratic.append(result.shape != (batch,) or not same_calls)
        return result

    halves = _halves(batch)
    with eagerly():  # It is not worth compiling, and a compiled graph would not run the hooks.
        base, *results = map(run, [[], [], *halves])
    if any(erratic) or len(fingerprints) > 1:
        return "erratic", early
    if not layers or batch < 2:
        return "unknown", early
    noise, *changes = ((other.float() - base.float()).abs().nan_to_num(0, 0) for other in results)
    floor = 8 * torch.finfo(base.dtype).eps * base.abs() + 10 * noise.max()
    for change, dropped, others in zip(changes, halves, halves[::-1], strict=True):
        if (change > floor + change[dropped].max() / 1000)[others].any():
            return "mixed", early
    return "apart" if any((change > floor).any() for change in changes) else "unknown", early


def _refuse(model: nn.Module, verdict: str, tested: Sequence[Site], losses: Tensor) -> None:
    batch = len(losses)
    merged = [site for site in tested if _rows(site) > batch]
    if merged and verdict == "mixed":
        raise _misfit(model, merged[0], losses)
    if merged and verdict == "unknown":
        raise ExamplesInteract(
            f"arm_loss got {batch} losses, and could not confirm that {_where(model, merged[0])} "
            f"holds a run of rows for each. {_CURE}"
        )
    if verdict == "mixed":
        alike = [site for site in tested if site.shape.count(batch) > 1]
        other = alike and f" Or the batch is not {_where(model, alike[0])}, or of a later layer."
        raise ExamplesInteract(
            "One example's masks change another's loss, so per-example losses would give the rates "
            "a wrong gradient. Examples may interact, as a graph's nodes or a contrastive loss's "
            f"pairs do: then return the mean loss from the closure.{other or ''} "
            f"{_CURE if alike else ''}".rstrip()
        )


@uncompiled
def check_dimensions(
    model: nn.Module,
    modules: Sequence[nn.Module],
    closure: Callable[[], Tensor],
    sites: Sequence[Site],
    losses: Tensor,
) -> set[nn.Module | None]:
    """Return the layers whose masks reach other examples' losses through a BatchNorm.

    Raise if one does so in any other way. Each layer is checked once.
    """
    if not losses.dim():
        return set()
    batch, norms = len(losses), tuple(map(id, using_batch_statistics(modules)))

    def owner(site: Site) -> nn.Module:
        return model if site.layer is None else site.layer

    def finding(site: Site) -> _Finding | None:
        found = _settled.get(owner(site))
        return found if found is not None and found.norms == norms else None

    def has_runs(site: Site) -> bool:
        return _rows(site) > batch > 1

    def is_new(site: Site) -> bool:
        found = finding(site)
        return found is None or found.batch_dim != site.batch_dim or has_runs(site) > found.has_runs

    per_example = [site for site in sites if site.batch_dim is not None]
    early = {s.layer for s in per_example if (found := finding(s)) and found.before_a_norm}
    new = list(filter(is_new, per_example))
    if not new:
        return early
    doubtful = [site for site in new if _rows(site) >= batch > 1]
    # A forward pass may communicate, so all ranks must run the same number, whatever their shapes.
    together = world_size() > 1
    verdict, before = "unknown", {site.layer for site in new if norms}
    if not any(map(finding, per_example)) if together else doubtful:
        layers = {site.layer for site in doubtful}
        verdict, before = _experiment(model, modules, closure, layers, sites, batch)
    if verdict == "erratic":
        return early | before
    _refuse(model, verdict, [site for site in doubtful if site.layer not in before], losses)
    if batch > 1 or together:
        for site in sorted(new, key=has_runs):
            is_early = site.layer in before
            _settled[owner(site)] = _Finding(site.batch_dim, has_runs(site), norms, is_early)
    return early | before
