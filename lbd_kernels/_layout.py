"""Where each element of a tensor finds its mask entry, its logit and its example.

Kernels walk a dense tensor in memory order, whatever the order of its dimensions, so transposed
and channels-last tensors need no copy. Element ``p`` belongs to example
``p // example_stride % examples``. Then:

* with element masks, its entry is ``p`` and its logit is ``p // inner % features``;
* with channel masks, its channel is ``p // inner % channels``, its entry is
  ``example * channels + channel`` and its logit is ``entry % features``. Here the order must be
  channels-first or channels-last; a tensor in any other is copied.

An entry's number is its position in the noise.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The numbers above, in the order of ``csrc/common/layout.h``, and the tensors' strides."""

    numel: int
    features: int
    inner: int
    examples: int
    example_stride: int
    channels: int  # 0 for element masks
    strides: tuple[int, ...]


class Plan(NamedTuple):
    layout: Layout
    # Set when the logits vary along several dimensions: the shape to expand them to, and the
    # permutation that then puts them in memory order.
    rearrange: tuple[tuple[int, ...], tuple[int, ...]] | None


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the dimensions, outermost first. Expanded and size-1 dimensions keep their place."""
    order = list(range(len(shape)))
    slots = [d for d in order if shape[d] > 1 and strides[d] != 0]
    for i in range(len(slots)):  # Not sorted(), which torch.compile cannot run on symbolic sizes.
        for j in range(i + 1, len(slots)):
            if strides[order[slots[j]]] > strides[order[slots[i]]]:
                order[slots[i]], order[slots[j]] = order[slots[j]], order[slots[i]]
    return order


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [1] * len(shape), 1
    for d in reversed(order):
        strides[d] = step
        step *= max(shape[d], 1)
    return tuple(strides)


def make_plan(
    shape: tuple[int, ...], strides: tuple[int, ...], logit_shape: tuple[int, ...], channels: bool
) -> Plan:
    """Plan a sweep over a tensor. ``logit_shape`` broadcasts against ``shape``.

    With ``channels``, dimensions 0 and 1 are the examples and the channels, and the logits vary
    along no other.
    """
    rank = len(shape)
    if rank and isinstance(shape[0], Tensor):
        raise RuntimeError(
            "torch.jit.trace cannot record lbd's layers in training mode. "
            "Call model.eval() first, or use torch.export."
        )
    logit_shape = (1,) * (rank - len(logit_shape)) + tuple(logit_shape)
    order = _memory_order(shape, strides)
    if channels:  # Examples go outermost, and channels next or innermost.
        rest = [d for d in order if d > 1]
        last = [d for d in order if shape[d] > 1][-1:] == [1]
        order = [0, *rest, 1] if last else [0, 1, *rest]
    dense = _dense_strides(shape, order)

    varying = [i for i, d in enumerate(order) if logit_shape[d] != 1]
    if channels:
        span = [0, 1] if logit_shape[0] != 1 else [1] if varying else []
        inner = dense[1]
    else:
        span = order[varying[0] : varying[-1] + 1] if varying else []
        inner = dense[span[-1]] if span else 1

    layout = Layout(
        numel=math.prod(shape),
        features=math.prod([shape[d] for d in span]),
        inner=inner,
        examples=shape[0] if rank else 1,
        example_stride=dense[0] if rank else 1,
        channels=shape[1] if channels else 0,
        strides=dense,
    )
    if len(span) <= 1:
        return Plan(layout, None)
    expanded = tuple([shape[d] if d in span else 1 for d in range(rank)])
    return Plan(layout, (expanded, tuple(order)))


cached_plan = functools.lru_cache(maxsize=4096)(make_plan)


def own_layout(tensor: Tensor, traced: bool) -> Layout:
    """Plan a sweep without logits, in the tensor's own order in memory."""
    return (make_plan if traced else cached_plan)(tensor.shape, tensor.stride(), (), False).layout


def empty(like: Tensor, layout: Layout) -> Tensor:
    return like.new_empty_strided(like.shape, layout.strides)


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """Return ``tensor`` with the layout's order in memory, copying only if it has another."""
    strides = tensor.stride()
    if strides and strides == layout.strides:
        return tensor
    # A lazily negated view, z.conj().imag, can look dense only if it has one element.
    dimensions = zip(strides, layout.strides, tensor.shape, strict=True)
    if not tensor.is_neg() and all(a == b or size == 1 for a, b, size in dimensions):
        return tensor
    with torch.no_grad():
        return empty(tensor, layout).copy_(tensor)
