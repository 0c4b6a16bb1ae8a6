"""What a dropout call does, which depends on whether one of ``arm_loss``'s passes is running.

``torch.compile`` traces all of this, and guards each graph on the kind of pass.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lbd_kernels import (
    DropoutCall,
    Fused,
    Key,
    Layout,
    LoraAdapter,
    key_fingerprint,
    prepare_dropout,
    torch_private,
)


class Site(NamedTuple):
    """One call with learnable logits."""

    layer: nn.Module | None  # None for lbd.functional
    shape: tuple[int, ...]
    batch_dim: int | None  # None if each mask entry is credited with the whole batch's loss.
    keep_logit: Tensor
    key: Key
    layout: Layout
    fingerprint: int | None  # Equal in both passes if they drew the same key. None if compiled.
    token: Tensor | None
    flips: tuple[Tensor, Tensor] | None  # In flip's extra pass, the result of pick_flips.


class _Link:
    """A stack, as a linked list.

    torch.compile specialises on a list's length, so with a list it would compile a repeated block
    again for each of its places in the model.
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
        """Keep an extra pass from consuming DDP's next broadcast of buffers.

        DDP sends rank 0's buffers in the forward pass that follows one with gradients. An extra
        pass runs on copies of the buffers, so what it receives would be lost.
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


_met: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_met(layer: nn.Module) -> bool:
    """Whether a pass is running, or was when the layer asked before.

    A layer that saves other tensors in a pass must go on doing so: a checkpoint's recomputation is
    outside the pass, and cannot be told from that of a plain call.
    """
    if state.current is None:
        return layer in _met
    _met.add(layer)
    return True


def _next_flips(current: Pass, call: DropoutCall) -> tuple[Tensor, Tensor] | None:
    """Return this call's flips. If they were drawn for another call, arm_loss raises later."""
    link = current.draws
    if link.rest is None:
        return None
    current.draws = link.rest
    return call.pick_flips(link.item) if len(link.item) == call.form.layout.examples else None


def _marked(y: Tensor, call: DropoutCall) -> Tensor:
    if not torch.compiler.is_compiling() and call.can_redraw and torch.is_grad_enabled():
        vars(y)["_lbd_call"] = call
    return y


def take_mark(y: Tensor) -> DropoutCall | None:
    """Return the call that produced a marked tensor. Compiled code leaves no marks."""
    return None if torch.compiler.is_compiling() else vars(y).pop("_lbd_call", None)


def _resolve_batch_dim(layer: nn.Module | None, x: Tensor, batch_dim: int | None) -> int | None:
    rank = x.dim()
    if batch_dim is None or not rank:
        return None
    if not -rank <= batch_dim < rank:
        raise ValueError(
            f"{type(layer).__name__} has batch_dim={batch_dim}, but its input has shape "
            f"{tuple(x.shape)}. Pass the dimension that holds the examples, or None."
        )
    return batch_dim % rank


def dropout(
    layer: nn.Module | None,
    x: Tensor,
    keep_logit: Any,
    logit_shape: tuple[int, ...] | None,
    channels: bool,
    batch_dim: int | None = 0,
    fused: Fused | None = None,
    mark: bool = False,
    adapter: LoraAdapter | None = None,
) -> Tensor:
    """Mask ``x``. A frozen rate is a float with no shape, which the passes treat as any noise.

    With ``mark``, :func:`take_mark` gets the call back from its output. With ``adapter``, the
    result is that LoRA layer's output. The extra pass cannot take one with a learned rate.
    """
    current = None if logit_shape is None else state.current
    if current is None:
        call = prepare_dropout(x, keep_logit, logit_shape, channels, fused)
        if adapter is not None:
            return adapter.around(call).masked()
        return _marked(call.masked(), call) if mark and fused is None else call.masked()

    # A frozen rate keeps its mask in both passes, so it adds no noise to the difference of their
    # losses.
    hold = not keep_logit.requires_grad and isinstance(keep_logit, nn.Parameter)
    batch_dim = None if hold else _resolve_batch_dim(layer, x, batch_dim)
    options = channels, fused, current.estimator, batch_dim or 0
    call = prepare_dropout(x, keep_logit, logit_shape, *options)
    call = call if adapter is None else adapter.around(call)
    compiling, token, flips = torch.compiler.is_dynamo_compiling(), None, None
    if hold:
        y = call.masked()
    elif current.extra and current.estimator == "flip":
        flips = _next_flips(current, call)
        y = call.masked() if flips is None else call.flipped(flips[0])
    elif current.extra:
        y = call.antithetic()
        if current.edit is not None and batch_dim is not None:
            current.edit(layer, y, batch_dim)
    elif not torch.is_grad_enabled():
        raise RuntimeError(
            "A learnable dropout ran with gradients off inside arm_loss's closure, so its rate "
            "cannot get an unbiased gradient. Pass use_reentrant=False to checkpoint(), and move "
            "torch.no_grad() work out of the closure."
        )
    elif compiling or current.paired:  # One compiled graph serves steps of both kinds.
        y, token = call.with_token()
    else:
        y = call.masked()
    fingerprint, layout = None, call.form.layout
    if not compiling and current.paired:
        fingerprint, wrapper = key_fingerprint(call.key), torch_private.active_ddp()
        if wrapper is not None:  # arm_loss may have been given the model inside this DDP wrapper.
            current.keep_turns([wrapper])
    site = Site(
        layer, layout.shape, batch_dim, keep_logit, call.key, layout, fingerprint, token, flips
    )
    current.last = _Link(current.last, site)
    return _marked(y, call) if mark and fused is None and not current.extra else y
