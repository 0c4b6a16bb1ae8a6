"""The KL of variational weights on any backend, with its autograd.

Forward writes both gradients in the sweep that sums the KL, and backward only scales them. They
stay in float32 until then: unscaled, they can overflow float16.

As in :mod:`lbd_kernels._dropout.registered`, a backend of None stands for the registered op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import reference
from lbd_kernels._backends import Backend
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout.call import refuse_transforms
from lbd_kernels._dropout.registered import is_traced
from lbd_kernels._layout import conform, empty, own_layout

Constants = tuple[float, float, float]
_graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]


def _sweep(
    backend: Backend | None,
    weight: Tensor,
    log_sigma2: Tensor,
    constants: Constants,
    gradients: bool,
) -> list[Tensor]:
    """Return the KL and, if ``gradients``, those of the weight and of ``log_sigma2`` after it."""
    if backend is None:
        return _kl_op(weight, log_sigma2, *constants, gradients)
    layout = own_layout(weight, False)
    weight, log_sigma2 = conform(weight, layout), conform(log_sigma2, layout)
    kl = log_sigma2.new_zeros(())
    both = [torch.empty_like(log_sigma2), torch.empty_like(log_sigma2)] if gradients else []
    if layout.numel:
        backend.variational_kl(weight, log_sigma2, constants, kl, *(both or (None, None)))
    return [kl, *both]


@torch.library.custom_op("lbd::variational_kl", mutates_args=())
def _kl_op(
    weight: Tensor, log_sigma2: Tensor, k1: float, k2: float, k3: float, gradients: bool
) -> list[Tensor]:
    _, backend = _dispatch.select(weight.device, weight.dtype)
    return _sweep(backend, weight, log_sigma2, (k1, k2, k3), gradients)


@_kl_op.register_fake
def _fake_kl(
    weight: Tensor, log_sigma2: Tensor, k1: float, k2: float, k3: float, gradients: bool
) -> list[Tensor]:
    layout = own_layout(weight, True)
    return [log_sigma2.new_empty(()), *[empty(log_sigma2, layout) for _ in range(2 * gradients)]]


class _Kl(Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, log_sigma2: Tensor, constants: Constants, backend: Backend | None
    ) -> Tensor:
        kl, *gradients = _sweep(backend, weight, log_sigma2, constants, True)
        ctx.constants, ctx.traced = constants, backend is None
        ctx.save_for_backward(weight, log_sigma2, *gradients)
        return kl

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, log_sigma2, by_weight, by_log_sigma2 = ctx.saved_tensors
        scale: Any = Tensor.mul
        if torch.is_grad_enabled():  # create_graph
            by_weight, by_log_sigma2 = reference.kl_backward(
                weight, log_sigma2, constants=ctx.constants
            )
        elif not ctx.traced and not is_traced(grad, weight) and not _graph_is_kept():
            scale = Tensor.mul_  # Nothing else holds these two, or will read them again.
        return (
            scale(by_weight, grad).to(weight.dtype) if ctx.needs_input_grad[0] else None,
            scale(by_log_sigma2, grad) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


_apply = super(Function, _Kl).apply  # type: ignore[misc]  # See lbd_kernels._dropout.autograd.


def variational_kl(weight: Tensor, log_sigma2: Tensor, constants: Constants) -> Tensor:
    """Return the sum of :func:`lbd_kernels.reference.kl_forward`."""
    refuse_transforms()
    if weight.shape != log_sigma2.shape or weight.device != log_sigma2.device:
        a, b = ((tuple(x.shape), x.device) for x in (weight, log_sigma2))
        raise ValueError(
            f"The weight is {a} but log_sigma2 is {b}. "
            "Give log_sigma2 the shape and the device of the weight."
        )
    log_sigma2 = log_sigma2.to(torch.promote_types(weight.dtype, torch.float32))
    traced = is_traced(weight, log_sigma2)
    backend = None if traced else _dispatch.select(weight.device, weight.dtype)[1]
    if not torch.is_grad_enabled() or not (weight.requires_grad or log_sigma2.requires_grad):
        return _sweep(backend, weight, log_sigma2, constants, False)[0]
    if traced:
        return _Kl.apply(weight, log_sigma2, constants, backend)
    return _apply(weight, log_sigma2, constants, backend)
