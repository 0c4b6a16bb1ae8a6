"""Passing attention's tensors through the gate, and launching its kernels on them."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.attention.form import Form, kept_for_backward
from lbd_kernels._ops.attention.kernels import ATTENTION
from lbd_kernels._ops.attention.memory import new_gradients, new_outputs
from lbd_kernels._runtime import choice, gate
from lbd_kernels._runtime.gate import admit_rows
from lbd_kernels._runtime.keys import Key

NAMES = [f"attention's {name}" for name in ("query", "key", "value", "mask", "output", "state")]


def logit_slot(device: torch.device) -> gate.Slot:
    return gate.Slot("keep_logit", (1,), (1,), torch.float32, device)


def _admit(form: Form, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> list[Any]:
    dtype, device = form.dtype, form.device
    if form.mask is not None:
        mask = mask if mask.shape[3] == key.shape[2] else mask.expand(-1, -1, -1, key.shape[2])
        mask = admit_rows(mask, NAMES[3], form.mask, device)
    return [
        admit_rows(query, NAMES[0], dtype, device),
        admit_rows(key, NAMES[1], dtype, device),
        admit_rows(value, NAMES[2], dtype, device),
        mask,
    ]


def forward(form: Form, key: Key, logit: Any, *operands: Any) -> list[Tensor]:
    """Take the query, key, value and mask. Return the output, and what is kept for backward."""
    admitted = _admit(form, *operands)
    logit = logit if form.frozen else gate.admit(logit, logit_slot(form.device))
    outputs = new_outputs(form, admitted[0], admitted[1], admitted[3])
    choice.bind(form.backend, ATTENTION, form, None).forward(key, logit, admitted + outputs)
    return outputs


def backward(
    form: Form, key: Key, logit: Any, mask_trains: bool, grad: Tensor, *saved: Any
) -> list[Any]:
    """Return shares of the gradients of the query, key, value, mask and logit."""
    dtype, device, admitted = form.dtype, form.device, _admit(form, *saved[:4])
    logit = logit if form.frozen else gate.admit(logit, logit_slot(device))
    admitted.append(None if saved[4] is None else admit_rows(saved[4], NAMES[4], dtype, device))
    expected = kept_for_backward(form, admitted[0], admitted[1], admitted[3])
    for tensor, (shape, own) in zip(saved[5:], expected, strict=True):
        gate.require_shape(tensor, shape, NAMES[5])
        admitted.append(admit_rows(tensor, NAMES[5], own, device).contiguous())
    grad = admit_rows(grad, "the gradient of attention's output", dtype, device)
    shares = new_gradients(form, *admitted[:3])
    kernel = choice.bind(form.backend, ATTENTION, form, None).backward
    return [*shares, *kernel(key, logit, admitted, grad, shares, mask_trains)]
