"""Holds every kernel of every backend on this machine against the reference."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lbd_kernels._backends import Backend, choice, proof
from lbd_kernels._backends.proof import Trial, small_layout
from lbd_kernels._dropout.form import BOTH, FLIPPED, ORDINARY, Form, Wanted
from lbd_kernels._layout import Layout
from lbd_kernels._variational.form import KlForm, SampleForm

# The arguments of small_layout: a shape, a rate for each feature, channel masks, channels-last.
LAYOUTS = {
    "one rate": ((37, 211), False, False, False),
    "a rate per feature": ((48, 160), True, False, False),
    "channel masks": ((3, 21, 7, 9), True, True, False),
    "channel masks, channels-last": ((4, 40, 13, 11), True, True, True),
    "short rows": ((1999, 10), True, False, False),
    "wide rows": ((15, 4099), True, False, False),
    "a rate per channel": ((4, 13, 23, 17), True, False, False),
    "channels-last": ((4, 13, 23, 17), True, False, True),
    "channel masks, one rate": ((4, 9, 31, 33), False, True, False),
}


class Verdict(NamedTuple):
    label: str
    device: torch.device
    skipped: str | None = None  # Why the backend cannot run here.
    fault: str | None = None


def dropout_trials(layout: Layout, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    """Between them these take each branch of the three dropout kernels."""
    plain = Form(layout, device, dtype, dtype)
    shared = small_layout(layout.shape, False, bool(layout.channels), layout.order[-1] == 1)
    fused = plain._replace(activation="gelu", bias_dim=1)
    return [
        Trial("dropout_forward", plain, BOTH),
        Trial("dropout_forward", plain._replace(layout=shared, frozen=True), ORDINARY),
        Trial("dropout_forward", fused._replace(residual=True), FLIPPED),
        Trial("dropout_backward", plain, Wanted(True, True, False, "arm", True)),
        Trial("dropout_backward", plain, Wanted(False, True, False, "one-pass", False)),
        Trial("dropout_backward", fused, Wanted(True, True, True, "flip", True)),
        Trial(
            "dropout_backward",
            plain._replace(activation="relu"),
            Wanted(False, True, False, "disarm", True),
        ),
        Trial("pick_flips", fused._replace(activation="relu"), None),
    ]


def variational_trials(size: int, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    variance = torch.float32 if dtype == torch.float16 else dtype  # As the layers pair them.
    sampling, kl = SampleForm(size, device, dtype, variance), KlForm((size, 7, 1031), device, dtype)
    return [
        *(Trial("sample", sampling, backward) for backward in (False, True)),
        Trial("variational_kl", kl, True),
        Trial("variational_kl", kl._replace(sizes=(size,)), False),
    ]


def first_fault(backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    cases = {name: dropout_trials(small_layout(*a), device, dtype) for name, a in LAYOUTS.items()}
    cases |= {
        f"{n} variational weights": variational_trials(n, device, dtype) for n in (2501, 40000)
    }
    for name, trials in cases.items():
        for trial in trials:
            if fault := proof.fault(backend, trial):
                return f"{name}: {fault}"
    return None


def _candidates() -> Iterator[tuple[str, Backend | str, torch.device]]:
    """Yield each backend's label, the backend or why it is missing, and its device."""
    cpu = torch.device("cpu")
    try:
        choice.load("cpu")
    except choice.Unavailable as error:
        yield "cpu", str(error), cpu
    else:
        from lbd_kernels._backends.cpu import CpuBackend, instruction_sets

        for name in instruction_sets():
            yield f"cpu ({name})", CpuBackend(name), cpu

    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    for name, devices in (("triton", [cpu] if choice.interpreting() else gpus), ("cuda", gpus)):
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
        for dtype in choice.KERNEL_DTYPES:
            yield Verdict(f"{label}, {dtype}", device, fault=first_fault(backend, device, dtype))
