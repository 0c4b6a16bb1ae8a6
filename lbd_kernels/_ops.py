"""The two dropout operations on any backend: they lay out the inputs and allocate the outputs.

Eager calls go straight to a backend, because a registered op costs more than a small kernel.
Anything that traces or intercepts torch calls (``torch.compile``, fake and meta tensors, dispatch
modes) cannot see a raw pointer, and gets the registered ops instead: pass ``backend=None``.
"""

import torch
from torch import Tensor

from lbd_kernels import _dispatch
from lbd_kernels._backends import Backend
from lbd_kernels._layout import Layout, conform, empty

_PLAIN = (Tensor, torch.nn.Parameter, float)


def is_traced(x: Tensor, other: Tensor | float) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        or type(x) not in _PLAIN
        or type(other) not in _PLAIN
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _dense_logits(keep_logit: Tensor, layout: Layout) -> Tensor:
    if keep_logit.numel() != layout.features:
        raise RuntimeError(
            f"Expected {layout.features} logits but found {keep_logit.numel()}. "
            "Do not resize keep_logit between forward and backward."
        )
    return keep_logit if keep_logit.is_contiguous() else keep_logit.contiguous()


def dropout_forward(
    backend: Backend | None,
    x: Tensor,
    keep_logit: Tensor | float,
    key: Tensor,
    layout: Layout,
    flips: tuple[bool, ...],
) -> list[Tensor]:
    """Return ``x`` under the mask for a False in ``flips``, and the antithetic one for a True.

    ``flips`` is ``(False,)``, ``(True,)`` or ``(False, True)``.
    """
    if backend is None:
        if not isinstance(keep_logit, Tensor):
            keep_logit = torch.full((1,), keep_logit, dtype=torch.float32, device=x.device)
        return _forward_op(x, keep_logit, key, pack(layout), list(flips))
    x = conform(x, layout)
    outputs = [torch.empty_like(x)]
    if len(flips) == 2:
        outputs.append(torch.empty_like(x))
    if layout.numel:
        if not isinstance(keep_logit, float):
            keep_logit = _dense_logits(keep_logit, layout)
        y, antithetic = None if flips[0] else outputs[0], outputs[-1] if flips[-1] else None
        backend.dropout_forward(x, keep_logit, key, layout, y, antithetic)
    return outputs


def dropout_backward(
    backend: Backend | None,
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: Layout,
    gap: Tensor | None,
    input_gradient: bool,
) -> list[Tensor]:
    """Return the logits' gradient and, if ``input_gradient``, that of ``x`` after it."""
    if backend is None:
        return _backward_op(grad_y, x, keep_logit, key, pack(layout), gap, input_gradient)
    grad_y, keep_logit = conform(grad_y, layout), _dense_logits(keep_logit, layout)
    grad_logit = torch.empty_like(keep_logit)
    grad_x = torch.empty_like(grad_y) if input_gradient else None
    if layout.numel:
        if x.dtype != grad_y.dtype:  # A saved-tensor hook may have compressed it.
            x = x.to(grad_y.dtype)
        backend.dropout_backward(
            grad_y,
            conform(x, layout),
            keep_logit,
            key,
            layout,
            None if gap is None else gap.contiguous(),
            grad_x,
            grad_logit,
        )
    else:
        grad_logit.zero_()
    return [grad_logit] if grad_x is None else [grad_logit, grad_x]


def pack(layout: Layout) -> list[int]:
    return [*layout[:6], *layout.strides]


def unpack(numbers: list[int]) -> Layout:
    return Layout._make([*numbers[:6], tuple(numbers[6:])])


@torch.library.custom_op("lbd::dropout_forward", mutates_args=())
def _forward_op(
    x: Tensor, keep_logit: Tensor, key: Tensor, layout: list[int], flips: list[bool]
) -> list[Tensor]:
    _, backend = _dispatch.select(x.device, x.dtype)
    return dropout_forward(backend, x, keep_logit, key, unpack(layout), tuple(flips))


@_forward_op.register_fake
def _fake_forward(
    x: Tensor, keep_logit: Tensor, key: Tensor, layout: list[int], flips: list[bool]
) -> list[Tensor]:
    return [empty(x, unpack(layout)) for _ in flips]


@torch.library.custom_op("lbd::dropout_backward", mutates_args=())
def _backward_op(
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: list[int],
    gap: Tensor | None,
    input_gradient: bool,
) -> list[Tensor]:
    _, backend = _dispatch.select(x.device, x.dtype)
    return dropout_backward(
        backend, grad_y, x, keep_logit, key, unpack(layout), gap, input_gradient
    )


@_backward_op.register_fake
def _fake_backward(
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: list[int],
    gap: Tensor | None,
    input_gradient: bool,
) -> list[Tensor]:
    grad_logit = keep_logit.new_empty(keep_logit.shape)
    return [grad_logit, empty(grad_y, unpack(layout))] if input_gradient else [grad_logit]


@torch.library.custom_op("lbd::delivered_gap", mutates_args=())
def delivered_gap(grad_token: Tensor) -> Tensor:
    """Return the gap in the gradient of a compiled call's token, or fail if it has none."""
    torch._assert_async(
        grad_token[1].all(),
        "A backward pass reached a compiled dropout that ran inside arm_loss, but did not start "
        "from arm_loss's result. Add your other terms to that result, and call backward() once.",
    )
    return grad_token[0].clone(memory_format=torch.contiguous_format)


@delivered_gap.register_fake
def _fake_gap(grad_token: Tensor) -> Tensor:
    return grad_token.new_empty(grad_token.shape[1])
