"""Choosing by time: on a GPU, an op's kernels race torch's own for each class of calls.

No table made elsewhere can say which wins on the user's card. The two draw other masks, so a class
keeps its first answer: in this process for a recomputation's sake, and on disk for a seed's.
"""

import functools
import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lbd_kernels._runtime import choice, keys, results
from lbd_kernels._runtime.backend import KERNEL_DTYPES
from lbd_kernels._runtime.gate import PLAIN
from lbd_kernels._runtime.results import TORCH, Result
from lbd_kernels._runtime.torch_private import in_backward, is_transforming

MARGIN = 0.95  # Ours must take less than this share of torch's time.
_ROUNDS, _BURST_SECONDS, _MOST_CALLS = 7, 0.002, 20
_MOST_CALLS_KNOWN = 2**14

clock = time.perf_counter
Step = Callable[[], object]


@dataclass(frozen=True)
class Contest:
    """A class of calls. Its text is its name on disk, and so must tell it from every other.

    It is raced at its smallest sizes. The host's work weighs most there, so a win holds for the
    whole class, and the race needs no more memory than the call that started it.
    """

    device: torch.device
    dtype: torch.dtype

    def entrants(self) -> Mapping[str, Step]:
        """Return a forward and backward for each. ``TORCH`` is absent if torch has no such op."""
        raise NotImplementedError

    def ones(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return torch.ones(shape, dtype=dtype, device=self.device, requires_grad=True)


def size_class(size: int, most: int) -> int:
    """Round down to a power of two. Past ``most``, only the GPU's own speed matters."""
    return min(1 << size.bit_length() >> 1, most)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def can_enter(x: Tensor) -> bool:
    """Whether a GPU's kernels would run this tensor. If not, torch's own op is the faster."""
    return (
        keys.is_gpu(x.device)
        and x.dtype in KERNEL_DTYPES
        and type(x) in PLAIN
        and not is_transforming()
        and (is_dynamo_compiling() or x.numel() > 0)
    )


def _cost(step: Step, calls: int, device: torch.device) -> float:
    """Return the host's seconds for a call, plus those until the GPU has finished it too.

    A model may be waiting for either, so a gain on one must outweigh the loss on the other.
    """
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = clock()
    for _ in range(calls):
        step()
    queued = clock()
    wait(device)
    return (queued + clock() - 2 * start) / calls


def _time(contest: Contest) -> Result:
    device, steps, faults = contest.device, {}, {}
    for name, step in contest.entrants().items():
        try:
            step()  # This compiles its kernels, and holds each against the reference.
            calls = math.ceil(_BURST_SECONDS / max(_cost(step, 1, device), 1e-9))
            steps[name] = step, min(calls, _MOST_CALLS)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers and drivers fail in many ways.
            faults[name] = str(error)[:600]
    rounds = [[_cost(*own, device) for own in steps.values()] for _ in range(_ROUNDS)]
    seconds = dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = Result(TORCH, seconds).best_of_ours
    wins = best is not None and seconds[best] < MARGIN * seconds.get(TORCH, math.inf)
    return Result(str(best) if wins else TORCH, seconds, faults)


def run(contest: Contest) -> Result:
    """Race, whatever is stored, and store nothing.

    A new thread has none of the caller's autocast, ``no_grad``, modes or saved-tensor hooks.
    """
    device = contest.device

    def alone() -> Result:
        index = device.index if device.type == "cuda" else -1
        with torch.cuda.device(index), keys.generator_restored(device), choice.kernels_only():
            return _time(contest)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(alone).result()


def _obstacle() -> str | None:
    if keys.is_capturing():
        return "a CUDA graph was being captured"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms were on"
    # The race's own backward would wait for the thread that waits for the race.
    return "its first use was in a backward pass" if in_backward() else None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"lbd is running torch's own kernels, because {reason}", stacklevel=1)


def _decide(contest: Contest) -> Result:
    device, name = contest.device, str(contest)
    if stored := results.load(device).get(name):
        return stored
    if obstacle := _obstacle():
        return Result(TORCH, untimed=obstacle)
    try:
        with results.lock_for(device):  # Do not time what cannot be kept.
            pass
        result = run(contest)
        if result.best_of_ours:
            return results.keep(device, name, result)
    except torch.OutOfMemoryError:
        return Result(TORCH, untimed="the GPU had no memory for it")
    except OSError as error:
        _warn_once(
            f"it cannot keep a choice of others in {results.path_for(device).parent}. "
            "Set LBD_CACHE_DIR to a folder that you can write to."
        )
        return Result(TORCH, untimed=f"its result could not be kept ({error})")
    # Not kept: the cause may be a missing compiler, which the next process has.
    _warn_once("some of its own could not run. `python -m lbd check` says why.")
    return result


_decided: dict[Contest, Result] = {}
_watchers: dict[object, dict[Contest, Result]] = {}
_one_at_a_time = threading.Lock()


def result_of(contest: Contest) -> Result:
    """Return the answer for a class of calls. The first call may race for it."""
    result = _decided.get(contest)
    if result is None:
        with _one_at_a_time:
            result = _decided[contest] = _decided.get(contest) or _decide(contest)
    if _watchers:
        for seen in [*_watchers.values()]:
            seen[contest] = result
    return result


def torch_wins(contest: Contest) -> bool:
    return result_of(contest).winner == TORCH


def leave_to_torch(call: object) -> None:
    if len(choice.left_to_torch) > _MOST_CALLS_KNOWN:
        choice.left_to_torch.clear()
    choice.left_to_torch.add(call)


@contextmanager
def watch_races(every_call: bool = True) -> Iterator[dict[Contest, Result]]:
    """Collect the results of the races that calls look up.

    A call that is already left to torch looks its race up again only with ``every_call``.
    """
    if every_call:
        choice.left_to_torch.clear()
    own = object()
    _watchers[own] = {}
    try:
        yield _watchers[own]
    finally:
        del _watchers[own]
