"""LoRA on a CPU, from dropout's C++ kernels and torch's products."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.dropout import form as dropout
from lbd_kernels._ops.dropout.cpu import dropout_backward, dropout_forward
from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import CpuBackend
from lbd_kernels._runtime.keys import Key


def _rank_first(form: Form) -> bool:
    """Whether to take the narrow products with the rank as their rows, and transpose the results.

    At rank 8 that was two to six times as fast in float32. At higher ranks the copy costs more.
    """
    return form.rank <= min(32 if form.product_dtype is torch.float32 else 8, form.rows // 2)


def _product(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype is left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left.mm(right))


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
    rank_first = _rank_first(form)

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, bias, low, y = tensors
        if casts:
            a, b = a.to(dtype), b.to(dtype)
        x = masked(key, logit, x) if draws else x
        if rank_first:
            torch.mul(a.mm(x.t()).t(), scaling, out=low)
        else:
            low.addmm_(x, a.t(), beta=0, alpha=scaling)
        if bias is None:
            _product(low, b.t(), y)
        elif widens:
            y.copy_(bias.to(dtype).addmm(low, b.t()))
        else:
            torch.addmm(bias, low, b.t(), out=y)

    return kernel


def lora_backward(backend: CpuBackend, form: Form, wanted: Wanted) -> Kernel:
    masked, dtype, masks = _masker(backend, form), form.product_dtype, form.dropout()
    casts, widens = form.adapter_dtype != dtype, form.dtype != dtype
    rank_first = _rank_first(form)
    both = dropout_backward(backend, masks, dropout.Wanted(*wanted, False, "one-pass", False))
    back = masks._replace(dtype=dtype, output_dtype=form.dtype)
    mask_only = dropout_forward(backend, back, dropout.ORDINARY)

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, low, grad_y, grad_x, grad_a, grad_b, grad_logit = tensors
        if casts:
            a, b = a.to(dtype), b.to(dtype)
        if widens:
            grad_y = grad_y.to(dtype)
        if rank_first:
            grad_b.copy_(low.t().mm(grad_y).t())
            grad_low = b.t().mm(grad_y.t()).mul_(scaling).t()
        else:
            _product(grad_y.t(), low, grad_b)
            grad_low = torch.empty_like(low).addmm_(grad_y, b, beta=0, alpha=scaling)
        scratch = masked(key, logit, x)
        _product(grad_low.t(), scratch, grad_a)
        if wanted.x or wanted.logit:
            torch.mm(grad_low, a, out=scratch)
        if wanted.logit:
            both(key, logit, scratch, x, None, None, None, None, grad_x, grad_logit, None)
        elif wanted.x:
            mask_only(key, logit, scratch, grad_x, None, None, None, None)

    return kernel
