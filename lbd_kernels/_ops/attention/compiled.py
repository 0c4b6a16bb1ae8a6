"""The race's stored winners, for ``torch.compile``. Importing this loads the compiler."""

import itertools
import math
from typing import Any

from torch.compiler import assume_constant_result

from lbd_kernels._ops.attention.contest import LARGEST, AttentionContest
from lbd_kernels._ops.attention.form import TILINGS
from lbd_kernels._runtime import results
from lbd_kernels._runtime.results import TORCH
from lbd_kernels._runtime.workspace import workspace


@assume_constant_result
def _stored_wins(*kind: Any) -> tuple[tuple[Any, ...], ...]:
    """Return the tiling and sizes of each class of this kind that we have won, smallest first."""
    workspace(kind[0])  # Made later, it could land in a CUDA graph's own memory.
    stored, wins = results.load(kind[0]), []
    classes = [[2**i for i in range(largest.bit_length())] for largest in LARGEST]
    for sizes in sorted(itertools.product(*classes), key=math.prod) if stored else ():
        result = stored.get(str(AttentionContest(*kind, *sizes)))
        if result and result.winner != TORCH:
            wins.append((result.winner, *sizes))
    return tuple(wins)


def stored_tiling(kind: tuple[Any, ...], sizes: tuple[int, ...], ours: bool) -> str | None:
    """Return a tiling, or None unless we have won or it must be ``ours``. Nothing is timed.

    Symbolic sizes get one guard, so they need at most two graphs.
    """
    wins, won = _stored_wins(*kind), False
    for win in () if ours else wins:
        inside = True
        for size, least, largest in zip(sizes, win[1:], LARGEST, strict=True):
            inside = inside & (size >= least) & (least == largest or size < 2 * least)
        won = won | inside
    if not (ours or won):
        return None
    return wins[-1][0] if wins else TILINGS[0]
