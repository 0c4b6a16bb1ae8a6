"""What a dropout call does, which depends on whether one of ``arm_loss``'s passes is running."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lbd._uncompiled import uncompiled
from lbd_kernels import _autograd
from lbd_kernels._call import Call, prepare


class Site(NamedTuple):
    """One call with learnable logits."""

    layer: nn.Module | None  # None for lbd.functional
    shape: torch.Size
    call: Call
    rng_position: int  # Equal in both passes if they drew the same key.
    token: Tensor | None


@dataclass
class Pass:
    antithetic: bool
    sites: list[Site] = field(default_factory=list)

    def __enter__(self) -> "Pass":
        state.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        state.current = None


class _State(threading.local):
    def __init__(self) -> None:
        self.current: Pass | None = None


state = _State()


def is_antithetic() -> bool:
    return state.current is not None and state.current.antithetic


def _rng_position(key: Tensor) -> int:
    if key.is_cuda:  # Reading the key would wait for the GPU.
        return torch.cuda.default_generators[key.device.index].get_offset()
    return int(key)


@uncompiled
def _dropout_in_pass(
    layer: nn.Module | None,
    x: Tensor,
    keep_logit: Tensor,
    logit_shape: tuple[int, ...],
    channels: bool,
) -> Tensor:
    current = state.current
    assert current is not None
    call = prepare(x, keep_logit, logit_shape, channels)
    token = None
    if isinstance(keep_logit, nn.Parameter) and not keep_logit.requires_grad:
        y = _autograd.dropout(x, call)  # The same mask in both passes adds least to the gap.
    elif current.antithetic:
        y = _autograd.antithetic_dropout(x, call)
    elif torch.is_grad_enabled():
        y, token = _autograd.dropout_with_token(x, call)
    else:
        raise RuntimeError(
            "A learnable dropout ran with gradients off inside arm_loss's closure, so its rate "
            "cannot get the ARM gradient. Pass use_reentrant=False to checkpoint(), and move "
            "torch.no_grad() work out of the closure."
        )
    current.sites.append(Site(layer, x.shape, call, _rng_position(call.key), token))
    return y


def dropout(
    layer: nn.Module | None,
    x: Tensor,
    keep_logit: Tensor | float,
    logit_shape: tuple[int, ...],
    channels: bool,
) -> Tensor:
    """Mask ``x``. A float ``keep_logit`` is a frozen rate, which the passes treat as any noise."""
    if isinstance(keep_logit, float) or state.current is None:
        return _autograd.dropout(x, prepare(x, keep_logit, logit_shape, channels))
    return _dropout_in_pass(layer, x, keep_logit, logit_shape, channels)
