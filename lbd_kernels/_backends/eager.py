"""The reference as a backend, for any device and floating dtype."""

import torch
from torch import Tensor

from lbd_kernels import reference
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
    ) -> None:
        logit, u = _noise(keep_logit, key, layout)
        for output, flip in ((y, False), (antithetic, True)):
            if output is not None:
                result = reference.dropout_forward(_view(x, layout), logit, u, antithetic=flip)
                _view(output, layout).copy_(result)

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor,
        key: Tensor,
        layout: Layout,
        gap: Tensor | None,
        grad_x: Tensor | None,
        grad_logit: Tensor,
    ) -> None:
        logit, u = _noise(keep_logit, key, layout)
        if gap is not None:
            entries_in_a_run = layout.channels or layout.example_stride
            runs = u.view(-1, layout.examples, entries_in_a_run)
            gap = gap.view(-1, 1).expand_as(runs).reshape(u.shape)
        input_gradient, logit_gradient = reference.dropout_backward(
            _view(grad_y, layout), _view(x, layout), logit, u, gap=gap
        )
        if grad_x is not None:
            _view(grad_x, layout).copy_(input_gradient)
        grad_logit.copy_(logit_gradient.reshape(grad_logit.shape))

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
