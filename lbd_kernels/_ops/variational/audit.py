"""The calls whose machine code is audited."""

import torch

from lbd_kernels._ops.variational.form import KL_CONSTANTS, KlForm, SampleForm
from lbd_kernels._ops.variational.kernels import KL, SAMPLE
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.ops import Sweep, hollow
from lbd_kernels._runtime.proof import KEY

_WIDE, _NARROW = torch.float32, torch.bfloat16
_META = torch.device("meta")


def _sampling(backward: bool, numel: int, dtype: torch.dtype, variance: torch.dtype) -> Sweep:
    x, v = hollow(numel, dtype=dtype), hollow(numel, dtype=variance)
    out = v if backward else x

    def call(backend: Backend) -> None:
        backend.bind(SAMPLE, SampleForm(numel, _META, dtype, variance), backward)(KEY, x, v, out)

    return Sweep(call, numel, x.itemsize + v.itemsize, out.itemsize)


def _kl(numel: int, dtype: torch.dtype, gradients: bool = True, layers: int = 1) -> Sweep:
    weights, wide = [hollow(numel, dtype=dtype)] * layers, [hollow(numel)] * layers
    both = (wide, wide) if gradients else (None, None)

    def call(backend: Backend) -> None:
        kernel = backend.bind(KL, KlForm((numel,) * layers, _META, dtype), gradients)
        kernel(weights, wide, KL_CONSTANTS["2016"], hollow(), *both)

    return Sweep(call, numel * layers, dtype.itemsize + 4, 8 * gradients)


def audits() -> dict[str, Sweep]:
    return {
        "sampling": _sampling(False, 2**24, _NARROW, _NARROW),
        "sampling, backward, odd size": _sampling(True, 2**24 + 1, _NARROW, _NARROW),
        "sampling, float32": _sampling(False, 2**24, _WIDE, _WIDE),
        "sampling, backward, float16": _sampling(True, 2**24, torch.float16, _WIDE),
        "KL and gradients, float32": _kl(2**24, _WIDE),
        "KL and gradients, odd size": _kl(2**24 + 1, _NARROW),
        "KL and gradients, 32 layers of 768 x 768": _kl(768**2, _WIDE, layers=32),
        "KL alone, float32": _kl(2**24, _WIDE, gradients=False),
    }
