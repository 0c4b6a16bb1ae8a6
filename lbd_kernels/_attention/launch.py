"""Allocating for the attention kernels, and launching them on tensors that have passed the gate.

Every tensor has four dimensions. The mask's may be of size 1.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._attention.form import AttentionForm
from lbd_kernels._backends.choice import host_kernel
from lbd_kernels._gate import admit_rows
from lbd_kernels.reference.attention import add_up_heads


def new_like(tensor: Tensor, heads: int, width: int, dtype: torch.dtype) -> Tensor:
    """Return an empty tensor in the same memory order, so the model can merge heads by a view."""
    batch, _, length, _ = tensor.shape
    by_batch, by_head, by_row, _ = tensor.stride()
    if by_head >= by_row:
        strides = heads * length * width, length * width, width, 1
    elif 0 < by_batch < by_row:  # The sequence comes first.
        strides = heads * width, width, batch * heads * width, 1
    else:
        strides = length * heads * width, width, heads * width, 1
    return tensor.new_empty_strided((batch, heads, length, width), strides, dtype=dtype)


def new_outputs(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, and two numbers for each query from which backward redoes the softmax."""
    output = new_like(query, query.shape[1], value.shape[3], query.dtype)
    return output, query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


def new_gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Any]:
    """Each head writes its own, so threads share nothing. Give ``mask`` if it needs a gradient."""
    batch, heads, _, width = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    dtype = query.dtype if key.shape[1] == heads else wide
    shape = None if mask is None else (mask.shape[0], heads, mask.shape[2], key.shape[2])
    return [
        new_like(query, heads, width, query.dtype),
        new_like(key, heads, width, dtype),
        new_like(value, heads, value.shape[3], dtype),
        None if shape is None else query.new_zeros(shape, dtype=wide),
        query.new_empty((batch, heads), dtype=wide),
    ]


def add_up(shares: list[Any], key: Tensor, value: Tensor, mask: Any) -> tuple[Any, ...]:
    """Turn what the kernel wrote into the gradients of the query, key, value, mask and logit."""
    by_query, by_key, by_value, by_mask, by_logit = shares
    by_mask = None if by_mask is None else by_mask.sum_to_size(mask.shape)
    by_key, by_value = add_up_heads(by_key, key), add_up_heads(by_value, value)
    return by_query, by_key, by_value, by_mask, by_logit.sum()


def _admit(form: AttentionForm, *operands: Any) -> list[Any]:
    query, key, value, mask = operands
    named = (query, "query"), (key, "key"), (value, "value")
    admitted = [admit_rows(t, f"attention's {name}", form.dtype, form.device) for t, name in named]
    if mask is None:
        return [*admitted, None]
    known = mask.dtype in (torch.bool, torch.float32, form.dtype)
    mask = mask if mask.shape[3] == key.shape[2] else mask.expand(-1, -1, -1, key.shape[2])
    dtype = mask.dtype if known else torch.float32
    return [*admitted, admit_rows(mask, "attention's mask", dtype, form.device)]


def forward(form: AttentionForm, noise: tuple[int, float], *operands: Any) -> tuple[Tensor, Tensor]:
    """``noise`` is the key and the logit. The operands are the query, key, value and mask."""
    query, key, value, mask = _admit(form, *operands)
    outputs = new_outputs(query, value)
    host_kernel("attention", form, False)(*noise, query, key, value, mask, *outputs)
    return outputs


def backward(
    form: AttentionForm, noise: tuple[int, float], mask_trains: bool, grad: Tensor, *saved: Any
) -> list[Any]:
    """``saved`` is the operands and the results of :func:`forward`. :func:`add_up` comes next."""
    query, key, value, mask = _admit(form, *saved[:4])
    output = admit_rows(saved[4], "attention's output", form.dtype, form.device)
    softmax = admit_rows(saved[5], "attention's softmax", torch.float32, form.device).contiguous()
    grad = admit_rows(grad, "the gradient of attention's output", form.dtype, form.device)
    shares = new_gradients(query, key, value, mask if mask_trains else None)
    operands = query, key, value, mask, output, softmax, grad
    host_kernel("attention", form, True)(*noise, *operands, *shares)
    return shares
