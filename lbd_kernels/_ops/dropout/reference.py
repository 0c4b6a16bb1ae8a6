"""Dropout's kernels, as the reference backend runs them."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.dropout import composed
from lbd_kernels._ops.dropout.form import Form, SecondPass, Wanted
from lbd_kernels._runtime.backend import Backend, Kernel, fill
from lbd_kernels._runtime.keys import Key


def dropout_forward(backend: Backend, form: Form, masks: str) -> Kernel:
    @torch.no_grad()
    def kernel(key: Key, keep_logit: Any, x: Tensor, y: Any, other: Any, *rest: Any) -> None:
        (bias, residual, flips), (u, k) = rest, composed.keyed_noise(form, key, keep_logit)
        for output, antithetic in ((y, False), (other, True)):
            if output is not None:
                m = composed.kept(form, u, k, antithetic, flips) / k
                output.copy_(composed.apply(form, m, x, bias, residual))

    return kernel


def dropout_backward(backend: Backend, form: Form, wanted: Wanted) -> Kernel:
    @torch.no_grad()
    def kernel(key: Key, keep_logit: Any, grad_y: Tensor, x: Any, bias: Any, *rest: Any) -> None:
        second = SecondPass(*rest[:3]) if wanted.paired else None
        operands = key, keep_logit, grad_y, x, bias, second, wanted.estimator
        fill(rest[3:], composed.keyed_gradients(form, *operands))

    return kernel


def pick_flips(backend: Backend, form: Form, variant: None) -> Kernel:
    def kernel(x: Tensor, bias: Tensor | None, draws: Tensor, *outputs: Tensor) -> None:
        fill(outputs, composed.pick_flips(form, x, bias, draws))

    return kernel
