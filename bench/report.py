"""What every benchmark leaves behind: a table, JSON and a plot, with the machine they came from."""

import json
import math
import platform
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import lbd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1  # Of the JSON files.


class BenchError(Exception):
    """A problem with the user's arguments or files. It is printed without a traceback."""


def select(names: Iterable[str], only: Sequence[str] | None) -> list[str]:
    """Apply ``--only``."""
    names = list(names)
    for text in only or ():
        if not any(text.lower() in name.lower() for name in names):
            raise BenchError(f"--only {text!r} matches nothing. Choose from: {'; '.join(names)}.")
    return [n for n in names if not only or any(text.lower() in n.lower() for text in only)]


def make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot make {out} ({error.strerror}). Pass another --out.") from error


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = info.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in info:
        name += f" (family {info['cpu family']}, model {info['model']})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def versions(device: torch.device) -> dict[str, str]:
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "commit": _commit(),
    }


def environment(device: torch.device) -> dict[str, str]:
    return versions(device) | {"backend": lbd.backend(device)}


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and its standard error, which is NaN for a single value."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return statistics.fmean(values), error


def cell(values: Sequence[float], form: str) -> str:
    """Format a mean, and its standard error if it has one."""
    mean, error = mean_and_error(values)
    return f"{mean:{form}}" + ("" if math.isnan(error) else f" ± {error:{form}}")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def stamp(machine: dict[str, str]) -> str:
    labels = {"backend": "backend", "torch": "torch", "triton": "Triton", "python": "Python"}
    parts = [f"{label} {machine[key]}" for key, label in labels.items() if key in machine]
    return f"Measured on {machine['hardware']}; {'; '.join(parts)}; commit {machine['commit']}."


def write_text(
    out: Path, name: str, machine: dict[str, str], text: str, data: dict[str, Any]
) -> None:
    """Print ``text``, and write ``name``.md and .json."""
    (out / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    document = {"format": FORMAT, "benchmark": name, "environment": machine, **data}
    (out / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    print(f"{text}\n\nWrote {out / name}.md and .json")


def write(
    out: Path, name: str, machine: dict[str, str], text: str, data: dict[str, Any], figure: "Figure"
) -> None:
    """As :func:`write_text`, with the machine's stamp and a plot."""
    write_text(out, name, machine, f"{text}\n\n{stamp(machine)}", data)
    figure.savefig(out / f"{name}.png", dpi=100)
    print(f"Wrote {out / name}.png")
