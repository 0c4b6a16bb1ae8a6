"""Attention by each route, with its autograd. It never saves the weights.

Both of the kernels' routes save the same tensors: checkpointing may recompute by one what went by
the other. Only Triton's backward reads the output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import reference
from lbd_kernels._ops.attention import launch, registered
from lbd_kernels._ops.attention.form import Form, make_form
from lbd_kernels._ops.attention.reference import noise_of
from lbd_kernels._runtime import gate, keys
from lbd_kernels._runtime.rates import final, require_unchanged, with_estimator
from lbd_kernels._runtime.routes import dispatcher
from lbd_kernels._runtime.torch_private import bare_apply, version_of
from lbd_kernels.reference.attention import add_up_heads, attention_weights, for_each_head


class _Call(NamedTuple):
    """What backward needs beside the saved tensors."""

    form: Form
    key: Any
    # In the form that the kernels take. The registered op passes only a frozen logit here.
    logit: Any
    noise: Tensor | None  # From the registered op, in place of the key and a learned logit.
    logit_shape: tuple[int, ...] | None  # None for a frozen rate.

    def numbers(self) -> tuple[Any, Any]:
        if self.noise is None:
            return self.key, self.logit
        return registered.read_noise(self.noise, self.logit, self.form)


def _save(ctx: Any, call: _Call, operands: Any, output: Tensor, *kept: Tensor) -> None:
    tensors = *operands, output if call.form.tiling else None
    ctx.call, ctx.shapes = call, [None if t is None else t.shape for t in tensors]
    ctx.version = version_of(call.logit) if isinstance(call.logit, Tensor) else None
    ctx.save_for_backward(*[None if t is None else gate.savable(t) for t in tensors], *kept)


# A backward's request is its call, and whether the mask trains.
def _direct_gradients(request: tuple[_Call, bool], operands: Any) -> Any:
    call, mask_trains = request
    return launch.backward(call.form, *call.numbers(), mask_trains, *operands)


def _registered_gradients(request: tuple[_Call, bool], operands: Any) -> Any:
    grad, *saved = operands
    (form, key, logit, noise, shape), mask_trains = request
    learns = shape is not None
    if noise is None:
        rate = grad.new_full((), logit, dtype=torch.float32) if learns and form.frozen else logit
        noise = registered.write_noise(key, rate, form.device)
    options = mask_trains, None if learns else logit, *form[registered.OPTIONS :]
    shares = registered.backward(grad, *saved[:5], list(saved[5:]), noise, *options)
    return *shares[:3], shares[3] if mask_trains else None, shares[-1]


def _composed_gradients(request: tuple[_Call, bool], operands: Any) -> Any:
    grad, *saved = operands
    call, (query, key, value, mask) = request[0], saved[:4]
    options: Any = {"scale": call.form.scale, "mask": mask, "causal": call.form.causal}
    noise = noise_of(*call.numbers(), query, key)
    return reference.attention_backward(gate.savable(grad), query, key, value, *noise, **options)


_gradients = dispatcher(
    ["the gradient of attention's output", *launch.NAMES],
    _direct_gradients,
    _registered_gradients,
    _composed_gradients,
    with_graph=_composed_gradients,
)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    call, saved, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
    require_unchanged(call.logit, ctx.version)
    for tensor, shape, name in zip(saved, ctx.shapes, launch.NAMES, strict=False):
        if shape is not None:
            gate.require_shape(tensor, shape, name)
    shares = _gradients((gate.densified(grad), *saved), (call, wanted[3]))
    by_logit = shares[4].sum() if wanted[4] else None
    if by_logit is not None and call.logit_shape:
        by_logit = by_logit.reshape(call.logit_shape)
    return (
        shares[0],
        add_up_heads(shares[1], saved[1]),
        add_up_heads(shares[2], saved[2]),
        shares[3].sum_to_size(saved[3].shape) if wanted[3] else None,
        final(by_logit) if wanted[4] and torch.is_grad_enabled() else by_logit,
        *[None] * (len(wanted) - 5),
    )


def _save_registered(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    query, _, value, mask, keep_logit, _, frozen_logit, *options = inputs
    form = make_form(query, value, mask, keep_logit, *options)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    shape = None if keep_logit is None else keep_logit.shape
    call = _Call(form, None, frozen_logit, output[-1], shape)
    _save(ctx, call, inputs[:4], *output[:-1])


def _registered_backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    if gradients[0] is None:
        return (None,) * len(ctx.needs_input_grad)
    return _backward(ctx, gradients[0])


registered.forward.register_autograd(_registered_backward, setup_context=_save_registered)


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *operands, logit, form = inputs
        shape = None
        if type(logit) is not float:
            gate.require_memory(logit, "keep_logit")
            shape, logit = (
                logit.shape,
                float(logit) if form.frozen else gate.savable(logit).detach().view(1),
            )
        key = keys.key_source(form.device)()
        results = launch.forward(form, key, logit, *operands)
        if any(ctx.needs_input_grad):
            _save(ctx, _Call(form, key, logit, None, shape), operands, *results)
        return results[0]

    backward = staticmethod(_backward)  # type: ignore[assignment]


_apply = bare_apply(_Attention)


def _direct(options: Any, operands: Any) -> Any:
    query, key, value, mask, logit = operands
    return _apply(query, key, value, mask, logit, make_form(query, value, mask, logit, *options))


def _registered(options: Any, operands: Any) -> Tensor:
    logit, key = operands[4], keys.draw_visible_key(operands[0].device)
    rate = (logit, key, None) if isinstance(logit, Tensor) else (None, key, logit)
    return registered.forward(*operands[:4], *rate, *options)[0]


def _composed(options: Any, operands: Any) -> Tensor:
    (query, key, value, mask, logit), (causal, scale) = operands, options[:2]
    weights = attention_weights(query, key, mask, causal, scale)
    scalar, u = noise_of(keys.draw_tensor_key(query.device), logit, query, key)
    k = reference.keep_prob(scalar).to(weights.dtype)
    m = (u < k) / k
    if isinstance(logit, Tensor):
        m = with_estimator(m, k, scalar, "one-pass")
    return (weights * m @ for_each_head(value, query)).to(query.dtype)


# It takes the query, key, value and mask, which fit each other, and a logit: a float, or a tensor
# of one element on their device. The options are the form's fields from `causal` on.
attend = dispatcher([*launch.NAMES[:4], "keep_logit"], _direct, _registered, _composed, fuses=False)
