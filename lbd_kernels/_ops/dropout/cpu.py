"""Dropout's C++ kernels."""

from typing import Any

from torch import Tensor

from lbd_kernels._ops.dropout.form import ACTIVATIONS, ESTIMATORS, Form, Wanted
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import DTYPES, CpuBackend
from lbd_kernels._runtime.keys import Key


def _bind(backend: CpuBackend, name: str, form: Form, *options: int) -> Any:
    dtypes = DTYPES[form.dtype], DTYPES[form.output_dtype]
    fusion = ACTIVATIONS[form.activation], *form.bias_axis
    return backend.function(name, *form.layout[:6], *dtypes, *fusion, *options)


def dropout_forward(backend: CpuBackend, form: Form, masks: str) -> Kernel:
    sweep, frozen = _bind(backend, "dropout_forward", form), form.frozen

    def kernel(
        key: Key,
        logit: Any,
        x: Tensor,
        y: Any,
        other: Any,
        bias: Any,
        residual: Any,
        flips: Any,
    ) -> None:
        sweep(
            key,
            logit if frozen else logit.data_ptr(),
            x.data_ptr(),
            0 if y is None else y.data_ptr(),
            0 if other is None else other.data_ptr(),
            0 if flips is None else flips.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
        )

    return kernel


def dropout_backward(backend: CpuBackend, form: Form, wanted: Wanted) -> Kernel:
    sweep = _bind(backend, "dropout_backward", form, ESTIMATORS[wanted.estimator])
    frozen = form.frozen

    def kernel(
        key: Key,
        logit: Any,
        grad_y: Tensor,
        x: Tensor,
        bias: Tensor | None,
        gap: Tensor | None,
        flips: Tensor | None,
        weight: Tensor | None,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        sweep(
            key,
            logit if frozen else logit.data_ptr(),
            grad_y.data_ptr(),
            x.data_ptr(),
            0 if grad_x is None else grad_x.data_ptr(),
            0 if gap is None else gap.data_ptr(),
            0 if flips is None else flips.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if grad_logit is None else grad_logit.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
        )

    return kernel


def pick_flips(backend: CpuBackend, form: Form, variant: None) -> Kernel:
    pick = _bind(backend, "pick_flips", form)
    return lambda *tensors: pick(*[0 if t is None else t.data_ptr() for t in tensors])
