"""Dropout's three kernels: what each takes, and the operands of its trial.

The swept tensors have the layout's shape and strides, and the others are contiguous vectors. Flips
are int64, each -1 or an entry of its own example. A frozen rate passes its logit as a float, which
is first rounded to float32. An operand that the form and the variant do not call for is None.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.dropout.form import ANTITHETIC, BOTH, FLIPPED, PICK_LEVELS, Form, Wanted
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.layout import Layout, make_layout
from lbd_kernels._runtime.proof import KEY, Output, Values


def small_layout(shape: tuple[int, ...], each: bool, channels: bool, last: bool) -> Layout:
    """Dimension 1 holds the features. With ``each`` they have their own rates."""
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return make_layout(
        shape, strides, (shape[1],) + (1,) * (len(shape) - 2) if each else (), channels
    )


def _shrink(form: Form) -> Form:
    each, channels = form.layout.features > 1, bool(form.layout.channels)
    shape = (3, 21, 7, 9) if channels else (48, 160) if each else (37, 211)
    layout = small_layout(shape, each, channels, channels and form.layout.inner == 1)
    return form._replace(layout=layout, bias_dim=None if form.bias_dim is None else 1)


def _swept(values: Values, layout: Layout, dtype: torch.dtype) -> Tensor:
    return values.nonzero(layout.numel).to(dtype).as_strided(layout.shape, layout.strides)


def _logit(values: Values, form: Form) -> Tensor | float:
    return 0.7 if form.frozen else values.nonzero(form.layout.features)


def _bias(values: Values, form: Form) -> Tensor | None:
    return None if form.bias_dim is None else values.uniform(form.bias_axis[0]) - 0.5


def _flips(layout: Layout) -> Tensor:
    rows, length = torch.arange(layout.examples, device="cpu"), layout.row_length
    return torch.where(rows % 3 == 1, -1, rows * length + rows % length)


def _absolute_error(form: Form) -> float:
    """Fused terms cancel, and GELU's error is absolute."""
    return 1e-5 * (form.activation is not None or form.bias_dim is not None or form.residual)


def _dropout_forward(values: Values, form: Form, masks: str) -> list[Any]:
    layout, error = form.layout, _absolute_error(form)
    x, like = _swept(values, layout, form.dtype), _swept(values, layout, form.output_dtype)
    y = None if masks == ANTITHETIC else Output("output", like, 0, error)
    other = Output("antithetic output", like, 0, error) if masks in (ANTITHETIC, BOTH) else None
    residual, flips = like if form.residual else None, _flips(layout) if masks == FLIPPED else None
    return [KEY, _logit(values, form), x, y, other, _bias(values, form), residual, flips]


def _dropout_backward(values: Values, form: Form, wanted: Wanted) -> list[Any]:
    layout, logit, bias = form.layout, _logit(values, form), _bias(values, form)
    x, grad_y = _swept(values, layout, form.dtype), _swept(values, layout, form.output_dtype)
    gap = values.nonzero(layout.examples) if wanted.paired else None
    flipped = (
        (_flips(layout), gap.abs())
        if gap is not None and wanted.estimator == "flip"
        else (None, None)
    )

    def total(name: str, like: Any) -> Output:
        # Rounding error in a float32 sum follows the size of its terms, not of their total.
        return Output(name, like, 1e-5, 2e-5 * (layout.numel / len(like)) ** 0.5)

    grad_x = Output("input gradient", x, 0, _absolute_error(form)) if wanted.x else None
    grad_logit = total(f"{wanted.estimator} gradient", logit) if wanted.logit else None
    grad_bias = total("bias gradient", bias) if wanted.bias else None
    return [KEY, logit, grad_y, x, bias, gap, *flipped, grad_x, grad_logit, grad_bias]


def _pick_flips(values: Values, form: Form, variant: None) -> list[Any]:
    layout = form.layout
    limits = torch.tensor([layout.row_length, PICK_LEVELS, 1000], device="cpu")
    draws = (values.uniform(layout.examples, 3) * limits).long()
    draws[1::3, 0] = -1
    outputs = (
        Output("flipped entry", draws[:, 0]),
        Output("flip's weight", draws[:, 0].float(), 1e-4),
    )
    return [_swept(values, layout, form.dtype), _bias(values, form), draws, *outputs]


# (key, logit, x, y, antithetic, bias, residual, flips). The variant names the masks.
FORWARD = Entry("dropout", "dropout_forward", _shrink, _dropout_forward)
# (key, logit, grad_y, x, bias, gap, flips, weight, grad_x, grad_logit, grad_bias), for a Wanted.
BACKWARD = Entry("dropout", "dropout_backward", _shrink, _dropout_backward)
# (x, bias, draws, entries, weights), as in Call.pick_flips.
PICK = Entry("dropout", "pick_flips", _shrink, _pick_flips)
