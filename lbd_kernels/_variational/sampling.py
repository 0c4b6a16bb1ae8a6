"""Local reparameterisation by each route, with its autograd. Backward redraws the normals."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import _gate, _noise, reference
from lbd_kernels._backends import choice
from lbd_kernels._gate import COMPOSED, DIRECT, REGISTERED, admit, route
from lbd_kernels._layout import from_memory_order, make_layout
from lbd_kernels._noise import Key
from lbd_kernels._torch import bare_apply
from lbd_kernels._variational.form import SampleForm


class Plan:
    """All that calls on such a mean share. The normals follow its order in memory."""

    def __init__(
        self,
        chosen: str | None,
        shape: Sequence[int],
        strides: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        variance_dtype: torch.dtype,
    ) -> None:
        self.layout = layout = make_layout(shape, strides)
        self.form, self.chosen = SampleForm(layout.numel, device, dtype, variance_dtype), chosen
        geometry = layout.shape, layout.strides
        self.mean = _gate.Slot("a sample's mean or gradient", *geometry, dtype, device)
        self.variance = _gate.Slot("a sample's variance", *geometry, variance_dtype, device)

    @functools.cached_property
    def draw_key(self) -> Callable[[], Key]:
        return _noise.key_source(self.form.device)

    def launch(self, key: Key, x: Tensor, variance: Tensor, backward: bool) -> Tensor:
        """Return the sample around ``x``, or the variance's gradient if ``x`` is the sample's."""
        x, variance = admit(x, self.mean), admit(variance, self.variance)
        out = torch.empty_like(variance if backward else x)
        if self.form.numel:
            choice.bind(self.chosen, "sample", self.form, backward)(key, x, variance, out)
        return out

    def sweep(self, key: Key, x: Tensor, variance: Tensor, backward: bool) -> Tensor:
        """As :meth:`launch`, by any route. With gradients on, the result can be differentiated."""
        way = route(x, variance, key)
        if way == DIRECT and not torch.is_grad_enabled():
            try:
                return self.launch(key, x, variance, backward)
            except _gate.Wrapped:
                way = COMPOSED
        key = _noise.key_tensor(key, self.form.device)
        for tensor, slot in ((x, self.mean), (variance, self.variance)):
            _gate.require_memory(tensor, slot.name)
        if way == REGISTERED and not torch.is_grad_enabled():
            x, variance = x.to(self.form.dtype), variance.to(self.form.variance_dtype)
            return _sample_op(x, variance, key, self.layout.strides, backward)[0]
        eps = from_memory_order(reference.normals(key, self.form.numel), x.shape, self.layout)
        formula = reference.sample_backward if backward else reference.sample_forward
        return formula(x, variance, eps)


_cached_plan = functools.lru_cache(maxsize=4096)(Plan)


def plan_for(mean: Tensor, variance: Tensor, way: str = DIRECT, strides: Any = None) -> Plan:
    """Return a plan. Only the direct route's is cached: other routes may have symbolic sizes."""
    description = mean.shape, strides or mean.stride(), mean.device, mean.dtype, variance.dtype
    return (_cached_plan if way == DIRECT else Plan)(choice.chosen, *description)


@torch.library.custom_op("lbd::sample", mutates_args=())
def _sample_op(
    x: Tensor, variance: Tensor, key: Tensor, strides: list[int], backward: bool
) -> tuple[Tensor, Tensor]:
    """The key may come as bytes, and is also returned so: no saved-tensor hook rounds those."""
    key = admit(key, _gate.Slot("a key", key.shape, (1,) * key.dim(), key.dtype, x.device))
    key = key.clone().view(torch.int64).view(())
    out = plan_for(x, variance, strides=tuple(strides)).launch(key, x, variance, backward)
    return out, key.view(1).view(torch.uint8)


@_sample_op.register_fake
def _fake_sample(x: Tensor, variance: Tensor, key: Tensor, strides: Any, backward: bool) -> Any:
    out = (variance if backward else x).new_empty_strided(x.shape, strides)
    return out, key.new_empty(8, dtype=torch.uint8)


class _Sample(Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, key: Key, plan: Plan) -> Tensor:
        ctx.plan, ctx.key = plan, key
        ctx.save_for_backward(_gate.savable(variance))
        return plan.sweep(key, mean, variance, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grad_y = _gate.densified(grad_y)
        if not ctx.needs_input_grad[1]:
            return grad_y, None, None, None
        return grad_y, ctx.plan.sweep(ctx.key, grad_y, *ctx.saved_tensors, True), None, None


_apply = bare_apply(_Sample)


class _CompiledSample(Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, key: Tensor) -> Tensor:
        ctx.strides = make_layout(mean.shape, mean.stride()).strides
        y, key_bytes = _sample_op(mean, variance, key, ctx.strides, False)
        ctx.save_for_backward(variance, key_bytes)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return grad_y, _sample_op(grad_y, *ctx.saved_tensors, ctx.strides, True)[0], None


def sample(mean: Tensor, variance: Tensor, key: Key | None = None) -> Tensor:
    """Return ``mean + eps * sqrt(variance)``. Without a key, torch's generator gives one."""
    if mean.layout != torch.strided or mean.is_nested:
        raise TypeError(
            "A variational layer in training mode needs a dense input, but got a sparse or nested "
            "one. Make it dense, or pad it."
        )
    if (
        mean.shape != variance.shape
        or mean.device != variance.device
        or variance.dtype not in (mean.dtype, torch.float32)
    ):
        a, b = ((tuple(x.shape), x.dtype, x.device) for x in (mean, variance))
        raise ValueError(
            f"The mean is {a} but the variance is {b}. "
            "Give log_sigma2 the shape and the device of the weight."
        )
    way = route(mean, variance)
    if torch.compiler.is_dynamo_compiling():
        if way == COMPOSED:
            eps = torch.randn_like(mean, dtype=torch.promote_types(mean.dtype, torch.float32))
            return reference.sample_forward(mean, variance, eps)
        return _CompiledSample.apply(mean, variance, _noise.draw_tensor_key(mean.device))
    plan = plan_for(mean, variance, way)
    if way == COMPOSED:
        key = _noise.draw_tensor_key(mean.device) if key is None else key
        return plan.sweep(key, mean, variance, False)
    if key is None:
        key = plan.draw_key() if way == DIRECT else _noise.draw_visible_key(mean.device)
    return _apply(mean, variance, key, plan)
