"""The commonest call, with as little Python as it can have: eager, unfused, on the C++ kernels.

On a tensor of a few thousand elements the kernels take a twentieth of a call, and the general
route's many small functions a third. This one gives the same result, or declines. It saves the same
tensors too, so checkpointing may recompute by one route what went by the other.
"""

import functools
from typing import Any

import torch
from torch import Tensor, empty_like, float32, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import Function
from torch.nn import Parameter

from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout.autograd import Saved, backward
from lbd_kernels._dropout.call import draw_cpu_key
from lbd_kernels._layout import make_plan

_CPU = torch.device("cpu")


@functools.lru_cache(maxsize=4096)
def plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    features: int | None,
    dim: int,
    fixed_logit: float | None,
    chosen_backend: str | None,
) -> tuple[Saved, Any, Any] | None:
    """Return the call's plan and its two kernels, or None: the general route has the errors."""
    rank = len(shape)
    if not (dtype.is_floating_point and -rank <= dim < rank and features in (None, shape[dim])):
        return None
    varies = features is not None and fixed_logit is None
    logit_shape = (shape[dim],) + (1,) * (rank - 1 - dim % rank) if varies else ()
    layout = make_plan(shape, strides, logit_shape, False).layout
    backend: Any = _dispatch.select(_CPU, dtype)[1]
    if not hasattr(backend, "bind") or layout.strides != strides or layout.numel < 2:
        return None
    saved = Saved(layout, backend, fixed_logit, "one-pass", dtype, None, 0)
    forward_kernel, backward_kernel = backend.bind(layout, dtype)
    return saved, forward_kernel, backward_kernel


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_logit: Any, how: Any) -> Tensor:
        ctx.how, key, y = how, draw_cpu_key(), empty_like(x)
        if type(keep_logit) is float:
            ctx.save_for_backward(key, None, None, None)
        else:
            ctx.save_for_backward(key, keep_logit, x if ctx.needs_input_grad[1] else None, None)
            keep_logit = keep_logit.data_ptr()
        how[1](key, keep_logit, x, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        saved = key, keep_logit, x, _ = ctx.saved_tensors
        usual, forward_kernel, backward_kernel = ctx.how
        layout, _, fixed_logit, _, dtype, _, _ = usual
        if (
            type(grad_y) is Tensor
            and grad_y.stride() == layout.strides
            and not (is_grad_enabled() or _len_torch_dispatch_stack())
        ):
            if fixed_logit is not None:
                grad_x = empty_like(grad_y)
                forward_kernel(key, fixed_logit, grad_y, grad_x)
                return grad_x, None, None
            if (  # A saved-tensor hook may have changed them, or the caller their .data.
                type(x) is Tensor
                and x.dtype is dtype
                and x.stride() == layout.strides
                and type(keep_logit) is Parameter
                and keep_logit.nbytes == 4 * layout.features
                and (layout.features == 1 or keep_logit.is_contiguous())
            ):
                input_gradient = empty_like(x) if ctx.needs_input_grad[0] else None
                grad_logit = empty_like(keep_logit)
                backward_kernel(key, keep_logit, grad_logit, grad_y, x, input_gradient)
                return input_gradient, grad_logit, None
        ctx.plan = usual
        return *backward(ctx, saved, grad_y, None)[:2], None


_apply = super(Function, _Dropout).apply  # type: ignore[misc]  # See lbd_kernels._dropout.autograd.


def dropout(
    x: Tensor, keep_logit: Any, features: int | None, dim: int, widest: int
) -> Tensor | None:
    """Return ``x`` under an element mask, or None. It must not be called while compiling.

    It declines an input that has more than ``widest`` features, unless the rate is frozen.
    """
    if type(x) is not Tensor or not x.is_cpu:
        return None
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active():
        return None
    try:
        shape, strides = x.shape, x.stride()
    except RuntimeError:  # It is nested, or sparse.
        return None
    fixed_logit = keep_logit if type(keep_logit) is float else None
    how = plan(shape, strides, x.dtype, features, dim, fixed_logit, _dispatch._chosen)
    if how is None:
        return None
    if fixed_logit is None and not (
        shape[dim] <= widest
        and type(keep_logit) is Parameter
        and keep_logit.dtype is float32
        and keep_logit.is_cpu
        and keep_logit.nbytes == 4 * (features or 1)
        and (features is None or keep_logit.is_contiguous())
    ):
        return None
    return _apply(x, keep_logit, how)
