"""Autograd for the kernels' two routes. :mod:`.tokens` says how the loss gap reaches it.

Only the input and the bias are saved as tensors, and only if a gradient needs them. The key and the
logits decide the mask, so they stay out of reach of saved-tensor hooks. Both routes save the same
tensors: checkpointing may recompute by one what went by the other.

Backward chooses its own route, by the gradient that arrives.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from lbd_kernels._ops.dropout import composed, registered, tokens
from lbd_kernels._ops.dropout.call import Call
from lbd_kernels._ops.dropout.form import ANTITHETIC, BOTH, FLIPPED, ORDINARY, Form, Gradients
from lbd_kernels._ops.dropout.plan import Plan, plan_of
from lbd_kernels._runtime import choice, gate, keys
from lbd_kernels._runtime.gate import savable
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.rates import as_bytes, final, require_unchanged
from lbd_kernels._runtime.routes import dispatcher
from lbd_kernels._runtime.torch_private import bare_apply, version_of


def _save(ctx: Any, call: Call, plan: Plan | None) -> None:
    form, logit, bias, version = call.form, call.keep_logit, call.bias, None
    needs_x = form.activation is not None
    if not isinstance(logit, float):
        logit = savable(logit)
        version, needs_x = version_of(logit), needs_x or ctx.needs_input_grad[1]
    saves = needs_x or bias is not None
    if saves:
        x = savable(call.x) if needs_x else None
        ctx.save_for_backward(x, None if bias is None else savable(bias))
    ctx.call = form, plan, call.key, logit, version, call.estimator, saves


def _backward(
    ctx: Any, grad_y: Any, grad_token: Tensor | None = None, has_token: bool = False
) -> tuple[Tensor | None, ...]:
    """Return the gradients of ``x``, the logits, the bias and the residual, and one None."""
    form, plan, key, logit, version, estimator, saves = ctx.call
    x, bias = ctx.saved_tensors if saves else (None, None)
    wants_x, wants_logit, wants_bias, wants_residual = ctx.needs_input_grad[:4]
    grad_residual = gate.densified(grad_y) if wants_residual and grad_y is not None else None
    if version is not None:
        require_unchanged(logit, version)
    if has_token and grad_token is None:
        estimator = "one-pass"
    if grad_y is None:  # The loss depends on the mask, but through no differentiable path.
        wants_x = wants_bias = False
        if wants_logit:
            grad_y = torch.zeros(form.layout.shape, dtype=form.output_dtype, device=form.device)
    if not (wants_x or wants_logit or wants_bias):
        return None, None, None, grad_residual, None
    wanted = wants_x, wants_logit, wants_bias, estimator, grad_token is not None
    request = form, plan, wanted, ctx.noise if plan is None else None
    grad_x, grad_logit, grad_bias = _gradients((grad_y, x, bias, grad_token, logit, key), request)
    return grad_x, grad_logit, grad_bias, grad_residual, None


# The form, its plan if forward had one, what is wanted, and the registered forward's noise.
_Request = tuple[Form, Plan | None, tuple[bool, bool, bool, str, bool], Tensor | None]


def _direct_gradients(request: _Request, operands: Any) -> Gradients:
    grad_y, x, bias, grad_token, logit, key = operands
    form, plan, wanted, _ = request
    second = None if grad_token is None else tokens.read(grad_token)
    plan = plan or plan_of(form, choice.chosen)
    return plan.backward(key, logit, grad_y, x, bias, second, wanted)


def _registered_gradients(request: _Request, operands: Any) -> Gradients:
    grad_y, x, bias, grad_token, logit, key = operands
    form, _, wanted, noise = request
    if noise is None:
        noise = as_bytes(keys.key_tensor(key, form.device), _tensor(logit, form))
    operands = gate.densified(grad_y), x, bias, noise, grad_token, list(wanted[:3]), wanted[3]
    found = registered.dropout_backward(*operands, *registered.describe(form))
    grad_x, grad_logit, grad_bias = (found.pop(0) if on else None for on in wanted[:3])
    return grad_x, grad_logit, grad_bias


def _composed_gradients(request: _Request, operands: Any) -> Gradients:
    grad_y, x, bias, grad_token, logit, key = operands
    form, _, wanted, _ = request
    second = None if grad_token is None else tokens.read(grad_token)
    operands = key, logit, gate.densified(grad_y), x, bias, second, wanted[3]
    every = zip(composed.keyed_gradients(form, *operands), wanted, strict=False)
    grad_x, grad_logit, grad_bias = (g if on else None for g, on in every)
    return grad_x, grad_logit, grad_bias


def _differentiable_gradients(request: _Request, operands: Any) -> Gradients:
    """The backward under ``create_graph``."""
    grad_y, x, bias, grad_token, logit, key = operands
    (form, plan, wanted, _), grad_y = request, gate.densified(grad_y)
    grad_x = grad_logit = grad_bias = None
    if wanted[0] or wanted[2]:
        grad_x = masked_again(form.mask_only(), key, logit, grad_y)
        if bias is not None:
            bias = bias.view([-1 if d == form.bias_dim else 1 for d in range(grad_y.dim())])
        if form.activation is not None:
            a = (x if bias is None else x + bias).to(grad_x.dtype)
            relu = form.activation == "relu"
            grad_x = grad_x.masked_fill(a <= 0, 0) if relu else _gelu_backward(grad_x, a)
        if wanted[2]:
            grad_bias = grad_x.to(form.wide_dtype).sum_to_size(bias.shape).reshape(bias.numel())
    if wanted[1]:
        only_logit = False, True, False, wanted[3], wanted[4]
        operands = grad_y, x, None if bias is None else bias.flatten(), grad_token, logit, key
        with torch.no_grad():
            value = _gradients(operands, (form, plan, only_logit, None))[1]
        grad_logit = final(value, logit, grad_y, x, bias, grad_token)
    return grad_x if wanted[0] else None, grad_logit, grad_bias


_gelu_backward = torch.ops.aten.gelu_backward
_gradients = dispatcher(
    [f"a dropout's {name}" for name in ("gradient", "input", "bias", "token", "logits", "key")],
    _direct_gradients,
    _registered_gradients,
    _composed_gradients,
    with_graph=_differentiable_gradients,
)


def one_pass_gradients(
    form: Form, key: Key, logit: Any, grad_y: Tensor, x: Any, bias: Any, wants_logit: bool
) -> tuple[Any, Tensor | None]:
    """For an op that starts with this one: the gradients of ``x`` and the logits, by any route."""
    wanted = True, wants_logit, False, "one-pass", False
    request = form if wants_logit else form.mask_only(), None, wanted, None
    return _gradients((grad_y, x, bias, None, logit, key), request)[:2]


def _direct_again(form: Form, operands: Any) -> Call:
    (x, logit, key), plan = operands, plan_of(form, choice.chosen)
    logit = logit if form.frozen else gate.admit(logit, plan.logit)
    return DirectCall(plan, logit, gate.admit(x, plan.x), None, None, "one-pass", key)


def _again_by(new: Any, form: Form, operands: Any) -> Call:
    x, logit, key = operands
    return new(form, key, logit, x, None, None, "one-pass")


_again = dispatcher(
    [f"a dropout's {name}" for name in ("input", "logits", "key")],
    _direct_again,
    lambda *given: _again_by(RegisteredCall, *given),
    lambda *given: _again_by(composed.new_call, *given),
)


def masked_again(form: Form, key: Key, logit: Any, x: Tensor) -> Tensor:
    return _again((x, logit, key), form).masked()


def gradients_again(
    form: Form, operands: Any, wants_x: bool, wants_logit: bool, estimator: str
) -> tuple[Tensor | None, Tensor | None]:
    """For another op's node: the gradients of ``x`` and the logits, with nothing fused."""
    grad_y, x, grad_token, logit, key = operands
    request = form, None, (wants_x, wants_logit, False, estimator, grad_token is not None), None
    return _gradients((grad_y, x, None, grad_token, logit, key), request)[:2]


# These take ctx in forward: the setup_context form is much slower to call.
class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logit: Any, bias: Any, residual: Any, call: Any) -> Tensor:
        _save(ctx, call, call.plan)
        return call.plan.forward(ORDINARY, call.key, logit, x, bias, residual)

    backward = staticmethod(_backward)  # type: ignore[assignment]


class _FrozenDropout(Function):
    """The commonest call, with nothing fused. On small tensors it is a twentieth quicker."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor:
        plan, key, logit = ctx.call = call.plan, call.key, call.keep_logit
        return plan.forward(ORDINARY, key, logit, x, None, None)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, None]:
        plan, key, logit = ctx.call
        request = plan.form, plan, (True, False, False, "one-pass", False), None
        return _gradients((grad_y, None, None, None, logit, key), request)[0], None


class _DropoutWithToken(Function):
    """Returns the output and a token. With ``BOTH``, the antithetic output comes between them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, logit: Tensor, bias: Any, residual: Any, call: Any, masks: str
    ) -> tuple[Tensor, ...]:
        plan, key = call.plan, call.key
        ctx.set_materialize_grads(False)
        _save(ctx, call, plan)
        outputs = plan.forward(masks, key, logit, x, bias, residual)
        token = plan.zeros(tokens.token_shape(plan.gap.shape[0], call.estimator, False))
        ctx.token_output = 2 if masks == BOTH else 1
        if masks != BOTH:
            return outputs, token
        ctx.mark_non_differentiable(outputs[1])
        return *outputs, token

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, gradients[0], gradients[-1], True), None


_apply, _apply_frozen, _apply_with_token = map(
    bare_apply, (_Dropout, _FrozenDropout, _DropoutWithToken)
)


class DirectCall(Call):
    def __init__(
        self,
        plan: Plan,
        keep_logit: Tensor | float,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        estimator: str,
        key: Key | None,
    ) -> None:
        """The operands have passed the gate."""
        self.plan = plan
        self.form = plan.form
        self.key = plan.draw_key() if key is None else key
        self.keep_logit = keep_logit
        self.x = x
        self.bias = bias
        self.residual = residual
        self.estimator = estimator

    def _run(self, masks: str, flips: Tensor | None = None) -> Tensor:
        operands = self.keep_logit, self.x, self.bias, self.residual
        return self.plan.forward(masks, self.key, *operands, flips)

    def masked(self) -> Tensor:
        if not is_grad_enabled():
            return self._run(ORDINARY)
        if self.plan.mask_only:
            return _apply_frozen(self.x, self)
        return _apply(self.x, self.keep_logit, self.bias, self.residual, self)

    def with_token(self) -> tuple[Tensor, Tensor]:
        return _apply_with_token(self.x, self.keep_logit, self.bias, self.residual, self, ORDINARY)

    def pair(self) -> tuple[Tensor, Tensor, Tensor]:
        """Both outputs come from one read of the input."""
        return _apply_with_token(self.x, self.keep_logit, self.bias, self.residual, self, BOTH)

    def antithetic(self) -> Tensor:
        return self._run(ANTITHETIC)

    def flipped(self, flips: Tensor) -> Tensor:
        return self._run(FLIPPED, gate.admit(flips, self.plan.flips))

    def pick_flips(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        return self.plan.pick_flips(self.x, self.bias, draws)


def _tensor(keep_logit: Tensor | float, form: Form) -> Tensor:
    if not isinstance(keep_logit, Tensor):
        keep_logit = torch.full((1,), keep_logit, dtype=torch.float32, device=form.device)
    return keep_logit.to(form.wide_dtype)


class RegisteredCall(Call):
    def _run(
        self, masks: str, token_shape: tuple[int, ...] = (), flips: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        form = self.form
        operands = self.x, _tensor(self.keep_logit, form), self.bias, self.residual
        options = keys.key_tensor(self.key, form.device), flips, masks, self.estimator
        return registered.dropout(*operands, *options, token_shape, *registered.describe(form))[:2]

    def masked(self) -> Tensor:
        return self._run(ORDINARY)[0]

    def with_token(self) -> tuple[Tensor, Tensor]:
        rows, compiled = self.form.layout.examples, torch.compiler.is_dynamo_compiling()
        return self._run(ORDINARY, tokens.token_shape(rows, self.estimator, compiled))

    def antithetic(self) -> Tensor:
        return self._run(ANTITHETIC)[0].detach()

    def flipped(self, flips: Tensor) -> Tensor:
        return self._run(FLIPPED, flips=flips)[0].detach()

    def pick_flips(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        bias = None if self.bias is None else self.bias.detach()
        return registered.pick_flips(self.x.detach(), bias, draws, *registered.describe(self.form))


def _save_registered(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, logit, bias, residual, key, _, _, estimator, token_shape, *description = inputs
    form = registered.read_form(x, None if residual is None else residual.dtype, *description)
    ctx.set_materialize_grads(False)
    ctx.token_output, ctx.noise = 1 if token_shape else None, output[2]
    _save(ctx, Call(form, key, logit, x, bias, residual, estimator), None)


def _registered_backward(ctx: Any, grad_y: Any, grad_token: Any, _: Any) -> tuple[Any, ...]:
    has_token = ctx.token_output is not None
    gradients = _backward(ctx, grad_y, grad_token if has_token else None, has_token)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 5)


registered.dropout.register_autograd(_registered_backward, setup_context=_save_registered)
