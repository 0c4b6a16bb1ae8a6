"""Dropout in torch's own operations, from the reference's formulas.

The reference backend runs these, and so does the composed route. Compiled, a call draws from the
compiler's generator in place of its key, so that it is fused with its neighbours as stock dropout
is. Two graphs that draw the same keys also draw the same masks.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from lbd_kernels import reference
from lbd_kernels._ops.dropout import tokens
from lbd_kernels._ops.dropout.call import Call
from lbd_kernels._ops.dropout.form import (
    PICK_FLOOR,
    PICK_LEVELS,
    PICK_WINDOW,
    Form,
    Gradients,
    SecondPass,
)
from lbd_kernels._runtime import keys
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import from_memory_order, to_memory_order
from lbd_kernels._runtime.rates import with_estimator
from lbd_kernels._runtime.torch_private import is_transforming
from lbd_kernels.reference import bernoulli
from lbd_kernels.reference.philox import LEVELS


def _along(values: Any, dim: int | None, form: Form) -> Any:
    """Shape a vector, if there is one, to broadcast along a dimension."""
    if values is None:
        return None
    return values.reshape([size if d == dim else 1 for d, size in enumerate(form.layout.shape)])


def _logits(keep_logit: Tensor | float, form: Form) -> Tensor:
    if not isinstance(keep_logit, Tensor):
        keep_logit = torch.full((1,), keep_logit, dtype=torch.float32, device=form.device)
    return from_memory_order(keep_logit.to(form.wide_dtype), form.layout.logit_sizes, form.layout)


def _is_flipped(flips: Tensor, form: Form) -> Tensor:
    layout, sizes = form.layout, form.layout.mask_sizes
    entries = from_memory_order(torch.arange(math.prod(sizes), device=form.device), sizes, layout)
    return entries == _along(flips, layout.batch_dim, form)


def keyed_noise(form: Form, key: Key, keep_logit: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the kernels' uniforms and keep probabilities, which broadcast against the input."""
    sizes = form.layout.mask_sizes
    u = reference.uniforms(keys.key_tensor(key, form.device), math.prod(sizes))
    k = reference.keep_prob(_logits(keep_logit, form)).to(form.wide_dtype)
    return from_memory_order(u, sizes, form.layout), k


def _compiled_noise(form: Form, keep_logit: Tensor | float) -> tuple[Tensor, Tensor]:
    """The same distribution from the compiler's generator, with no arithmetic in float64."""
    words = torch.randint(2**32, form.layout.mask_sizes, device=form.device)
    # Any odd factor leaves the words uniform. One for each rank makes the ranks' masks unrelated.
    factor = (keys.place(form.device) + 1) * 0x9E3779B97F4A7C15 // 2**32 % 2**31 | 1
    u = ((words * factor % 2**32 // LEVELS).float() + 0.5) / LEVELS
    return u, bernoulli.to_level(torch.sigmoid(_logits(keep_logit, form).detach()))


def apply(form: Form, m: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    bias = _along(bias, form.bias_dim, form)
    return bernoulli.apply_mask(x.to(form.dtype), m, bias, form.activation, residual)


def kept(
    form: Form, u: Tensor, k: Tensor, antithetic: bool = False, flips: Tensor | None = None
) -> Tensor:
    z = u > 1 - k if antithetic else u < k
    return z if flips is None else z ^ _is_flipped(flips, form)


def gradients(
    form: Form,
    z: Tensor,
    k: Tensor,
    by_gap: Tensor | None,
    grad_y: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    second: SecondPass | None,
    estimator: str,
) -> Gradients:
    """Return all three gradients, from the mask and ``reference.bernoulli.gap_factor``."""
    layout, gap, flipped = form.layout, None, None
    if second is not None:
        gap = _along(second.gap, layout.batch_dim, form)
        if second.flips is not None:
            weight = _along(second.weight, layout.batch_dim, form)
            flipped = _is_flipped(second.flips, form) * weight
    bias = _along(bias, form.bias_dim, form)
    x = (grad_y if x is None else x).to(form.wide_dtype)
    grad_x, g = bernoulli.through_mask(grad_y, x, z / k, bias, form.activation)
    terms = bernoulli.logit_terms(estimator, z, k, g, by_gap, gap, flipped)
    grad_logit = to_memory_order(terms.sum_to_size(layout.logit_sizes), layout)
    grad_bias = None if bias is None else grad_x.sum_to_size(bias.shape).reshape(bias.numel())
    return grad_x.to(form.dtype), grad_logit, grad_bias


def keyed_gradients(
    form: Form,
    key: Key,
    keep_logit: Tensor | float,
    grad_y: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    second: SecondPass | None,
    estimator: str,
) -> Gradients:
    u, k = keyed_noise(form, key, keep_logit)
    by_gap = None if second is None else bernoulli.gap_factor(estimator, u, k)
    return gradients(form, u < k, k, by_gap, grad_y, x, bias, second, estimator)


def pick_flips(form: Form, x: Tensor, bias: Tensor | None, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The specification of ``Call.pick_flips``."""
    layout, (starts, levels, weights) = form.layout, draws.unbind(1)
    rows, length = torch.arange(layout.examples, device=x.device), layout.row_length
    weights = weights.to(form.wide_dtype)
    if layout.channels or not length:
        return torch.where(starts < 0, -1, rows * length + starts), weights
    places = (starts[:, None] + torch.arange(min(length, PICK_WINDOW), device=x.device)) % length
    stride = layout.example_stride
    positions = (places // stride * layout.examples + rows[:, None]) * stride + places % stride
    if bias is not None:
        count, bias_stride = form.bias_axis
        bias = bias.detach()[positions // bias_stride % count]
    values = to_memory_order(x.detach(), layout)[positions]
    sizes = bernoulli.mask_input(values, bias, form.activation)[1].abs().float()
    # The floor bounds the weights, which multiply the loss's rounding error too.
    sizes = sizes + PICK_FLOOR * sizes.sign() * sizes.mean(1, keepdim=True)
    totals = sizes.cumsum(1)
    below = totals[:, :-1] <= totals[:, -1:] * (levels[:, None].float() / PICK_LEVELS)
    chosen = below.sum(1, keepdim=True)
    factors = sizes.mean(1) / sizes.gather(1, chosen).squeeze(1)
    idle = (starts < 0) | ~factors.isfinite()
    entries = positions.gather(1, chosen).squeeze(1).masked_fill(idle, -1)
    return entries, weights * factors.masked_fill(idle, 1)


class _WithToken(Function):
    """The mask is saved as booleans, so no hook that compresses saved tensors can change it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        keep_logit: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        u: Tensor,
        k: Tensor,
        form: Form,
        estimator: str,
    ) -> tuple[Tensor, Tensor]:
        z, by_gap = u < k, bernoulli.gap_factor(estimator, u, k)
        compiled = is_dynamo_compiling()
        if compiled and by_gap is not None:
            by_gap = by_gap.half()  # Rounding is the same for both signs, and so adds no bias.
        if not compiled:
            ctx.set_materialize_grads(False)
            ctx.token_output = 1
        ctx.save_for_backward(x, bias, z, k, by_gap)
        ctx.form, ctx.estimator = form, estimator
        token = k.new_zeros(tokens.token_shape(form.layout.examples, estimator, compiled))
        return apply(form, z / k, x, bias, residual), token

    @staticmethod
    def backward(ctx: Any, grad_y: Any, grad_token: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, bias, z, k, by_gap), form = ctx.saved_tensors, ctx.form
        grad_y = torch.zeros_like(x) if grad_y is None else grad_y
        grad_x, grad_logit, grad_bias = gradients(
            form, z, k, None, grad_y, x, bias, None, "one-pass"
        )
        if grad_token is not None:
            second = tokens.read(grad_token)
            paired: Any = gradients(form, z, k, by_gap, grad_y, x, bias, second, ctx.estimator)[1]
            if grad_token.dim() > 1 and grad_logit is not None:
                paired = torch.where(tokens.was_delivered(grad_token), paired, grad_logit)
            grad_logit = paired
        grad_residual = grad_y if form.residual else None
        return grad_x, grad_logit, grad_bias, grad_residual, None, None, None, None


class ComposedCall(Call):
    can_redraw = False
    u: Tensor
    k: Tensor

    def masked(self) -> Tensor:
        m = (self.u < self.k) / self.k
        if isinstance(self.keep_logit, Tensor):
            m = with_estimator(m, self.k, _logits(self.keep_logit, self.form), self.estimator)
        return apply(self.form, m, self.x, self.bias, self.residual)

    def with_token(self) -> tuple[Tensor, Tensor]:
        if is_transforming():
            raise RuntimeError(
                "The unbiased estimators do not run under torch.func or forward-mode derivatives. "
                "Use torch.autograd, or an ordinary loss, which gives the one-pass gradient."
            )
        # The compiler cannot give a function one tensor twice.
        residual = self.x.view_as(self.x) if self.residual is self.x else self.residual
        operands = self.x, self.keep_logit, self.bias, residual, self.u, self.k
        return _WithToken.apply(*operands, self.form, self.estimator)

    def _under(self, z: Tensor) -> Tensor:
        return apply(self.form, z / self.k, self.x, self.bias, self.residual).detach()

    def antithetic(self) -> Tensor:
        return self._under(kept(self.form, self.u, self.k, antithetic=True))

    def flipped(self, flips: Tensor) -> Tensor:
        return self._under(kept(self.form, self.u, self.k, flips=flips))

    def pick_flips(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        return pick_flips(self.form, self.x, self.bias, draws)


def new_call(form: Form, key: Key | None, keep_logit: Tensor | float, *operands: Any) -> Call:
    """Take the arguments of :class:`Call`, and draw the noise."""
    compiled = is_dynamo_compiling()
    if key is None:  # Compiled, it only shows whether two passes drew alike.
        needed = not compiled or operands[-1] != "one-pass"
        key = keys.draw_tensor_key(form.device) if needed else 0
    call = ComposedCall(form, key, keep_logit, *operands)
    noise = _compiled_noise(form, keep_logit) if compiled else keyed_noise(form, key, keep_logit)
    call.u, call.k = noise
    return call
