"""Attention's C++ kernels."""

import struct
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.attention.form import Form
from lbd_kernels._ops.attention.kernels import Kernels
from lbd_kernels._runtime.cpu import DTYPES, CpuBackend

_JOB = struct.Struct("=8qd" + "Q4q" * 5 + "Q" + "Q4q" * 5 + "Qqd")  # See csrc/cpu/attention.h.


def _heads(*tensors: Tensor | None) -> list[int]:
    """A dimension of size 1 gets a stride of 0, so that it broadcasts."""
    fields: list[int] = []
    for tensor in tensors:
        if tensor is None:
            fields += 0, 0, 0, 0, 0
        else:
            (batch, heads, rows, _), (a, b, c, _) = tensor.shape, tensor.stride()
            fields += tensor.data_ptr(), DTYPES[tensor.dtype]
            fields += a * (batch > 1), b * (heads > 1), c * (rows > 1)
    return fields


def attention(backend: CpuBackend, form: Form, variant: None) -> Kernels:
    sweep_forward, sweep_back = map(backend.function, ("attention_forward", "attention_backward"))
    no_gradients = [*_heads(*[None] * 5), 0]

    def job(key: int, logit: float, saved: list[Any], gradients: list[int]) -> bytes:
        (batch, heads, queries, _), (_, shared, keys, _) = saved[0].shape, saved[1].shape
        sizes = batch, heads, queries, keys, form.width, form.value_width, heads // shared
        tensors = *_heads(*saved[:5]), saved[5].data_ptr()
        return _JOB.pack(*sizes, form.causal, form.scale, *tensors, *gradients, key, logit)

    def forward(key: int, logit: float, saved: list[Any]) -> None:
        sweep_forward(job(key, logit, saved, no_gradients))

    def backward(
        key: int, logit: float, saved: list[Any], grad: Tensor, out: list[Tensor], mask_trains: bool
    ) -> tuple[Any, Any]:
        batch, heads, _, _ = grad.shape
        by_mask, by_logit = None, grad.new_empty((batch, heads), dtype=torch.float32)
        if mask_trains:
            examples, _, rows, keys = saved[3].shape
            by_mask = by_logit.new_zeros((examples, heads, rows, keys))
        sweep_back(job(key, logit, saved, [*_heads(grad, *out, by_mask), by_logit.data_ptr()]))
        return by_mask, by_logit

    return Kernels(forward, backward)
