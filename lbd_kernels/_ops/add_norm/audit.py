"""The calls whose machine code is audited."""

import torch

from lbd_kernels._ops.add_norm.form import WIDEST_ON_GPU, Form, all_of
from lbd_kernels._ops.add_norm.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.ops import Sweep, hollow
from lbd_kernels._runtime.proof import KEY

_WIDE, _NARROW = torch.float32, torch.bfloat16


def _both_ways(name: str, form: Form) -> dict[str, Sweep]:
    x, total, y = (
        hollow(form.rows, form.width, dtype=dtype)
        for dtype in (form.dtype, form.sum_dtype, form.output_dtype)
    )
    bias = hollow(form.width, dtype=form.bias_dtype) if form.bias else None
    weight = hollow(form.width, dtype=form.norm_dtype)
    logit, shift = 2.0 if form.frozen else hollow(1), weight if form.shift else None

    def forward(backend: Backend) -> None:
        backend.bind(FORWARD, form, None)(KEY, logit, x, total, total, y, bias, weight, shift)

    def backward(backend: Backend) -> None:
        inputs, grad_logit = ((None, None), None) if form.frozen else ((x, bias), logit)
        gradients = x, grad_logit, bias, total, weight, shift
        backend.bind(BACKWARD, form, all_of(form))(
            KEY, logit, y, total, weight, *inputs, *gradients
        )

    inputs, outputs = x.itemsize + total.itemsize, total.itemsize + y.itemsize
    again = 0 if form.frozen else x.itemsize
    return {
        f"{name}, forward": Sweep(forward, x.numel(), inputs, outputs),
        f"{name}, backward": Sweep(backward, x.numel(), outputs + again, inputs),
    }


def audits() -> dict[str, Sweep]:
    """LayerNorm with a residual, in bfloat16 with one learned rate, unless they say otherwise."""
    bert = Form(32 * 128, 768, torch.device("meta"), _NARROW, _NARROW, _NARROW, _NARROW, _NARROW)
    autocast = bert._replace(sum_dtype=_WIDE, output_dtype=_WIDE, norm_dtype=_WIDE, frozen=True)
    widest = bert._replace(rows=2**19 + 16, width=WIDEST_ON_GPU, bias=True, outer=16)
    return {
        **_both_ways("32 x 128 x 768", bert),
        **_both_ways("32 x 128 x 768, frozen, autocast", autocast),
        **_both_ways("widest, transposed, bias, over 2^31 elements", widest),
        **_both_ways("RMSNorm of 1,024", bert._replace(width=1024, centred=False, shift=False)),
    }
