import ctypes
import importlib.util
import os
from pathlib import Path

import pytest
import torch

from bench.vision import allow_torchvision
from lbd_kernels._ops.add_norm import plan as norm_plan
from lbd_kernels._ops.dropout import plan
from lbd_kernels._ops.lora import prepare as lora
from lbd_kernels._ops.variational import sampling
from lbd_kernels._runtime import choice
from lbd_kernels._runtime.cuda.backend import CudaBackend
from tests import emulators

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

os.environ.pop("PYTEST_XDIST_WORKER", None)  # It would turn off the benchmarks' timer.

ROOT = Path(__file__).parent.parent
INSTRUCTION_SETS = ["avx512", "avx512-emulated", "avx2", "portable"]
BACKENDS = ["reference", *INSTRUCTION_SETS, "triton", "cuda", "cuda-emulated"]


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=BACKENDS, help="only the tests of this")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def backend(item):
        given = getattr(item, "callspec", None)
        return given and (given.params.get("device") or given.params.get("quick_device"))

    for item in items:  # Triton's interpreter takes most of a second for each of these.
        basic = item.path.name == "test_parity.py" and "16" not in item.name
        if backend(item) == "triton" and not (basic or item.get_closest_marker("quick")):
            item.add_marker(pytest.mark.slow)
    if chosen := config.getoption("backend", None):
        items[:] = [item for item in items if backend(item) in chosen]


allow_torchvision()


def forget_plans():
    """A plan holds a backend's kernels, and tests swap backends."""
    for cache in (plan.plan_for, plan.plan_of, sampling._cached_plan, choice.bind):
        cache.cache_clear()
    lora.plan_for.cache_clear()
    norm_plan.plan_for.cache_clear()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    yield
    forget_plans()


def missing(reason):
    """Skip for want of something that can be installed. CI must have it all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def emulated_extension():
    if not Path("/usr/include/simde").is_dir():
        missing("emulating AVX-512 needs SIMDe (Debian: libsimde-dev)")
    spec = importlib.util.spec_from_file_location("_lbd_cpu", emulators.avx512())
    return importlib.util.module_from_spec(spec)


@pytest.fixture(scope="session")
def cuda_on_host():
    return ctypes.CDLL(str(emulators.cuda()))


def _hasten_the_interpreter(monkeypatch):
    """It patches Triton's language anew for each call inside a kernel. Once a launch will do."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _load(request, monkeypatch):
    name = request.param
    if name == "cuda-emulated":
        return CudaBackend(request.getfixturevalue("cuda_on_host"), lambda device: 0)
    if name == "cuda" and (torch.version.hip or not torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    if name not in INSTRUCTION_SETS:
        if name == "triton" and not importlib.util.find_spec("triton"):
            missing("Triton is not installed")
        if name == "triton" and choice.interpreting():
            _hasten_the_interpreter(monkeypatch)
        return choice.load(name)
    try:
        choice.load("cpu")
    except choice.Unavailable as error:
        missing(str(error))
    from lbd_kernels._runtime import cpu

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
    monkeypatch.setattr(choice, "select", lambda *call: backend)
    monkeypatch.setattr(
        choice, "chosen", backend.name if backend.name in choice.GPU_NAMES else None
    )
    forget_plans()
    on_gpu = request.param in ("triton", "cuda") and torch.cuda.is_available()
    return torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Route every call to one backend, and give the device that it runs on."""
    return _force(request, monkeypatch)


@pytest.fixture(params=[*INSTRUCTION_SETS, "cuda", "cuda-emulated"])
def quick_device(request, monkeypatch):
    """As `device`, for many large cases. Triton would interpret or compile each for too long."""
    return _force(request, monkeypatch)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_device(request, monkeypatch):
    """As `device`, for the C++ kernels alone."""
    return _force(request, monkeypatch)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=lambda d: str(d)[6:])
def dtype(request):
    return request.param
