"""The timings of the GPU command. As a script, it appends a line of JSON for each case.

They are the other benchmarks' contenders, with each of ours as users get it, and forced.
"""

import json
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lbd
from bench.gpu import headline
from bench.speed import contenders, fused, kernels, timing, variational
from bench.speed.contenders import BETWEEN, FLIP
from bench.speed.results import STOCK
from bench.speed.workloads import MLP, WORKLOADS

_Calls = Mapping[str, Callable[[], object]]
_Build = Callable[[torch.device, bool], _Calls]  # The flag is for the smoke preset.
_NARROW = torch.bfloat16
# Large tensors are several times any GPU's cache, and outlast Python's share of a call.
_LARGE, _ODD = (2**16, 4096), (2**16 - 1, 4099)
LARGE, FUSED, VARIATIONAL = "large, bfloat16", "GELU and residual, large", "variational MLP"
ATTENTION, MODEL_STEPS, COMPILED_STEPS = (
    "attention timings",
    "step timings of models",
    "compiled timings",
)
RACED = "raced"  # In place of a backend: what users get, which is each race's winner.
_STEPS = (STOCK, "lbd frozen", "lbd one pass", "lbd ARM", FLIP, BETWEEN)


def _shrunk(case: Any, smoke: bool) -> Any:
    return case._replace(shape=(2, *case.shape[1:])) if smoke else case


def _layer(case: kernels.Case, compiled: bool = False) -> _Build:
    def build(device: torch.device, smoke: bool) -> _Calls:
        calls = kernels.contenders(_shrunk(case, smoke), device, compiled and not smoke)
        return {name: call for name, call in calls.items() if not name.startswith("eager")}

    return build


def _fused(device: torch.device, smoke: bool) -> _Calls:
    case = _shrunk(fused.Case("gelu", False, True, _LARGE, _NARROW), smoke)
    calls = fused.contenders(case, device, not smoke)
    return {"all stock": calls["all stock"], **calls}


def _step(name: str, compiled: bool = False) -> _Build:
    def build(device: torch.device, smoke: bool) -> _Calls:
        names = (*_STEPS, *["compiled dropout"] * (compiled and not smoke))
        return contenders.steps(WORKLOADS[name], contenders.available(names), device)

    return build


def _variational(name: str) -> _Build:
    return lambda device, smoke: variational.CASES[name](device, False)


# The first contender of each is its baseline.
GROUPS: dict[str, dict[str, _Build]] = {
    ATTENTION: {
        name: partial(headline.attention_calls, case)
        for name, case in headline.ATTENTION_CASES.items()
    },
    MODEL_STEPS: {name: partial(headline.step_calls, name, False) for name in headline.STEP_CASES},
    COMPILED_STEPS: {
        f"{name}, compiled": partial(headline.step_calls, name, True)
        for name in headline.STEP_CASES[:2]
    },
    "kernel timings": {
        LARGE: _layer(kernels.Case(_LARGE, dtype=_NARROW), compiled=True),
        FUSED: _fused,
        "small, 64 x 50": _layer(kernels.Case((64, 50))),
        "256 x 4096, bfloat16": _layer(kernels.Case((256, 4096), dtype=_NARROW), compiled=True),
        "large, float32": _layer(kernels.Case(_LARGE), compiled=True),
        "large, bfloat16, odd width, rate per feature": _layer(kernels.Case(_ODD, 1, _NARROW)),
        "large, bfloat16, channel masks": _layer(
            kernels.Case((512, 128, 64, 64), 1, _NARROW, channel_masks=True)
        ),
        "sampling, 256 x 4096": _variational("sampling 256 x 4096"),
        "KL, 1024 x 1024": _variational("KL 1024 x 1024"),
    },
    "step timings": {
        VARIATIONAL: _variational("LeNet-300-100, batch 256"),
        MLP: _step(MLP, compiled=True),
        **{name: _step(name) for name in WORKLOADS if name.startswith(("encoder", "VGG"))},
    },
}


def _on(backend: str, call: Callable[[], object]) -> None:
    with lbd.use_backend(None if backend == RACED else backend):
        call()


def _attempt(name: str, call: Callable[[], Any], errors: dict[str, str]) -> Any:
    try:
        return [call()]
    except Exception as error:  # Compilers and drivers fail in many ways.
        traceback.print_exc()
        errors[name] = f"{type(error).__name__}: {error}"[:400]
        return []


def measure(
    build: _Build, device: torch.device, preset: str, backends: Sequence[str]
) -> dict[str, Any]:
    """Time the contenders that work, and say why the others did not."""
    errors: dict[str, str] = {}

    def run() -> dict[str, Any]:
        calls: timing.Contenders = {}
        for name, call in build(device, preset == "smoke").items():
            ours = {f"{name} ({backend})": partial(_on, backend, call) for backend in backends}
            calls |= ours if name.startswith("lbd") else {name: call}
        working = {name: call for name, call in calls.items() if _attempt(name, call, errors)}
        times = timing.measure(working, device, preset)
        microseconds = {name: asdict(time) for name, time in times.items()}
        return {"baseline": next(iter(calls)), "microseconds": microseconds}

    (row,) = _attempt("the case", run, errors) or [{"baseline": "", "microseconds": {}}]
    refused = [name for name in errors if name.startswith(headline.PEER)]
    return row | {
        "errors": {n: why for n, why in errors.items() if n not in refused},
        "refused": refused,
    }


def main(group: str, device: str, preset: str, path: str, *backends: str) -> int:
    # Only the first backend has attention, and naming another would compile a model again.
    forced = {ATTENTION: 1, MODEL_STEPS: 1, COMPILED_STEPS: 0}.get(group)
    backends, failed = (RACED, *backends[:forced]), False
    if group in (MODEL_STEPS, COMPILED_STEPS) and preset == "paper":
        preset = "reduced"  # Fewer rounds, since GPU time is short.
    for name, build in GROUPS[group].items():
        if preset != "smoke" or not name.startswith(("encoder", "VGG")):
            torch.manual_seed(0)
            row = {"case": name, **measure(build, torch.device(device), preset, backends)}
            with Path(path).open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
            failed |= bool(row["errors"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
