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

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """The six integers of ``csrc/common/layout.h``, in its order, and the tensor's shape."""

    numel: int
    features: int
    inner: int
    examples: int
    example_stride: int
    channels: int  # 0 for element masks
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...]  # The dimensions in memory, outermost first.
    logit_sizes: tuple[int, ...]  # The shape, with 1 where the logits do not vary.
    batch_dim: int

    @property
    def mask_sizes(self) -> tuple[int, ...]:
        return self.shape[:2] + (1,) * (len(self.shape) - 2) if self.channels else self.shape

    @property
    def row_length(self) -> int:
        """The number of mask entries that an example has."""
        return self.numel and (self.channels or self.numel // self.examples)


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


def make_layout(
    shape: Sequence[int],
    strides: Sequence[int],
    logit_shape: Sequence[int] = (),
    channels: bool = False,
    batch_dim: int = 0,
) -> Layout:
    """Lay out a sweep over a tensor. ``logit_shape`` broadcasts against ``shape``.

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

    return Layout(
        numel=math.prod(shape),
        features=math.prod([shape[d] for d in span]),
        inner=inner,
        examples=shape[batch_dim] if rank else 1,
        example_stride=dense[batch_dim] if rank else 1,
        channels=shape[1] if channels else 0,
        shape=tuple(shape),
        strides=dense,
        order=tuple(order),
        logit_sizes=tuple([shape[d] if d in span else 1 for d in range(rank)]),
        batch_dim=batch_dim,
    )


def to_memory_order(tensor: Tensor, layout: Layout) -> Tensor:
    """Flatten a tensor that has the layout's rank."""
    return tensor.permute(layout.order).reshape(tensor.numel())


def from_memory_order(flat: Tensor, sizes: Sequence[int], layout: Layout) -> Tensor:
    """Undo :func:`to_memory_order`, for a tensor of these sizes."""
    order = layout.order
    return flat.reshape([sizes[d] for d in order]).permute([*map(order.index, range(len(order)))])
