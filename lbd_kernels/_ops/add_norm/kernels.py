"""The two kernels: what each takes, and the operands of its trial.

Tensors are dense, and a kernel ignores their shapes. A frozen rate passes its logit as a float. An
operand that the form and the variant do not call for is None.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.add_norm.form import Form, Wanted
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.proof import KEY, Output, Values


def _shrink(form: Form) -> Form:
    return form._replace(rows=5) if form.outer == 1 else form._replace(rows=6, outer=2)


def _rows(values: Values, form: Form, dtype: torch.dtype) -> Tensor:
    return values.nonzero(form.rows, form.width).to(dtype)


def _vectors(values: Values, form: Form) -> list[Any]:
    """Return the logit, the bias, the weight and the shift."""
    bias = (values.uniform(form.width) - 0.5).to(form.bias_dtype) if form.bias else None
    own = (values.nonzero(form.width).to(form.norm_dtype) for _ in range(2))
    weight, shift = (
        t if on else None for t, on in zip(own, (form.weight, form.shift), strict=True)
    )
    return [0.7 if form.frozen else values.nonzero(1), bias, weight, shift]


def _forward(values: Values, form: Form, variant: None) -> list[Any]:
    logit, *vectors = _vectors(values, form)
    x, residual = _rows(values, form, form.dtype), _rows(values, form, form.sum_dtype)
    total = Output("sum", residual, 0, 1e-5 * form.residual)
    # The reference's sum is not rounded before the norm.
    error = 1e-5 + 4 * torch.finfo(form.sum_dtype).eps
    y = Output("output", x.to(form.output_dtype), error, error)
    return [KEY, logit, x, residual if form.residual else None, total, y, *vectors]


def _backward(values: Values, form: Form, wanted: Wanted) -> list[Any]:
    logit, bias, weight, _ = _vectors(values, form)
    x, total, grad_y = (
        _rows(values, form, dtype) for dtype in (form.dtype, form.sum_dtype, form.output_dtype)
    )
    error = 2e-5 * form.rows**0.5  # Rounding in a sum follows its terms, and not their total.
    gradients = (
        Output("input gradient", x, 0, 2e-5),
        Output("one-pass gradient", values.uniform(1), 1e-5, error * form.width**0.5),
        Output("bias gradient", x[0].to(form.bias_dtype), 1e-5, error),
        Output("residual gradient", total, 0, 2e-5),
        Output("weight gradient", x[0].to(form.norm_dtype), 1e-5, error),
        Output("shift gradient", x[0].to(form.norm_dtype), 1e-5, error),
    )
    outputs = [output if on else None for output, on in zip(gradients, wanted, strict=True)]
    inputs = (x, bias) if wanted.logit else (None, None)
    return [KEY, logit, grad_y, total, weight, *inputs, *outputs]


# (key, logit, x, residual, sum, y, bias, weight, shift)
FORWARD = Entry("add_norm", "add_norm_forward", _shrink, _forward)
# (key, logit, grad_y, sum, weight, x, bias, *gradients), for a Wanted, whose order the gradients
# have. x and the bias come only for the logit's.
BACKWARD = Entry("add_norm", "add_norm_backward", _shrink, _backward)
