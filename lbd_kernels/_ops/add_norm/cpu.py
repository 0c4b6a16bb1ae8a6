"""The C++ kernels."""

from typing import Any

from torch import Tensor

from lbd_kernels._ops.add_norm.form import Form, Wanted
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import DTYPES, CpuBackend
from lbd_kernels._runtime.keys import Key


def _bind(backend: CpuBackend, name: str, form: Form) -> Kernel:
    swept = form.dtype, form.sum_dtype, form.output_dtype
    dtypes = [DTYPES[dtype] for dtype in (*swept, form.bias_dtype, *[form.norm_dtype] * 2)]
    sizes, options = (form.rows, form.width, form.outer), (form.centred, form.eps)
    sweep, frozen = backend.function(name, *sizes, *dtypes[:3], *options, *dtypes[3:]), form.frozen

    def kernel(key: Key, logit: Any, *tensors: Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        sweep(key, logit if frozen else logit.data_ptr(), *addresses)

    return kernel


def add_norm_forward(backend: CpuBackend, form: Form, variant: None) -> Kernel:
    return _bind(backend, "add_norm_forward", form)


def add_norm_backward(backend: CpuBackend, form: Form, wanted: Wanted) -> Kernel:
    return _bind(backend, "add_norm_backward", form)
