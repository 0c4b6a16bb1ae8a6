"""Runs each check in a process of its own: a fault on a GPU spoils the process that caused it."""

import contextlib
import os
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parents[2]


class Stage(NamedTuple):
    name: str
    command: Sequence[str]
    tests: bool = False  # The command is pytest's.
    env: tuple[tuple[str, str], ...] = ()
    skip: str | None = None  # Why it cannot run here.
    phase: str = "checks"  # The stages of one phase run side by side.


@dataclass
class Outcome:
    name: str
    status: str  # "passed", "failed", "timed out" or "skipped"
    detail: str = ""
    seconds: float = 0
    failures: list[str] = field(default_factory=list)
    output: str = ""  # Its end, unless it passed.

    @property
    def bad(self) -> bool:
        return self.status not in ("passed", "skipped")


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End the process, and the workers that it started."""
    workers = []
    with contextlib.suppress(psutil.NoSuchProcess):
        own = psutil.Process(process.pid)
        workers = own.children(recursive=True)
        for member in (own, *workers):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
    psutil.wait_procs(workers, timeout=3)  # Until they have gone, they may hold the GPU.


def _read_tests(path: Path, outcome: Outcome) -> None:
    counts, reasons = Counter[str](), dict[str, None]()
    for test in ElementTree.parse(path).iter("testcase"):
        bad, skip = [*test.findall("failure"), *test.findall("error")], test.find("skipped")
        counts["failed" if bad else "passed" if skip is None else "skipped"] += 1
        if bad:
            outcome.failures.append(f"{test.get('name')}: {bad[0].get('message', '')[:400]}")
        elif skip is not None:
            reasons[skip.get("message", "")] = None
    if counts and (counts["failed"] or outcome.status == "passed"):
        outcome.detail = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
        outcome.detail += f" ({'; '.join(reasons)})" * bool(reasons)
    if outcome.status == "passed" and not counts["passed"]:
        outcome.status = "skipped"


def run(stage: Stage, folder: Path, deadline: float) -> Outcome:
    """``folder`` is for scratch files, and ``deadline`` is on the clock of ``time.monotonic``."""
    start = time.monotonic()
    if stage.skip:
        return Outcome(stage.name, "skipped", stage.skip)
    if start >= deadline:
        return Outcome(stage.name, "timed out", "no time was left to start it")
    folder.mkdir()
    log, tests = folder / "log", folder / "tests.xml"
    command = [*stage.command, *[f"--junitxml={tests}"] * stage.tests]
    path = [str(ROOT), str(ROOT / "python_api"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    with log.open("wb") as file:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=env | dict(stage.env), stdout=file, stderr=file
            )
        except OSError as error:
            return Outcome(stage.name, "failed", str(error))
        try:
            code = process.wait(deadline - start)
            outcome = Outcome(stage.name, "passed")
            if code:
                outcome = Outcome(stage.name, "failed", f"exit status {code}")
        except subprocess.TimeoutExpired:
            outcome = Outcome(stage.name, "timed out", "run it alone, with --only")
        finally:
            if process.poll() is None:
                _end(process)
    with contextlib.suppress(OSError, ElementTree.ParseError):
        _read_tests(tests, outcome)
    outcome.seconds = round(time.monotonic() - start, 1)
    if outcome.bad:
        outcome.output = log.read_text(errors="replace")[-4000:]
    return outcome
