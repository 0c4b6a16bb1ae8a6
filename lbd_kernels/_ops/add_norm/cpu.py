"""The C++ kernels."""

from typing import Any

from torch import Tensor

from lbd_kernels._ops.add_norm.form import Form, Wanted
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import DTYPES, CpuBackend
from lbd_kernels._runtime.keys import Key


def _bind(backend: CpuBackend, name: str, form: Form) -> Kernel:
    sweep, frozen = (
        backend.function(
            name,
            *(form.rows, form.width, form.outer),
            *(DTYPES[dtype] for dtype in (form.dtype, form.sum_dtype, form.output_dtype)),
            *(form.centred, form.eps),
            *(DTYPES[dtype] for dtype in (form.bias_dtype, form.norm_dtype, form.norm_dtype)),
        ),
        form.frozen,
    )

    def kernel(key: Key, logit: Any, *tensors: Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        sweep(key, logit if frozen else logit.data_ptr(), *addresses)

    return kernel


def add_norm_forward(backend: CpuBackend, form: Form, variant: None) -> Kernel:
    return _bind(backend, "add_norm_forward", form)


def add_norm_backward(backend: CpuBackend, form: Form, wanted: Wanted) -> Kernel:
    sweep = _bind(backend, "add_norm_backward", form)

    def kernel(key: Key, logit: Any, grad_y: Tensor, total: Tensor, *rest: Any) -> None:
        weight, x, bias, grad_x, grad_logit, grad_bias, grad_residual, grad_weight, grad_shift = (
            rest
        )
        as_forward = x, grad_residual, total, grad_y, bias, weight, None
        sweep(key, logit, *as_forward, grad_x, grad_logit, grad_bias, grad_weight, grad_shift)

    return kernel
