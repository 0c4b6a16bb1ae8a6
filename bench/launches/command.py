"""``python -m bench launches``: it fails if a call makes more launches than it may."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from bench import report
from bench.launches import cases, stand_in
from bench.speed.timing import Ratio

_NOTICE = (
    "**These are not GPU timings.** Triton's real launcher ran on tiny CPU tensors, over a driver "
    "that does nothing. The times are the host's share of a forward and backward, without the "
    "driver's own. lbd's kernels are forced, unless a heading says that torch wins. "
    "Ratios are to the first row of each table, with 95% intervals."
)


def _against(value: float, most: float | None) -> str:
    return "" if most is None else f"{most:g}, {'met' if value <= most else 'missed'}"


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            row["case"],
            row["launches"],
            _against(row["launches"], row["most_launches"]),
            f"{row['microseconds']:,.0f}",
            Ratio(**row["ratio"]),
            _against(row["ratio"]["median"], row["most_time"]),
        ]
        for row in rows
    ]
    return report.table(["", "Launches", "At most", "Host µs", "Ratio", "At most"], cells)


def write(out: Path, rows: list[dict[str, Any]]) -> list[str]:
    """Write the report, and return the cases that make too many launches."""
    machine = report.versions(torch.device("cpu")) | {
        "triton": importlib.metadata.version("triton")
    }
    sections = ["# Launches and host time", _NOTICE]
    for group in dict.fromkeys(row["group"] for row in rows):
        own = [row for row in rows if row["group"] == group]
        sections += [f"## {group[0].upper()}{group[1:]}", _table(own)]
    text = "\n\n".join([*sections, report.stamp(machine)])
    report.write_text(out, "launches", machine, text, {"rows": rows})
    return [r["case"] for r in rows if r["launches"] > (r["most_launches"] or r["launches"])]


def run(arguments: Namespace) -> None:
    groups = report.select(cases.GROUPS, arguments.only)
    if not importlib.util.find_spec("triton"):
        raise report.BenchError("This goes through Triton's launcher: pip install triton")
    report.make_folder(arguments.out)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        command = sys.executable, "-m", cases.__name__, str(rows), arguments.preset, *groups
        env = os.environ | stand_in.build(Path(folder))
        if subprocess.run(command, cwd=Path(__file__).parents[2], env=env).returncode:
            raise report.BenchError("The measurement failed, with the error above.")
        over = write(arguments.out, json.loads(rows.read_text(encoding="utf-8")))
    if over:
        sys.exit(f"Too many launches: {', '.join(over)}.")
