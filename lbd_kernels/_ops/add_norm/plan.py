"""All that calls of one shape share: whether the kernels take them, and what the gate expects."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, empty_like

from lbd_kernels._ops.add_norm.form import WIDEST_ON_CPU, WIDEST_ON_GPU, Form, Norm, Wanted
from lbd_kernels._ops.add_norm.kernels import BACKWARD, FORWARD
from lbd_kernels._ops.dropout.form import make_form
from lbd_kernels._runtime import choice, keys
from lbd_kernels._runtime.backend import KERNEL_DTYPES
from lbd_kernels._runtime.gate import Slot, admit, fits, make_plain
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import make_layout


def stock_norm(x: Tensor, row: tuple[int, ...], norm: Norm) -> Tensor:
    centred, eps, weight, shift = norm
    if centred:
        return torch.layer_norm(x, row, weight, shift, eps)
    return torch.rms_norm(x, row, weight, eps)


@functools.cache
def output_dtype(
    device: torch.device, centred: bool, autocast: bool, *dtypes: torch.dtype | None
) -> torch.dtype | None:
    """Ask torch's norm, given the dtypes of the sum, weight and shift. None if it refuses those.

    The answer varies with the device and torch's version. A new thread has none of the caller's
    modes, which would see this in one run of a block and not in its recomputation.
    """

    def ask() -> torch.dtype | None:
        x: Any
        x, weight, shift = (torch.ones(8, dtype=d, device=device) if d else None for d in dtypes)
        try:
            with torch.autocast(device.type, enabled=autocast):
                return stock_norm(x, (8,), (centred, 1.0, weight, shift)).dtype
        except RuntimeError:
            return None

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ask).result()


class Plan:
    """Its methods allocate and launch. ``chosen`` is the backend that the user named, if any."""

    dense = False  # Its calls' x has the strides that the kernels expect.
    all_lost = False  # torch has won both this op's race, and dropout's for the same operands.

    def __init__(self, form: Form, shape: tuple[int, ...], chosen: str | None) -> None:
        self.form, self.chosen, device = form, chosen, form.device
        dense = make_layout(shape, [0] * len(shape)).strides
        strides = dense if form.outer == 1 else (form.width, form.outer * form.width, 1)
        self.x = Slot("a dropout's input", shape, strides, form.dtype, device)
        self.sum = Slot("a dropout's residual or sum", shape, dense, form.sum_dtype, device)
        self.y = Slot("the gradient of a norm's output", shape, dense, form.output_dtype, device)
        self.logit = Slot("keep_logit", (1,), (1,), torch.float32, device)
        self.bias = Slot("a dropout's bias", shape[-1:], (1,), form.bias_dtype, device)
        self.vector = Slot("a norm's weight or bias", shape[-1:], (1,), form.norm_dtype, device)
        self.dropout = make_form(  # The same call without its norm.
            *(shape, strides, form.dtype, device, None if form.frozen else ()),
            bias_dim=len(shape) - 1 if form.bias else None,
            residual_dtype=form.sum_dtype if form.residual else None,
        )
        self.slots = self.x, self.logit, self.bias, self.sum, self.vector, self.vector
        self.races = chosen is None and keys.is_gpu(device)
        self.draw_key = keys.key_source(device)
        self._backward: dict[tuple[bool, ...], Any] = {}

    @functools.cached_property
    def can_run(self) -> bool:
        """The reference is no fallback here: dropout's kernels and torch's norm are faster."""
        return choice.has_kernel(self.chosen, FORWARD, self.form, None)

    @functools.cached_property
    def _forward(self) -> Any:
        return choice.bind(self.chosen, FORWARD, self.form, None)

    def _new(self, slot: Slot, like: Any = None) -> Tensor:
        if like is not None and like.dtype is slot.dtype:
            return empty_like(like)  # It is much faster than empty_strided.
        return torch.empty_strided(slot.shape, slot.strides, dtype=slot.dtype, device=slot.device)

    def forward(
        self, key: Key, logit: Any, x: Tensor, residual: Tensor | None, *vectors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the sum. The operands have been admitted."""
        total = self._new(self.sum, residual)
        y = self._new(self.y, total)
        self._forward(key, logit, x, residual, total, y, *vectors)
        return y, total

    def backward(self, wanted: tuple[bool, ...], operands: Any) -> tuple[Tensor | None, ...]:
        """Admit the operands, and return the gradients, in the order of ``Wanted``."""
        grad_y, total, weight, x, bias, logit, key = operands
        grad_y = grad_y if fits(grad_y, self.y) else make_plain(grad_y, self.y)
        total = total if fits(total, self.sum) else make_plain(total, self.sum)
        if weight is not None and not fits(weight, self.vector):
            weight = make_plain(weight, self.vector)
        x = None if x is None else admit(x, self.x)
        bias = None if bias is None else admit(bias, self.bias)
        logit = logit if self.form.frozen else admit(logit, self.logit)
        new = self._new
        gradients = (
            new(self.x, total if self.form.outer == 1 else x) if wanted[0] else None,
            empty_like(logit) if wanted[1] else None,
            new(self.bias, weight) if wanted[2] else None,
            empty_like(total) if wanted[3] else None,
            empty_like(weight) if wanted[4] else None,  # type: ignore[arg-type]
            new(self.vector, weight) if wanted[5] else None,
        )
        if (kernel := self._backward.get(wanted)) is None:
            kernel = choice.bind(self.chosen, BACKWARD, self.form, Wanted(*wanted))
            self._backward[wanted] = kernel
        kernel(key, logit, grad_y, total, weight, x, bias, *gradients)
        return gradients


def _torch_is_quicker(form: Form) -> bool:
    """Whether torch's float32 LayerNorm is faster on a CPU, as it is on many short rows.

    The gap is up to 1.4 times on an AMD EPYC.
    """
    short = form.width < 64 or (form.width < 256 and form.width % 16 != 0)
    wide = form.sum_dtype == torch.float32
    return short and wide and form.centred and form.rows * form.width >= 2**13


@functools.lru_cache(maxsize=4096)
def plan_for(
    chosen: str | None,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: torch.device,
    autocast: bool,
    frozen: bool,
    centred: bool,
    eps: float,
    *dtypes: Any,
) -> Plan | None:
    """Return None if the kernels do not take such a call.

    ``dtypes`` are those of x, the bias, the residual, the weight and the shift, or None for each
    that is absent.
    """
    dtype, bias, residual, weight, shift = dtypes
    layout, on_gpu = make_layout(shape, strides), keys.is_gpu(device)
    order = [d for d in layout.order if shape[d] > 1]
    in_order = order == sorted(order)
    if (
        not (on_gpu or device.type == "cpu")
        or not (layout.numel and 1 < shape[-1] <= (WIDEST_ON_GPU if on_gpu else WIDEST_ON_CPU))
        or not (in_order or layout.order == (1, 0, 2))
        or not {*dtypes} <= {*KERNEL_DTYPES, None}
        or len({weight, shift} - {None}) > 1
    ):
        return None
    sum_dtype = torch.promote_types(dtype, residual or dtype)
    if (output := output_dtype(device, centred, autocast, sum_dtype, weight, shift)) is None:
        return None
    sizes, outer = (math.prod(shape[:-1]), shape[-1]), 1 if in_order else shape[0]
    kinds = dtype, sum_dtype, output, bias or dtype, weight or shift or dtype
    present = bool(bias), bool(residual), bool(weight), bool(shift)
    form = Form(*sizes, device, *kinds, frozen, centred, float(eps), *present, outer)
    if chosen is None and not on_gpu and _torch_is_quicker(form):
        return None
    plan = Plan(form, tuple(shape), chosen)
    plan.dense = strides == plan.x.strides
    return plan
