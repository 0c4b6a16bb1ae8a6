"""The GPU command's stages for each op of ``lbd_kernels``. Each runs this as a script."""

import json
import sys
from pathlib import Path

import torch

from bench.gpu.stages import Stage
from lbd_kernels._runtime import choice, race, survey
from lbd_kernels._runtime.backend import KERNEL_DTYPES, supports
from lbd_kernels._runtime.ops import every_op
from lbd_kernels._runtime.results import TORCH

FIRST, CHECKS, RACES = "first checks", "checks", "races"


def stages(device: torch.device, backends: list[str], rows: Path) -> list[Stage]:
    """The first phase also compiles, side by side, the kernels that the first timings need."""

    def stage(name: str, phase: str, *arguments: object) -> Stage:
        command = sys.executable, "-m", __name__, str(device), *map(str, arguments)
        return Stage(name, command, env=(("OMP_NUM_THREADS", "1"),), phase=phase)

    found = []
    for name, op in every_op().items():
        for backend in filter(lambda backend: supports(name, backend), backends):
            for dtype in map(race.short_name, KERNEL_DTYPES):
                phase = FIRST if (backend, dtype) == (backends[0], "bfloat16") else CHECKS
                label = f"trials of {name}, {backend}, {dtype}"
                found.append(stage(label, phase, "prove", name, backend, dtype))
        for i, contest in enumerate(op.contests(device) if device.type == "cuda" else ()):
            found.append(stage(f"entrants of {contest}", FIRST, "enter", name, i))
    skip = None if device.type == "cuda" else "there is no GPU"
    return [*found, stage(RACES, RACES, "races", rows)._replace(skip=skip)]


def prove(device: torch.device, op: str, backend: str, dtype: str) -> str | None:
    return survey.first_fault(choice.load(backend), op, device, getattr(torch, dtype))


def enter(device: torch.device, op: str, index: str) -> None:
    with choice.kernels_only():
        for step in every_op()[op].contests(device)[int(index)].entrants().values():
            step()


def races(device: torch.device, path: str) -> str | None:
    """Append a row for each op's usual contests, in the form of the other timings."""
    faults: list[str] = []
    for contest in (contest for op in every_op().values() for contest in op.contests(device)):
        result = race.run(contest)
        times = {name: {"median": seconds * 1e6} for name, seconds in result.seconds.items()}
        row = {"case": f"Race: {contest}. Winner: {result.winner}", "baseline": TORCH}
        with Path(path).open("a", encoding="utf-8") as file:
            print(json.dumps(row | {"microseconds": times, "errors": result.faults}), file=file)
        faults += result.faults.values()
    return "\n".join(faults) or None


if __name__ == "__main__":
    device, job, *arguments = sys.argv[1:]
    sys.exit(globals()[job](torch.device(device), *arguments))
