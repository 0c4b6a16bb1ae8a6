"""Compile, without a GPU, the Triton sweeps that `lbd check` launches. Run as a script."""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from lbd_kernels._ops.dropout import op as dropout
from lbd_kernels._ops.dropout import triton as dropout_triton
from lbd_kernels._ops.dropout.kernels import small_layout
from lbd_kernels._ops.variational import op as variational
from lbd_kernels._ops.variational import triton as variational_triton
from lbd_kernels._runtime import proof, tiling
from lbd_kernels._runtime.backend import KERNEL_DTYPES
from lbd_kernels._runtime.triton import backend

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[sys.argv[1]]


def compile_only(kernel, *args, grid, warmup, **kwargs):
    compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
    approximate = re.findall(r"div\.(?:full|approx)\.f32", compiled.asm.get("ptx", ""))
    if compiled.name not in ("kl_kernel", "pick_kernel"):
        assert not approximate, f"{compiled.name} would not match the other backends' scale"
    print(compiled.name)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    tiling.STEPS = ((16, 1), (4, 1))  # Take the looping form, as large tensors do.
    cpu = torch.device("cpu")
    for i, layout in enumerate(list(dropout.LAYOUTS.values())[:4]):
        index, dtype = (
            (triton.language.int32, triton.language.int64)[i % 2],
            KERNEL_DTYPES[i % 3],
        )
        dropout_triton.index_type = variational_triton.index_type = lambda largest, index=index: (
            index
        )
        trials = dropout._trials_on(small_layout(*layout), cpu, dtype)
        # Between two layouts of a kind, each trial runs once.
        for trial in trials[i % 2 :: 2] + variational._trials_on(2501, cpu, dtype) * (i < 2):
            proof.run(backend.TritonBackend(), trial, proof.operands(trial), lambda tensor: tensor)
