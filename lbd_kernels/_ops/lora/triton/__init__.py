"""LoRA's Triton kernels: their tiles and arguments. The tiles come from the audit, not a timing."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.lora.form import BAND, MOST_DEPTH, Form, Wanted
from lbd_kernels._ops.lora.triton.products import across_kernel, down_kernel, up_kernel
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import GROUP, cdiv, frozen_keep, power_of_two
from lbd_kernels._runtime.triton.backend import TritonBackend, index_type
from lbd_kernels._runtime.triton.launcher import Launcher, stream_getter
from lbd_kernels._runtime.workspace import workspace


def _launcher(
    backend: TritonBackend, kernel: Any, form: Form, of_input: bool, masks: bool
) -> Launcher:
    """The wide operand is as wide as the input, and meets ``a``, or else it meets ``b``."""
    size = form.inputs if of_input else form.outputs
    unit, depth = 1 if size % GROUP else GROUP, min(max(power_of_two(form.rank), 16), MOST_DEPTH)
    height, width = (64, 64) if unit == GROUP and form.product_dtype.itemsize == 2 else (32, 32)
    if kernel is up_kernel and masks and not form.frozen:  # It holds a tile of the input too.
        height = 32
    band = form.summed_rows if kernel is across_kernel else BAND
    steps = cdiv(min(form.rows, band), height)
    columns, bands, depths = cdiv(size, width), cdiv(form.rows, band), cdiv(form.rank, depth)
    grids = {
        down_kernel: (cdiv(form.rows, height), depths, 1),
        up_kernel: (columns * bands, 1, 1),
        across_kernel: (columns, bands, depths),
    }
    return backend.launch(
        kernel,
        grids[kernel],
        form.device,
        stages=2,
        boundaries=workspace(form.device).boundaries if masks and not form.frozen else None,
        rows=form.rows,
        units=size // unit,
        **({} if kernel is down_kernel else {"tiles_down": steps}),
        UNIT=unit,
        RANK=form.rank,
        TURNED=of_input,
        HEIGHT=height,
        WIDTH=width,
        DEPTH=depth,
        INDEX=index_type((form.rows + band) * (max(size, form.rank) + width)),
    )


def _noise(form: Form, key: Key, logit: Any, zero: Tensor) -> tuple[Any, Any, Any]:
    rates = frozen_keep(logit) if form.frozen else logit
    return (key, zero, rates) if type(key) is int else (0, key, rates)


_NO_NOISE = 0, None, None


def lora_forward(backend: TritonBackend, form: Form, draws: bool) -> Kernel:
    down = _launcher(backend, down_kernel, form, True, draws)
    up = _launcher(backend, up_kernel, form, False, False)
    zero = workspace(form.device).zero_key

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, bias, low, y = tensors
        down((x, a, low), *(_noise(form, key, logit, zero) if draws else _NO_NOISE), scaling)
        up((y, b, low, bias, None, None), *_NO_NOISE, None)

    return kernel


def _across(backend: TritonBackend, form: Form, of_input: bool) -> Kernel:
    launch = _launcher(backend, across_kernel, form, of_input, of_input)
    bands = launch.grid[1]

    def kernel(wide: Tensor, gradient: Tensor, low: Tensor, noise: Any) -> None:
        shares = gradient
        if bands > 1:
            shares = gradient.new_empty((bands, *gradient.shape), dtype=torch.float32)
        launch((wide, shares, low), *noise)
        if bands > 1 and gradient.dtype is torch.float32:
            torch.sum(shares, 0, out=gradient)
        elif bands > 1:  # With out=, each share would be rounded first.
            gradient.copy_(shares.sum(0))

    return kernel


def lora_backward(backend: TritonBackend, form: Form, wanted: Wanted) -> Kernel:
    down = _launcher(backend, down_kernel, form, False, False)
    up = _launcher(backend, up_kernel, form, True, True)
    across_a, across_b = _across(backend, form, True), _across(backend, form, False)
    space, stream, index = workspace(form.device), stream_getter(up_kernel), form.device.index or 0

    def kernel(key: Key, logit: Any, scaling: float, *tensors: Any) -> None:
        x, a, b, low, grad_y, grad_x, grad_a, grad_b, grad_logit = tensors
        noise, grad_low = _noise(form, key, logit, space.zero_key), torch.empty_like(low)
        down((grad_y, b, grad_low), *_NO_NOISE, scaling)
        across_b(grad_y, grad_b, low, _NO_NOISE)
        across_a(x, grad_a, grad_low, noise)
        if wanted.logit:
            tally = space.tally(stream(index), up.grid[0], type(key) is int)
            up((grad_x, a, grad_low, None, x, tally), *noise, grad_logit)
        elif wanted.x:
            up((grad_x, a, grad_low, None, None, None), *noise, None)

    return kernel
