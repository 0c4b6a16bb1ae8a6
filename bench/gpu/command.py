"""``python -m bench gpu``: checks run side by side, and timings alone."""

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import os
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

from bench import report
from bench.gpu import ops, stages, tables, timings
from bench.gpu.stages import Outcome, Stage
from bench.speed import timing
from lbd_kernels._runtime.cuda import build as cuda_build

# Seconds from the start by which each phase is stopped. What matters most goes first.
_MODELS = "real models"
DEADLINES = {ops.FIRST: 60, timings.ATTENTION: 115, timings.MODEL_STEPS: 175}
DEADLINES |= {timings.COMPILED_STEPS: 260, "parity": 340, ops.CHECKS: 420, ops.RACES: 440}
DEADLINES |= {_MODELS: 490, "kernel timings": 530, "step timings": 560, "sanitizer": 580}
_CORES = os.cpu_count() or 1
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_PARITY = [
    f"tests/kernels/test_{n}.py" for n in ("parity", "estimator_kernels", "variational_kernels")
]
_CHECKS = {  # The names of tests in tests/backends/test_gpu.py hold these words.
    "exact enumeration": "enumeration",
    "more than 2^31 elements": "2_to_the_31",
    "CUDA graphs": "graph and not compiled",
    "torch.compile": "compiled",
    "a side stream and a second GPU": "side_stream or second_gpu",
    "attention": "attentions",
    "dropped paths": "dropped_examples",
    "the choice by time": "raced",
    "host syncs": "waits",
}


def _sanitizer() -> str | None:
    try:
        toolkit = str(cuda_build.find_nvcc().parent)
    except cuda_build.BuildError:
        toolkit = ""
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def checks(on_gpu: bool) -> list[Stage]:
    """Without a GPU they run on the interpreter, the emulated grid and the C++ kernels."""
    quiet = (("OMP_NUM_THREADS", "1"), *[("CUDA_VISIBLE_DEVICES", "")] * (not on_gpu))
    workers = min(_CORES // 2, 8) if importlib.util.find_spec("xdist") else 0
    parity = *_PYTEST, *_PARITY, "tests/kernels/test_fused.py", "--backend"
    triton = (
        *parity,
        "triton",
        "tests/backends/test_triton_kernels.py",
        "tests/kernels/test_attention_on_triton.py",
        *[f"-n{workers}"] * (workers > 1),
    )
    found = [
        Stage("parity, Triton", triton, True, quiet, phase="parity"),
        Stage(
            "parity, CUDA",
            (*parity, "cuda" if on_gpu else "cuda-emulated"),
            True,
            quiet,
            phase="parity",
        ),
    ]
    own, wanted = (
        (*_PYTEST, "tests/backends/test_gpu.py", "-k"),
        "not rehearsal" if on_gpu else "rehearsal",
    )
    found += [
        Stage(name, (*own, f"({words}) and {wanted}"), True, quiet)
        for name, words in _CHECKS.items()
    ]
    tool = _sanitizer()
    skip = "there is no GPU" if not on_gpu else None if tool else "it is not installed"
    # torch's allocator would hide an overrun inside one of its own blocks.
    env = (*quiet, ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"))
    for kind in ("memcheck", "racecheck"):
        command = (
            str(tool),
            f"--tool={kind}",
            "--error-exitcode=9",
            *own,
            f"every_kernel and {wanted}",
        )
        found.append(Stage(f"compute-sanitizer, {kind}", command, True, env, skip, "sanitizer"))
    return found


def _environment(device: torch.device) -> dict[str, str]:
    machine = report.versions(device)
    for name in ("triton", "pytorch-triton-rocm", "triton-rocm"):
        for found in importlib.metadata.distributions(name=name):
            machine["triton"] = found.version
    return machine


def _read_rows(path: Path) -> list[dict]:
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _write(
    out: Path, device: torch.device, outcomes: list[Outcome], rows: list[dict], backends: list[str]
) -> None:
    cells = [[o.name, o.status, o.detail, f"{o.seconds:.0f}"] for o in outcomes]
    title = "# On a GPU" if device.type == "cuda" else "# A rehearsal: nothing here ran on a GPU"
    sections = [title, report.table(["Stage", "Result", "", "Seconds"], cells)]
    targets = tables.against_targets(rows, [timings.RACED, *backends])
    if rows:
        sections += ["## Forward and backward, and whole steps", tables.times_table(rows)]
        sections += ["## Targets", tables.targets_table(targets)]
    if any(outcome.bad for outcome in outcomes):
        sections.append("The JSON file has each failed test, and the end of its stage's output.")
    machine = _environment(device)
    data = {"stages": [asdict(o) for o in outcomes], "timings": rows, "targets": targets}
    report.write_text(out, "gpu", machine, "\n\n".join([*sections, report.stamp(machine)]), data)


def run(arguments: Namespace) -> None:
    start, device = time.monotonic(), timing.pick_device(arguments)
    on_gpu = device.type == "cuda"
    if not on_gpu and arguments.device != "cpu":
        raise report.BenchError(
            "This needs an NVIDIA or AMD GPU, and a build of torch that sees it. "
            "To rehearse it without one, pass --device cpu --preset smoke."
        )
    if on_gpu and device.index:
        raise report.BenchError("The checks use the first GPU. Pick with CUDA_VISIBLE_DEVICES.")
    backends = ["triton", *["cuda"] * (not torch.version.hip)] if on_gpu else ["cpu"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(max(_CORES - 2, 2)) as pool:
        lines = Path(scratch, "timings")
        everything = [*ops.stages(device, backends, lines), *checks(on_gpu)]
        for group in timings.GROUPS:
            script = sys.executable, "-m", "bench.gpu.timings", group, str(device)
            command = *script, arguments.preset, str(lines), *backends
            everything.append(Stage(group, command, phase=group))
        models = "-m", "bench", "models", "--device", str(device), "--threads", "1"
        options = "--preset", arguments.preset, "--out", str(arguments.out.resolve())
        everything.append(Stage(_MODELS, (sys.executable, *models, *options), phase=_MODELS))
        names = report.select([stage.name for stage in everything], arguments.only)
        report.make_folder(arguments.out)

        def attempt(stage: Stage) -> Outcome:
            folder, seconds = Path(scratch, str(names.index(stage.name))), DEADLINES[stage.phase]
            outcome = stages.run(stage, folder, start + (3600 if arguments.only else seconds))
            print(f"{outcome.name}: {outcome.status}", file=sys.stderr, flush=True)
            return outcome

        outcomes: list[Outcome] = []
        chosen = [stage for stage in everything if stage.name in names]
        for phase in filter({stage.phase for stage in chosen}.__contains__, DEADLINES):
            turn = [stage for stage in chosen if stage.phase == phase]
            outcomes += pool.map(attempt, turn)
            # After each phase, so that a run which is cut short leaves what it found.
            with contextlib.redirect_stdout(io.StringIO()) as text:
                _write(arguments.out, device, outcomes, _read_rows(lines), backends)
        print(text.getvalue(), end="")
    if any(outcome.bad for outcome in outcomes):
        sys.exit(1)
