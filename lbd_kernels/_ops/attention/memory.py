"""Allocating what the attention kernels fill."""

import torch
from torch import Tensor

from lbd_kernels._ops.attention.form import (
    BY_ROWS,
    DENSE,
    LIKE_QUERY,
    Form,
    kept_for_backward,
)


def _new(like: Tensor, heads: int, width: int, dtype: torch.dtype, order: str) -> Tensor:
    batch, _, length, _ = like.shape
    by_batch, by_head, by_row, by_column = like.stride()
    if by_column != 1 and like.shape[3] != 1:  # The kernels get a contiguous copy of it.
        by_batch = by_head = by_row = 0
    if order == DENSE or (order == LIKE_QUERY and by_head >= by_row):
        strides = heads * length * width, length * width, width, 1
    elif order != BY_ROWS and 0 < by_batch < by_row:  # The sequence comes first.
        strides = heads * width, width, batch * heads * width, 1
    else:
        strides = length * heads * width, width, heads * width, 1
    return like.new_empty_strided((batch, heads, length, width), strides, dtype=dtype)


def new_outputs(form: Form, query: Tensor, key: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Return the output, and then what forward keeps for backward."""
    outputs = [_new(query, query.shape[1], form.value_width, form.dtype, form.order)]
    for shape, dtype in kept_for_backward(form, query, key, mask):
        outputs.append(query.new_empty(shape, dtype=dtype))
    return outputs


def new_gradients(form: Form, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each of the query's heads writes its own for the key and the value, so none are shared."""
    heads = query.shape[1]
    dtype = torch.promote_types(form.dtype, torch.float32) if form.grouped else form.dtype
    return [
        _new(query, heads, form.width, form.dtype, LIKE_QUERY),
        _new(key, heads, form.width, dtype, LIKE_QUERY),
        _new(value, heads, form.value_width, dtype, LIKE_QUERY),
    ]
