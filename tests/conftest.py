import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from lbd_kernels import _dispatch, _shortcut

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

os.environ.pop("PYTEST_XDIST_WORKER", None)  # It would turn off the benchmarks' timer.

ROOT = Path(__file__).parent.parent
INSTRUCTION_SETS = ["avx512", "avx512-emulated", "avx2", "portable"]


def import_torchvision():
    """timm and transformers import it. Built for CUDA, it cannot load its operators beside a CPU
    build of torch, and then fails for want of two of them. No test uses either.
    """
    try:
        import torchvision
    except ModuleNotFoundError:
        pass
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        import torchvision  # noqa: F401


import_torchvision()


@pytest.fixture(autouse=True)
def _fresh_start():
    _shortcut.plan.cache_clear()  # A plan names a backend, and tests swap those.
    torch.manual_seed(0)


def missing(reason):
    """Skip for want of something that can be installed. CI must have it all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def emulated_extension(tmp_path_factory):
    """The extension, with SIMDe standing in for the AVX-512 intrinsics."""
    if not Path("/usr/include/simde").is_dir():
        missing("emulating AVX-512 needs SIMDe (Debian: libsimde-dev)")
    path = tmp_path_factory.mktemp("emulated") / "_C.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"]
    sources = [ROOT / "csrc/binding.cpp", *ROOT.glob("csrc/cpu/*.cpp")]
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["c++", *flags, "-DLBD_EMULATE_AVX512", include, *sources, "-o", path], check=True
    )
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", path))


def _load(request, monkeypatch):
    name = request.param
    if name not in INSTRUCTION_SETS:
        if name == "triton" and not importlib.util.find_spec("triton"):
            missing("Triton is not installed")
        return _dispatch.load(name)
    try:
        _dispatch.load("cpu")
    except _dispatch.Unavailable as error:
        missing(str(error))
    from lbd_kernels._backends import cpu

    if name == "avx512-emulated":
        if cpu.instruction_sets()[0] != "avx2":
            pytest.skip("emulation is for processors that stop at AVX2")
        monkeypatch.setattr(cpu, "native", request.getfixturevalue("emulated_extension"))
        name = "avx512"
    if name not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    return cpu.CpuBackend(name)


def _force(request, monkeypatch):
    backend = _load(request, monkeypatch)
    monkeypatch.setattr(_dispatch, "select", lambda device, dtype: (request.param, backend))
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    return torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, "triton"])
def device(request, monkeypatch):
    """Route every call to one backend, and give the device that it runs on."""
    return _force(request, monkeypatch)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_device(request, monkeypatch):
    """As `device`, for the C++ kernels alone: they are quick enough for large cases."""
    return _force(request, monkeypatch)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=lambda d: str(d)[6:])
def dtype(request):
    return request.param
