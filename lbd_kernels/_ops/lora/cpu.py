"""LoRA on a CPU, from dropout's C++ kernels and torch's products.

A product with one narrow side is taken with that side first, and then transposed. At ranks of 8 and
16 that was up to three times as fast in MKL.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.dropout import form as dropout
from lbd_kernels._ops.dropout.cpu import dropout_backward, dropout_forward
from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import CpuBackend
from lbd_kernels._runtime.keys import Key


def _masker(backend: CpuBackend, form: Form) -> Any:
    sweep, dtype = dropout_forward(backend, form.dropout(), dropout.ORDINARY), form.product_dtype

    def masked(key: Key, logit: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x, dtype=dtype)
        sweep(key, logit, x, y, None, None, None, None)
        return y

    return masked


def lora_forward(backend: CpuBackend, form: Form, draws: bool) -> Kernel:
    masked, dtype = _masker(backend, form), form.product_dtype
    casts, widens = form.adapter_dtype != dtype, form.dtype != dtype

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, bias, low, y = tensors
        if casts:
            a, b = a.to(dtype), b.to(dtype)
        torch.mul(a.mm((masked(key, logit, x) if draws else x).T).T, scaling, out=low)
        wide = torch.empty_like(y, dtype=dtype) if widens else y
        if bias is None:
            torch.mm(low, b.T, out=wide)
        else:
            torch.addmm(bias.to(dtype), low, b.T, out=wide)
        if widens:
            y.copy_(wide)

    return kernel


def lora_backward(backend: CpuBackend, form: Form, wanted: Wanted) -> Kernel:
    masked, dtype, masks = _masker(backend, form), form.product_dtype, form.dropout()
    casts, widens = form.adapter_dtype != dtype, form.dtype != dtype
    both = dropout_backward(backend, masks, dropout.Wanted(*wanted, False, "one-pass", False))
    back = masks._replace(dtype=dtype, output_dtype=form.dtype)
    mask_only = dropout_forward(backend, back, dropout.ORDINARY)

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, low, grad_y, grad_x, grad_a, grad_b, grad_logit = tensors
        if casts:
            a, b = a.to(dtype), b.to(dtype)
        if widens:
            grad_y = grad_y.to(dtype)
        grad_b.copy_(low.T.mm(grad_y).T)
        grad_low = b.T.mm(grad_y.T).mul_(scaling)  # [rank, rows]
        scratch = masked(key, logit, x)
        if casts:
            grad_a.copy_(grad_low.mm(scratch))
        else:
            torch.mm(grad_low, scratch, out=grad_a)
        if wanted.x or wanted.logit:
            torch.mm(grad_low.T, a, out=scratch)
        if wanted.logit:
            both(key, logit, scratch, x, None, None, None, None, grad_x, grad_logit, None)
        elif wanted.x:
            mask_only(key, logit, scratch, grad_x, None, None, None, None)

    return kernel
