"""LoRA's kernels, as the reference backend runs them."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._runtime import keys
from lbd_kernels._runtime.backend import Backend, Kernel, fill
from lbd_kernels._runtime.keys import Key
from lbd_kernels.reference.lora import products


def _noise(key: Key, logit: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    u = reference.uniforms(keys.key_tensor(key, x.device), x.numel()).view_as(x)
    return torch.as_tensor(logit, dtype=torch.float32, device=x.device), u


def lora_forward(backend: Backend, form: Form, draws: bool) -> Kernel:
    @torch.no_grad()
    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        (x, a, b), bias = (t.to(form.product_dtype) for t in tensors[:3]), tensors[3]
        if draws:
            low, y = reference.lora_forward(x, a, b, *_noise(key, logit, x), scaling=scaling)
        else:
            low, y = products(x, a, b, scaling)
        fill(tensors[4:], (low, y if bias is None else y + bias))

    return kernel


def lora_backward(backend: Backend, form: Form, wanted: Wanted) -> Kernel:
    @torch.no_grad()
    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, low, grad_y = (t.to(form.product_dtype) for t in tensors[:5])
        grad_x, grad_a, _, grad_logit = reference.lora_backward(
            grad_y, x, a, b, *_noise(key, logit, x), scaling=scaling
        )
        fill(tensors[5:], (grad_x, grad_a, grad_y.T @ low, grad_logit))

    return kernel
