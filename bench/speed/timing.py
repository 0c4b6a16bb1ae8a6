"""Interleaved timing on pytest-benchmark.

pytest-benchmark times one function at a stretch, so a machine whose speed drifts would favour
some contenders. Here each gets one short turn in each of many rounds, in a shuffled order.
"""

import contextlib
import io
import os
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pytest
import torch
from tqdm import tqdm

from bench.report import BenchError
from bench.speed import memory

Contenders = dict[str, Callable[[], object]]
_ROUNDS = {"smoke": 1, "reduced": 4, "paper": 12}
# For whole steps, whose differences are small: the most rounds, and the seconds that they may take.
_BUDGETS = {"smoke": (1, 0), "reduced": (8, 40), "paper": (40, 300)}
# A quicker call is repeated within a sample. A GPU idles until the sample's first launch.
_CPU_SAMPLE_SECONDS, _GPU_SAMPLE_SECONDS = 0.002, 0.01
_LONG_SECONDS = 0.1  # If all calls are slower than this, each runs once in its turn.
_R = TypeVar("_R", bound=Any)


@dataclass(frozen=True)
class Time:
    """Microseconds."""

    median: float
    p20: float
    p80: float

    @classmethod
    def of(cls, samples: np.ndarray) -> "Time":
        times = np.quantile(samples, [0.5, 0.2, 0.8]).tolist()
        return cls(*(round(time, 1) or time for time in times))  # Never 0: ratios divide by it.

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.p20:,.0f}-{self.p80:,.0f})"


@dataclass(frozen=True)
class Ratio:
    """The median of the ratios within each round, and its 95% bootstrap interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: np.ndarray, baseline: np.ndarray) -> "Ratio":
        ratios = samples / baseline
        medians = np.median(np.random.default_rng(0).choice(ratios, (4000, len(ratios))), axis=1)
        return cls(
            *np.round([np.median(ratios), *np.quantile(medians, [0.025, 0.975])], 4).tolist()
        )

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.2f}-{self.high:.2f})"


def test_turn(benchmark: Any, turn: Callable[[Any], None]) -> None:
    """What pytest collects from this file, once for each turn."""
    turn(benchmark)


def _burst(call: Callable[[], object], count: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


class _Turns:
    """Warms the contenders up, and then collects the microseconds of each one's turns."""

    def __init__(self, contenders: Mapping[str, Any], device: torch.device, preset: str) -> None:
        if preset != "smoke":
            memory.keep_freed_memory()
        self.contenders, self.device, self.rounds = contenders, device, 0
        for call in contenders.values():
            _burst(call, 1, device)
        self.seconds = {name: _burst(call, 1, device) for name, call in contenders.items()}
        self.long = min(self.seconds.values()) > _LONG_SECONDS
        self.samples: dict[str, list[list[float]]] = {name: [] for name in contenders}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        rng, names = random.Random(0), list(self.contenders)
        order = [name for _ in range(self.rounds) for name in rng.sample(names, len(names))]
        metafunc.parametrize("turn", [lambda b, name=name: self._take(b, name) for name in order])

    def _take(self, benchmark: Any, name: str) -> None:
        call, count = self.contenders[name], 1
        if not self.long:
            _burst(call, 1, self.device)  # This call warms the caches and the allocator again.
            seconds = _CPU_SAMPLE_SECONDS if self.device.type == "cpu" else _GPU_SAMPLE_SECONDS
            count = max(1, int(seconds / _burst(call, 1, self.device)))
        benchmark.pedantic(_burst, (call, count, self.device), rounds=1 if self.long else 3)
        self.samples[name].append([seconds / count * 1e6 for seconds in benchmark.stats.stats.data])

    def run(self, rounds: int) -> dict[str, np.ndarray]:
        self.rounds = rounds
        options = ["-x", "-c", os.devnull, "-p", "no:cacheprovider", "--assert=plain"]
        with contextlib.redirect_stdout(io.StringIO()) as log:
            status = pytest.main([__file__, *options, "--benchmark-quiet"], plugins=[self])
        if status != pytest.ExitCode.OK:
            raise BenchError(f"A timed call failed.\n{log.getvalue()}")
        return {name: np.array(samples) for name, samples in self.samples.items()}


def measure(contenders: Contenders, device: torch.device, preset: str) -> dict[str, Time]:
    samples = _Turns(contenders, device, preset).run(_ROUNDS[preset])
    return {name: Time.of(own) for name, own in samples.items()}


def measure_rounds(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, preset: str
) -> dict[str, np.ndarray]:
    """Return each contender's microseconds in each round, for :class:`Ratio`."""
    turns, (most, budget) = _Turns(contenders, device, preset), _BUDGETS[preset]
    affordable = int(budget / (sum(turns.seconds.values()) * (1 if turns.long else 5)))
    samples = turns.run(min(max(affordable, _ROUNDS[preset]), most))
    return {name: np.median(own, axis=1) for name, own in samples.items()}


def by_threads(rows: Sequence[_R], device: torch.device) -> dict[str, list[_R]]:
    """Group rows under a heading for their ``threads``."""
    groups: dict[str, list[_R]] = {}
    for row in rows:
        heading = f"{row.threads} CPU thread{'s' * (row.threads > 1)}"
        groups.setdefault(heading if device.type == "cpu" else str(device), []).append(row)
    return groups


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
        for count, name in tqdm([(c, n) for c in counts for n in names], unit="case", disable=None):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            torch.compiler.reset()
            yield count, name
    finally:
        torch.set_num_threads(before)
