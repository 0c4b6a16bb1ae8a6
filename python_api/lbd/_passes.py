"""What a dropout call does, which depends on whether one of ``arm_loss``'s passes is running.

``torch.compile`` traces all of this, and guards each graph on the kind of pass.
"""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lbd_kernels import _autograd
from lbd_kernels._call import Call, prepare


class Site(NamedTuple):
    """One call with learnable logits."""

    layer: nn.Module | None  # None for lbd.functional
    shape: tuple[int, ...]
    batch_dim: int | None  # None if each entry answers for the whole batch
    call: Call
    rng_position: int | None  # Equal in both passes if they drew the same key. None if compiled.
    token: Tensor | None


class _Link:
    """Sites so far. A compiled block would be guarded on a list's length, and so be compiled again
    for each of its places in the model.
    """

    def __init__(self, earlier: "_Link | None", site: Site | None) -> None:
        self.earlier, self.site = earlier, site


class Pass:
    """One run of the closure.

    Args:
        antithetic: Use the antithetic masks.
        edit: Gets each antithetic call's layer, output and batch dimension, to change in place.
    """

    def __init__(
        self, antithetic: bool, edit: Callable[[nn.Module | None, Tensor, int], None] | None = None
    ) -> None:
        self.antithetic = antithetic
        self.edit = edit
        self.last = _Link(None, None)
        self._turns: dict[DistributedDataParallel, bool] = {}

    def keep_turns(self, modules: Iterable[nn.Module]) -> "Pass":
        """DDP sends rank 0's buffers in the forward pass that follows one with gradients. A pass
        on copies of the buffers must not use that turn up.
        """
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self._turns.setdefault(module, module.require_forward_param_sync)
        return self

    @property
    def sites(self) -> list[Site]:
        sites, link = [], self.last
        while link.earlier is not None and link.site is not None:
            sites.append(link.site)
            link = link.earlier
        return sites[::-1]

    def __enter__(self) -> "Pass":
        state.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        state.current = None
        for wrapper, turn in self._turns.items():
            wrapper.require_forward_param_sync = turn


class _State(threading.local):
    def __init__(self) -> None:
        self.current: Pass | None = None


state = _State()


def is_antithetic() -> bool:
    return state.current is not None and state.current.antithetic


def _rng_position(key: Tensor) -> int | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    if key.is_cuda:  # Reading the key would wait for the GPU.
        return torch.cuda.default_generators[key.device.index].get_offset()
    return int(key)


def _dropout_in_pass(
    current: Pass, layer: nn.Module | None, x: Tensor, call: Call, batch_dim: int | None, hold: bool
) -> Tensor:
    if hold or not x.dim():
        batch_dim = None
    elif batch_dim:
        if not -x.dim() <= batch_dim < x.dim():
            raise ValueError(
                f"{type(layer).__name__} has batch_dim={batch_dim}, but its input has shape "
                f"{tuple(x.shape)}. Pass the dimension that holds the examples, or None."
            )
        batch_dim %= x.dim()
        call = call.with_examples_along(batch_dim, x.shape[batch_dim])
    token = None
    if hold:  # The same mask in both passes adds least to the gap.
        y = _autograd.dropout(x, call)
    elif current.antithetic:
        y = _autograd.antithetic_dropout(x, call)
        if not torch.compiler.is_dynamo_compiling():  # arm_loss may have been given what it wraps.
            wrapper = DistributedDataParallel._active_ddp_module
            if wrapper is not None:
                current.keep_turns([wrapper])
        if current.edit is not None and batch_dim is not None:
            current.edit(layer, y, batch_dim)
    elif torch.is_grad_enabled():
        y, token = _autograd.dropout_with_token(x, call)
        if batch_dim is None:
            token = token.sum(-1, keepdim=True)
    else:
        raise RuntimeError(
            "A learnable dropout ran with gradients off inside arm_loss's closure, so its rate "
            "cannot get the ARM gradient. Pass use_reentrant=False to checkpoint(), and move "
            "torch.no_grad() work out of the closure."
        )
    site = Site(layer, tuple(x.shape), batch_dim, call, _rng_position(call.key), token)
    current.last = _Link(current.last, site)
    return y


def dropout(
    layer: nn.Module | None,
    x: Tensor,
    keep_logit: Tensor | float,
    logit_shape: tuple[int, ...],
    channels: bool,
    batch_dim: int | None = 0,
) -> Tensor:
    """Mask ``x``. A float ``keep_logit`` is a frozen rate, which the passes treat as any noise."""
    call = prepare(x, keep_logit, logit_shape, channels)
    if isinstance(keep_logit, float) or state.current is None:
        return _autograd.dropout(x, call)
    hold = isinstance(keep_logit, nn.Parameter) and not keep_logit.requires_grad
    return _dropout_in_pass(state.current, layer, x, call, batch_dim, hold)
