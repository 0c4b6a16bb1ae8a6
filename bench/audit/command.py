"""``python -m bench gpu-audit``: compile what each case launches, and judge the machine code."""

import importlib.util
import os
import re
import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from bench import report
from bench.audit.paths import main_loop, typical_thread
from lbd_kernels._runtime.backend import supports
from lbd_kernels._runtime.cuda import build as cuda_build
from lbd_kernels._runtime.ops import Product, Sweep, every_op
from lbd_kernels._runtime.tiling import GROUP

if TYPE_CHECKING:
    from bench.audit.recorders import Launch

TARGETS = ("Triton sm_80", "Triton sm_90", "Triton gfx942", "CUDA sm_80", "CUDA sm_90")
# Modelled, not timed. An H100's peak is 132 x 128 lanes at 1.98 GHz, over 3.35 TB/s of memory.
PER_BYTE = 10
# The most shared memory for a program. Cards of sm_86 and sm_89 get sm_80's tiles, and have less.
SHARED_BYTES = {"Triton sm_80": 99 * 1024, "Triton sm_90": 227 * 1024}


@dataclass
class Row:
    case: str
    target: str
    kernels: list[str]
    registers: int
    spilled_bytes: int
    access_bits: int
    instructions: float  # For each element.
    budget: int
    faults: list[str]

    def __str__(self) -> str:
        figures = self.registers, self.spilled_bytes, self.access_bits, f"{self.instructions:.1f}"
        return " / ".join(map(str, figures)) + " FAILED" * bool(self.faults)


@dataclass
class LoopRow:
    case: str
    target: str
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: float  # For each element of a tile, in the main loop. 0 if there is none.
    budget: float | None
    faults: list[str]

    def __str__(self) -> str:
        figures = self.registers, self.spilled_bytes, self.shared_bytes // 1024
        loop = f" / {self.instructions:.1f}" * bool(self.instructions)
        return " / ".join(map(str, figures)) + loop + " FAILED" * bool(self.faults)


def budget_of(case: Sweep) -> int:
    return case.budget or PER_BYTE * (case.read + case.written)


def judge_loop(name: str, target: str, case: Product, launch: "Launch") -> LoopRow:
    kernel, spilled = launch.name.removesuffix("_kernel"), launch.kernel.spilled
    count = launch.tile and main_loop(launch.kernel.code) / launch.tile
    budget = case.budgets.get(kernel) if target.endswith("sm_90") else None
    faults = [f"{kernel} spills {spilled} bytes"] * (spilled > 0)
    if launch.shared > SHARED_BYTES[target]:
        faults.append(f"{kernel} needs {launch.shared} bytes of shared memory")
    if launch.tile and not count:
        faults.append(f"{kernel} has no loop of matrix products")
    if budget and count > budget:
        faults.append(f"{kernel} takes {count:.2f} instructions for each score, of {budget:.2f}")
    figures = launch.kernel.registers, spilled, launch.shared, count, budget
    return LoopRow(name, target, kernel, *figures, faults)


def judge(name: str, target: str, case: Sweep, launches: "list[Launch]") -> Row:
    """The launch with most work sweeps the tensors. Any others see to small tables and flips."""
    *tables, sweep = sorted(launches, key=lambda launch: launch.threads * launch.steps)
    moved = case.read * GROUP, case.written * GROUP
    thread = typical_thread(sweep.kernel.code, sweep.steps, *moved, sweep.unrolled)
    total = thread.instructions * sweep.threads
    total += sum(typical_thread(table.kernel.code).instructions * table.threads for table in tables)
    spilled, count = max(launch.kernel.spilled for launch in launches), total / case.numel
    faults = [f"spills {spilled} bytes"] * (spilled > 0)
    if case.aligned and thread.bits < 128:
        faults.append(f"reaches aligned data {thread.bits} bits at a time")
    if count > budget_of(case):
        faults.append(f"takes {count:.1f} instructions for each element, of {budget_of(case)}")
    names = [launch.name for launch in launches]
    return Row(
        name,
        target,
        names,
        sweep.kernel.registers,
        spilled,
        thread.bits,
        count,
        budget_of(case),
        faults,
    )


def _tools(wanted: list[str]) -> tuple[list[str], dict[str, str], list[str]]:
    """Return the targets that can be compiled here, the compilers' versions, and what cannot."""
    if not importlib.util.find_spec("triton"):
        raise report.BenchError("The audit needs Triton and its disassembler: pip install triton")
    os.environ["TRITON_INTERPRET"] = "0"
    versions, skipped = {"Triton": importlib.import_module("triton").__version__}, []
    if cuda := [target for target in wanted if target.startswith("CUDA")]:
        try:
            command = [str(cuda_build.find_nvcc()), "--version"]
        except cuda_build.BuildError as error:
            skipped.append(f"Skipped {' and '.join(cuda)}. {error}")
            wanted = [target for target in wanted if target not in cuda]
        else:
            versions["nvcc"] = re.findall(
                r"V([\d.]+)", subprocess.check_output(command, text=True)
            )[0]
    return wanted, versions, skipped


def _table(head: list[str], cells: dict[tuple[tuple[object, ...], str], object]) -> str:
    """Each cell's key is the start of its line, and its target."""
    starts, targets = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    lines = [[*start, *(cells.get((start, t), "") for t in targets)] for start in starts]
    return report.table([*head, *targets], lines)


def _cases(full: bool) -> dict[str, Sweep | Product]:
    named = (
        (f"{op}, {n}", case) for op, own in every_op().items() for n, case in own.audits().items()
    )
    return {name: case for name, case in named if full or isinstance(case, Sweep) or case.always}


def run(arguments: Namespace) -> None:
    cases = _cases(arguments.preset == "paper")
    names = [
        f"{target}: {name}"
        for target in TARGETS
        for name, case in cases.items()
        if (isinstance(case, Sweep) or target in SHARED_BYTES)
        and supports(name.partition(",")[0], target.split()[0].lower())
    ]
    pairs = [text.split(": ") for text in report.select(names, arguments.only)]
    report.make_folder(arguments.out)
    targets, versions, skipped = _tools(list(dict.fromkeys(target for target, _ in pairs)))
    from bench.audit import recorders  # It imports Triton.

    rows: list[Row] = []
    loops: list[LoopRow] = []
    for target, name in tqdm([p for p in pairs if p[0] in targets], unit="case", disable=None):
        (backend, architecture), case = target.split(), cases[name]
        kind: Any = recorders.TritonRecorder if backend == "Triton" else recorders.CudaRecorder
        try:
            case.call(recorder := kind(architecture))
        except cuda_build.BuildError as error:
            raise report.BenchError(str(error)) from error
        if isinstance(case, Sweep):
            rows.append(judge(name, target, case, recorder.launches))
        else:
            loops += [judge_loop(name, target, case, launch) for launch in recorder.launches]
    every: list[Row | LoopRow] = [*rows, *loops]
    faults = [f"{row.target}, {row.case}: {fault}." for row in every for fault in row.faults]

    sections = ["# The GPU kernels' machine code"]
    if rows:
        sections += [
            "## Sweeps",
            "Registers / spilled bytes / bits in an access / instructions for each element. "
            "Cases are in bfloat16 with one learned rate, unless they say otherwise.",
            _table(["Case", "Budget"], {((r.case, r.budget), r.target): r for r in rows}),
        ]
    if loops:
        budgets = {(r.case, r.kernel): f"{r.budget:.2f}" for r in loops if r.budget}
        starts = [(r.case, r.kernel, budgets.get((r.case, r.kernel), "")) for r in loops]
        sections += [
            "## Loops of matrix products",
            "Registers / spilled bytes / KB of shared memory / instructions for each score, in the "
            "first loop. Cases are in bfloat16 with a frozen rate, unless they say otherwise.",
            _table(
                ["Case", "Kernel", "Budget on sm_90"],
                {(start, r.target): r for start, r in zip(starts, loops, strict=True)},
            ),
        ]
    if any(target.startswith("CUDA") for target in targets):
        kernels = recorders.cuda_kernels()
        spills = [f"CUDA {t}, {name}: spills." for (t, name), k in kernels.items() if k.spilled]
        sections.append(f"Of all {len(kernels)} compiled CUDA kernels, {len(spills)} spill.")
        faults += spills
    data: dict[str, Any] = {
        "rows": [asdict(row) for row in rows],
        "loops": [asdict(row) for row in loops],
    }
    data |= {"skipped": skipped, "faults": faults}
    tools = " and ".join(f"{tool} {version}" for tool, version in versions.items())
    text = "\n\n".join([*sections, *skipped, *faults, f"Compiled by {tools}; nothing ran."])
    report.write_text(arguments.out, "gpu-audit", versions, text, data)
    if faults:
        sys.exit(1)
