"""What is particular to the Triton kernels: their loops, 64-bit positions and compilation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lbd_kernels import _layout
from tests.kernels.parity import assert_masked_alike, assert_parity, nonzero, untouched_giant

launcher = pytest.importorskip("lbd_kernels._backends.triton.backend", exc_type=ImportError)
on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)


@pytest.fixture
def long_programs(monkeypatch):
    """Tile small tensors as large ones are tiled."""
    monkeypatch.setattr(launcher.tiling, "FEWEST_BLOCKS", 1)
    for name in ("_element_tiling", "_channel_tiling"):
        monkeypatch.setattr(launcher, name, getattr(launcher, name).__wrapped__)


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
    layout = _layout.make_plan(shape, x.stride(), logit_shape + (1,) * channels, channels).layout
    _, tiling = (launcher._channel_tiling if channels else launcher._element_tiling)(layout)
    assert tiling["STEPS" if channels else "ROWS"] > 1
    assert_parity(x, logit_shape, channels)


@pytest.mark.skipif(torch.cuda.is_available(), reason="steers the interpreter")
@pytest.mark.parametrize("channels", [False, True])
def test_the_last_programs_of_more_than_2_to_the_31_elements(monkeypatch, channels):
    """The interpreter is too slow for them all. The memory before them is never touched."""
    from triton.runtime import interpreter

    x, y, layout, key, expected = untouched_giant(channels)
    builder, launch = interpreter.interpreter_builder, launcher.TritonBackend._launch

    def last_four(backend, kernel, programs, *args, **kwargs):
        def place(i, *_):
            builder.grid_idx = (programs - 4 + i, 0, 0)

        monkeypatch.setattr(builder, "set_grid_idx", place)
        launch(backend, kernel, 4, *args, **kwargs)

    monkeypatch.setattr(launcher.TritonBackend, "_launch", last_four)
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *args: None)

    launcher.TritonBackend().dropout_forward(x, 0.0, key, layout, y, None)
    assert_masked_alike(y[-1], expected)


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
        *(f"{n}_kernel" for n in ("keep_prob", "entry", "sample", "kl")),
    }
