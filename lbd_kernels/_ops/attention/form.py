"""What an attention kernel is specialised on, and the sizes of what it keeps for backward.

A kernel reads lengths and strides from its tensors, which have four dimensions. The mask's first
three may be of size 1.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lbd_kernels._runtime.tiling import cdiv

# The output's order in memory: contiguous, the query's, or with each query's heads side by side.
# MERGED is the last of those, but puts the sequence first if the query has it so.
DENSE, LIKE_QUERY, BY_ROWS, MERGED = "dense", "like query", "by rows", "merged"

TILINGS = "large tiles", "small tiles"  # Triton's entrants in the race. The first is the default.
MOST_WIDTH = 128
_MOST_SCORES = 2**31  # In one head, whose mask then takes 512 MB for a moment.
_MOST_QUERIES = 2**22  # Their blocks must fit one side of a grid.
MOST_HEADS = 65535  # In one launch.
BLOCK = 128  # Triton draws the mask in squares of this side.
CELLS = 32  # Triton skips hidden scores a cell at a time. A side has at most this many cells.
_MOST_SAVED = 1024**2  # Scores in one head. A larger mask is drawn again.


class Form(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # Of the query, the key, the value and the output.
    width: int
    value_width: int
    grouped: bool  # Several of the query's heads share one of the key's.
    mask: torch.dtype | None
    frozen: bool  # The logit comes as a float. Only Triton takes a tensor.
    causal: bool
    scale: float
    order: str
    tiling: str | None  # None unless it is for Triton.
    backend: str | None  # The one that the user named. Backward must have forward's.

    @property
    def additive(self) -> bool:
        return self.mask not in (None, torch.bool)


def make_form(query: Tensor, value: Tensor, mask: Tensor | None, logit: Any, *options: Any) -> Form:
    """``options`` are the form's fields from ``causal`` on."""
    (_, heads, _, width), (_, shared, _, value_width) = query.shape, value.shape
    dtype, kind = query.dtype, None if mask is None else mask.dtype
    kind = kind if kind in (None, torch.bool, dtype) else torch.float32
    frozen = options[3] is None or not isinstance(logit, Tensor)
    return Form(query.device, dtype, width, value_width, shared != heads, kind, frozen, *options)


def padded(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK * BLOCK


def triton_covers(query: Tensor, value: Tensor, scale: float) -> bool:
    (_, _, queries, width), (_, _, keys, value_width) = query.shape, value.shape
    fits = padded(queries) * padded(keys) <= _MOST_SCORES and queries <= _MOST_QUERIES
    return fits and width <= MOST_WIDTH and value_width <= MOST_WIDTH and scale > 0


def mask_bytes(queries: int, keys: int) -> int:
    """Triton holds a head's mask twice: with a word along each row, and along each column."""
    return padded(queries) * padded(keys) // 4


def saves_mask(heads: int, queries: int, keys: int) -> bool:
    return padded(queries) * padded(keys) <= _MOST_SAVED and heads <= MOST_HEADS


def cell_shift(length: int) -> int:
    """Return the logarithm of a cell's side."""
    return max((cdiv(length, CELLS) - 1).bit_length(), 6)


def kept_for_backward(
    form: Form, query: Tensor, key: Tensor, mask: Tensor | None
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shapes and dtypes of what forward writes beside its output.

    First come each query's numbers, from which backward redoes the softmax. Triton adds its survey
    of the mask if there is one, and the dropout's mask if that is small. Those two are bytes, which
    no saved-tensor hook rounds.
    """
    batch, heads, queries, _ = query.shape
    if form.tiling is None:
        return [((batch, heads, queries, 2), torch.float32)]
    kept: list[tuple[tuple[int, ...], torch.dtype]]
    kept = [((batch * heads, 1 + form.additive, padded(queries)), torch.float32)]
    if mask is not None:
        kept.append(
            ((mask.shape[0], mask.shape[1], 4 * (2 * CELLS + padded(queries))), torch.uint8)
        )
    if saves_mask(batch * heads, queries, key.shape[2]):
        kept.append(((batch * heads, mask_bytes(queries, key.shape[2])), torch.uint8))
    return kept
