"""The kernels, as the reference backend runs them."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._ops.add_norm.form import Form, Wanted
from lbd_kernels._runtime import keys
from lbd_kernels._runtime.backend import Backend, Kernel, fill
from lbd_kernels._runtime.keys import Key


def _rows(form: Form, tensor: Any, like_x: bool = False) -> Any:
    """View a tensor's memory, if there is a tensor, as [outer, rows / outer, width]."""
    inner, width = form.rows // form.outer, form.width
    strides = (width, form.outer * width, 1) if like_x else (inner * width, width, 1)
    return None if tensor is None else tensor.as_strided((form.outer, inner, width), strides)


def _noise(form: Form, key: Key, logit: Any) -> tuple[Tensor, Tensor]:
    u = reference.uniforms(keys.key_tensor(key, form.device), form.rows * form.width)
    if form.frozen:
        logit = torch.full((1,), logit, dtype=torch.float32, device=form.device)
    return logit, _rows(form, u, True)


def add_norm_forward(backend: Backend, form: Form, variant: None) -> Kernel:
    @torch.no_grad()
    def kernel(
        key: Key, logit: Any, x: Tensor, residual: Any, total: Any, y: Any, *rest: Any
    ) -> None:
        results = reference.add_norm_forward(
            _rows(form, x, True),
            *_noise(form, key, logit),
            residual=_rows(form, residual),
            eps=form.eps,
            centred=form.centred,
            **dict(zip(("bias", "weight", "shift"), rest, strict=True)),
        )
        fill([_rows(form, y), _rows(form, total)], results)

    return kernel


def add_norm_backward(backend: Backend, form: Form, wanted: Wanted) -> Kernel:
    @torch.no_grad()
    def kernel(key: Key, logit: Any, grad_y: Tensor, total: Tensor, *rest: Any) -> None:
        weight, x, bias, *outputs = rest
        results = reference.add_norm_backward(
            _rows(form, grad_y),
            _rows(form, total),
            _rows(form, total if x is None else x, True),
            *_noise(form, key, logit),
            bias=bias,
            weight=weight,
            eps=form.eps,
            centred=form.centred,
        )
        outputs[0], outputs[3] = _rows(form, outputs[0], True), _rows(form, outputs[3])
        fill(outputs, results)

    return kernel
