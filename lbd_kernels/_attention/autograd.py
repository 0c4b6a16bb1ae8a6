"""Attention on the CPU's kernels, by each route. It saves neither the weights nor their mask."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _gate, _noise, reference
from lbd_kernels._attention import launch
from lbd_kernels._attention.form import AttentionForm
from lbd_kernels._dropout import composed
from lbd_kernels._dropout.registered import as_bytes
from lbd_kernels._gate import COMPOSED, DIRECT, REGISTERED, route
from lbd_kernels._torch import bare_apply
from lbd_kernels.reference.attention import attention_weights, for_each_head

_NAMES = "query", "key", "value", "mask", "output", "softmax"


def _logit(keep_logit: Tensor | float) -> Tensor:
    if isinstance(keep_logit, Tensor):
        return keep_logit.reshape(())
    return torch.full((), keep_logit, dtype=torch.float32, device="cpu")


def _as_bytes(key: _noise.Key, keep_logit: Tensor | float) -> Tensor:
    return as_bytes(_noise.key_tensor(key, torch.device("cpu")), _logit(keep_logit).float()[None])


def _from_bytes(noise: Tensor) -> tuple[int, float]:
    noise = noise.to(torch.uint8, copy=True)
    return int(noise[:8].view(torch.int64)), float(noise[8:].view(torch.float32))


def _uniforms(noise_key: _noise.Key, query: Tensor, key: Tensor) -> Tensor:
    shape = *query.shape[:3], key.shape[2]
    return reference.attention_uniforms(_noise.key_tensor(noise_key, query.device), shape)


@torch.library.custom_op("lbd::attention", mutates_args=())
def _forward_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep_logit: Tensor,
    noise_key: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the key and the logit as bytes, which no saved-tensor hook rounds."""
    form, noise = (
        AttentionForm(query.device, query.dtype, causal, scale),
        _as_bytes(noise_key, keep_logit),
    )
    return *launch.forward(form, _from_bytes(noise), query, key, value, mask), noise


@_forward_op.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    return *launch.new_outputs(query, value), query.new_empty(12, dtype=torch.uint8)


@torch.library.custom_op("lbd::attention_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output: Tensor,
    softmax: Tensor,
    noise: Tensor,
    mask_trains: bool,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    form, saved = AttentionForm(grad.device, grad.dtype, causal, scale), (query, key, value, mask)
    shares = launch.backward(form, _from_bytes(noise), mask_trains, grad, *saved, output, softmax)
    return [share for share in shares if share is not None]


@_backward_op.register_fake
def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    shares = launch.new_gradients(query, key, value, rest[0] if rest[-3] else None)
    return [share for share in shares if share is not None]


def _save(ctx: Any, form: AttentionForm, noise: Any, tensors: tuple[Any, ...]) -> None:
    ctx.form, ctx.noise, ctx.shapes = form, noise, [None if t is None else t.shape for t in tensors]
    ctx.save_for_backward(*[None if t is None else _gate.savable(t) for t in tensors])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    form, noise, saved, mask_trains = (
        ctx.form,
        ctx.noise,
        ctx.saved_tensors,
        ctx.needs_input_grad[3],
    )
    for tensor, shape, name in zip(saved, ctx.shapes, _NAMES, strict=True):
        if tensor is not None:
            _gate.require_shape(tensor, shape, f"attention's {name}")
    way = COMPOSED if torch.is_grad_enabled() else route(grad, *saved)
    query, key, value, mask = saved[:4]
    if way == DIRECT:
        try:
            numbers = _from_bytes(noise) if isinstance(noise, Tensor) else noise
            shares = launch.backward(form, numbers, mask_trains, grad, *saved)
            return launch.add_up(shares, key, value, mask)
        except _gate.Wrapped:
            pass
    for tensor in (grad, *saved):
        _gate.require_memory(tensor, "a tensor of attention's backward")
    if way == REGISTERED:
        noise = noise if isinstance(noise, Tensor) else _as_bytes(*noise)
        shares = _backward_op(grad, *saved, noise, mask_trains, form.causal, form.scale)
        shares = [*shares[:3], shares[3] if mask_trains else None, shares[-1]]
        return launch.add_up(shares, key, value, mask)
    noise_key, logit = _from_bytes(noise) if isinstance(noise, Tensor) else noise
    operands = query, key, value, _logit(logit), _uniforms(noise_key, query, key)
    *first, by_scores, by_logit = reference.attention_backward(
        _gate.savable(grad), *operands, scale=form.scale, mask=mask, causal=form.causal
    )
    by_mask = by_scores.sum_to_size(mask.shape) if mask_trains else None
    return *first, by_mask, composed.final(by_logit) if torch.is_grad_enabled() else by_logit


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    *first, by_logit = _gradients(ctx, _gate.densified(grad))
    return (
        *first,
        by_logit if ctx.needs_input_grad[4] else None,
        *[None] * (len(ctx.needs_input_grad) - 5),
    )


def _save_registered(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    form = AttentionForm(inputs[0].device, inputs[0].dtype, *inputs[-2:])
    ctx.mark_non_differentiable(output[1])
    _save(ctx, form, output[2], (*inputs[:4], *output[:2]))


_forward_op.register_autograd(_backward, setup_context=_save_registered)


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *operands, keep_logit, noise_key, form = inputs
        noise = noise_key, float(keep_logit)
        results = launch.forward(form, noise, *operands)
        if any(ctx.needs_input_grad):
            _save(ctx, form, noise, (*operands, *results))
        return results[0]

    backward = staticmethod(_backward)  # type: ignore[assignment]


_apply = bare_apply(_Attention)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    keep_logit: Tensor | float,
    causal: bool,
    scale: float,
) -> Tensor:
    """Take tensors of four dimensions that fit each other, on the CPU."""
    way, device = route(query, key, value, mask, keep_logit), query.device
    _gate.require_memory(keep_logit, "keep_logit")
    if isinstance(keep_logit, Tensor):
        keep_logit = _logit(keep_logit)
    noise_key = _noise.key_source(device)() if way == DIRECT else _noise.draw_tensor_key(device)
    operands = query, key, value, mask
    if way == DIRECT:
        try:
            form = AttentionForm(device, query.dtype, causal, scale)
            return _apply(*operands, keep_logit, noise_key, form)
        except _gate.Wrapped:
            pass
    for tensor, name in zip(operands, _NAMES, strict=False):
        _gate.require_memory(tensor, f"attention's {name}")
    if way == REGISTERED:
        return _forward_op(*operands, _logit(keep_logit), noise_key, causal, scale)[0]
    weights = attention_weights(query, key, mask, causal, scale)
    k = reference.keep_prob(_logit(keep_logit)).to(weights.dtype)
    m = (_uniforms(noise_key, query, key) < k) / k
    if isinstance(keep_logit, Tensor):
        m = composed.with_estimator(m, k, keep_logit, "one-pass")
    return (weights * m @ for_each_head(value, query)).to(query.dtype)
