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
from bench.audit.cases import CASES, Case
from bench.audit.paths import typical_thread
from lbd_kernels._backends.cuda import build as cuda_build
from lbd_kernels._backends.tiling import GROUP

if TYPE_CHECKING:
    from bench.audit.recorders import Launch

TARGETS = ("Triton sm_80", "Triton sm_90", "Triton gfx942", "CUDA sm_80", "CUDA sm_90")


@dataclass
class Row:
    case: str
    target: str
    kernels: list[str]
    registers: int
    spilled_bytes: int
    access_bits: int
    instructions: float  # For each element.
    faults: list[str]

    def __str__(self) -> str:
        figures = self.registers, self.spilled_bytes, self.access_bits, f"{self.instructions:.1f}"
        return " / ".join(map(str, figures)) + " FAILED" * bool(self.faults)


def judge(name: str, target: str, case: Case, launches: "list[Launch]") -> Row:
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
    if count > case.budget:
        faults.append(f"takes {count:.1f} instructions for each element, of {case.budget}")
    names = [launch.name for launch in launches]
    return Row(name, target, names, sweep.kernel.registers, spilled, thread.bits, count, faults)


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


def _table(rows: list[Row]) -> str:
    cells = {(row.case, row.target): row for row in rows}
    cases, targets = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    lines = [[c, CASES[c].budget, *(cells.get((c, t), "") for t in targets)] for c in cases]
    return report.table(["Case", "Budget", *targets], lines)


def run(arguments: Namespace) -> None:
    chosen = report.select([f"{t}: {name}" for t in TARGETS for name in CASES], arguments.only)
    pairs = [text.split(": ") for text in chosen]
    report.make_folder(arguments.out)
    targets, versions, skipped = _tools(list(dict.fromkeys(target for target, _ in pairs)))
    from bench.audit import recorders  # It imports Triton.

    rows, faults = [], []
    for target, name in tqdm([p for p in pairs if p[0] in targets], unit="case", disable=None):
        backend, architecture = target.split()
        kind: Any = recorders.TritonRecorder if backend == "Triton" else recorders.CudaRecorder
        try:
            CASES[name].call(recorder := kind(architecture))
        except cuda_build.BuildError as error:
            raise report.BenchError(str(error)) from error
        rows.append(judge(name, target, CASES[name], recorder.launches))
        faults += [f"{target}, {name}: {fault}." for fault in rows[-1].faults]

    sections = ["# The GPU kernels' machine code"]
    if rows:
        sections += [
            "Registers / spilled bytes / bits in an access / instructions for each element. "
            "Cases are in bfloat16 with one learned rate, unless they say otherwise.",
            _table(rows),
        ]
    if any(target.startswith("CUDA") for target in targets):
        kernels = recorders.cuda_kernels()
        spills = [f"CUDA {t}, {name}: spills." for (t, name), k in kernels.items() if k.spilled]
        sections.append(f"Of all {len(kernels)} compiled CUDA kernels, {len(spills)} spill.")
        faults += spills
    data = {"rows": [asdict(row) for row in rows], "skipped": skipped, "faults": faults}
    tools = " and ".join(f"{tool} {version}" for tool, version in versions.items())
    text = "\n\n".join([*sections, *skipped, *faults, f"Compiled by {tools}; nothing ran."])
    report.write_text(arguments.out, "gpu-audit", versions, text, data)
    if faults:
        sys.exit(1)
