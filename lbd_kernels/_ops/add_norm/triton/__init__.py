"""The Triton kernels: their tiles and arguments."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.add_norm.form import Form, Wanted
from lbd_kernels._ops.add_norm.triton import rows
from lbd_kernels._runtime.backend import Kernel
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import GROUP, cdiv, frozen_keep, power_of_two, steps_for
from lbd_kernels._runtime.triton.backend import TritonBackend, index_type
from lbd_kernels._runtime.triton.launcher import Launcher, stream_getter
from lbd_kernels._runtime.workspace import workspace

# The tile that adds up shares. It is one 32-byte sector wide, so that many programs take part.
_SPAN, _DEPTH = 8, 256


def _sweep(backend: TritonBackend, kernel: Any, form: Form, **fixed: Any) -> Launcher:
    groups = max(power_of_two(cdiv(form.width, GROUP)), backend.warp)
    # At least 2, so that a small trial runs the loop too.
    steps = max(steps_for(form.rows, form.rows), 2)
    return backend.launch(
        kernel,
        cdiv(form.rows, steps),
        form.device,
        groups,
        boundaries=None if form.frozen else workspace(form.device).boundaries,
        rows=form.rows,
        outer=form.outer,
        eps=form.eps,
        WIDTH=form.width,
        GROUPS=groups,
        ROWS=steps,
        CENTRED=form.centred,
        SWAP=form.outer > 1,
        INDEX=index_type(2 * (form.rows + steps) * groups * GROUP),
        **fixed,
    )


def add_norm_forward(backend: TritonBackend, form: Form, variant: None) -> Kernel:
    launch = _sweep(backend, rows.add_norm_forward_kernel, form)
    zero, frozen = workspace(form.device).zero_key, form.frozen

    def kernel(key: Key, logit: Any, *tensors: Tensor | None) -> None:
        number, on_device = (key, zero) if type(key) is int else (0, key)
        launch(tensors, number, on_device, frozen_keep(logit) if frozen else logit)

    return kernel


def add_norm_backward(backend: TritonBackend, form: Form, wanted: Wanted) -> Kernel:
    code = rows.add_norm_backward_kernel
    sums = {"BIAS": int(wanted.bias), "WEIGHT": int(wanted.weight), "SHIFT": int(wanted.shift)}
    launch, count = _sweep(backend, code, form, **sums), sum(sums.values())
    programs, width = launch.grid[0], form.width
    add_up = backend.launch(
        rows.add_norm_totals_kernel,
        (cdiv(width, _SPAN), count, 1),
        form.device,
        programs=programs,
        WIDTH=width,
        VECTORS=count,
        SPAN=_SPAN,
        DEPTH=_DEPTH,
    )
    space, frozen, spare = workspace(form.device), form.frozen, [None] * (3 - count)
    zero, stream, index = space.zero_key, stream_getter(code), form.device.index or 0

    def kernel(key: Key, logit: Any, grad_y: Tensor, *rest: Any) -> None:
        *inputs, grad_x, grad_logit, grad_bias, grad_residual, grad_weight, grad_shift = rest
        number, on_device = (key, zero) if type(key) is int else (0, key)
        shares = grad_y.new_empty(programs * count * width, dtype=torch.float32) if count else None
        tally = space.tally(stream(index), programs, on_device is zero) if wanted.logit else None
        swept = grad_y, *inputs, grad_x, grad_residual, shares, tally
        launch(swept, number, on_device, frozen_keep(logit) if frozen else logit, grad_logit)
        if count:
            vectors = [t for t in (grad_bias, grad_weight, grad_shift) if t is not None]
            add_up((shares, *vectors, *spare))

    return kernel
