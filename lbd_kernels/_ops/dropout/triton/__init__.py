"""Dropout's Triton kernels: their tiles and arguments."""

import math
from typing import Any

from torch import Tensor

from lbd_kernels._ops.dropout.fold import fold_of
from lbd_kernels._ops.dropout.form import ACTIVATIONS, ESTIMATORS, PICK_WINDOW, Form, Wanted
from lbd_kernels._ops.dropout.triton import channels, elements, picking
from lbd_kernels._runtime import tiling
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import GROUP, THREADS, TILE, Sums, cdiv, frozen_keep
from lbd_kernels._runtime.triton.backend import TritonBackend, index_type
from lbd_kernels._runtime.triton.launcher import Launcher, stream_getter
from lbd_kernels._runtime.workspace import workspace


def _element_tiling(form: Form, sums_columns: bool = False) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the arguments that describe their tiles."""
    layout, (biases, bias_stride) = form.layout, form.bias_axis
    groups, steps, bands = fold_of(form, sums_columns)
    stride = layout.example_stride
    return bands * cdiv(groups, THREADS), {
        "numel": layout.numel,
        "features": layout.features,
        "inner": layout.inner,
        "groups": groups,
        "examples": layout.examples,
        "example_stride": stride,
        "biases": biases,
        "bias_stride": bias_stride,
        "SPAN": 1 if stride % GROUP == 0 else 2 if stride > GROUP else GROUP,
        "RAGGED": layout.numel % GROUP != 0,
        "ROWS": steps,
        "GROUPS": THREADS,
        "INDEX": index_type((bands * steps + 1) * groups * GROUP + TILE),
    }


def _channel_tiling(form: Form) -> tuple[int, dict[str, Any]]:
    """As :func:`_element_tiling`. The layout's channels are innermost or outermost."""
    layout = form.layout
    area = layout.example_stride // layout.channels
    last = layout.inner == 1
    row = layout.channels if last else area
    innermost = min(max(tiling.power_of_two(row), 16), TILE if layout.channels == 1 else TILE // 4)
    if not last and row % GROUP and row < 64:  # Short runs need fewer shuffles for their sums.
        innermost = 16
    tile_channels = innermost if last else TILE // innermost
    tile_area = TILE // tile_channels
    tiles = layout.examples * cdiv(layout.channels, tile_channels)
    steps = tiling.steps_for(cdiv(area, tile_area), tiles * cdiv(area, tile_area))
    slabs = cdiv(area, tile_area * steps)
    overshoot = tile_channels * area + tile_area * steps * (layout.channels + 1)
    return tiles * slabs, {
        "features": layout.features,
        "entries": layout.examples * layout.channels,
        "channels": layout.channels,
        "area": area,
        "slabs": slabs,
        "LAST": last,
        "UNIT": math.gcd(row, GROUP),
        "CHANNELS": tile_channels,
        "AREA": tile_area,
        "STEPS": steps,
        "INDEX": index_type(layout.numel + overshoot),
    }


def _sweep(
    backend: TritonBackend, kernel: Any, form: Form, programs: int, **fixed: Any
) -> Launcher:
    fixed |= {"ACTIVATION": ACTIVATIONS[form.activation], "EACH": form.layout.features > 1}
    fixed["boundaries"] = None if form.frozen else workspace(form.device).boundaries
    return backend.launch(kernel, programs, form.device, **fixed)


def dropout_forward(backend: TritonBackend, form: Form, masks: str) -> Kernel:
    if form.layout.channels:
        code, (programs, tiles) = channels.channel_forward_kernel, _channel_tiling(form)
    else:
        code, (programs, tiles) = elements.element_forward_kernel, _element_tiling(form)
    launch = _sweep(backend, code, form, programs, **tiles)
    zero, frozen = workspace(form.device).zero_key, form.frozen

    def kernel(
        key: Key,
        logit: Any,
        x: Tensor,
        y: Any,
        other: Any,
        bias: Any,
        residual: Any,
        flips: Any,
    ) -> None:
        number, on_device = (key, zero) if type(key) is int else (0, key)
        rates = frozen_keep(logit) if frozen else logit
        launch((x, y, other, residual), number, on_device, rates, bias, flips)

    return kernel


def dropout_backward(backend: TritonBackend, form: Form, wanted: Wanted) -> Kernel:
    layout, (biases, bias_stride) = form.layout, form.bias_axis
    one_sum = wanted.logit and layout.features == 1 and not layout.channels
    if layout.channels:
        code, (programs, tiles) = channels.channel_backward_kernel, _channel_tiling(form)
        size, inner, bias_stride = tiles["slabs"] * tiles["entries"], 1, 1
    else:
        sums_columns = wanted.bias or (wanted.logit and not one_sum)
        code = elements.element_backward_kernel
        programs, tiles = _element_tiling(form, sums_columns)
        size = programs // cdiv(tiles["groups"], THREADS) * tiles["groups"] * GROUP
        inner = layout.inner
    logit_sums, bias_sums = Sums(size, layout.features, inner), Sums(size, biases, bias_stride)
    launch = _sweep(backend, code, form, programs, ESTIMATOR=ESTIMATORS[wanted.estimator], **tiles)
    space, frozen = workspace(form.device), form.frozen
    zero, stream, index = space.zero_key, stream_getter(code), form.device.index or 0

    def kernel(
        key: Key,
        logit: Any,
        grad_y: Tensor,
        x: Tensor,
        bias: Tensor | None,
        gap: Tensor | None,
        flips: Tensor | None,
        weight: Tensor | None,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        number, on_device = (key, zero) if type(key) is int else (0, key)
        rates = frozen_keep(logit) if frozen else logit
        if one_sum:
            shares, total = space.tally(stream(index), programs, on_device is zero), grad_logit
        else:
            shares, total = logit_sums.shares(grad_logit), None
        bias_shares = None if grad_bias is None else bias_sums.shares(grad_bias)
        swept = grad_y, x, grad_x, shares, bias_shares
        launch(swept, number, on_device, rates, bias, gap, flips, weight, total)
        if not one_sum:
            Sums.add_up(shares, grad_logit)
        if grad_bias is not None:
            Sums.add_up(bias_shares, grad_bias)

    return kernel


def pick_flips(backend: TritonBackend, form: Form, variant: None) -> Kernel:
    layout, (biases, bias_stride), rows = form.layout, form.bias_axis, THREADS // PICK_WINDOW
    launch = backend.launch(
        picking.pick_kernel,
        cdiv(layout.examples, rows),
        form.device,
        examples=layout.examples,
        length=layout.row_length,
        stride=layout.example_stride,
        biases=biases,
        bias_stride=bias_stride,
        ACTIVATION=ACTIVATIONS[form.activation],
        CHANNELS=bool(layout.channels),
        ROWS=rows,
    )
    return lambda *tensors: launch((), *tensors)
