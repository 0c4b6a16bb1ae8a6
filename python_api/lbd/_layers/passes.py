"""What a dropout call does, which depends on whether one of ``arm_loss``'s passes is running.

``torch.compile`` traces all of this, and guards each graph on the kind of pass.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lbd._layers import fusion as _neighbours
from lbd_kernels._dropout import autograd as _autograd
from lbd_kernels._dropout.call import Call, prepare, with_examples_along
from lbd_kernels._dropout.options import Fused
from lbd_kernels._dropout.picking import pick_flips
from lbd_kernels._layout import Layout


class Site(NamedTuple):
    """One call with learnable logits."""

    layer: nn.Module | None  # None for lbd.functional
    shape: tuple[int, ...]
    batch_dim: int | None  # None if each entry answers for the whole batch
    keep_logit: Tensor
    key: Tensor
    layout: Layout
    rng_position: int | None  # Equal in both passes if they drew the same key. None if compiled.
    token: Tensor | None
    flips: tuple[Tensor, Tensor] | None  # In flip's extra pass, the result of pick_flips.


class _Link:
    """A stack. A compiled block would be guarded on a list's length, and so be compiled again for
    each of its places in the model.
    """

    def __init__(self, rest: "_Link | None" = None, item: Any = None) -> None:
        self.rest, self.item = rest, item


class Pass:
    """One run of the closure.

    Args:
        estimator: The one that the step uses.
        extra: This is the run without gradients, under antithetic masks or with flipped entries.
        paired: The step has such a run.
        draws: In flip's extra pass, those for each call that had a token, in order.
        edit: Gets each antithetic call's layer, output and batch dimension, to change in place.
    """

    def __init__(
        self,
        estimator: str,
        *,
        extra: bool = False,
        paired: bool = True,
        draws: Sequence[Tensor] = (),
        edit: Callable[[nn.Module | None, Tensor, int], None] | None = None,
    ) -> None:
        self.estimator, self.extra, self.paired, self.edit = estimator, extra, paired, edit
        self.last, self.draws = _Link(), _Link()
        for item in reversed(draws):
            self.draws = _Link(self.draws, item)
        self._turns: dict[DistributedDataParallel, bool] = {}

    def keep_turns(self, modules: Iterable[nn.Module]) -> "Pass":
        """DDP sends rank 0's buffers in the forward pass that follows one with gradients. An extra
        pass, on copies of the buffers, must not use that turn up.
        """
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self._turns.setdefault(module, module.require_forward_param_sync)
        return self

    def repeat_turns(self, earlier: "Pass") -> "Pass":
        """Have DDP send the buffers if, and only if, it did so in an earlier pass."""
        self.keep_turns(earlier._turns)
        for wrapper, turn in earlier._turns.items():
            wrapper.require_forward_param_sync = turn
        return self

    @property
    def sites(self) -> list[Site]:
        sites, link = [], self.last
        while link.rest is not None:
            sites.append(link.item)
            link = link.rest
        return sites[::-1]

    def __enter__(self) -> "Pass":
        state.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        state.current = None
        if self.extra:
            for wrapper, turn in self._turns.items():
                wrapper.require_forward_param_sync = turn


class _State(threading.local):
    def __init__(self) -> None:
        self.current: Pass | None = None


state = _State()


def is_extra() -> bool:
    return state.current is not None and state.current.extra


def _rng_position(key: Tensor) -> int:
    if not key.is_cuda:
        return int(key)
    # Reading the key would wait for the GPU, and get_offset() raises while a graph is captured.
    return hash(torch.cuda.default_generators[key.device.index].get_state().numpy().tobytes())


def _next_flips(current: Pass, x: Tensor, call: Call) -> tuple[Tensor, Tensor] | None:
    """If this call is not the one that the draws were made for, arm_loss will say so."""
    link = current.draws
    if link.rest is None:
        return None
    current.draws = link.rest
    return pick_flips(x, call, link.item) if link.item.shape[1] == call.layout.examples else None


def _dropout_in_pass(
    current: Pass, layer: nn.Module | None, x: Tensor, call: Any, batch_dim: int | None, hold: bool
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
        call = with_examples_along(call, batch_dim, x.shape[batch_dim])
    compiling, token, flips = torch.compiler.is_dynamo_compiling(), None, None
    if hold:  # The same mask in both passes adds least to the gap.
        y = _autograd.dropout(x, call)
    elif current.extra and current.estimator == "flip":
        flips = _next_flips(current, x, call)
        y = _autograd.flipped_dropout(x, call, None if flips is None else flips[0])
    elif current.extra:
        y = _autograd.antithetic_dropout(x, call)
        if current.edit is not None and batch_dim is not None:
            current.edit(layer, y, batch_dim)
    elif not torch.is_grad_enabled():
        raise RuntimeError(
            "A learnable dropout ran with gradients off inside arm_loss's closure, so its rate "
            "cannot get an unbiased gradient. Pass use_reentrant=False to checkpoint(), and move "
            "torch.no_grad() work out of the closure."
        )
    elif compiling or current.paired:  # One compiled graph serves steps of both kinds.
        y, token = _autograd.dropout_with_token(x, call)
    else:
        y = _autograd.dropout(x, call)
    position = None
    if not compiling and current.paired:
        position = _rng_position(call.key)
        wrapper = DistributedDataParallel._active_ddp_module
        if wrapper is not None:  # arm_loss may have been given what it wraps.
            current.keep_turns([wrapper])
    noise = call.keep_logit, call.key, call.layout, position, token, flips
    current.last = _Link(current.last, Site(layer, tuple(x.shape), batch_dim, *noise))
    return y


def dropout(
    layer: nn.Module | None,
    x: Tensor,
    keep_logit: Tensor | float,
    logit_shape: tuple[int, ...],
    channels: bool,
    batch_dim: int | None = 0,
    fused: Fused | None = None,
) -> Tensor:
    """Mask ``x``. A float ``keep_logit`` is a frozen rate, which the passes treat as any noise."""
    if fused is not None:
        x, fused = _neighbours.for_kernels(x, fused)
    current = None if isinstance(keep_logit, float) else state.current
    if current is None:
        return _autograd.dropout(
            x, prepare(x, keep_logit, logit_shape, channels, "one-pass", fused)
        )
    call = prepare(x, keep_logit, logit_shape, channels, current.estimator, fused)
    hold = isinstance(keep_logit, nn.Parameter) and not keep_logit.requires_grad
    return _dropout_in_pass(current, layer, x, call, batch_dim, hold)
