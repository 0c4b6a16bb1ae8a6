"""Layers that stand at a call in a model's own code.

``convert`` turns a method's ``function(*args)`` into ``layer(self, function, *args)``. The call
still says whether to drop, and at what rate, so the model's flags and attributes act as they did.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

from lbd._common.uncompiled import uncompiled
from lbd._layers import habits
from lbd._layers.bernoulli import (
    BernoulliDropout,
    LearnableDropout,
    LearnableDropout1d,
    LearnableDropout2d,
    LearnableDropout3d,
)
from lbd._layers.symbolic import record_call

Path = tuple[str | int, ...]  # Attributes, and perhaps an index, that lead from a module to a rate.


def follow(start: Any, path: Path) -> Any:
    for step in path:
        start = start[step] if isinstance(step, int) else getattr(start, step, None)
    return start


class AtCall(BernoulliDropout):
    _channel_masks = False
    _forced = False  # The tuner or mc_predict has turned it on, whatever the call says.
    _shared = False  # For mc_predict: all examples get one mask.
    _path: Path = ()  # Where the model keeps the rate, if that is known.

    def _feature_dim(self, sizes: torch.Size) -> int:
        return -1

    def forward(self, owner: Any, function: Any = None, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        # The model's loop over its children has called this layer, so pass the input on.
        if function is None:
            return owner
        if self._knows(function):
            return self._stand_in(owner, function, args, kwargs)
        return self._enter(owner, function, args, kwargs)

    def _knows(self, function: Any) -> bool:
        """Whether this is one of torch's functions that the layer can stand in for."""
        raise NotImplementedError

    def _stand_in(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _enter(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Run any other function, and stand in for those of torch's that it calls."""
        if not (owner.training or self._forced or self._own_logit() is not None):
            return function(*args, **kwargs)
        with Redirect(self, lambda *call: self._stand_in(owner, *call)):
            return function(*args, **kwargs)

    def _kept_rate(self, owner: Any) -> Any:
        return follow(owner, self._path) if self._path else self._given

    def _rate(self, owner: Any, p: Any, training: Any = True) -> float | None:
        """Return the rate for a call that was given these: 0 if it is off, None to run torch's."""
        if not (p and training):
            if not (self._forced or (self._given == 0 and owner.training)):
                return 0.0
            p = p or self._kept_rate(owner)
            if not p and self._given != 0:
                return 0.0
        if p == self._given or not self._p:
            return self._p
        if not 0 < p < 1:
            return None
        if self._parameters.get("keep_logit", self) is None:
            return float(p)
        return self._restart(p) if p == self._kept_rate(owner) else None

    @uncompiled
    def _restart(self, p: float) -> float:
        """The model's rate has been assigned, which resets a layer as assigning its ``p`` does."""
        self.p = self._given = float(p)
        return self._p

    def extra_repr(self) -> str:
        return "p as passed" if self._given is None else super().extra_repr()


class Redirect(TorchFunctionMode):
    """Hands over the functions that a layer knows, in this thread and for one call."""

    def __init__(self, layer: AtCall, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.handle, self.used = layer, handle, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.layer._knows(func):
            return func(*args, **kwargs or {})
        self.used = True
        return self.handle(func, args, dict(kwargs or {}))


def dropout_arguments(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    return input, p, training, inplace


class FunctionalDropout(AtCall):
    # It is in a tuple, since Python would bind a bare function as a method.
    _function: ClassVar[tuple[Any]]

    def _knows(self, function: Any) -> bool:
        return function is self._function[0]

    def _stand_in(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        x, passed, training, inplace = dropout_arguments(*args, **kwargs)
        if (p := self._rate(owner, passed, training)) == 0:
            return x
        if type(x) is not Tensor and isinstance(x, Proxy) and self.keep_logit is not None:
            return record_call(self, BernoulliDropout.forward, x)
        if p is None or not habits.is_dense(x):
            return function(*args, **kwargs)
        if inplace and not self.inplace:
            self.inplace = True  # The tuner then gives the model copies of its batches.
        return habits.like_stock(self, x, p, inplace)


class DropoutAtCall(LearnableDropout, FunctionalDropout):  # type: ignore[misc]
    _function = (F.dropout,)


class Dropout1dAtCall(LearnableDropout1d, FunctionalDropout):  # type: ignore[misc]
    _function = (F.dropout1d,)


class Dropout2dAtCall(LearnableDropout2d, FunctionalDropout):  # type: ignore[misc]
    _function = (F.dropout2d,)


class Dropout3dAtCall(LearnableDropout3d, FunctionalDropout):  # type: ignore[misc]
    _function = (F.dropout3d,)
