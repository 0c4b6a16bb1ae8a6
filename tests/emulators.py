"""Builds of the kernels for hardware that the machine lacks. Workers and runs share them."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

from lbd_kernels._runtime import stamp

ROOT = Path(__file__).parent.parent
SHIM = ROOT / "tests/backends/cuda_on_host"


def _build(name, arguments):
    """Return the library. It is built anew when a source, an argument or the compiler changes."""
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", *arguments]
    env = os.environ | {"LD_PRELOAD": ""}
    sources = sorted(path for path in [*ROOT.glob("csrc/**/*"), *SHIM.iterdir()] if path.is_file())
    compiler = subprocess.check_output(["c++", "--version"], env=env)
    digest = hashlib.sha256(repr([command, compiler, *map(Path.read_bytes, sources)]).encode())
    path = ROOT / "build/emulators" / digest.hexdigest()[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            subprocess.run([*command, "-o", path.with_suffix(".part")], check=True, env=env)
            path.with_suffix(".part").rename(path)
    return path


def avx512():
    """The extension, with SIMDe standing in for the AVX-512 intrinsics."""
    flags = ["-Wno-psabi", "-DLBD_EMULATE_AVX512", f"-DLBD_SOURCES={stamp.of_sources()}"]
    sources = [ROOT / "csrc/binding.cpp", *sorted(ROOT.glob("csrc/cpu/*.cpp"))]
    return _build("_lbd_cpu.so", [*flags, f"-I{sysconfig.get_path('include')}", *sources])


def cuda():
    """The library of csrc/cuda, for the host. If AddressSanitizer is preloaded, it is for that."""
    flags = ["-fno-strict-aliasing", "-DLBD_EMULATE_CUDA", f"-I{SHIM}"]
    flags += ["-fsanitize=alignment", "-fno-sanitize-recover"]  # As a GPU would, stop.
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        flags += ["-O0", "-fsanitize=address,undefined"]
    sources = [*sorted(ROOT.glob("csrc/cuda/*.cu")), SHIM / "grid.cpp"]
    return _build("kernels.so", [*flags, "-xc++", *sources])
