"""All that calls of one form share: what the gate expects of their tensors, and bound kernels."""

import functools
from typing import Any

import torch
from torch import Tensor, empty_like

from lbd_kernels._ops.dropout.form import (
    ANTITHETIC,
    BOTH,
    ORDINARY,
    Form,
    Gradients,
    SecondPass,
    Wanted,
    make_form,
)
from lbd_kernels._ops.dropout.kernels import BACKWARD, FORWARD, PICK
from lbd_kernels._runtime import choice, gate, keys
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.gate import admit, fits, make_plain
from lbd_kernels._runtime.keys import Key


class _Kernels(dict[Any, Any]):
    """The variants of one kernel, each bound at its first use."""

    def __init__(self, chosen: str | None, entry: Entry, form: Form) -> None:
        self.chosen, self.entry, self.form = chosen, entry, form

    def __missing__(self, variant: Any) -> Any:
        known = Wanted(*variant) if isinstance(variant, tuple) else variant
        self[variant] = choice.bind(self.chosen, self.entry, self.form, known)
        return self[variant]


class Plan:
    """Its methods allocate and launch. ``chosen`` is the backend that the user named, if any."""

    def __init__(self, form: Form, chosen: str | None) -> None:
        layout, device, wide = form.layout, form.device, form.wide_dtype
        self.form, self.numel = form, layout.numel
        self.mask_only = form.frozen and form == form.mask_only()
        self.draw_key = keys.key_source(device)

        def swept(name: str, dtype: torch.dtype) -> gate.Slot:
            return gate.Slot(name, layout.shape, layout.strides, dtype, device)

        def vector(name: str, size: int, dtype: torch.dtype) -> gate.Slot:
            return gate.Slot(name, (size,), (1,), dtype, device)

        self.x = swept("a dropout's input", form.dtype)
        self.residual = swept("a dropout's residual", form.output_dtype)
        self.grad_y = swept("the gradient of a dropout's output", form.output_dtype)
        self.logit = vector("keep_logit", layout.features, wide)
        self.bias = vector("a dropout's bias", form.bias_axis[0], wide)
        self.gap = vector("a token's gradient", layout.examples, wide)
        self.flips = vector("the flipped entries", layout.examples, torch.int64)
        self.draws = gate.Slot("flip's draws", (layout.examples, 3), (3, 1), torch.int64, device)

        self._forward = _Kernels(chosen, FORWARD, form)
        self._mask_only = _Kernels(chosen, FORWARD, form.mask_only())
        # A residual matters to backward only if it widened the output.
        back = form._replace(residual=form.output_dtype != form.dtype)
        self._backward = _Kernels(chosen, BACKWARD, back)
        back = form._replace(dtype=form.output_dtype, residual=False)
        self._without_x = _Kernels(chosen, BACKWARD, back)
        self._pick = _Kernels(chosen, PICK, form)
        self._zeros: dict[tuple[int, ...], Tensor] = {}

    def forward(
        self,
        masks: str,
        key: Key,
        keep_logit: Tensor | float,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        flips: Tensor | None = None,
    ) -> Any:
        """Return the output, or a pair of them for ``BOTH``. The operands have been admitted."""
        like = x if residual is None else residual
        y = None if masks == ANTITHETIC else empty_like(like)
        antithetic = empty_like(like) if y is None or masks == BOTH else None
        if self.numel:
            self._forward[masks](key, keep_logit, x, y, antithetic, bias, residual, flips)
        return y if antithetic is None else antithetic if y is None else (y, antithetic)

    def backward(
        self,
        key: Key,
        keep_logit: Any,
        grad_y: Tensor,
        x: Tensor | None,
        bias: Any,
        second: SecondPass | None,
        wanted: tuple[bool, bool, bool, str, bool],
    ) -> Gradients:
        """Admit the operands, and return the wanted gradients. ``x`` is None if none needs it."""
        if not fits(grad_y, self.grad_y):
            grad_y = make_plain(grad_y, self.grad_y)
        if type(keep_logit) is not float and not fits(keep_logit, self.logit):
            keep_logit = make_plain(keep_logit, self.logit)
        if x is None and not wanted[2]:
            masked = empty_like(grad_y)
            if self.numel:
                self._mask_only[ORDINARY](key, keep_logit, grad_y, masked, None, None, None, None)
            return masked, None, None

        kernels = self._without_x if x is None else self._backward
        x = grad_y if x is None else x if fits(x, self.x) else make_plain(x, self.x)
        if bias is not None:
            bias = admit(bias, self.bias)
        gap = flips = weight = None
        if second is not None:
            gap = admit(second.gap, self.gap)
            if second.flips is not None and second.weight is not None:
                flips, weight = admit(second.flips, self.flips), admit(second.weight, self.gap)
        allocate = empty_like if self.numel else torch.zeros_like
        grad_x = empty_like(x) if wanted[0] else None
        grad_logit = allocate(keep_logit) if wanted[1] else None
        grad_bias = allocate(bias) if wanted[2] else None
        if self.numel:
            kernels[wanted](
                key, keep_logit, grad_y, x, bias, gap, flips, weight, grad_x, grad_logit, grad_bias
            )
        return grad_x, grad_logit, grad_bias

    def pick_flips(self, x: Tensor, bias: Tensor | None, draws: Tensor) -> tuple[Tensor, Tensor]:
        """As ``Call.pick_flips``. ``x`` and the bias have been admitted."""
        draws = admit(draws, self.draws)
        entries = draws.new_empty(self.flips.shape)
        weights = draws.new_empty(self.gap.shape, dtype=self.gap.dtype)
        if not self.numel:
            return entries.fill_(-1), weights.fill_(1)
        self._pick[None](x, bias, draws, entries, weights)
        return entries, weights

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        """Return a new tensor without a launch, on memory that it shares with earlier ones."""
        if shape not in self._zeros:
            with torch.inference_mode(False):
                self._zeros[shape] = torch.zeros(shape, dtype=self.gap.dtype, device=self.x.device)
        return self._zeros[shape].detach()


plan_of = functools.lru_cache(maxsize=4096)(Plan)


@functools.lru_cache(maxsize=4096)
def plan_for(chosen: str | None, *description: Any) -> tuple[Plan, bool]:
    """Take the arguments of ``make_form``, and also return whether such a tensor needs no copy."""
    plan = plan_of(make_form(*description), chosen)
    return plan, description[1:3] == (plan.x.strides, plan.x.dtype)


def backend_name(device: torch.device) -> str:
    """Return the backend that runs a plain dropout in float32."""
    form = make_form((8,), (1,), torch.float32, device, None)
    return choice.select(choice.chosen, FORWARD, form, ORDINARY).name
