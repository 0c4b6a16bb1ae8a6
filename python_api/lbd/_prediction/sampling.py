"""Turning a model's noise on for one thread, while others may be serving it in ``eval()``.

A noisy layer's ``training`` flag is never set. Its ``forward`` is replaced for a while, by one that
sends the sampling thread to a twin of the layer that is in training mode.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modes import eagerly, lock, modes, no_fast_path
from lbd._common.modules import all_modules, name_in
from lbd._common.sampling import eval_flags, is_noisy
from lbd._conversion.tree import Tree
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.calls import AtCall, FunctionalDropout
from lbd._layers.fusion import check_norm
from lbd._layers.variational import VariationalLayer
from lbd_kernels import torch_private, without_noise

_Forward = Callable[..., Any]


class _Switch:
    """Replaces a layer's ``forward`` while any thread samples it. Only those threads get noise."""

    def __init__(self, layer: nn.Module) -> None:
        self.usual, self.was_own = layer.forward, "forward" in vars(layer)
        self.routes: dict[object, tuple[int, _Forward]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = threading.get_ident()
        own = [forward for thread, forward in list(self.routes.values()) if thread == current]
        return (own[-1] if own else self.usual)(*args, **kwargs)


@contextmanager
def _routed(layer: nn.Module, forward: _Forward) -> Iterator[None]:
    call = object()
    with lock:
        if not isinstance(switch := vars(layer).get("forward"), _Switch):
            switch = vars(layer)["forward"] = _Switch(layer)
        switch.routes[call] = threading.get_ident(), forward
    try:
        yield
    finally:
        with lock:
            del switch.routes[call]
            if not switch.routes and switch.was_own:
                vars(layer)["forward"] = switch.usual
            elif not switch.routes:
                del vars(layer)["forward"]


def _in_training(layer: nn.Module, **attributes: Any) -> _Forward:
    """Return the layer's forward in training mode."""
    own = vars(layer).get("forward")
    if isinstance(own, _Switch):
        own = own.usual if own.was_own else None
    if own is not None and not attributes:  # accelerate's, for instance. It knows only this layer.

        def forward(*args: Any, **kwargs: Any) -> Any:
            with modes({layer: True}):
                return own(*args, **kwargs)

        return forward
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), training=True, _forced=True, **attributes)
    vars(twin).pop("forward", None)
    return twin.forward


def _one_draw_of_the_weights(layer: VariationalLayer) -> _Forward:
    def forward(input: Tensor) -> Tensor:
        mean, std = layer._mean_weight(layer.prune_in_training), (layer.log_sigma2 / 2).exp()
        weight = torch.addcmul(mean, std, torch.randn_like(std)).to(mean.dtype)
        return layer._map(input, weight, layer.bias)

    return forward


class Noise:
    """Inside it, this thread's calls of the model have its noise on, and all else as in eval()."""

    def __init__(self, model: nn.Module, shared: bool) -> None:
        self._model, self._shared, self._stack = model, shared, ExitStack()
        self.has_run = False
        self.batch_sizes: dict[nn.Module, int] = {}  # Of the dropouts whose masks are shared.

    def _one_mask(self, layer: Any, tree: Tree) -> _Forward:
        dim = getattr(layer, "batch_dim", tree.default_batch_dim(tree.names[layer][0]))
        if dim is None or isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout):
            raise ValueError(
                f"{name_in(self._model, layer)} has no batch dimension, or is not a plain mask, "
                "so it cannot be shared. Leave out share_masks."
            )

        def one_example(x: Tensor) -> Tensor:
            self.batch_sizes[layer] = x.shape[dim]
            return torch.ones_like(x.narrow(dim, 0, min(x.shape[dim], 1)))

        if isinstance(layer, AtCall):
            return _in_training(
                layer,
                _drop=lambda x, p, _: x * layer._drop(one_example(x), p, None),
                _by_torch=lambda x, p: None,
            )
        drop = _in_training(layer)

        def forward(input: Tensor, norm: Any = None, **operands: Any) -> Tensor:
            if norm is not None:
                check_norm(norm, input)
                return norm(forward(input, **operands))
            ones = one_example(input)
            if isinstance(layer, BernoulliDropout) and (layer.activation or operands):
                fused = layer._fuse(input, operands.get("bias"), operands.get("residual"))
                return without_noise(input, fused, layer._drop(ones, layer.p, None))
            overwrites = layer.inplace and getattr(layer, "_origin", "stock")
            return input.mul_(drop(ones)) if overwrites else input * drop(ones)

        return forward

    def _forward_for(self, layer: nn.Module, tree: Tree | None) -> _Forward:
        if tree is None:
            noisy = _in_training(layer)
        elif isinstance(layer, AtCall) and not isinstance(layer, FunctionalDropout):
            noisy = _in_training(layer, _shared=True)
        elif isinstance(layer, VariationalLayer):
            noisy = _one_draw_of_the_weights(layer)
        else:
            noisy = self._one_mask(layer, tree)

        def forward(*args: Any, **kwargs: Any) -> Any:
            self.has_run |= not isinstance(layer, AtCall)  # A call may have a rate of 0.
            return noisy(*args, **kwargs)

        return forward

    def _contexts(self, modules: Sequence[nn.Module]) -> Iterator[Any]:
        noisy, flags = [module for module in modules if is_noisy(module)], eval_flags(modules)
        if any(isinstance(module, nn.DataParallel) and module.device_ids for module in modules):
            # Its copies of the layers run on other threads, and other devices.
            if self._shared:
                raise ValueError("nn.DataParallel cannot share masks. Pass its .module.")
            flags, noisy = flags | dict.fromkeys(noisy, True), []
        yield from (torch.no_grad(), modes(flags), no_fast_path(modules))
        if any(map(torch_private.is_compiled, modules)):
            yield eagerly()
        tree = Tree(self._model) if self._shared else None
        for layer in noisy:
            yield _routed(layer, self._forward_for(layer, tree))

    def __enter__(self) -> "Noise":
        with ExitStack() as stack:
            for context in self._contexts(all_modules(self._model)):
                stack.enter_context(context)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)
