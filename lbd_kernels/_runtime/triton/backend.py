"""Triton as a backend. Importing this needs Triton."""

from typing import Any

import torch
import triton.language as tl

from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.tiling import THREADS
from lbd_kernels._runtime.triton.launcher import Launcher


def index_type(largest: int) -> Any:
    return tl.int32 if largest < 2**31 else tl.int64


class TritonBackend(Backend):
    name = "triton"
    launcher = Launcher

    def __init__(self, warp: int = 64 if torch.version.hip else 32) -> None:
        self.warp = warp

    def launch(
        self,
        kernel: Any,
        grid: int | tuple[int, int, int],
        device: torch.device,
        threads: int = THREADS,
        stages: int | None = None,
        **fixed: Any,
    ) -> Launcher:
        # Fusion is named because Triton's default is changing. No mask or output depends on it.
        options = {"num_warps": threads // self.warp, "enable_fp_fusion": True}
        if stages:
            options["num_stages"] = stages
            # Without a limit on registers, NVIDIA's assembler may spill to fit one more program in.
            if self.warp == 32:
                options["maxnreg"] = 255
        grid = (grid, 1, 1) if isinstance(grid, int) else grid
        return self.launcher(kernel, grid, device, fixed, **options)
