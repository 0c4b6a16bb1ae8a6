"""Compile, without a GPU, each Triton kernel that the check cases launch. Run as a script."""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from lbd_kernels import _layout
from lbd_kernels._backends import proof as _check
from lbd_kernels._backends import proof_variational as _check_variational
from lbd_kernels._backends.triton import backend as launcher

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
    if compiled.name != "kl_kernel":
        assert not approximate, f"{compiled.name} would not match the other backends' scale"
    print(compiled.name)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    launcher.tiling.FEWEST_BLOCKS = 1  # Take the looping form, as large tensors do.
    for i, case in enumerate((*_check.QUICK_CASES[:3], _check.CASES[-2])):
        x = torch.empty_permuted(case.shape, case.order or tuple(range(len(case.shape))))
        layout = _layout.make_plan(case.shape, x.stride(), case.logit_shape, case.channels).layout
        launcher._index_type = lambda largest, i=i: (
            triton.language.int64 if i % 2 else triton.language.int32
        )
        x = x.to(_check.KERNEL_DTYPES[i % 3])
        logit, gap = torch.empty(layout.features), torch.empty(layout.examples)
        _check._run(launcher.TritonBackend(), x, x, logit, gap, layout)
        if i < 2:
            x, wide = x.flatten(), x.flatten().float()
            _check_variational.run(launcher.TritonBackend(), x, x, wide)
