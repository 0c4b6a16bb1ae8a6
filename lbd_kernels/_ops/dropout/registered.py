"""The kernels as registered ops, for whatever records or intercepts torch's calls.

A compiled graph saves all that its backward needs through the saved-tensor hooks, which may round
it. A rounded key or logit would give another mask. So the forward op also returns both as bytes,
which every usual format holds exactly, and the backward op reads them from there.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.dropout import tokens
from lbd_kernels._ops.dropout.form import Form, make_form
from lbd_kernels._ops.dropout.plan import Plan, plan_of
from lbd_kernels._runtime import choice, gate
from lbd_kernels._runtime.gate import admit
from lbd_kernels._runtime.rates import as_bytes, from_bytes


def describe(form: Form) -> tuple[list[int], torch.dtype, str | None, int | None]:
    """Return a form in types that an op can take. Each op's arguments end with these."""
    layout = form.layout
    numbers = [*layout.strides, *layout.logit_sizes, int(bool(layout.channels)), layout.batch_dim]
    return numbers, form.dtype, form.activation, form.bias_dim


def read_form(like: Tensor, output_dtype: torch.dtype | None, *description: Any) -> Form:
    (*numbers, channels, batch_dim), dtype, activation, bias_dim = description
    strides, logit_sizes = numbers[: like.dim()], numbers[like.dim() :]
    options = bool(channels), batch_dim, activation, bias_dim, output_dtype
    return make_form(like.shape, strides, dtype, like.device, logit_sizes, *options)


def _plan(like: Tensor, output_dtype: torch.dtype | None, *description: Any) -> Plan:
    return plan_of(read_form(like, output_dtype, *description), choice.chosen)


def _admit(tensor: Tensor | None, slot: gate.Slot) -> Any:
    return None if tensor is None else admit(tensor, slot)


def _new(like: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(like.shape, form.layout.strides, dtype=dtype)


@torch.library.custom_op("lbd::dropout", mutates_args=())
def dropout(
    x: Tensor,
    keep_logit: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    key: Tensor,
    flips: Tensor | None,
    masks: str,
    estimator: str,
    token_shape: list[int],
    layout: list[int],
    dtype: torch.dtype,
    activation: str | None,
    bias_dim: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, a token, and the key and the logits as bytes. No shape means no token."""
    plan = _plan(
        x, None if residual is None else residual.dtype, layout, dtype, activation, bias_dim
    )
    key = admit(key, gate.Slot("a dropout's key", (), (), torch.int64, x.device))
    keep_logit = admit(keep_logit, plan.logit)
    operands = admit(x, plan.x), _admit(bias, plan.bias), _admit(residual, plan.residual)
    y = plan.forward(masks, key, keep_logit, *operands, _admit(flips, plan.flips))
    return y, keep_logit.new_zeros(token_shape), as_bytes(key, keep_logit)


@dropout.register_fake
def _fake_dropout(x: Tensor, keep_logit: Tensor, bias: Any, residual: Any, *rest: Any) -> Any:
    form = read_form(x, None if residual is None else residual.dtype, *rest[-4:])
    token = x.new_empty(rest[-5], dtype=form.wide_dtype)
    noise = x.new_empty(8 + keep_logit.numel() * form.wide_dtype.itemsize, dtype=torch.uint8)
    return _new(x, form, form.output_dtype), token, noise


@torch.library.custom_op("lbd::dropout_backward", mutates_args=())
def dropout_backward(
    grad_y: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    noise: Tensor,
    grad_token: Tensor | None,
    wanted: list[bool],
    estimator: str,
    layout: list[int],
    dtype: torch.dtype,
    activation: str | None,
    bias_dim: int | None,
) -> list[Tensor]:
    """Return those that are wanted of the gradients of ``x``, the logits and the bias."""
    plan = _plan(grad_y, grad_y.dtype, layout, dtype, activation, bias_dim)
    key, keep_logit = from_bytes(noise, plan.logit)
    second = None
    if grad_token is not None:  # Only a graph for the CPU can have put zeros here.
        if grad_token.dim() > 1 and grad_token.is_cpu and not tokens.was_delivered(grad_token):
            estimator = "one-pass"
        else:
            second = tokens.read(grad_token)
    variant = wanted[0], wanted[1], wanted[2], estimator, second is not None
    gradients = plan.backward(key, keep_logit, grad_y, x, bias, second, variant)
    return [gradient for gradient in gradients if gradient is not None]


@dropout_backward.register_fake
def _fake_backward(grad_y: Tensor, x: Any, *rest: Any) -> list[Tensor]:
    form, wanted = read_form(grad_y, grad_y.dtype, *rest[-4:]), rest[3]
    sizes = zip((form.layout.features, form.bias_axis[0]), wanted[1:], strict=True)
    small = [grad_y.new_empty(size, dtype=form.wide_dtype) for size, on in sizes if on]
    dtype = grad_y.dtype if x is None else form.dtype
    return [_new(grad_y, form, dtype), *small] if wanted[0] else small


@torch.library.custom_op("lbd::pick_flips", mutates_args=())
def pick_flips(
    x: Tensor,
    bias: Tensor | None,
    draws: Tensor,
    layout: list[int],
    dtype: torch.dtype,
    activation: str | None,
    bias_dim: int | None,
) -> tuple[Tensor, Tensor]:
    plan = _plan(x, None, layout, dtype, activation, bias_dim)
    return plan.pick_flips(admit(x, plan.x), _admit(bias, plan.bias), draws)


@pick_flips.register_fake
def _fake_pick(x: Tensor, bias: Any, draws: Tensor, layout: Any, dtype: Any, *rest: Any) -> Any:
    rows, wide = draws.shape[0], torch.promote_types(dtype, torch.float32)
    return draws.new_empty(rows), draws.new_empty(rows, dtype=wide)
