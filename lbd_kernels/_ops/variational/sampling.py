"""Local reparameterisation by each route, with its autograd. Backward redraws the normals."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from lbd_kernels import reference
from lbd_kernels._ops.variational.form import SampleForm
from lbd_kernels._ops.variational.kernels import SAMPLE
from lbd_kernels._runtime import choice, gate, keys, race
from lbd_kernels._runtime.gate import admit
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.layout import from_memory_order, make_layout
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name, size_class
from lbd_kernels._runtime.routes import dispatcher, is_accelerated
from lbd_kernels._runtime.torch_private import bare_apply

_NAMES = "a sample's mean or gradient", "a sample's variance", "a sample's key"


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
        self.mean = gate.Slot(_NAMES[0], *geometry, dtype, device)
        self.variance = gate.Slot(_NAMES[1], *geometry, variance_dtype, device)

    @functools.cached_property
    def draw_key(self) -> Callable[[], Key]:
        return keys.key_source(self.form.device)

    def launch(self, key: Key, x: Tensor, variance: Tensor, backward: bool) -> Tensor:
        """Return the sample around ``x``, or the variance's gradient if ``x`` is the sample's."""
        x, variance = admit(x, self.mean), admit(variance, self.variance)
        out = torch.empty_like(variance if backward else x)
        if self.form.numel:
            choice.bind(self.chosen, SAMPLE, self.form, backward)(key, x, variance, out)
        return out

    def sweep(self, key: Key, x: Tensor, variance: Tensor, backward: bool) -> Tensor:
        """As :meth:`launch`, by any route. With gradients on, the result can be differentiated."""
        return _sweep((x, variance, key), (self, backward))


def _direct_sweep(request: tuple[Plan, bool], operands: Any) -> Tensor:
    x, variance, key = operands
    return request[0].launch(key, x, variance, request[1])


def _registered_sweep(request: tuple[Plan, bool], operands: Any) -> Tensor:
    x, variance, key = operands
    (plan, backward), key = request, keys.key_tensor(key, request[0].form.device)
    x, variance = x.to(plan.form.dtype), variance.to(plan.form.variance_dtype)
    return _sample_op(x, variance, key, plan.layout.strides, backward)[0]


def _composed_sweep(request: tuple[Plan, bool], operands: Any) -> Tensor:
    x, variance, key = operands
    (plan, backward), key = request, keys.key_tensor(key, request[0].form.device)
    eps = from_memory_order(reference.normals(key, plan.form.numel), x.shape, plan.layout)
    return (reference.sample_backward if backward else reference.sample_forward)(x, variance, eps)


_sweep = dispatcher(
    _NAMES, _direct_sweep, _registered_sweep, _composed_sweep, with_graph=_composed_sweep
)
_cached_plan = functools.lru_cache(maxsize=4096)(Plan)


def plan_for(mean: Tensor, variance: Tensor, cached: bool = True, strides: Any = None) -> Plan:
    """Return a plan. Only the direct route's is cached: other routes may have symbolic sizes."""
    description = mean.shape, strides or mean.stride(), mean.device, mean.dtype, variance.dtype
    return (_cached_plan if cached else Plan)(choice.chosen, *description)


@torch.library.custom_op("lbd::sample", mutates_args=())
def _sample_op(
    x: Tensor, variance: Tensor, key: Tensor, strides: list[int], backward: bool
) -> tuple[Tensor, Tensor]:
    """The key may come as bytes, and is also returned so: no saved-tensor hook rounds those."""
    key = admit(key, gate.Slot("a key", key.shape, (1,) * key.dim(), key.dtype, x.device))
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
        ctx.save_for_backward(gate.savable(variance))
        return plan.sweep(key, mean, variance, False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grad_y = gate.densified(grad_y)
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
    if key is None and torch_samples(mean, variance.dtype, mean.numel()):
        return _stock(mean, variance)
    return _dispatch((mean, variance), key)


def _direct(key: Key | None, operands: Any) -> Tensor:
    mean, variance = operands
    plan = plan_for(mean, variance)
    return _apply(mean, variance, plan.draw_key() if key is None else key, plan)


def _registered(key: Key | None, operands: Any) -> Tensor:
    mean, variance = operands
    key = keys.draw_visible_key(mean.device) if key is None else key
    if is_dynamo_compiling():
        return _CompiledSample.apply(mean, variance, key)
    return _apply(mean, variance, key, plan_for(mean, variance, cached=False))


def _composed(key: Key | None, operands: Any) -> Tensor:
    mean, variance = operands
    if is_dynamo_compiling():
        return _stock(mean, variance)
    key = keys.draw_tensor_key(mean.device) if key is None else key
    return plan_for(mean, variance, cached=False).sweep(key, mean, variance, False)


_dispatch = dispatcher(_NAMES, _direct, _registered, _composed)


def _stock(mean: Tensor, variance: Tensor) -> Tensor:
    eps = torch.randn_like(mean, dtype=torch.promote_types(mean.dtype, torch.float32))
    return reference.sample_forward(mean, variance, eps)


@dataclass(frozen=True)
class SampleContest(Contest):
    variance_dtype: torch.dtype
    numel: int

    def __str__(self) -> str:
        dtypes = f"{short_name(self.dtype)}, {short_name(self.variance_dtype)} variance"
        return f"sampling, {dtypes}, from {self.numel:,} elements"

    def entrants(self) -> dict[str, Step]:
        both = self.ones(self.numel), self.ones(self.numel, dtype=self.variance_dtype)
        return {
            TORCH: lambda: torch.autograd.grad(_stock(*both), both, both[0].detach()),
            "lbd": lambda: torch.autograd.grad(_dispatch(both, None), both, both[0].detach()),
        }


def torch_samples(like: Tensor, variance_dtype: torch.dtype, numel: int) -> bool:
    """Whether a mean of this size, on that tensor's device and of its dtype, takes torch's ops."""
    if not is_accelerated(like) or choice.chosen or is_dynamo_compiling():
        return False
    return not race.can_enter(like) or race.torch_wins(
        SampleContest(like.device, like.dtype, variance_dtype, size_class(numel, 2**24))
    )
