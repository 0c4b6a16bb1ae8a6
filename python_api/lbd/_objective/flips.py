"""Choosing the calls and rows in which the flip estimator's second pass inverts an entry.

An example's loss can show the effect of one entry alone. Each call is as likely as any other to
supply it, whatever its size: an entry of a small mask matters more than one of a large mask. The
examples are dealt round the calls, so that each call gets its share in every step.

Some entries answer for the whole batch: all of them under a scalar loss, and otherwise those of
calls without a batch dimension. When such a call's turn comes, it flips one entry in all.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lbd._common.uncompiled import uncompiled
from lbd._layers.passes import Site
from lbd_kernels import PICK_LEVELS, rank


def _generator(rng_states: Iterable[Tensor]) -> np.random.Generator:
    """Return a generator that follows torch's seed and advances with its generators.

    Drawing from those would change the next step's masks, and reading a key would wait for a GPU.
    """
    digest = hashlib.sha1(usedforsecurity=False)
    for state in rng_states:
        digest.update(state.numpy().data)
    return np.random.default_rng(int.from_bytes(digest.digest(), "little") + rank())


def _send(draws: np.ndarray, device: torch.device) -> Tensor:
    on_host = torch.from_numpy(draws)
    if device.type == "cuda":  # A copy from pageable memory may wait for the GPU.
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)


@uncompiled
def choose(
    sites: Sequence[Site], batch: int, rng_states: Iterable[Tensor], every: int
) -> list[Tensor]:
    """Return each site's draws for ``pick_flips``, for ``batch`` losses.

    They depend on torch's RNG states, and go to a device in one copy.
    """
    if not sites:
        return []
    rng = _generator(rng_states)
    rows, lengths = np.array([(site.layout.examples, site.layout.row_length) for site in sites]).T
    candidates = np.flatnonzero(lengths).tolist()
    apart = [i for i in candidates if sites[i].batch_dim is not None and rows[i] >= batch > 0]
    draws, groups = np.full((rows.sum(), 3), -1, np.int64), 1
    if candidates:
        first = candidates[rng.integers(len(candidates))]
        # Each site's rows are cut into equal groups. A group goes to one site, and one of its rows.
        groups, turns = (batch, apart) if first in apart else (1, [first])
        # Shuffled, in case the batch repeats with the same period as the sites take turns.
        deck = rng.permutation(groups)
        takers = np.array(turns)[(np.arange(groups) + turns.index(first)) % len(turns)]
        runs = rows[takers] // groups
        row, place, level = rng.integers([runs, lengths[takers], np.full(groups, PICK_LEVELS)])
        chosen = (rows.cumsum() - rows)[takers] + deck * runs + row
        draws[chosen, 0], draws[chosen, 1] = place, level
    # One over an entry's chance of being flipped in a step, were the pick in its window uniform.
    draws[:, 2] = np.repeat(
        np.maximum(len(candidates) * (rows // groups) * lengths, 1) * every, rows
    )
    devices = [site.keep_logit.device for site in sites]
    parts = {device: _send(draws, device).split(rows.tolist()) for device in set(devices)}
    return [parts[device][i] for i, device in enumerate(devices)]
