"""What is particular to the CUDA kernels. Without a GPU they run on the grid of cuda_on_host/."""

import contextlib
import ctypes
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lbd_kernels import SAMPLE, SampleForm, reference
from lbd_kernels._ops.dropout.cuda import _PICK, _slabs
from lbd_kernels._ops.dropout.fold import fold_of
from lbd_kernels._ops.dropout.form import ORDINARY, Wanted, make_form
from lbd_kernels._ops.dropout.kernels import BACKWARD, FORWARD
from lbd_kernels._ops.variational.cuda import _SAMPLE
from lbd_kernels._runtime import tiling
from lbd_kernels._runtime.backend import KERNEL_DTYPES
from lbd_kernels._runtime.cuda import backend as cuda
from tests.conftest import ROOT, missing
from tests.kernels.parity import assert_masked_alike, assert_parity, nonzero, untouched_giant
from tests.kernels.test_estimator_kernels import assert_estimator_parity
from tests.kernels.test_fused import assert_fused_parity
from tests.kernels.test_variational_kernels import assert_kl_parity, assert_sampling_parity

on_cuda = pytest.mark.parametrize("device", ["cuda", "cuda-emulated"], indirect=True)
emulated = pytest.mark.parametrize("device", ["cuda-emulated"], indirect=True)


def launch_sampling(backend, x, out, key=1):
    backend.bind(SAMPLE, SampleForm(x.numel(), x.device, x.dtype, x.dtype), False)(key, x, x, out)


def run_each_kernel(device):
    for dtype in KERNEL_DTYPES:
        widths = [False, *[True] * (dtype != torch.float32)]
        for width in (24, 37):
            x = nonzero((5, width), dtype, device=device)
            assert_estimator_parity(x, (width,), False, "flip", True)
            for wide, activation in itertools.product(widths, ["relu", "gelu"]):
                assert_fused_parity(x, 1, False, f"bias {activation} residual", "flip", wide)
        for size, order in itertools.product([8, 7], [None, (0, 2, 1)]):
            x = nonzero((2, size, 3 * size), dtype, order, device)
            assert_parity(x, (size,), True)
            for wide in widths:
                assert_fused_parity(x, 1, True, "bias gelu residual", wide=wide)
        x = nonzero((1031,), dtype, device=device)
        for variance in {dtype, torch.float32}:
            assert_sampling_parity(x, x.abs().to(variance))
        assert_kl_parity(x, x.float())


@emulated
def test_each_kernel_of_the_library_is_reached(device, cuda_on_host, monkeypatch):
    launched, launch = set(), cuda.CudaBackend.launcher

    def noting(backend, name, *rest):
        start = launch(backend, name, *rest)
        return lambda *fields: (launched.add(name), start(*fields))

    monkeypatch.setattr(cuda.CudaBackend, "launcher", noting)
    run_each_kernel(device)
    symbols = subprocess.check_output(["nm", cuda_on_host._name], text=True)
    assert launched == set(re.findall(r" [tT] (\w+)_kernel$", symbols, re.M))


@on_cuda
@pytest.mark.parametrize(
    ("shape", "logit_shape", "order", "channels"),
    [
        ((25, 700), (), None, False),
        ((1801, 10), (10,), None, False),
        ((5999, 3), (), None, False),
        ((701, 5, 7), (7,), (1, 0, 2), False),
        ((2, 5, 1100), (5, 1), None, True),
        ((2, 2, 4808), (), None, True),
        ((9, 40, 49), (40, 1), None, True),
        ((2, 260, 19), (260, 1), (0, 2, 1), True),
        ((2, 72, 121), (), (0, 2, 1), True),
    ],
)
def test_threads_that_take_several_steps(device, shape, logit_shape, order, channels, monkeypatch):
    """Small tensors are cut up as large ones are."""
    monkeypatch.setattr(tiling, "STEPS", ((16, 1), (4, 1)))
    x = nonzero(shape, order=order, device=device)
    form = make_form(shape, x.stride(), x.dtype, device, logit_shape, channels)
    assert (_slabs(form.layout, True)[2][4] if channels else fold_of(form).steps) > 1
    for estimator in ("arm", "flip"):
        assert_estimator_parity(x, logit_shape, channels, estimator, True)
    assert_fused_parity(x, 1, channels, "bias gelu residual")


@on_cuda
@pytest.mark.parametrize("channels", [False, True])
def test_an_aligned_shape_at_an_unaligned_address(device, dtype, channels):
    x = nonzero((2 * 8 * 32 + 1,), dtype, device=device)[1:].view(2, 8, 32)
    assert_parity(x, (), channels)
    assert_parity(x.clone(), (), channels, upstream=x)
    assert_sampling_parity(x, x.abs())
    assert_kl_parity(x, x.float())


@contextlib.contextmanager
def last_blocks(library, count):
    limit = ctypes.c_int64.in_dll(library, "most_blocks")
    before, limit.value = limit.value, count
    try:
        yield
    finally:
        limit.value = before


@pytest.mark.parametrize("channels", [False, True])
def test_the_last_blocks_of_more_than_2_to_the_31_elements(cuda_on_host, channels):
    """The host is too slow for them all. The memory before them is never touched."""
    (x, y, form, key, expected), logit = untouched_giant(channels), torch.zeros(1)
    backend = cuda.CudaBackend(cuda_on_host, lambda device: 0)
    with last_blocks(cuda_on_host, 4):
        backend.bind(FORWARD, form, ORDINARY)(key, logit, x, y, *[None] * 4)
        assert_masked_alike(y[-1], expected)
        y[-1] = 0
        backward = backend.bind(BACKWARD, form, Wanted(True, False, False, "one-pass", False))
        backward(key, logit, x, x, *[None] * 4, y, None, None)
        assert_masked_alike(y[-1], expected)
        launch_sampling(backend, x, y, key)
    eps = reference.normals(key, 256, start=x.numel() - 256)
    expected = reference.sample_forward(x[-1, -1, -256:], x[-1, -1, -256:], eps)
    torch.testing.assert_close(y[-1, -1, -256:], expected)


def test_a_launch_goes_to_the_stream_of_the_tensors_device(cuda_on_host):
    launch_sampling(cuda.CudaBackend(cuda_on_host, {0: 2**40 + 16}.get), *torch.ones(2, 9))
    assert ctypes.c_void_p.in_dll(cuda_on_host, "last_stream").value == 2**40 + 16


@pytest.mark.parametrize(
    ("threads", "job", "error"),
    [(2**40, _SAMPLE, "invalid configuration"), (1, _PICK, "invalid argument")],
    ids=["too many blocks", "the wrong job"],
)
def test_a_refused_launch_raises(cuda_on_host, threads, job, error):
    backend = cuda.CudaBackend(cuda_on_host, lambda device: 0)
    fields = job.unpack(bytes(job.size))[2:]
    with pytest.raises(RuntimeError, match=f"float32 did not start: {error}"):
        backend.launcher("sample_forward_float32_float32", torch.device("cpu"), threads, job)(
            *fields
        )


@pytest.mark.skipif(not os.environ.get("LBD_OVERRUN"), reason="a part of the next test")
@emulated
def test_zz_overrun(device, cuda_on_host):
    """It ends the process, so it comes last."""
    backend = cuda.CudaBackend(cuda_on_host, lambda device: 0)
    launch_sampling(backend, torch.ones(1001), torch.empty(1000))


@pytest.mark.slow
def test_the_parity_suite_under_address_sanitizer():
    """It must pass, and the sanitizer must then catch a write of one element too many."""
    names = ("libasan.so", "libstdc++.so")  # The first needs the second, for torch's exceptions.
    found = [subprocess.check_output(["c++", f"-print-file-name={n}"], text=True) for n in names]
    libraries = [path.strip() for path in found]
    if not all(Path(path).is_absolute() for path in libraries):
        missing("needs GCC's AddressSanitizer")
    parts = ["parity", "estimator_kernels", "variational_kernels", "fused"]
    files = [*(f"tests/kernels/test_{part}.py" for part in parts), __file__]
    command = [sys.executable, "-m", "pytest", "-xv", "--capture=sys", "--backend=cuda-emulated"]
    env = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "LBD_OVERRUN": "1"}
    result = subprocess.run(
        [*command, "-p", "no:cacheprovider", *files],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert "test_zz_overrun" in result.stdout.splitlines()[-1], result.stdout + result.stderr
    assert result.stdout.count("PASSED") > 200
    assert re.search(r"heap-buffer-overflow.*\nWRITE of size 4", result.stderr)
