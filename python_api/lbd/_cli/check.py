"""``python -m lbd check``."""

from collections.abc import Iterator

import torch

from lbd_kernels._backends import Backend
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._backends import proof as _check


def _candidates() -> Iterator[tuple[str, Backend | str, torch.device]]:
    """Yield each backend's label, the backend or why it is missing, and its device."""
    cpu = torch.device("cpu")
    try:
        _dispatch.load("cpu")
    except _dispatch.Unavailable as error:
        yield "cpu", str(error), cpu
    else:
        from lbd_kernels._backends.cpu import CpuBackend, instruction_sets

        for name in instruction_sets():
            yield f"cpu ({name})", CpuBackend(name), cpu

    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    for name, devices in (("triton", [cpu] if _dispatch.interpreting() else gpus), ("cuda", gpus)):
        if not devices:
            yield name, "There is no GPU.", cpu
        for device in devices:
            label = f"{name} (interpreter)"
            if device != cpu:
                label = f"{name} ({device}, {torch.cuda.get_device_name(device)})"
            try:
                yield label, _dispatch.load(name), device
            except _dispatch.Unavailable as error:
                yield label, str(error), device


def run() -> bool:
    """Print a line for each backend and dtype, and return whether none failed."""
    print(f"torch {torch.__version__}; {len(_check.CASES)} cases against the float64 reference")
    verdicts = []
    for label, backend, device in _candidates():
        if isinstance(backend, str):
            print(f"skipped  {label}: {backend}")
            continue
        for dtype in _check.KERNEL_DTYPES:
            fault = _check.first_fault(backend, device, dtype, _check.CASES)
            print(f"FAILED   {label}, {dtype}: {fault}" if fault else f"ok       {label}, {dtype}")
            verdicts.append(fault is None)
    if not verdicts:
        print("No kernel was checked: this machine has only the reference.")
    elif not all(verdicts):
        print('Do not train on a backend that failed: call lbd.use_backend("reference") first.')
    return all(verdicts)
