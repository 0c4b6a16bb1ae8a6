"""The CUDA kernels as a backend: their grids and launches.

A launch is one call through ctypes, with the fields of a job of ``csrc/cuda`` packed in order.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._backends import tiling
from lbd_kernels._backends.tiling import GROUP, THREADS, TILE, UNFUSED, add_up, cdiv, partial_sums
from lbd_kernels._dropout.options import ACTIVATIONS, ESTIMATORS, Evidence, Fused
from lbd_kernels._layout import Layout

_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_WARP = 32


def _layout_of(*members: str) -> struct.Struct:
    return struct.Struct("=qQ" + "".join(members))  # After the threads and the stream.


_EXTENT, _NOISE, _EVIDENCE, _FOLD, _SLABS = "2q", "2Qdq", "q3Q", "10q", "6q"
_FORWARD, _BACKWARD = "5Qq", "6Qq"
_ELEMENT_FORWARD = _layout_of(_FOLD, _EXTENT, _FORWARD, _NOISE, "Q", _EVIDENCE)
_ELEMENT_BACKWARD = _layout_of(_FOLD, _EXTENT, _BACKWARD, _NOISE, "Q", _EVIDENCE)
_CHANNEL_FORWARD = _layout_of(_SLABS, _FORWARD, "Q")
_CHANNEL_BACKWARD = _layout_of(_SLABS, _BACKWARD, "Q")
_KEEP = _layout_of(_NOISE, "Q")
_ENTRIES = _layout_of("2q", _NOISE, _EVIDENCE, "2Q")
_SAMPLE = _layout_of(_EXTENT, "4Q")
_KL = _layout_of(_EXTENT, "5Q3d")


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _aligned(addresses: Sequence[int]) -> bool:
    return not any(address % 16 for address in addresses)


def _extent(numel: int, addresses: Sequence[int]) -> tuple[int, int]:
    return numel, numel - numel % GROUP if _aligned(addresses) else 0


def _noise(keep_logit: Tensor | float, key: Tensor) -> tuple[int, int, float, int]:
    if isinstance(keep_logit, Tensor):
        return key.data_ptr(), keep_logit.data_ptr(), 0.0, keep_logit.numel()
    return key.data_ptr(), 0, tiling.frozen_keep(keep_logit), 1


def _form(x: Tensor, output: Tensor, fused: Fused | None, layout: Layout) -> str:
    """Return the end of a sweep's name."""
    if fused is None and output.dtype is x.dtype:
        return f"{_NAMES[x.dtype]}_plain"
    gelu = fused is not None and fused.activation == "gelu" and not layout.channels
    return f"{_NAMES[x.dtype]}_{_NAMES[output.dtype]}{'_gelu' * gelu}"


@functools.lru_cache(maxsize=4096)
def _fold(layout: Layout, biases: int, bias_stride: int) -> tuple[int, tuple[int, ...]]:
    """Return the number of threads, and the fields of a ``Fold``."""
    fold, examples = tiling.fold(layout, biases, bias_stride), layout.examples
    whole, rest = divmod(fold.groups * GROUP, layout.example_stride)
    axes = layout.inner, biases, bias_stride, examples, layout.example_stride
    return fold.groups * fold.bands, (*fold, *axes, whole % examples, rest)


@functools.lru_cache(maxsize=4096)
def _slabs(layout: Layout, aligned: bool) -> tuple[int, str, tuple[int, ...]]:
    """Return the number of threads, the middle of the sweep's name, and the fields of ``Slabs``."""
    channels, last = layout.channels, layout.inner == 1
    entries, area = layout.examples * channels, layout.example_stride // channels
    lanes = GROUP if aligned and (channels if last else area) % GROUP == 0 else 1
    steps = tiling.steps_for(area, layout.numel // (lanes * THREADS))
    if last:
        team, slabs = 1, cdiv(area, steps)
        threads = entries // lanes * slabs
    else:  # A team reads at least 8 neighbours at a time, and no more than a warp does.
        runs = area // lanes
        team = min(tiling.power_of_two(max(cdiv(runs, steps), min(runs, GROUP // lanes))), _WARP)
        slabs = cdiv(runs, team * steps)
        steps, threads = cdiv(runs, team * slabs), entries * slabs * team
    kind = f"{lanes}_{'last' if last else 'first'}"
    return threads, kind, (entries, channels, area, slabs, steps, team.bit_length() - 1)


class CudaBackend:
    """``stream`` gives the address of a device's current stream."""

    def __init__(self, library: Any, stream: Callable[[int], int]) -> None:
        self.library, self.stream = library, stream
        library.describe_error.restype = ctypes.c_char_p

    def _launch(
        self, name: str, on: Tensor, threads: int, job: struct.Struct, *fields: Any
    ) -> None:
        device = on.get_device()
        request = job.pack(threads, self.stream(device), *fields)
        with torch.cuda.device(device):
            error = getattr(self.library, name)(request, job.size)
        if error:
            raise RuntimeError(
                f"The CUDA kernel {name} did not start: "
                f"{self.library.describe_error(error).decode()}. If the driver is older than nvcc, "
                "set CUDA_HOME to an older toolkit. If an earlier kernel may be at fault, run "
                "with CUDA_LAUNCH_BLOCKING=1."
            )

    def _keep_table(self, keep_logit: Tensor | float, noise: tuple[Any, ...]) -> Tensor | None:
        if not isinstance(keep_logit, Tensor) or keep_logit.numel() == 1:
            return None
        keep = keep_logit.new_empty(keep_logit.numel())
        self._launch("keep_table", keep, keep.numel(), _KEEP, *noise, keep.data_ptr())
        return keep

    def _entry_table(
        self, name: str, x: Tensor, layout: Layout, fields: tuple[Any, ...], sums: int
    ) -> Tensor:
        entries = layout.examples * layout.channels
        table = x.new_empty(2 * entries, dtype=torch.float32)
        fields = entries, layout.channels, *fields, table.data_ptr(), sums
        self._launch(name, x, entries, _ENTRIES, *fields)
        return table

    def dropout_forward(
        self,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        y: Tensor | None,
        antithetic: Tensor | None,
        flips: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        output = x if fused is None or fused.residual is None else fused.residual
        form, fused = _form(x, output, fused, layout), fused or UNFUSED
        tensors = _addresses(x, y, antithetic, fused.residual)
        bias, flipped = _addresses(fused.bias, flips)
        io = *tensors, bias, ACTIVATIONS[fused.activation]
        noise, evidence = _noise(keep_logit, key), (0, 0, flipped, 0)
        if layout.channels:
            table = self._entry_table("entry_masks", x, layout, (*noise, *evidence), 0)
            threads, kind, slabs = _slabs(layout, _aligned(tensors))
            name = f"channel_forward_{kind}_{form}"
            self._launch(name, x, threads, _CHANNEL_FORWARD, *slabs, *io, table.data_ptr())
        else:
            keep = self._keep_table(keep_logit, noise)
            threads, fold = _fold(layout, *fused.bias_axis(layout))
            job = *fold, *_extent(layout.numel, tensors), *io, *noise, *_addresses(keep), *evidence
            self._launch(f"element_forward_{form}", x, threads, _ELEMENT_FORWARD, *job)
            if flips is not None:
                self._launch(f"element_flips_{form}", x, layout.examples, _ELEMENT_FORWARD, *job)

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        evidence: Evidence,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        form, fused = _form(x, grad_y, fused, layout), fused or UNFUSED
        tensors, noise = _addresses(grad_y, x, grad_x), _noise(keep_logit, key)
        found = ESTIMATORS[evidence.estimator], *_addresses(*evidence[1:])
        neighbours = *_addresses(fused.bias), ACTIVATIONS[fused.activation]
        inner = bias_stride = 1
        if layout.channels:
            threads, kind, slabs = _slabs(layout, _aligned(tensors))
            entries, shares = slabs[0], slabs[0] * slabs[3]
            partial = partial_sums(grad_logit, entries + shares)  # The gaps' terms come first.
            bias_partial = partial_sums(grad_bias, shares)
            sums, bias_sums = _addresses(partial, bias_partial)
            table = self._entry_table("entry_factors", x, layout, (*noise, *found), sums)
            io = *tensors, sums and sums + 4 * entries, bias_sums, *neighbours
            name = f"channel_backward_{kind}_{form}"
            self._launch(name, x, threads, _CHANNEL_BACKWARD, *slabs, *io, table.data_ptr())
        else:
            keep = self._keep_table(keep_logit, noise)
            biases, bias_stride = fused.bias_axis(layout)
            threads, fold = _fold(layout, biases, bias_stride)
            shares = cdiv(threads, THREADS)
            if keep is not None:
                shares, inner = threads * GROUP, layout.inner
            partial = partial_sums(grad_logit, shares)
            bias_partial = partial_sums(grad_bias, threads * GROUP)
            io = *tensors, *_addresses(partial, bias_partial), *neighbours
            job = *fold, *_extent(layout.numel, tensors), *io, *noise, *_addresses(keep), *found
            odd = "odd_" * (evidence.gap is not None and layout.example_stride % GROUP != 0)
            self._launch(f"element_backward_{odd}{form}", x, threads, _ELEMENT_BACKWARD, *job)
        add_up(partial, inner, grad_logit)
        add_up(bias_partial, bias_stride, grad_bias)

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        self._sample("forward", mean, variance, key, y)

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        self._sample("backward", grad_y, variance, key, grad_variance)

    def _sample(self, way: str, x: Tensor, variance: Tensor, key: Tensor, out: Tensor) -> None:
        numel, tensors = x.numel(), _addresses(x, variance, out)
        name = f"sample_{way}_{_NAMES[x.dtype]}_{_NAMES[variance.dtype]}"
        job = *_extent(numel, tensors), key.data_ptr(), *tensors
        self._launch(name, x, cdiv(numel, GROUP), _SAMPLE, *job)

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        numel, tensors = (
            weight.numel(),
            _addresses(weight, log_sigma2, grad_weight, grad_log_sigma2),
        )
        partial = partial_sums(kl, cdiv(numel, TILE))
        job = *_extent(numel, tensors), *tensors, *_addresses(partial), *constants
        self._launch(f"kl_{_NAMES[weight.dtype]}", weight, cdiv(numel, GROUP), _KL, *job)
        add_up(partial, 1, kl)
