"""The variational Triton kernels: their tiles and arguments."""

import itertools
from typing import Any

from torch import Tensor

from lbd_kernels._ops.variational.form import KL_TENSORS, Constants, KlForm, SampleForm
from lbd_kernels._ops.variational.triton import sweeps
from lbd_kernels._runtime import tiling
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.tiling import THREADS, TILE, Sums, cdiv
from lbd_kernels._runtime.triton.backend import TritonBackend, index_type
from lbd_kernels._runtime.workspace import workspace


def sample(backend: TritonBackend, form: SampleForm, backward: bool) -> Kernel:
    numel, zero = form.numel, workspace(form.device).zero_key
    launch = backend.launch(
        sweeps.sample_kernel,
        cdiv(numel, TILE),
        form.device,
        numel=numel,
        BACKWARD=backward,
        GROUPS=THREADS,
        RAGGED=numel % 16 != 0,
        INDEX=index_type(numel + TILE),
    )
    return lambda key, *swept: launch(swept, *((key, zero) if type(key) is int else (0, key)))


def variational_kl(backend: TritonBackend, form: KlForm, gradients: bool) -> Kernel:
    launches, blocks = [], 0
    for i in range(0, len(form.sizes), KL_TENSORS):
        sizes = form.sizes[i : i + KL_TENSORS]
        # Enough work to outweigh each program's search for its tensor.
        steps = min(tiling.power_of_two(len(sizes)), 8)
        *firsts, programs = itertools.accumulate([cdiv(n, steps * TILE) for n in sizes], initial=0)
        launch = backend.launch(
            sweeps.kl_kernel,
            programs,
            form.device,
            offset=blocks,
            sizes=sizes,
            firsts=tuple(firsts),
            BLOCK=TILE,
            STEPS=steps,
            INDEX=index_type(max(sizes) + steps * TILE),
        )
        launches.append((slice(i, i + len(sizes)), launch))
        blocks += programs
    sums, new = Sums(blocks, 1), [True]

    def kernel(
        weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
    ) -> None:
        out = kl.view(1)
        shares = sums.shares(out)
        for part, launch in launches:
            tensors = [t and tuple(t[part]) for t in (weights, log_sigma2s, *rest)]
            (launch.first_call if new else launch.by_triton)(*tensors, shares, *constants)
        new.clear()
        Sums.add_up(shares, out)

    return kernel
