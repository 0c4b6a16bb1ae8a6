"""One call of dropout, checked and ready to run: its logits, layout, backend and key."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lbd_kernels._backends import Backend
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._dropout import registered as _ops
from lbd_kernels._dropout.options import Fused
from lbd_kernels._layout import Layout, cached_plan, make_plan

_KEYS = 2**63 - 1
_DISTRIBUTED = dist.is_available()
_CPU_KEY = torch.empty((), dtype=torch.int64, device="cpu")


class Call(NamedTuple):
    keep_logit: Tensor | float
    key: Tensor
    layout: Layout
    backend: Backend | None  # None while traced
    estimator: str = "one-pass"
    fused: Fused | None = None


def with_examples_along(call: Call, dim: int, size: int) -> Call:
    """Return the call with its examples along another dimension. The mask is the same."""
    keep_logit, key, old, backend, estimator, fused = call
    layout = Layout(old.numel, old.features, old.inner, size, old.strides[dim], 0, old.strides)
    return Call(keep_logit, key, layout, backend, estimator, fused)


def check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"Dropout needs a tensor, but got {type(x).__name__}. Pass a torch.Tensor.")
    if not x.is_floating_point():
        raise TypeError(
            f"Dropout needs a floating-point tensor, but got {x.dtype}. "
            "Convert it with .float(), or put the dropout after the embedding."
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(
            "Dropout needs a dense tensor, but got a sparse or nested one. "
            "Apply it to .values(), or make the tensor dense."
        )


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "lbd's kernels do not run under torch.func transforms. Use torch.autograd, or call "
            "model.eval() first and leave out kl_divergence."
        )


def rank() -> int:
    return dist.get_rank() if _DISTRIBUTED and dist.is_initialized() else 0


def draw_key(x: Tensor, backend: Backend | None) -> Tensor:
    """Draw the key of the noise for ``x``.

    It comes from torch's generator, outside the op, so that seeding, checkpointing,
    torch.compile and CUDA graphs treat it as they treat any other noise. One seed gives every
    process and every GPU the same numbers, and ARM needs independent masks, so the rank and the
    device's index shift the key.
    """
    if backend is not None and x.is_cpu:
        return draw_cpu_key()
    shift = rank() + (x.device.index or 0) * 2**32
    return torch.randint(-shift, _KEYS - shift, (), device=x.device)


def draw_cpu_key() -> Tensor:
    """Make the same draw as ``torch.randint``, a twentieth of a small call sooner."""
    if _DISTRIBUTED and dist.group.WORLD is not None:
        return torch.empty_like(_CPU_KEY).random_(-rank(), _KEYS - rank())
    return torch.empty_like(_CPU_KEY).random_(_KEYS)


def _is_traced(fused: Fused) -> bool:
    return any(t is not None and _ops.is_traced(t, t) for t in (fused.bias, fused.residual))


def prepare(
    x: Tensor,
    keep_logit: Tensor | float,
    logit_shape: tuple[int, ...],
    channels: bool,
    estimator: str = "one-pass",
    fused: Fused | None = None,
) -> Call:
    """Plan a call and draw its key. ``keep_logit`` is read as if it had ``logit_shape``.

    The caller has run :func:`check_input`, and made sure that ``logit_shape`` broadcasts to ``x``
    and that ``fused`` fits it.
    """
    device = x.device
    refuse_transforms()
    if _ops.is_traced(x, keep_logit) or (fused is not None and _is_traced(fused)):
        backend = None
        layout, rearrange = make_plan(x.shape, x.stride(), logit_shape, channels)
    else:
        _, backend = _dispatch.select(device, x.dtype)
        layout, rearrange = cached_plan(x.shape, x.stride(), logit_shape, channels)

    if not isinstance(keep_logit, float):
        if keep_logit.device != device:
            raise ValueError(
                f"The input is on {device} but the dropout's logits are on {keep_logit.device}. "
                "Move the model and its input to one device with .to(device)."
            )
        if keep_logit.dtype != torch.float32 and not keep_logit.dtype == x.dtype == torch.float64:
            keep_logit = keep_logit.float()
        if rearrange:
            expanded, order = rearrange
            keep_logit = keep_logit.reshape(logit_shape).expand(expanded).permute(order).flatten()

    return Call(keep_logit, draw_key(x, backend), layout, backend, estimator, fused)
