"""The variational CUDA kernels: their grids and jobs."""

import itertools
from typing import Any

from torch import Tensor

from lbd_kernels._ops.variational.form import KL_TENSORS, Constants, KlForm, SampleForm
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cuda.backend import (
    EXTENT,
    KEY,
    NAMES,
    CudaBackend,
    addresses,
    extent_fields,
    job_of,
    key_fields,
)
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import GROUP, THREADS, TILE, Sums, cdiv

_SAMPLE = job_of(EXTENT, KEY, "3Q")
_KL = job_of("Q3d", ("q" + EXTENT + "4Q") * KL_TENSORS)


def sample(backend: CudaBackend, form: SampleForm, backward: bool) -> Kernel:
    way, numel = "backward" if backward else "forward", form.numel
    name = f"sample_{way}_{NAMES[form.dtype]}_{NAMES[form.variance_dtype]}"
    launch = backend.launcher(name, form.device, cdiv(numel, GROUP), _SAMPLE)

    def kernel(key: Key, *tensors: Tensor) -> None:
        x, variance, out = addresses(*tensors)
        launch(
            *extent_fields(numel, not (x | variance | out) % 16), *key_fields(key), x, variance, out
        )

    return kernel


def variational_kl(backend: CudaBackend, form: KlForm, gradients: bool) -> Kernel:
    firsts = [*itertools.accumulate([cdiv(size, TILE) for size in form.sizes], initial=0)]
    launches, count, sums = [], len(form.sizes), Sums(firsts[-1], 1)
    for start in range(0, count, KL_TENSORS):
        members = range(start, min(start + KL_TENSORS, count))
        threads = (firsts[members.stop] - firsts[start]) * THREADS
        launches.append(
            (members, backend.launcher(f"kl_{NAMES[form.dtype]}", form.device, threads, _KL))
        )

    def kernel(
        weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
    ) -> None:
        out = kl.view(1)
        shares, lists = sums.shares(out), (weights, log_sigma2s, *rest)
        for members, launch in launches:
            first, fields = firsts[members.start], list[int]()
            for i in members:
                a, b, c, d = addresses(*[tensors and tensors[i] for tensors in lists])
                extent = extent_fields(form.sizes[i], not (a | b | c | d) % 16)
                fields += firsts[i] - first, *extent, a, b, c, d
            fields += (2**31, 0, 0, 0, 0, 0, 0) * (KL_TENSORS - len(members))
            launch(shares.data_ptr() + 4 * first, *constants, *fields)
        Sums.add_up(shares, out)

    return kernel
