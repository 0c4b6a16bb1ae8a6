"""The variational C++ kernels."""

from typing import Any

from torch import Tensor

from lbd_kernels._ops.variational.form import Constants, KlForm, SampleForm
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cpu import DTYPES, CpuBackend


def sample(backend: CpuBackend, form: SampleForm, backward: bool) -> Kernel:
    name = "sample_backward" if backward else "sample_forward"
    dtypes = DTYPES[form.dtype], DTYPES[form.variance_dtype]
    sweep = backend.function(name, form.numel, *dtypes)
    return lambda key, x, v, out: sweep(key, x.data_ptr(), v.data_ptr(), out.data_ptr())


def variational_kl(backend: CpuBackend, form: KlForm, gradients: bool) -> Kernel:
    sweep, dtype = backend.function("variational_kl"), DTYPES[form.dtype]

    def kernel(
        weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
    ) -> None:
        for i, size in enumerate(form.sizes):
            inputs = weights[i].data_ptr(), log_sigma2s[i].data_ptr()
            outputs = (rest[0][i].data_ptr(), rest[1][i].data_ptr()) if gradients else (0, 0)
            sweep(size, dtype, *constants, *inputs, *outputs, kl.data_ptr(), i > 0)

    return kernel
