"""Choosing the calls and rows in which the flip estimator's second pass inverts an entry.

An example's loss can show the effect of one entry alone. Each call is as likely as any other to
supply it, whatever its size: an entry of a small mask matters more than one of a large mask. The
examples are dealt round the calls, so that each call gets its share in every step.

Some entries answer for the whole batch: all of them under a scalar loss, and otherwise those of
calls without a batch dimension. When such a call's turn comes, it flips one entry in all.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lbd._common.uncompiled import uncompiled
from lbd._layers.passes import Site
from lbd_kernels._dropout.call import rank
from lbd_kernels._dropout.picking import LEVELS, row_length


class Flips(NamedTuple):
    draws: Tensor  # For pick_flips.
    weight: int  # One over an entry's chance of being chosen, were that pick uniform.


def _generator(rng_states: Iterable[Tensor]) -> np.random.Generator:
    """Return a generator that follows torch's seed and advances with its generators.

    Drawing from those would change the next step's masks, and reading a key would wait for a GPU.
    """
    digest = hashlib.sha1(usedforsecurity=False)
    for state in rng_states:
        digest.update(state.numpy().data)
    return np.random.default_rng(int.from_bytes(digest.digest(), "little") + rank())


def _draw(site: Site, groups: int, chosen: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Cut the rows into equal groups, and draw a place in one row of each chosen group."""
    draws = np.full((2, site.layout.examples), -1, np.int64)
    if len(chosen):
        run, length = site.layout.examples // groups, row_length(site.layout)
        rows, *numbers = rng.integers([[run], [length], [LEVELS]], size=(3, len(chosen)))
        draws[:, chosen * run + rows] = numbers
    on_host = torch.from_numpy(draws)
    if site.key.is_cuda:  # A copy from pageable memory may wait for the GPU.
        on_host = on_host.pin_memory()
    return on_host.to(site.key.device, non_blocking=True)


@uncompiled
def choose(sites: Sequence[Site], batch: int, rng_states: Iterable[Tensor]) -> list[Flips]:
    """Return the flips of each site, for ``batch`` losses. They depend on torch's RNG states."""
    rng = _generator(rng_states)
    candidates = [i for i, site in enumerate(sites) if site.layout.numel]
    apart = [
        i
        for i in candidates
        if sites[i].batch_dim is not None and sites[i].layout.examples >= batch > 0
    ]
    groups, hands = 1, {}
    if candidates:
        first = candidates[rng.integers(len(candidates))]
        groups, turns = (batch, apart) if first in apart else (1, [first])
        deck = rng.permutation(groups)  # A batch may repeat itself with the period of the turns.
        for turn, i in enumerate(turns, -turns.index(first)):
            hands[i] = deck[turn % len(turns) :: len(turns)]
    flips = []
    for i, site in enumerate(sites):
        entries = site.layout.examples // groups * row_length(site.layout)
        draws = _draw(site, groups, hands.get(i, np.arange(0)), rng)
        flips.append(Flips(draws, max(len(candidates) * entries, 1)))
    return flips
