"""The CUDA kernels as a backend: their grids and launches.

A launch is one call through ctypes, with the fields of a job of ``csrc/cuda`` packed in order.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._backends import Kernel, tiling
from lbd_kernels._backends.tiling import GROUP, KL_TENSORS, THREADS, TILE, Sums, cdiv, frozen_keep
from lbd_kernels._backends.workspace import workspace
from lbd_kernels._dropout.form import ACTIVATIONS, ESTIMATORS, FLIPPED, Form, Wanted
from lbd_kernels._layout import Layout
from lbd_kernels._noise import Key
from lbd_kernels._variational.form import Constants, KlForm, SampleForm

_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_WARP = 32


def _job(*members: str) -> struct.Struct:
    return struct.Struct("=qQ" + "".join(members))  # After the threads and the stream.


_EXTENT, _KEY, _SECOND_PASS, _FOLD, _SLABS = "2q", "qQ", "q3Q", "10q", "6q"
_NOISE, _FORWARD, _BACKWARD = _KEY + "QdqQ", "5Qq", "6Qq"
_ELEMENT_FORWARD = _job(_FOLD, _EXTENT, _NOISE, _FORWARD, _SECOND_PASS, "Q")
_ELEMENT_BACKWARD = _job(_FOLD, _EXTENT, _NOISE, _BACKWARD, _SECOND_PASS, "Q")
_CHANNEL_FORWARD = _job(_SLABS, _NOISE, _FORWARD, _SECOND_PASS)
_CHANNEL_BACKWARD = _job(_SLABS, _NOISE, _BACKWARD, _SECOND_PASS)
_PICK = _job("9q5Q")
_SAMPLE = _job(_EXTENT, _KEY, "3Q")
_KL = _job("Q3d", ("q" + _EXTENT + "4Q") * KL_TENSORS)


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _extent(numel: int, aligned: bool) -> tuple[int, int]:
    return numel, numel - numel % GROUP if aligned else 0


def _key(key: Key) -> tuple[int, int]:
    return (key, 0) if isinstance(key, int) else (0, key.data_ptr())


def _noise_of(form: Form) -> Callable[[Key, Any], tuple[Any, ...]]:
    """Return a function from a key and a logit to the fields of a ``Noise``."""
    table = form.layout.features, workspace(form.device).boundaries.data_ptr()
    if form.frozen:
        return lambda key, logit: (*_key(key), 0, frozen_keep(logit), *table)
    return lambda key, logit: (*_key(key), logit.data_ptr(), 0.0, *table)


def _suffix(form: Form) -> str:
    """Return the end of a sweep's name."""
    if (form.activation, form.bias_dim, form.residual) == (None, None, False):
        return f"{_NAMES[form.dtype]}_plain"
    gelu = form.activation == "gelu" and not form.layout.channels
    return f"{_NAMES[form.dtype]}_{_NAMES[form.output_dtype]}{'_gelu' * gelu}"


def _fold(form: Form, sums_columns: bool = False) -> tuple[int, tuple[int, ...]]:
    """Return the number of threads, and the fields of a ``Fold``."""
    fold, layout = tiling.fold(form, sums_columns), form.layout
    whole, rest = divmod(fold.groups * GROUP, layout.example_stride)
    axes = layout.inner, *form.bias_axis, layout.examples, layout.example_stride
    return fold.groups * fold.bands, (*fold, *axes, whole % layout.examples, rest)


def _slabs(layout: Layout, aligned: bool) -> tuple[int, str, tuple[int, ...]]:
    """Return the number of threads, the middle of the sweep's name, and the fields of ``Slabs``."""
    channels, last = layout.channels, layout.inner == 1
    entries, area = layout.examples * channels, layout.example_stride // channels
    lanes = GROUP if aligned and (channels if last else area) % GROUP == 0 else 1
    steps = tiling.steps_for(area, layout.numel // (lanes * THREADS))
    if lanes == 1:  # A thread's draw costs as much as a group of elements does.
        groups = tiling.steps_for(cdiv(area, GROUP), layout.numel // TILE)
        steps = max(steps, GROUP * min(groups, 4))
    if last:
        team, slabs = 1, cdiv(area, steps)
        threads = entries // lanes * slabs
    else:  # A team reads at least 4 neighbours at a time, and no more than a warp does.
        runs = area // lanes
        team = min(tiling.power_of_two(max(cdiv(runs, steps), min(runs, 4 // lanes))), _WARP)
        slabs = cdiv(runs, team * steps)
        steps, threads = cdiv(runs, team * slabs), entries * slabs * team
    kind = f"{lanes}_{'last' if last else 'first'}"
    return threads, kind, (entries, channels, area, slabs, steps, team.bit_length() - 1)


class CudaBackend:
    """``stream`` gives the address of a device's current stream."""

    def __init__(self, library: Any, stream: Callable[[int], int]) -> None:
        self.library, self.stream = library, stream
        library.describe_error.restype = ctypes.c_char_p

    def launcher(
        self, name: str, device: torch.device, threads: int, job: struct.Struct, *fixed: int
    ) -> Callable[..., None]:
        """Return a function that takes the job's fields after the ``fixed`` ones."""
        start, pack, size, stream = getattr(self.library, name), job.pack, job.size, self.stream
        index = device.index or 0
        several = device.type == "cuda" and torch.cuda.device_count() > 1

        def launch(*fields: Any) -> None:
            request = pack(threads, stream(index), *fixed, *fields)
            if several and torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    error = start(request, size)
            else:
                error = start(request, size)
            if error:
                raise RuntimeError(
                    f"The CUDA kernel {name} did not start: "
                    f"{self.library.describe_error(error).decode()}. If the driver is older than "
                    "nvcc, set CUDA_HOME to an older toolkit. If an earlier kernel may be at "
                    "fault, run with CUDA_LAUNCH_BLOCKING=1."
                )

        return launch

    def dropout_forward(self, form: Form, masks: str) -> Kernel:
        layout, suffix, noise = form.layout, _suffix(form), _noise_of(form)
        activation, tail = ACTIVATIONS[form.activation], () if layout.channels else (0,)

        @functools.cache
        def launchers(aligned: bool) -> list[Callable[..., None]]:
            if layout.channels:
                threads, kind, slabs = _slabs(layout, aligned)
                name = f"channel_forward_{kind}_{suffix}"
                return [self.launcher(name, form.device, threads, _CHANNEL_FORWARD, *slabs)]
            threads, fold = _fold(form)
            job: Any = _ELEMENT_FORWARD, *fold, *_extent(layout.numel, aligned)
            grids = [("forward", threads), *[("flips", layout.examples)] * (masks == FLIPPED)]
            return [self.launcher(f"element_{n}_{suffix}", form.device, t, *job) for n, t in grids]

        def kernel(key: Key, logit: Any, *tensors: Tensor | None) -> None:
            x, y, other, bias, residual, flips = _addresses(*tensors)
            rates = noise(key, logit)
            for launch in launchers(not (x | y | other | residual) % 16):
                launch(*rates, x, y, other, residual, bias, activation, 0, 0, flips, 0, *tail)

        return kernel

    def dropout_backward(self, form: Form, wanted: Wanted) -> Kernel:
        layout, suffix, noise = form.layout, _suffix(form), _noise_of(form)
        options = ACTIVATIONS[form.activation], ESTIMATORS[wanted.estimator]
        one_sum = wanted.logit and layout.features == 1 and not layout.channels
        space, index = workspace(form.device), form.device.index or 0
        biases, bias_stride = form.bias_axis

        @functools.cache
        def bound(aligned: bool) -> tuple[Callable[..., None], int, Sums, Sums]:
            job: Any
            if layout.channels:
                threads, kind, slabs = _slabs(layout, aligned)
                name, job = f"channel_backward_{kind}_{suffix}", (_CHANNEL_BACKWARD, *slabs)
                size = slabs[0] * slabs[3]
                sums = Sums(size, layout.features), Sums(size, biases)
            else:
                threads, fold = _fold(form, wanted.bias or (wanted.logit and not one_sum))
                odd = "odd_" * (wanted.paired and layout.example_stride % GROUP != 0)
                name = f"element_backward_{odd}{suffix}"
                job = _ELEMENT_BACKWARD, *fold, *_extent(layout.numel, aligned)
                size = threads * GROUP
                sums = Sums(size, layout.features, layout.inner), Sums(size, biases, bias_stride)
            return self.launcher(name, form.device, threads, *job), cdiv(threads, THREADS), *sums

        def kernel(key: Key, logit: Any, *tensors: Any) -> None:
            grad_y, x, bias, gap, flips, weight, grad_x, total, _ = _addresses(*tensors)
            launch, blocks, logit_sums, bias_sums = bound(not (grad_y | x | grad_x) % 16)
            grad_logit, grad_bias = tensors[-2:]
            if one_sum:
                shares = space.tally(self.stream(index), blocks, isinstance(key, int))
            else:
                shares, total = logit_sums.shares(grad_logit), 0
            bias_shares = bias_sums.shares(grad_bias)
            io = grad_y, x, grad_x, *_addresses(shares, bias_shares), bias, *options
            launch(
                *noise(key, logit), *io, gap, flips, weight, *(() if layout.channels else (total,))
            )
            if not one_sum:
                Sums.add_up(shares, grad_logit)
            Sums.add_up(bias_shares, grad_bias)

        return kernel

    def pick_flips(self, form: Form, variant: None) -> Kernel:
        fixed = *form.layout[:6], ACTIVATIONS[form.activation], *form.bias_axis
        name = f"pick_{_NAMES[form.dtype]}"
        launch = self.launcher(name, form.device, form.layout.examples, _PICK, *fixed)
        return lambda *tensors: launch(*_addresses(*tensors))

    def sample(self, form: SampleForm, backward: bool) -> Kernel:
        way, numel = "backward" if backward else "forward", form.numel
        name = f"sample_{way}_{_NAMES[form.dtype]}_{_NAMES[form.variance_dtype]}"
        launch = self.launcher(name, form.device, cdiv(numel, GROUP), _SAMPLE)

        def kernel(key: Key, *tensors: Tensor) -> None:
            x, variance, out = _addresses(*tensors)
            launch(*_extent(numel, not (x | variance | out) % 16), *_key(key), x, variance, out)

        return kernel

    def variational_kl(self, form: KlForm, gradients: bool) -> Kernel:
        firsts = [*itertools.accumulate([cdiv(size, TILE) for size in form.sizes], initial=0)]
        launches, count, sums = [], len(form.sizes), Sums(firsts[-1], 1)
        for start in range(0, count, KL_TENSORS):
            members = range(start, min(start + KL_TENSORS, count))
            threads = (firsts[members.stop] - firsts[start]) * THREADS
            launches.append(
                (members, self.launcher(f"kl_{_NAMES[form.dtype]}", form.device, threads, _KL))
            )

        def kernel(
            weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
        ) -> None:
            out = kl.view(1)
            shares, lists = sums.shares(out), (weights, log_sigma2s, *rest)
            for members, launch in launches:
                first, fields = firsts[members.start], list[int]()
                for i in members:
                    a, b, c, d = _addresses(*[tensors and tensors[i] for tensors in lists])
                    extent = _extent(form.sizes[i], not (a | b | c | d) % 16)
                    fields += firsts[i] - first, *extent, a, b, c, d
                fields += (2**31, 0, 0, 0, 0, 0, 0) * (KL_TENSORS - len(members))
                launch(shares.data_ptr() + 4 * first, *constants, *fields)
            Sums.add_up(shares, out)

        return kernel
