"""Attention by torch's own function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd_kernels._runtime.rates import final


def through_torch(
    operands: tuple[Any, ...],
    p: float,
    keep_logit: Tensor | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    """One more pass, without dropout, gives the logit its one-pass gradient."""
    query, key, value, mask = operands
    run = F.scaled_dot_product_attention
    output = run(query, key, value, mask, p, causal, scale=scale, enable_gqa=gqa)
    if keep_logit is None or not (keep_logit.requires_grad and torch.is_grad_enabled()):
        return output
    with torch.no_grad():
        slope = (
            run(query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=gqa) - output
        ) / 2
    return _WithSlope.apply(output, keep_logit.reshape(()), slope)


class _WithSlope(torch.autograd.Function):
    """Sums in float32 at least, where a 16-bit product with a zero would overflow."""

    generate_vmap_rule = True
    forward = staticmethod(lambda output, keep_logit, slope: output.clone())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.device = inputs[1].device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        by_logit = (wide * ctx.saved_tensors[0]).sum().to(ctx.device)
        return grad, final(by_logit) if torch.is_grad_enabled() else by_logit, None
