"""Building the CUDA kernels on first use. Most of these have a stand-in for nvcc."""

import ctypes
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lbd
from lbd_kernels._runtime import choice
from lbd_kernels._runtime.cuda import backend as cuda
from lbd_kernels._runtime.cuda import build as cuda_build
from tests.backends.test_cuda_kernels import launch_sampling
from tests.conftest import missing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")

NVCC = """#!/bin/sh
home=$(dirname "$0")/..
[ "$1" = --version ] && exec cat "$home/version"
[ -e "$home/broken" ] && echo 'Unsupported gpu architecture' && exit 1
echo "$*" >> "$home/calls"
for output; do :; done
echo built > "$output"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A toolkit, the sources and a cache, in a folder whose name needs quoting."""
    home = tmp_path / "it's a $folder"
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(NVCC)
    (home / "bin/nvcc").chmod(0o755)
    (home / "version").write_text("V12.8")
    shutil.copytree(cuda_build.sources(), home / "csrc")
    monkeypatch.setattr(cuda_build, "sources", lambda: home / "csrc")
    monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setenv("LBD_CACHE_DIR", str(home / "cache"))
    return home


def links(home):
    return (home / "calls").read_text().count("-shared")


def test_callers_at_one_time_share_one_build(home):
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(cuda_build.library, [[90, 80], [80, 90], [80, 80, 90]]))
    assert (path.read_text(), links(home)) == ("built\n", 1)
    assert "code=sm_80 -gencode=arch=compute_90,code=sm_90" in (home / "calls").read_text()


def test_another_gpu_compiler_or_source_gets_another_build(home):
    paths = {cuda_build.library([80]), cuda_build.library([90])}
    for name in ("version", "csrc/common/philox.h", "csrc/cuda/elements.cu"):
        (home / name).write_text("changed")
        paths.add(cuda_build.library([90]))
    assert len(paths) == links(home) == 5


def test_a_failed_build_says_why_and_leaves_nothing_to_load(home):
    (home / "broken").touch()
    with pytest.raises(cuda_build.BuildError, match=r"(?s)Set CUDA_HOME.*Unsupported gpu"):
        cuda_build.library([90])
    assert {path.suffix for path in (home / "cache").iterdir()} <= {".lock"}
    (home / "broken").unlink()
    assert cuda_build.library([90]).exists()


def test_a_cache_that_cannot_be_written(home):
    (home / "cache").touch()
    with pytest.raises(cuda_build.BuildError, match="set LBD_CACHE_DIR"):
        cuda_build.library([90])


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("nvcc", "built with nvcc, but CUDA_HOME or CUDA_PATH is .* no bin/nvcc. Install a CUDA"),
        ("ninja", "pip install ninja"),
        (None, r"did not load \(.*kernels.so.*Delete that file"),
    ],
)
def test_what_a_user_with_a_gpu_is_told(home, monkeypatch, absent, message):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda n, **k: None if n == absent else which(n, **k))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(choice, "load", choice.load.__wrapped__)
    with pytest.raises(RuntimeError, match=message):
        lbd.use_backend("cuda")
    assert lbd.backend() != "cuda"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would start")
def test_the_real_library_loads_and_says_why_it_cannot_start():
    """It is the audit's build, so the two share it."""
    try:
        cuda_build.find_nvcc()
    except cuda_build.BuildError as error:
        missing(str(error))
    backend = cuda.CudaBackend(ctypes.CDLL(str(cuda_build.library([80, 90]))), lambda device: 0)
    with pytest.raises(RuntimeError, match=r"did not start: .*(driver|device).*\. If the driver"):
        launch_sampling(backend, *torch.ones(2, 9))
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU"):
        lbd.use_backend("cuda")
