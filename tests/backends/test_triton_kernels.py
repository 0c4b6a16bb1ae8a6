"""What is particular to the Triton kernels: their loops, 64-bit positions and compilation."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lbd_kernels._ops.dropout.form import ORDINARY, make_form
from lbd_kernels._ops.dropout.kernels import FORWARD
from lbd_kernels._runtime import tiling
from tests.kernels.parity import assert_masked_alike, assert_parity, nonzero, untouched_giant

backend = pytest.importorskip("lbd_kernels._runtime.triton.backend", exc_type=ImportError)
dropout = pytest.importorskip("lbd_kernels._ops.dropout.triton", exc_type=ImportError)
launcher = pytest.importorskip("lbd_kernels._runtime.triton.launcher", exc_type=ImportError)
on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)


@pytest.fixture
def long_programs(monkeypatch):
    """Tile small tensors as large ones are tiled."""
    monkeypatch.setattr(tiling, "STEPS", ((16, 1), (4, 1)))


@on_triton
@pytest.mark.usefixtures("long_programs")
@pytest.mark.parametrize(
    ("shape", "logit_shape", "order", "channels"),
    [
        ((25, 700), (), None, False),
        ((1801, 10), (10,), None, False),
        ((2, 5, 1100), (5,), None, True),
        ((2, 260, 19), (260,), (0, 2, 1), True),
    ],
)
def test_programs_that_walk_several_tiles(device, shape, logit_shape, order, channels):
    x = nonzero(shape, order=order, device=device)
    form = make_form(shape, x.stride(), x.dtype, device, logit_shape + (1,) * channels, channels)
    _, tiles = (dropout._channel_tiling if channels else dropout._element_tiling)(form)
    assert tiles["STEPS" if channels else "ROWS"] > 1
    assert_parity(x, logit_shape, channels)


@pytest.mark.skipif(torch.cuda.is_available(), reason="steers the interpreter")
@pytest.mark.parametrize("channels", [False, True])
def test_the_last_programs_of_more_than_2_to_the_31_elements(monkeypatch, channels):
    """The interpreter is too slow for them all. The memory before them is never touched."""
    from triton.runtime import interpreter

    (x, y, form, key, expected), builder = (
        untouched_giant(channels),
        interpreter.interpreter_builder,
    )

    class LastFour(launcher.Launcher):
        def __init__(self, kernel, grid, *args, **kwargs):
            def place(i, *_):
                builder.grid_idx = (grid[0] - 4 + i, 0, 0)

            monkeypatch.setattr(builder, "set_grid_idx", place)
            super().__init__(kernel, (4, 1, 1), *args, **kwargs)

    monkeypatch.setattr(backend.TritonBackend, "launcher", LastFour)
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *args: None)

    forward = backend.TritonBackend().bind(FORWARD, form, ORDINARY)
    forward(key, torch.zeros(1), x, y, *[None] * 4)
    assert_masked_alike(y[-1], expected)


def test_a_long_wait_for_the_compiler_is_announced_once(monkeypatch, capsys):
    monkeypatch.setattr(launcher, "_PATIENCE", 60)
    notice = launcher._Notice()
    with notice.if_slow():
        pass
    assert not capsys.readouterr().err
    notice.waited = 60  # Many short waits count as one long one.
    for _ in range(2):
        with notice.if_slow():
            deadline = time.monotonic() + 30
            while not notice.given and time.monotonic() < deadline:
                time.sleep(0.01)
    assert capsys.readouterr().err.count("lbd is compiling") == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_kernels_compile_for_a_gpu(target, tmp_path):
    """The interpreter accepts code that the compiler does not."""
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_for_gpus.py")
    result = subprocess.run(
        [sys.executable, script, target], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    sweeps = [f"{a}_{b}_kernel" for a in ("element", "channel") for b in ("forward", "backward")]
    assert set(result.stdout.split()) == {
        *sweeps,
        *(f"{n}_kernel" for n in ("pick", "sample", "kl")),
    }
