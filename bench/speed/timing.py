"""Interleaved timing on pytest-benchmark.

pytest-benchmark times one function at a stretch, so a machine whose speed drifts would favour
some contenders. Here each gets many short turns, in rotation, and its samples are pooled.
"""

import contextlib
import io
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from tqdm import tqdm

from bench.report import BenchError

Contenders = dict[str, Callable[[], object]]
ROUNDS = {"smoke": 1, "reduced": 4, "paper": 12}
_SAMPLE_SECONDS = 0.002  # A quicker call is repeated within a sample.


@dataclass(frozen=True)
class Time:
    """Microseconds."""

    median: float
    p20: float
    p80: float

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.p20:,.0f}-{self.p80:,.0f})"


def test_turn(benchmark: Any, turn: Callable[[Any], None]) -> None:
    """What pytest collects from this file, once for each turn."""
    turn(benchmark)


class _Turns:
    def __init__(self, contenders: Contenders, device: torch.device, rounds: int) -> None:
        self.contenders, self.device, self.rounds = contenders, device, rounds
        self.samples: dict[str, list[float]] = {name: [] for name in contenders}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = list(self.contenders) * self.rounds
        metafunc.parametrize("turn", [lambda b, name=name: self._take(b, name) for name in names])

    def _take(self, benchmark: Any, name: str) -> None:
        call = self.contenders[name]
        synchronize = torch.get_device_module(self.device).synchronize

        def burst(count: int) -> None:
            for _ in range(count):
                call()
            synchronize(self.device)

        burst(1)  # Takes back the caches and the allocator from the last contender.
        start = time.perf_counter()
        burst(1)
        count = max(1, int(_SAMPLE_SECONDS / (time.perf_counter() - start)))
        benchmark.pedantic(burst, (count,), rounds=3)
        self.samples[name] += [seconds / count * 1e6 for seconds in benchmark.stats.stats.data]


def measure(contenders: Contenders, device: torch.device, preset: str) -> dict[str, Time]:
    turns = _Turns(contenders, device, ROUNDS[preset])
    options = ["-x", "-c", os.devnull, "-p", "no:cacheprovider", "--assert=plain"]
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = pytest.main([__file__, *options, "--benchmark-quiet"], plugins=[turns])
    if status != pytest.ExitCode.OK:
        raise BenchError(f"A timed call failed.\n{log.getvalue()}")
    times = {}
    for name, samples in turns.samples.items():
        deciles = statistics.quantiles(samples, n=10, method="inclusive")
        times[name] = Time(*(round(deciles[i], 1) for i in (4, 1, 7)))
    return times


def pick_device(arguments: Namespace) -> torch.device:
    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.ones(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BenchError(f"Cannot use --device {name} ({error}). Try --device cpu.") from error


def settings(
    names: list[str], device: torch.device, threads: list[int]
) -> Iterator[tuple[int, str]]:
    """Yield each thread count and case, with that count in force, behind a progress bar."""
    before = torch.get_num_threads()
    counts = threads if device.type == "cpu" else [before]
    try:
        for count, name in tqdm([(c, n) for c in counts for n in names], unit="case"):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            torch.compiler.reset()
            yield count, name
    finally:
        torch.set_num_threads(before)
