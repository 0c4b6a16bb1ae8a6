"""LoRA's two kernels: what each takes, and the operands of its trial.

They do the adapter's share, as ``reference.lora`` has it. The base layer's product is then added to
what they wrote. Every tensor is a contiguous matrix, but for the bias and the one logit. The mask
is that of a dropout on ``x``.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.proof import KEY, Output, Values
from lbd_kernels._runtime.tiling import GROUP

_SCALING = 0.75


def _shrink(form: Form) -> Form:
    inputs, outputs = (139 if size % GROUP else 136 for size in (form.inputs, form.outputs))
    rows = 70 if form.rows <= form.summed_rows else form.summed_rows + 6
    return form._replace(rows=rows, inputs=inputs, outputs=outputs)


def _shared(values: Values, form: Form, dtype: torch.dtype) -> list[Any]:
    """The key, the logit, the scaling, ``x``, ``a`` and ``b``."""
    shapes = (form.rank, form.inputs), (form.outputs, form.rank)
    a, b = ((values.nonzero(*shape) / 8).to(form.adapter_dtype) for shape in shapes)
    logit = 0.7 if form.frozen else values.nonzero(1)
    return [KEY, logit, _SCALING, values.nonzero(form.rows, form.inputs).to(dtype), a, b]


def _output(name: str, like: Tensor, form: Form) -> Output:
    """Its error is that of a few roundings, or of a float32 sum."""
    eps = max(torch.finfo(dtype).eps for dtype in (like.dtype, form.product_dtype))
    return Output(name, like, overall=max(3 * eps, 1e-5))


def _forward(values: Values, form: Form, draws: bool) -> list[Any]:
    shared = _shared(values, form, form.dtype if draws else form.product_dtype)
    y = values.nonzero(form.rows, form.outputs).to(form.dtype)
    low = values.nonzero(form.rows, form.rank).to(form.product_dtype)
    outputs = _output("first product", low, form), _output("output", y, form)
    return [*shared, y[0].clone() if form.bias else None, *outputs]


def _backward(values: Values, form: Form, wanted: Wanted) -> list[Any]:
    _, logit, _, x, a, b = shared = _shared(values, form, form.dtype)
    grad_y = values.nonzero(form.rows, form.outputs).to(form.dtype)
    low = values.nonzero(form.rows, form.rank).to(form.product_dtype)
    # Rounding error in a sum follows the size of its terms, not of their total.
    terms = (x.numel() * form.outputs * form.rank) ** 0.5 / 32
    error = terms * max(3 * torch.finfo(form.product_dtype).eps, 1e-5)
    return [
        *shared,
        low,
        grad_y,
        _output("input gradient", x, form) if wanted.x else None,
        _output("gradient of a", a, form),
        _output("gradient of b", b, form),
        Output("one-pass gradient", logit, 0, error) if wanted.logit else None,
    ]


# (key, logit, scaling, x, a, b, bias, low, y). The variant says whether to draw a mask. If not, x
# has been masked already, and is in the products' dtype.
FORWARD = Entry("lora", "lora_forward", _shrink, _forward)
# (key, logit, scaling, x, a, b, low, grad_y, grad_x, grad_a, grad_b, grad_logit), for a Wanted.
BACKWARD = Entry("lora", "lora_backward", _shrink, _backward)
