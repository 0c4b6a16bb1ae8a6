"""Dropout's CUDA kernels: their grids and jobs."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lbd_kernels._ops.dropout.fold import fold_of
from lbd_kernels._ops.dropout.form import ACTIVATIONS, ESTIMATORS, FLIPPED, Form, Wanted
from lbd_kernels._runtime import tiling
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.cuda.backend import (
    EXTENT,
    KEY,
    NAMES,
    CudaBackend,
    addresses,
    extent_fields,
    job_of,
    key_fields,
)
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import Layout
from lbd_kernels._runtime.tiling import GROUP, THREADS, TILE, Sums, cdiv, frozen_keep
from lbd_kernels._runtime.workspace import workspace

_WARP = 32
_SECOND_PASS, _FOLD, _SLABS = "q3Q", "10q", "6q"
_NOISE, _FORWARD, _BACKWARD = KEY + "QdqQ", "5Qq", "6Qq"
_ELEMENT_FORWARD = job_of(_FOLD, EXTENT, _NOISE, _FORWARD, _SECOND_PASS, "Q")
_ELEMENT_BACKWARD = job_of(_FOLD, EXTENT, _NOISE, _BACKWARD, _SECOND_PASS, "Q")
_CHANNEL_FORWARD = job_of(_SLABS, _NOISE, _FORWARD, _SECOND_PASS)
_CHANNEL_BACKWARD = job_of(_SLABS, _NOISE, _BACKWARD, _SECOND_PASS)
_PICK = job_of("9q5Q")


def _noise_of(form: Form) -> Callable[[Key, Any], tuple[Any, ...]]:
    """Return a function from a key and a logit to the fields of a ``Noise``."""
    table = form.layout.features, workspace(form.device).boundaries.data_ptr()
    if form.frozen:
        return lambda key, logit: (*key_fields(key), 0, frozen_keep(logit), *table)
    return lambda key, logit: (*key_fields(key), logit.data_ptr(), 0.0, *table)


def _suffix(form: Form) -> str:
    """Return the end of a sweep's name."""
    if (form.activation, form.bias_dim, form.residual) == (None, None, False):
        return f"{NAMES[form.dtype]}_plain"
    gelu = form.activation == "gelu" and not form.layout.channels
    return f"{NAMES[form.dtype]}_{NAMES[form.output_dtype]}{'_gelu' * gelu}"


def _fold(form: Form, sums_columns: bool = False) -> tuple[int, tuple[int, ...]]:
    """Return the number of threads, and the fields of a ``Fold``."""
    fold, layout = fold_of(form, sums_columns), form.layout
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


def dropout_forward(backend: CudaBackend, form: Form, masks: str) -> Kernel:
    layout, suffix, noise = form.layout, _suffix(form), _noise_of(form)
    activation, tail = ACTIVATIONS[form.activation], () if layout.channels else (0,)

    @functools.cache
    def launchers(aligned: bool) -> list[Callable[..., None]]:
        if layout.channels:
            threads, kind, slabs = _slabs(layout, aligned)
            name = f"channel_forward_{kind}_{suffix}"
            return [backend.launcher(name, form.device, threads, _CHANNEL_FORWARD, *slabs)]
        threads, fold = _fold(form)
        job: Any = _ELEMENT_FORWARD, *fold, *extent_fields(layout.numel, aligned)
        grids = [("forward", threads), *[("flips", layout.examples)] * (masks == FLIPPED)]
        return [backend.launcher(f"element_{n}_{suffix}", form.device, t, *job) for n, t in grids]

    def kernel(key: Key, logit: Any, *tensors: Tensor | None) -> None:
        x, y, other, bias, residual, flips = addresses(*tensors)
        rates = noise(key, logit)
        for launch in launchers(not (x | y | other | residual) % 16):
            launch(*rates, x, y, other, residual, bias, activation, 0, 0, flips, 0, *tail)

    return kernel


def dropout_backward(backend: CudaBackend, form: Form, wanted: Wanted) -> Kernel:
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
            job = _ELEMENT_BACKWARD, *fold, *extent_fields(layout.numel, aligned)
            size = threads * GROUP
            sums = Sums(size, layout.features, layout.inner), Sums(size, biases, bias_stride)
        return backend.launcher(name, form.device, threads, *job), cdiv(threads, THREADS), *sums

    def kernel(key: Key, logit: Any, *tensors: Any) -> None:
        grad_y, x, bias, gap, flips, weight, grad_x, total, _ = addresses(*tensors)
        launch, blocks, logit_sums, bias_sums = bound(not (grad_y | x | grad_x) % 16)
        grad_logit, grad_bias = tensors[-2:]
        if one_sum:
            shares = space.tally(backend.stream(index), blocks, isinstance(key, int))
        else:
            shares, total = logit_sums.shares(grad_logit), 0
        bias_shares = bias_sums.shares(grad_bias)
        io = grad_y, x, grad_x, *addresses(shares, bias_shares), bias, *options
        launch(*noise(key, logit), *io, gap, flips, weight, *(() if layout.channels else (total,)))
        if not one_sum:
            Sums.add_up(shares, grad_logit)
        Sums.add_up(bias_shares, grad_bias)

    return kernel


def pick_flips(backend: CudaBackend, form: Form, variant: None) -> Kernel:
    fixed = *form.layout[:6], ACTIVATIONS[form.activation], *form.bias_axis
    name = f"pick_{NAMES[form.dtype]}"
    launch = backend.launcher(name, form.device, form.layout.examples, _PICK, *fixed)
    return lambda *tensors: launch(*addresses(*tensors))
