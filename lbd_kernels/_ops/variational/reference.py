"""The variational kernels, as the reference backend runs them."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._ops.variational.form import Constants, KlForm, SampleForm
from lbd_kernels._runtime.backend import Backend, Kernel, fill
from lbd_kernels._runtime.keys import Key, key_tensor


def sample(backend: Backend, form: SampleForm, backward: bool) -> Kernel:
    formula = reference.sample_backward if backward else reference.sample_forward

    @torch.no_grad()
    def kernel(key: Key, x: Tensor, variance: Tensor, out: Tensor) -> None:
        eps = reference.normals(key_tensor(key, form.device), form.numel)
        out.copy_(formula(x, variance, eps.as_strided(out.shape, out.stride())))

    return kernel


def variational_kl(backend: Backend, form: KlForm, gradients: bool) -> Kernel:
    @torch.no_grad()
    def kernel(
        weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
    ) -> None:
        kl.zero_()
        for i, pair in enumerate(zip(weights, log_sigma2s, strict=True)):
            kl += reference.kl_forward(*pair, constants=constants).sum()
            if gradients:
                fill([rest[0][i], rest[1][i]], reference.kl_backward(*pair, constants=constants))

    return kernel
