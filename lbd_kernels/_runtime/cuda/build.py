"""Builds the CUDA kernels on first use, with nvcc and ninja, and keeps the result.

The library neither includes nor links torch, so one build serves every version of it. It carries
its own CUDA runtime, which shares the driver's contexts and streams with torch's.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

import filelock

from lbd_kernels._runtime.cache import cache_folder

_WINDOWS = sys.platform == "win32"
_LIBRARY = "kernels.dll" if _WINDOWS else "kernels.so"
# Quick division and roots are good to two units in the last place. No mask or scale uses them.
_FLAGS = ["-std=c++17", "-O2", "-prec-div=false", "-prec-sqrt=false"]
_HOST_FLAGS = [] if _WINDOWS else ["-Xcompiler=-fPIC,-fvisibility=hidden"]


class BuildError(RuntimeError):
    """The message says what is missing or failed, and what to do about it."""


def sources() -> Path:
    package = Path(__file__).parents[2]
    return package / "_csrc" if (package / "_csrc").is_dir() else package.parent / "csrc"


def find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        found = shutil.which("nvcc", path=Path(home, "bin"))
        problem = f"CUDA_HOME or CUDA_PATH is {home}, which has no bin/nvcc"
    else:
        from_pip = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/cu*/bin"), reverse=True)
        folders = [os.environ.get("PATH", ""), "/usr/local/cuda/bin", *map(str, from_pip)]
        found, problem = shutil.which("nvcc", path=os.pathsep.join(folders)), "it was not found"
    if found is None:
        raise BuildError(
            f"The CUDA kernels are built with nvcc, but {problem}. Install a CUDA toolkit, of "
            "version 12 or later, and set CUDA_HOME to it."
        )
    return Path(found)


def _find_ninja() -> str:
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if found is None:
        raise BuildError("The CUDA kernels are built with ninja. Run: pip install ninja")
    return found


def _recipe(nvcc: Path, architectures: Iterable[int], units: list[str]) -> str:
    def command(*words: str) -> str:
        return (subprocess.list2cmdline if _WINDOWS else shlex.join)(words).replace("$", "$$")

    targets = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in sorted(set(architectures))]
    common = str(nvcc), *targets, *_HOST_FLAGS
    libraries = f"-L{nvcc.parent.parent / 'lib'}"  # Where pip puts them, unknown to nvcc.
    lines = [
        f"rule compile\n  command = {command(*common, *_FLAGS)} -c $in -o $out",
        f"rule link\n  command = {command(*common, libraries)} -shared $in -o $out",
        *(f"build {unit}.obj: compile cuda/{unit}.cu" for unit in units),
        f"build {_LIBRARY}: link {' '.join(f'{unit}.obj' for unit in units)}",
    ]
    return "\n".join(lines) + "\n"


def _run(command: list[str], cure: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        output = (result.stdout + result.stderr).strip()[-2000:]
        raise BuildError(f"The CUDA kernels did not build. {cure}\n{output}")
    return result.stdout


def library(architectures: Iterable[int]) -> Path:
    """Return the library for these compute capabilities, such as 90. Processes share one build."""
    nvcc, root = find_nvcc(), sources()
    files = sorted(path for part in ("common", "cuda") for path in (root / part).glob("*.*"))
    recipe = _recipe(nvcc, architectures, [path.stem for path in files if path.suffix == ".cu"])
    cure = "Set CUDA_HOME to a toolkit that supports this GPU and this C++ compiler."
    try:
        digest = hashlib.sha256((recipe + _run([str(nvcc), "--version"], cure)).encode())
        for path in files:
            digest.update(path.name.encode() + path.read_bytes())
        built = cache_folder() / f"{digest.hexdigest()[:16]}-{_LIBRARY}"
        if built.exists():
            return built
        ninja = _find_ninja()
        built.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{built}.lock"):
            if not built.exists():
                print(f"Building lbd's CUDA kernels, once, into {built}", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                    for path in files:  # Copies, so that the recipe has no path to escape.
                        Path(folder, path.parent.name).mkdir(exist_ok=True)
                        shutil.copyfile(path, Path(folder, path.parent.name, path.name))
                    Path(folder, "build.ninja").write_text(recipe, encoding="utf-8")
                    _run([ninja, "-C", folder], cure)
                    Path(folder, _LIBRARY).replace(built)
    except OSError as error:
        raise BuildError(
            f"The CUDA kernels did not build ({error}). If the cache is at fault, set "
            "LBD_CACHE_DIR to a folder that you can write to."
        ) from error
    return built
