"""The two dropout operations on any backend: they lay out the inputs and allocate the outputs.

Eager calls go straight to a backend, because a registered op costs more than a small kernel.
Anything that traces or intercepts torch calls (``torch.compile``, fake and meta tensors, dispatch
modes) cannot see a raw pointer, and gets the registered ops instead: pass ``backend=None``.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._backends import Backend
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout.options import Evidence, Fused
from lbd_kernels._layout import Layout, conform, empty

_PLAIN = (Tensor, torch.nn.Parameter, float)
_PLAIN_MASK = (None, None, 0, None)  # The fields of a Fused with nothing in it.


def is_traced(x: Tensor, other: Tensor | float) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        or type(x) not in _PLAIN
        or type(other) not in _PLAIN
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _dense_logits(keep_logit: Tensor | float, layout: Layout) -> Tensor | float:
    if isinstance(keep_logit, float):
        return keep_logit
    if keep_logit.numel() != layout.features:
        raise RuntimeError(
            f"Expected {layout.features} logits but found {keep_logit.numel()}. "
            "Do not resize keep_logit between forward and backward."
        )
    return keep_logit if keep_logit.is_contiguous() else keep_logit.contiguous()


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_neighbours(fused: Fused, x: Tensor, layout: Layout) -> Fused:
    activation, bias, bias_dim, residual = fused
    if bias is not None:  # A saved-tensor hook may have compressed it.
        bias = bias.to(torch.promote_types(x.dtype, torch.float32)).resolve_neg().contiguous()
    residual = None if residual is None else conform(residual, layout)
    return Fused(activation, bias, bias_dim, residual)


def _as_tensor(keep_logit: Tensor | float, x: Tensor) -> Tensor:
    if isinstance(keep_logit, Tensor):
        return keep_logit
    return torch.full((1,), keep_logit, dtype=torch.float32, device=x.device)


def dropout_forward(
    backend: Backend | None,
    x: Tensor,
    keep_logit: Tensor | float,
    key: Tensor,
    layout: Layout,
    sides: tuple[bool, ...],
    fused: Fused | None = None,
    flips: Tensor | None = None,
) -> list[Tensor]:
    """Return ``x`` under the mask for a False in ``sides``, and the antithetic one for a True.

    ``sides`` is ``(False,)``, ``(True,)`` or ``(False, True)``; with ``flips``, the first.
    """
    if backend is None:
        operands = x, _as_tensor(keep_logit, x), key, pack(layout), list(sides), flips
        return _forward_op(*operands, *(_PLAIN_MASK if fused is None else fused))
    like = x = conform(x, layout)
    if fused is not None:
        fused = _dense_neighbours(fused, x, layout)
        like = x if fused.residual is None else fused.residual
    outputs = [torch.empty_like(like)]
    if len(sides) == 2:
        outputs.append(torch.empty_like(like))
    if layout.numel:
        y, antithetic = None if sides[0] else outputs[0], outputs[-1] if sides[-1] else None
        keep_logit = _dense_logits(keep_logit, layout)
        backend.dropout_forward(x, keep_logit, key, layout, y, antithetic, flips, fused)
    return outputs


def dropout_backward(
    backend: Backend | None,
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor | float,
    key: Tensor,
    layout: Layout,
    evidence: Evidence,
    wanted: tuple[bool, bool, bool],
    fused: Fused | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of ``x``, the logits and the bias: None for each that is not wanted."""
    if backend is None:
        operands = grad_y, x, _as_tensor(keep_logit, x), key, pack(layout), list(wanted)
        found = _backward_op(*operands, *evidence, *(_PLAIN_MASK if fused is None else fused)[:3])
        return (
            found[0] if wanted[0] else None,
            found[int(wanted[0])] if wanted[1] else None,
            found[-1] if wanted[2] else None,
        )
    grad_y, x = conform(grad_y, layout), conform(x, layout)
    logit: Any = _dense_logits(keep_logit, layout)
    grad_x = torch.empty_like(x) if wanted[0] else None
    allocate = torch.empty_like if layout.numel else torch.zeros_like
    grad_logit, grad_bias = allocate(logit) if wanted[1] else None, None
    if fused is not None:
        fused = _dense_neighbours(fused, x, layout)
        grad_bias = allocate(fused.bias) if wanted[2] and fused.bias is not None else None
    if evidence.gap is not None:
        evidence = Evidence(evidence.estimator, *map(_dense, evidence[1:]))
    if layout.numel:
        backend.dropout_backward(
            grad_y, x, logit, key, layout, evidence, grad_x, grad_logit, grad_bias, fused
        )
    return grad_x, grad_logit, grad_bias


def pack(layout: Layout) -> list[int]:
    return [*layout[:6], *layout.strides]


def unpack(numbers: list[int]) -> Layout:
    return Layout._make([*numbers[:6], tuple(numbers[6:])])


def _fused(
    activation: str | None, bias: Tensor | None, bias_dim: int, residual: Tensor | None
) -> Fused | None:
    plain = activation is None and bias is None and residual is None
    return None if plain else Fused(activation, bias, bias_dim, residual)


@torch.library.custom_op("lbd::dropout_forward", mutates_args=())
def _forward_op(
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: list[int],
    sides: list[bool],
    flips: Tensor | None,
    activation: str | None,
    bias: Tensor | None,
    bias_dim: int,
    residual: Tensor | None,
) -> list[Tensor]:
    _, backend = _dispatch.select(x.device, x.dtype)
    fused = _fused(activation, bias, bias_dim, residual)
    return dropout_forward(backend, x, keep_logit, key, unpack(layout), tuple(sides), fused, flips)


@_forward_op.register_fake
def _fake_forward(
    x: Tensor, keep_logit: Tensor, key: Tensor, layout: list[int], sides: list[bool], *rest: Any
) -> list[Tensor]:
    residual = rest[-1]
    return [empty(x if residual is None else residual, unpack(layout)) for _ in sides]


@torch.library.custom_op("lbd::dropout_backward", mutates_args=())
def _backward_op(
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: list[int],
    wanted: list[bool],
    estimator: str,
    gap: Tensor | None,
    flips: Tensor | None,
    weight: Tensor | None,
    activation: str | None,
    bias: Tensor | None,
    bias_dim: int,
) -> list[Tensor]:
    _, backend = _dispatch.select(x.device, x.dtype)
    operands = backend, grad_y, x, keep_logit, key, unpack(layout)
    evidence, fused = (
        Evidence(estimator, gap, flips, weight),
        _fused(activation, bias, bias_dim, None),
    )
    gradients = dropout_backward(*operands, evidence, (wanted[0], wanted[1], wanted[2]), fused)
    return [gradient for gradient in gradients if gradient is not None]


@_backward_op.register_fake
def _fake_backward(
    grad_y: Tensor,
    x: Tensor,
    keep_logit: Tensor,
    key: Tensor,
    layout: list[int],
    wanted: list[bool],
    *rest: Any,
) -> list[Tensor]:
    bias = rest[-2]
    small = [t.new_empty(t.shape) for t, w in zip((keep_logit, bias), wanted[1:], strict=True) if w]
    return [empty(x, unpack(layout)), *small] if wanted[0] else small
