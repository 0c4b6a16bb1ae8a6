"""A GPU that does nothing: lbd takes its GPU route on CPU tensors, down to Triton's real launcher.

The kernels are compiled for an H100 and never run, so their outputs hold no meaningful values.
"""

import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.profiler import ProfilerActivity, profile

from bench.report import BenchError
from lbd._objective import arm, batch_dims
from lbd_kernels._runtime import choice, keys, race
from lbd_kernels._runtime.results import TORCH, Result

_LIBRARY = "libcuda.so.1"
_NO_WORK: tuple[str, ...] = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "resize_",
    "lift_fresh",
    "_local_scalar_dense",
)
_NO_WORK += ("_fused_sdp_choice",)


def build(folder: Path) -> dict[str, str]:
    """Build the driver, and return the environment in which a new process uses it."""
    source = Path(__file__).with_name("null_driver.c")
    flags = "-O2", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}"
    try:
        subprocess.run(["cc", *flags, source, "-o", folder / _LIBRARY], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"This needs Linux and a C compiler, as Triton does ({error}).") from error
    return {
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
    }


class _Generator:
    """What lbd asks of a GPU's generator. It never advances, so any two passes draw alike."""

    def graphsafe_get_state(self) -> "_Generator":
        return _Generator()

    def initial_seed(self) -> int:
        return 2**50

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        pass


def _stand_in_for_torch() -> None:
    """On a GPU, torch's dropout and attention are one operator each way. On a CPU they are many."""
    attend, one = F.scaled_dot_product_attention, torch.ones(())

    def dropout(input: Tensor, p: float, training: bool) -> Any:
        return input * one if p and training else input

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if has_torch_function_unary(query):
            given = query, key, value, attn_mask, dropout_p, is_causal
            return handle_torch_function(attention, [query], *given, **options)
        return attend(query, key, value, attn_mask, 0.0, is_causal, **options)

    # F.dropout keeps its own Python, and calls the second of these.
    torch.dropout = torch._VF.dropout = dropout  # type: ignore[assignment, attr-defined]
    F.scaled_dot_product_attention = attention  # type: ignore[assignment]


def install() -> None:
    """Take over this process, which must have been started in the environment of :func:`build`."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    torch.cuda.default_generators = (_Generator(),)  # type: ignore[assignment]
    torch.cuda.is_current_stream_capturing = lambda: False
    keys.is_gpu = lambda device: True
    choice._failure = lambda name, trial: None  # type: ignore[assignment]
    # These checks read the losses.
    batch_dims._experiment = lambda *arguments: ("apart", set())  # type: ignore[assignment]
    arm.must_show_that_it_repeats = lambda model: False
    race._decide = lambda contest: Result(TORCH)  # It matters only if no backend is named.
    _stand_in_for_torch()


def _torch_launches(event: Any) -> int:
    """One for each of torch's operators that would run a kernel of its own on a GPU."""
    if event.name.startswith("aten::"):
        name = event.name.removeprefix("aten::")
        packet, key = getattr(torch.ops.aten, name), torch.DispatchKey.CompositeImplicitAutograd
        op = getattr(packet, packet.overloads()[0])
        if not op.has_kernel_for_dispatch_key(key):  # If it has, it only calls other operators.
            return not (op.is_view or name.startswith(_NO_WORK))
    return sum(map(_torch_launches, event.cpu_children))


def count_launches(call: Callable[[], object]) -> int:
    """Count Triton's launches at the driver, and torch's in the profiler."""
    counter = ctypes.c_int64.in_dll(ctypes.CDLL(_LIBRARY), "launches")
    for _ in range(2):
        call()
    before = counter.value
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        call()
    roots = [event for event in profiler.events() if event.cpu_parent is None]
    return counter.value - before + sum(map(_torch_launches, roots))
