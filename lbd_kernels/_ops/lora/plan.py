"""All that calls of one form share: what the gate expects of their tensors, and bound kernels."""

import functools
from typing import Any

import torch
from torch import Tensor, empty_like

from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._ops.lora.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime import choice, gate
from lbd_kernels._runtime.gate import admit, has_memory, require_memory
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import make_layout


class Plan:
    """Its methods admit, allocate and launch. ``batch`` is the input's shape without its last."""

    def __init__(self, form: Form, batch: tuple[int, ...], chosen: str | None) -> None:
        def slot(name: str, dtype: torch.dtype, *shape: int) -> gate.Slot:
            strides = make_layout(shape, [0] * len(shape)).strides
            return gate.Slot(name, shape, strides, dtype, form.device)

        self.form, self.device_type = form, form.device.type
        self.x = slot("an adapter's input", form.dtype, *batch, form.inputs)
        self.masked = slot("an adapter's masked input", form.product_dtype, *self.x.shape)
        self.y = slot("the gradient of an adapter's output", form.dtype, *batch, form.outputs)
        self.a = slot("lora_A's weight", form.adapter_dtype, form.rank, form.inputs)
        self.b = slot("lora_B's weight", form.adapter_dtype, form.outputs, form.rank)
        self.low = slot("lora_A's output", form.product_dtype, form.rows, form.rank)
        self.bias = slot("the base layer's bias", form.dtype, form.outputs)
        self.logit = slot("keep_logit", torch.float32, 1)
        self._forward = functools.cache(lambda draws: choice.bind(chosen, FORWARD, form, draws))
        self._backward = functools.cache(
            lambda *wanted: choice.bind(
                chosen, BACKWARD, form._replace(bias=False), Wanted(*wanted)
            )
        )

    @staticmethod
    def _check(weight: Tensor) -> None:
        """Only torch's product reads the base layer's weight, so any strides will do."""
        if not has_memory(weight, weight.nbytes):
            require_memory(weight, "the base layer's weight")

    def forward(
        self, key: Key, scaling: float, operands: Any, masked: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the first product. With ``masked``, no mask is drawn."""
        (x, logit, weight, bias, a, b), rows = operands, self.form.rows
        x, a, b = admit(x, self.x).view(rows, -1), admit(a, self.a), admit(b, self.b)
        bias = None if bias is None else admit(bias, self.bias)
        self._check(weight)
        y, low = x.new_empty(self.y.shape), x.new_empty(self.low.shape, dtype=self.low.dtype)
        source = x if masked is None else admit(masked, self.masked).view(rows, -1)
        flat = y.view(rows, -1)  # The caller may edit y in place, so y itself must not be a view.
        self._forward(masked is None)(key, logit, scaling, source, a, b, bias, low, flat)
        flat.addmm_(x, weight.t())
        return y, low

    def backward(
        self, key: Key, scaling: float, operands: Any, wants_x: bool, wants_logit: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
        """Return the gradients of ``x``, the logit, ``a`` and ``b``."""
        (grad_y, x, logit, weight, a, b, low), rows = operands[:7], self.form.rows
        grad_y, x = admit(grad_y, self.y).view(rows, -1), admit(x, self.x).view(rows, -1)
        a, b, low = admit(a, self.a), admit(b, self.b), admit(low, self.low)
        logit = logit if self.form.frozen else admit(logit, self.logit)
        self._check(weight)
        grad_x = empty_like(x) if wants_x else None
        grad_a, grad_b = empty_like(a), empty_like(b)
        grad_logit = empty_like(logit) if wants_logit else None
        self._backward(wants_x, wants_logit)(
            key, logit, scaling, x, a, b, low, grad_y, grad_x, grad_a, grad_b, grad_logit
        )
        if grad_x is not None:
            grad_x = grad_x.addmm_(grad_y, weight).view(self.x.shape)
        return grad_x, grad_logit, grad_a, grad_b
