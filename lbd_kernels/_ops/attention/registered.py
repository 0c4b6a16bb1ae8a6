"""Attention's kernels as registered ops, for whatever records or intercepts torch's calls.

Each op's arguments end with a frozen rate's logit, and the form's fields from ``causal`` on.
"""

from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.attention import launch
from lbd_kernels._ops.attention.form import Form, make_form
from lbd_kernels._ops.attention.memory import new_gradients, new_outputs
from lbd_kernels._runtime.keys import Key, key_tensor
from lbd_kernels._runtime.rates import as_bytes, from_bytes

OPTIONS = Form._fields.index("causal")


def write_noise(key: Key, logit: Tensor | float | None, device: torch.device) -> Tensor:
    """A frozen logit travels as a number, and its place here is not read."""
    if not isinstance(logit, Tensor):
        logit = torch.zeros(1, dtype=torch.float32, device=device)
    return as_bytes(key_tensor(key, device), logit.float().reshape(1))


def read_noise(noise: Tensor, frozen_logit: float | None, form: Form) -> tuple[Any, Any]:
    """Return the key and the logit, as the form's kernels take them."""
    key, logit = from_bytes(noise, launch.logit_slot(form.device))
    if frozen_logit is None:
        return (key, logit) if form.tiling else (int(key), float(logit))
    return key if form.tiling else int(key), frozen_logit


@torch.library.custom_op("lbd::attention", mutates_args=())
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep_logit: Tensor | None,
    noise_key: Tensor,
    frozen_logit: float | None,
    causal: bool,
    scale: float,
    order: str,
    tiling: str | None,
    backend: str | None,
) -> list[Tensor]:
    """Return the output, what is kept for backward, and last the key and the logit as bytes."""
    form = make_form(query, value, mask, keep_logit, causal, scale, order, tiling, backend)
    noise = write_noise(noise_key, keep_logit, form.device)
    operands = query, key, value, mask
    return [*launch.forward(form, *read_noise(noise, frozen_logit, form), *operands), noise]


@forward.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    form = make_form(query, value, mask, rest[0], *rest[3:])
    return [*new_outputs(form, query, key, mask), query.new_empty(12, dtype=torch.uint8)]


@torch.library.custom_op("lbd::attention_backward", mutates_args=())
def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output: Tensor | None,
    kept: list[Tensor],
    noise: Tensor,
    mask_trains: bool,
    frozen_logit: float | None,
    causal: bool,
    scale: float,
    order: str,
    tiling: str | None,
    backend: str | None,
) -> list[Tensor]:
    """Return the three of ``new_gradients``, then the mask's and the logit's if they train."""
    learned = noise if frozen_logit is None else None
    form = make_form(query, value, mask, learned, causal, scale, order, tiling, backend)
    form, saved = form._replace(dtype=grad.dtype), (query, key, value, mask, output, *kept)
    numbers = read_noise(noise, frozen_logit, form)
    *shares, by_mask, by_logit = launch.backward(form, *numbers, mask_trains, grad, *saved)
    if mask is not None and mask_trains:
        shares.append(mask.new_empty(mask.shape).copy_(by_mask.sum_to_size(mask.shape)))
    return shares if learned is None else [*shares, by_logit.sum().float()]


@backward.register_fake
def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    mask, _, _, _, mask_trains, frozen_logit, *options = rest
    shares = new_gradients(make_form(query, value, mask, None, *options), query, key, value)
    if mask_trains:
        shares.append(mask.new_empty(mask.shape))
    return [*shares, grad.new_empty((), dtype=torch.float32)] if frozen_logit is None else shares
