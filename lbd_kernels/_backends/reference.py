"""The reference as a backend, for any device and floating dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._attention.form import AttentionForm
from lbd_kernels._backends import Kernel
from lbd_kernels._dropout import composed
from lbd_kernels._dropout.form import Form, SecondPass, Wanted
from lbd_kernels._noise import Key, key_tensor
from lbd_kernels._variational.form import Constants, KlForm, SampleForm
from lbd_kernels.reference.attention import for_each_head


def _fill(outputs: Sequence[Tensor | None], values: Sequence[Any]) -> None:
    for output, value in zip(outputs, values, strict=True):
        if output is not None:
            output.copy_(value)


class ReferenceBackend:
    def dropout_forward(self, form: Form, masks: str) -> Kernel:
        @torch.no_grad()
        def kernel(key: Key, keep_logit: Any, x: Tensor, y: Any, other: Any, *rest: Any) -> None:
            (bias, residual, flips), (u, k) = rest, composed.keyed_noise(form, key, keep_logit)
            for output, antithetic in ((y, False), (other, True)):
                if output is not None:
                    m = composed.kept(form, u, k, antithetic, flips) / k
                    output.copy_(composed.apply(form, m, x, bias, residual))

        return kernel

    def dropout_backward(self, form: Form, wanted: Wanted) -> Kernel:
        @torch.no_grad()
        def kernel(
            key: Key, keep_logit: Any, grad_y: Tensor, x: Any, bias: Any, *rest: Any
        ) -> None:
            second = SecondPass(*rest[:3]) if wanted.paired else None
            operands = key, keep_logit, grad_y, x, bias, second, wanted.estimator
            _fill(rest[3:], composed.keyed_gradients(form, *operands))

        return kernel

    def pick_flips(self, form: Form, variant: None) -> Kernel:
        def kernel(x: Tensor, bias: Tensor | None, draws: Tensor, *outputs: Tensor) -> None:
            _fill(outputs, composed.pick_flips(form, x, bias, draws))

        return kernel

    def sample(self, form: SampleForm, backward: bool) -> Kernel:
        formula = reference.sample_backward if backward else reference.sample_forward

        @torch.no_grad()
        def kernel(key: Key, x: Tensor, variance: Tensor, out: Tensor) -> None:
            eps = reference.normals(key_tensor(key, form.device), form.numel)
            out.copy_(formula(x, variance, eps.as_strided(out.shape, out.stride())))

        return kernel

    def variational_kl(self, form: KlForm, gradients: bool) -> Kernel:
        @torch.no_grad()
        def kernel(
            weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
        ) -> None:
            kl.zero_()
            for i, pair in enumerate(zip(weights, log_sigma2s, strict=True)):
                kl += reference.kl_forward(*pair, constants=constants).sum()
                if gradients:
                    _fill(
                        [rest[0][i], rest[1][i]], reference.kl_backward(*pair, constants=constants)
                    )

        return kernel

    def attention(self, form: AttentionForm, backward: bool) -> Kernel:
        @torch.no_grad()
        def kernel(key: int, logit: float, query: Tensor, *rest: Any) -> None:
            keys, values, mask, output = rest[:4]
            shape = *query.shape[:3], keys.shape[2]
            u = reference.attention_uniforms(key_tensor(key, form.device), shape)
            keep_logit = query.new_full((), logit, dtype=torch.float32)
            operands = (
                query,
                for_each_head(keys, query),
                for_each_head(values, query),
                keep_logit,
                u,
            )
            options: Any = {"scale": form.scale, "mask": mask, "causal": form.causal}
            if not backward:
                output.copy_(reference.attention_forward(*operands, **options))
                return
            *first, by_scores, by_logit = reference.attention_backward(
                rest[5], *operands, **options
            )
            _fill(rest[6:9], first)
            if rest[9] is not None:
                rest[9].copy_(by_scores.sum_to_size(rest[9].shape))
            rest[10].zero_()[0, 0] = by_logit

        return kernel
