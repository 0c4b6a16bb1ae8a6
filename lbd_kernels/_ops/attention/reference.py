"""Attention as the reference backend runs it."""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._ops.attention.form import Form
from lbd_kernels._ops.attention.kernels import Kernels
from lbd_kernels._runtime.backend import Backend, fill
from lbd_kernels._runtime.keys import Key, key_tensor
from lbd_kernels.reference.attention import for_each_head


def noise_of(key: Key, logit: Tensor | float, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logit as a scalar tensor, and the uniforms."""
    if not isinstance(logit, Tensor):
        logit = torch.full((), logit, dtype=torch.float32, device=query.device)
    shape = *query.shape[:3], keys.shape[2]
    return logit.reshape(()), reference.attention_uniforms(key_tensor(key, query.device), shape)


def attention(backend: Backend, form: Form, variant: None) -> Kernels:
    def run(formula: Any, key: Key, logit: Any, saved: list[Any], *grad: Tensor) -> Any:
        query, keys, values, mask = saved[:4]
        operands = query, for_each_head(keys, query), for_each_head(values, query)
        options = {"scale": form.scale, "mask": mask, "causal": form.causal}
        with torch.no_grad(), torch.autocast(form.device.type, enabled=False):
            return formula(*grad, *operands, *noise_of(key, logit, query, keys), **options)

    def forward(key: Key, logit: Any, saved: list[Any]) -> None:
        saved[4].copy_(run(reference.attention_forward, key, logit, saved))

    def backward(
        key: Key, logit: Any, saved: list[Any], grad: Tensor, out: list[Tensor], mask_trains: bool
    ) -> tuple[Any, Any]:
        *first, by_scores, by_logit = run(reference.attention_backward, key, logit, saved, grad)
        fill(out, first)
        return by_scores if mask_trains else None, by_logit

    return Kernels(forward, backward)
