"""Which of Triton's tilings runs a call, if torch does not."""

import functools
import operator

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lbd_kernels._ops.attention.contest import LARGEST, AttentionContest
from lbd_kernels._ops.attention.form import TILINGS
from lbd_kernels._runtime import choice, race, results
from lbd_kernels._runtime.race import TORCH, size_class

_contest = functools.cache(AttentionContest)


def tiling_for(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, learned: bool
) -> str | None:
    """Return the tiling for operands that Triton covers, or None if torch is to run them."""
    batch, heads, queries, width = query.shape
    _, shared, keys, _ = key.shape
    masking = (None, False) if mask is None else (mask.dtype, mask.shape[1] > 1)
    forced, device = choice.chosen is not None, query.device
    if is_dynamo_compiling():
        from lbd_kernels._ops.attention.compiled import stored_tiling

        # These make the compiler fix the widths and the flags, which may be symbolic.
        widths = operator.index(width), operator.index(value.shape[3])
        flags = [True if flag else False for flag in (causal, masking[1], shared != heads)]  # noqa: SIM210
        kind = device, query.dtype, *widths, flags[0], masking[0], flags[1], flags[2], learned
        return stored_tiling(kind, (batch * heads, queries, keys), forced or learned)
    contest = _contest(
        *(device, query.dtype, width, value.shape[3], causal, *masking, shared != heads, learned),
        *map(size_class, (batch * heads, queries, keys), LARGEST),
    )
    if forced:
        return _best_stored(contest) or TILINGS[0]
    result = race.result_of(contest)
    if learned and result.untimed:
        return TILINGS[0]
    return None if result.winner == TORCH else result.winner


@functools.cache
def _best_stored(contest: AttentionContest) -> str | None:
    result = results.load(contest.device).get(str(contest))
    return result and result.best_of_ours  # type: ignore[return-value]
