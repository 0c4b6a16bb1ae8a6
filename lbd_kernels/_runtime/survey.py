"""Holds every kernel of every backend on this machine against the reference, for ``lbd check``."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lbd_kernels._runtime import choice, proof, race, results
from lbd_kernels._runtime.backend import KERNEL_DTYPES, Backend, supports
from lbd_kernels._runtime.ops import every_op


class Verdict(NamedTuple):
    label: str
    device: torch.device
    skipped: str | None = None  # Why the backend cannot run here.
    fault: str | None = None
    ops: tuple[str, ...] = ()


def first_fault(backend: Backend, op: str, device: torch.device, dtype: torch.dtype) -> str | None:
    for name, trials in every_op()[op].trials(backend.name, device, dtype).items():
        for trial in trials:
            if fault := proof.fault(backend, trial):
                return f"{op}, {name}: {fault}"
    return None


def gpus() -> list[torch.device]:
    return [torch.device("cuda", i) for i in range(torch.cuda.device_count())]


def _candidates() -> Iterator[tuple[str, Backend | str, torch.device]]:
    """Yield each backend's label, the backend or why it is missing, and its device."""
    cpu = torch.device("cpu")
    try:
        choice.load("cpu")
    except choice.Unavailable as error:
        yield "cpu", str(error), cpu
    else:
        from lbd_kernels._runtime.cpu import CpuBackend, instruction_sets

        for name in instruction_sets():
            yield f"cpu ({name})", CpuBackend(name), cpu

    for name in choice.GPU_NAMES:
        devices = [cpu] if name == "triton" and choice.interpreting() else gpus()
        if not devices:
            yield name, "There is no GPU.", cpu
        for device in devices:
            label = f"{name} (interpreter)"
            if device != cpu:
                label = f"{name} ({device}, {torch.cuda.get_device_name(device)})"
            try:
                yield label, choice.load(name), device
            except choice.Unavailable as error:
                yield label, str(error), device


def check_backends() -> Iterator[Verdict]:
    """Yield a verdict for each backend and dtype."""
    for label, backend, device in _candidates():
        if isinstance(backend, str):
            yield Verdict(label, device, skipped=backend)
            continue
        ops = tuple(op for op in every_op() if supports(op, backend.name))
        for dtype in KERNEL_DTYPES:
            faults = filter(None, (first_fault(backend, op, device, dtype) for op in ops))
            yield Verdict(f"{label}, {dtype}", device, fault="; ".join(faults) or None, ops=ops)


def check_races() -> Iterator[tuple[str, str, results.Result]]:
    """Yield a card, a contest and its result: each op's usual ones, then any others on disk."""
    for card, device in {results.card_of(device): device for device in gpus()}.items():
        stored = results.load(device)
        for op in every_op().values():
            for contest in op.contests(device):
                stored.pop(str(contest), None)
                yield card, str(contest), race.result_of(contest)
        yield from ((card, *pair) for pair in stored.items())
