"""The two GPU backends, changed to compile and note each launch instead of making it."""

import functools
import math
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.audit.listings import Kernel, from_amdgcn, from_cuobjdump
from bench.report import BenchError
from lbd_kernels._runtime.cuda import build as cuda_build
from lbd_kernels._runtime.cuda.backend import CudaBackend
from lbd_kernels._runtime.tiling import GROUP, cdiv
from lbd_kernels._runtime.triton.backend import TritonBackend
from lbd_kernels._runtime.triton.launcher import Launcher

TRITON_TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CUDA_TARGETS = {"sm_80": 80, "sm_90": 90}


class Launch(NamedTuple):
    name: str
    kernel: Kernel
    threads: int
    steps: int = 1  # Of GROUP elements, for each thread.
    unrolled: bool = False  # The compiler is free to unroll its loop.
    shared: int = 0  # Bytes of shared memory.
    tile: int = 0  # Elements for each thread, in a loop of matrix products.


def _disassemble(binary: Path, tools: Path | None = None) -> dict[tuple[str, str], Kernel]:
    """Use the cuobjdump among ``tools`` if there is one, and otherwise Triton's."""
    program = (
        tools and shutil.which("cuobjdump", path=tools)
    ) or triton.knobs.nvidia.cuobjdump.path
    env = os.environ | {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [program, "-res-usage", "-sass", str(binary)]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    if result.returncode:
        raise BenchError(
            f"{program} failed ({result.stderr.strip()}). "
            "Install the cuobjdump and nvdisasm of nvcc's own toolkit."
        )
    return from_cuobjdump(result.stdout)


@functools.cache
def _read_cubin(cubin: bytes) -> Kernel:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        (kernel,) = _disassemble(Path(folder, "kernel.cubin")).values()
    return kernel


class TritonRecorder(TritonBackend):
    """It takes Triton's driver over, so the process can launch nothing afterwards."""

    def __init__(self, target: str) -> None:
        super().__init__(TRITON_TARGETS[target].warp_size)
        self.launches: list[Launch] = []
        driver = SimpleNamespace(
            get_current_device=lambda: target,  # Kernels are cached by device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: TRITON_TARGETS[target],
        )
        triton.runtime.driver.set_active(driver)
        self.launcher = functools.partial(_Compiler, self)  # type: ignore[assignment]


class _Compiler(Launcher):
    def __init__(self, recorder: TritonRecorder, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.recorder = recorder

    def by_triton(self, *arguments: Any) -> None:
        compiled = self.kernel.run(*arguments, grid=(1,), warmup=True, **self.fixed, **self.options)
        asm, steps = compiled.asm, self.fixed.get("ROWS", self.fixed.get("STEPS", 1))
        threads = compiled.metadata.num_warps * self.recorder.warp
        tile = self.fixed.get("ROWS", 0) * self.fixed.get("COLUMNS", [0])[0] // threads
        tile = tile or self.fixed.get("HEIGHT", 0) * self.fixed.get("WIDTH", 0) // threads
        code = from_amdgcn(asm["amdgcn"]) if "amdgcn" in asm else _read_cubin(asm["cubin"])
        about = math.prod(self.grid) * threads, steps, True, compiled.metadata.shared, tile
        self.recorder.launches.append(Launch(compiled.name, code, *about))

    first_call = by_triton


@functools.cache
def cuda_kernels() -> dict[tuple[str, str], Kernel]:
    """Build the library as a user's first call would, and read all of its kernels."""
    return _disassemble(cuda_build.library(CUDA_TARGETS.values()), cuda_build.find_nvcc().parent)


class CudaRecorder(CudaBackend):
    def __init__(self, target: str) -> None:
        self.target, self.stream = target, lambda device: 0
        self.launches: list[Launch] = []

    def launcher(
        self, name: str, device: torch.device, threads: int, job: struct.Struct, *fixed: int
    ) -> Callable[..., None]:
        launch = Launch(name, cuda_kernels()[self.target, f"{name}_kernel"], threads)
        if name.startswith(("element_forward", "element_backward")):
            launch = launch._replace(steps=fixed[1])
        elif name.startswith("channel"):
            launch = launch._replace(steps=cdiv(fixed[4] * int(name.split("_")[2]), GROUP))
        return lambda *fields: self.launches.append(launch)
