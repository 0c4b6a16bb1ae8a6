"""The reference as a backend, for any device and floating dtype."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._dropout.options import Evidence, Fused
from lbd_kernels._layout import Layout


def _view(tensor: Tensor, layout: Layout) -> Tensor:
    """View memory as [rows, features, inner], or as [examples, outer, channels, inner]."""
    flat = tensor.detach().as_strided((layout.numel,), (1,))
    if layout.channels:
        return flat.view(layout.examples, -1, layout.channels, layout.inner)
    return flat.view(-1, layout.features, layout.inner)


def _noise(keep_logit: Tensor | float, key: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the logits and the uniforms, shaped to broadcast against a :func:`_view`."""
    if not isinstance(keep_logit, Tensor):
        keep_logit = torch.full((1,), keep_logit, dtype=torch.float32, device=key.device)
    if layout.channels:
        u = reference.uniforms(key, layout.examples * layout.channels)
        width = min(layout.features, layout.channels)
        return keep_logit.reshape(-1, 1, width, 1), u.view(-1, 1, layout.channels, 1)
    return keep_logit.reshape(-1, 1), _view(reference.uniforms(key, layout.numel), layout)


def _for_each_entry(values: Tensor, u: Tensor, layout: Layout) -> Tensor:
    """Give each entry its example's value."""
    runs = u.view(-1, layout.examples, layout.channels or layout.example_stride)
    return values.view(-1, 1).expand_as(runs).reshape(u.shape)


def _is_flipped(flips: Tensor, u: Tensor, layout: Layout) -> Tensor:
    return _for_each_entry(flips, u, layout) == torch.arange(u.numel(), device=u.device).view_as(u)


def _before_the_mask(fused: Fused | None, layout: Layout) -> dict[str, Any]:
    if fused is None or fused.bias is None:
        return {"activation": fused and fused.activation}
    count, stride = fused.bias_axis(layout)
    bias = fused.bias.view(-1, 1).expand(layout.numel // (count * stride), count, stride)
    return {"activation": fused.activation, "bias": _view(bias.contiguous(), layout)}


def _normals(key: Tensor, like: Tensor) -> Tensor:
    return reference.normals(key, like.numel()).as_strided(like.shape, like.stride())


class ReferenceBackend:
    def dropout_forward(
        self,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        y: Tensor | None,
        antithetic: Tensor | None,
        flips: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        logit, u = _noise(keep_logit, key, layout)
        operands, options = (_view(x, layout), logit, u), _before_the_mask(fused, layout)
        if fused is not None and fused.residual is not None:
            options["residual"] = _view(fused.residual, layout)
        if y is not None:
            flipped = None if flips is None else _is_flipped(flips, u, layout)
            _view(y, layout).copy_(reference.dropout_forward(*operands, flipped=flipped, **options))
        if antithetic is not None:
            result = reference.dropout_forward(*operands, antithetic=True, **options)
            _view(antithetic, layout).copy_(result)

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        evidence: Evidence,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        logit, u = _noise(keep_logit, key, layout)
        estimator, gap, flips, weight = evidence
        options = _before_the_mask(fused, layout)
        if gap is not None:
            options["gap"] = _for_each_entry(gap, u, layout)
        if flips is not None and weight is not None:
            options["flipped"] = _is_flipped(flips, u, layout) * _for_each_entry(weight, u, layout)
        wide = _view(x, layout).to(torch.promote_types(x.dtype, torch.float32))
        input_gradient, logit_gradient = reference.dropout_backward(
            _view(grad_y, layout), wide, logit, u, estimator=estimator, **options
        )
        if grad_x is not None:
            _view(grad_x, layout).copy_(input_gradient)
        if grad_logit is not None:
            grad_logit.copy_(logit_gradient.reshape(grad_logit.shape))
        if grad_bias is not None and fused is not None:
            grad_bias.copy_(input_gradient.reshape(-1, *fused.bias_axis(layout)).sum((0, 2)))

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        y.copy_(reference.sample_forward(mean.detach(), variance.detach(), _normals(key, y)))

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        eps = _normals(key, grad_variance)
        grad_variance.copy_(reference.sample_backward(grad_y.detach(), variance.detach(), eps))

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        operands = weight.detach(), log_sigma2.detach()
        kl.copy_(reference.kl_forward(*operands, constants=constants).sum())
        if grad_weight is not None and grad_log_sigma2 is not None:
            gradients = reference.kl_backward(*operands, constants=constants)
            grad_weight.copy_(gradients[0])
            grad_log_sigma2.copy_(gradients[1])
