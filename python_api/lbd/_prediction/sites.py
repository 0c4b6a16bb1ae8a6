"""Turning each kind of noise into calls of ``noise.py``, whether the model is converted or not.

torch's functions that drop are rewritten as a function mode sees them, whatever their ``training``
argument says. lbd's layers and other libraries' drop paths get a forward for the sampling thread.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd import functional
from lbd._common.modules import name_in
from lbd._common.sampling import is_noisy
from lbd._conversion.recipes.timm import DropPaths
from lbd._conversion.recipes.torchvision import Depths
from lbd._conversion.tree import Tree
from lbd._layers.attention import MULTI_HEAD_RATE, AttentionDropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.habits import is_dense
from lbd._layers.host_rates import rate_on_host
from lbd._layers.recurrent import RecurrentDropout
from lbd._layers.variational import VariationalLayer
from lbd._prediction.noise import Factors, attend, sample_layer, scale
from lbd._prediction.operations import RECURRENT
from lbd._prediction.routing import Forward, in_training, twin_of
from lbd_kernels import without_noise

_ALPHA = -1.7580993408473766  # SELU's least value, to which alpha dropout sets what it drops.
_UNBATCHED_RANKS = {F.dropout1d: 2, F.dropout3d: 4}
_CHANNELS = {F.dropout1d, F.dropout2d, F.dropout3d, torch.feature_dropout, torch.feature_dropout_}
_ALPHAS = {F.alpha_dropout, torch.alpha_dropout, torch.alpha_dropout_}
_CHANNEL_ALPHAS = {
    F.feature_alpha_dropout,
    torch.feature_alpha_dropout,
    torch.feature_alpha_dropout_,
}
_DROPOUTS = {F.dropout, torch.dropout, torch.dropout_, *_CHANNELS, *_ALPHAS, *_CHANNEL_ALPHAS}
_OURS = functional.dropout, functional.scaled_dot_product_attention
REWRITTEN = frozenset(
    {*_DROPOUTS, *RECURRENT, *_OURS, F.scaled_dot_product_attention, F.multi_head_attention_forward}
)
_PATHS = DropPaths(), Depths()


@functools.cache
def _blank(kind: Any) -> Any:
    """Return a layer for a call that has none. It takes its rate from the call."""
    layer = kind(0.5, learn=False, device="cpu")
    layer._given = None
    return layer


def _ignore(*args: Any) -> None:
    return None


def _leading(x: Tensor, count: int) -> tuple[int, ...]:
    return (*x.shape[:count], *[1] * (x.dim() - count))


def _one_draw_of_the_weights(layer: VariationalLayer) -> Forward:
    def forward(input: Tensor) -> Tensor:
        mean, std = layer._mean_weight(layer.prune_in_training), (layer.log_sigma2 / 2).exp()
        weight = torch.addcmul(mean, std, torch.randn_like(std)).to(mean.dtype)
        return layer._map(input, weight, layer.bias)

    return forward


def path_rate(module: nn.Module) -> float | None:
    """Return the rate of another library's drop path, if a trial shows it to be ordinary."""
    for recipe in _PATHS:
        if type(module).__name__.endswith(recipe.suffix) and recipe.rate in vars(module):
            rate = float(vars(module)[recipe.rate] or 0)
            bare = not (module._modules or module._parameters or module._buffers)
            return rate if not rate or (bare and recipe._verdict(module) is None) else None
    return None


class Sites:
    """One call's rewriting. With ``shared``, all examples get the same noise."""

    def __init__(self, model: nn.Module, shared: bool) -> None:
        self._model, self._shared = model, shared
        self._tree = Tree(model) if shared else None
        self._running: nn.Module = model  # With shared masks, the stock dropout that is running.
        self._attention = twin_of(_blank(AttentionDropout), _shared=shared, _set_width=_ignore)
        self.batch_sizes: dict[nn.Module, int] = {}  # Of the dropouts whose masks are shared.

    def _batch_dim(self, layer: nn.Module) -> int:
        assert self._tree is not None
        dim = getattr(layer, "batch_dim", self._tree.default_batch_dim(self._tree.names[layer][0]))
        if dim is None:
            raise ValueError(
                f"{name_in(self._model, layer)} has no batch dimension, so its masks cannot be "
                "shared. Leave out share_masks."
            )
        return dim

    def _masked(
        self, x: Tensor, shape: Sequence[int], factors: Factors, layer: Any, fused: Any = None
    ) -> Tensor:
        """``layer`` is a module that knows where the examples are, or else that dimension."""
        if fused is not None:
            x = without_noise(x, fused._replace(residual=None))
            y = self._masked(x, shape, factors, layer)
            return y if fused.residual is None else y + fused.residual
        sizes = list(shape)
        if self._shared and sizes:
            dim = layer if isinstance(layer, int) else self._batch_dim(layer)
            if not isinstance(layer, int):
                self.batch_sizes[layer] = x.shape[dim]
            sizes[dim] = min(sizes[dim], 1)
        return scale(x, tuple(sizes), factors)

    def _drop(self, layer: Any, x: Tensor, p: float, fused: Any, dim: int | None = None) -> Tensor:
        """Stand in for ``BernoulliDropout._drop``. ``dim`` is that of the examples."""
        features, count = layer._feature_dim(x.shape), layer.num_features
        if count is not None and x.dim() and x.shape[features] != count:
            # The layer raises its usual error about the width.
            return type(layer)._drop(layer, x, p, fused)
        shape: Sequence[int] = x.shape
        smooth = layer if hasattr(layer, "_noise") else None
        if isinstance(layer, LearnableDropPath):
            shape = _leading(x, 1)
        elif layer._channel_masks:
            shape = _leading(x, x.dim() + features + 1)
        elif smooth is not None and layer.channels and x.dim():
            own = layer.dim % x.dim(), (layer.batch_dim or 0) % x.dim()
            shape = [n if d in own else 1 for d, n in enumerate(x.shape)]
        logit_shape = (count,) + (1,) * (-1 - features) if count and x.dim() else ()
        factors = Factors(p, layer._own_logit(), logit_shape, smooth)
        return self._masked(x, shape, factors, layer if dim is None else dim, fused)

    def _twin(self, layer: Any, **attributes: Any) -> Any:
        """Return a twin of one of lbd's dropouts, which fuses nothing and stores nothing."""

        def by_attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            mask, p, causal = _attention_arguments(*args, **kwargs)
            if (logit := layer._own_logit()) is not None:
                p = _rate_of(logit)
            options = {
                name: kwargs[name] for name in kwargs.keys() & {"scale", "enable_gqa", "merged"}
            }
            return attend(q, k, v, mask, p, (causal, options), self._attention)

        def between(x: Tensor, p: float, packed: bool) -> Tensor:
            if self._shared and packed:
                raise ValueError("A packed sequence cannot share its masks. Leave out share_masks.")
            return self._drop(layer, x, p, None, twin._batch_dim or 0)

        twin: Any = twin_of(
            layer,
            _forced=True,
            # A recurrent layer then leaves no dropout to cuDNN.
            _shared=self._shared or isinstance(layer, RecurrentDropout),
            _drop=functools.partial(self._drop, layer),
            _drop_weights=lambda weights, p: self._drop(layer, weights, p, None, 0),
            _attend=by_attention,
            _between=between,
            _choose=lambda reach, function, args, kwargs, _: reach(twin, function, args, kwargs),
            _by_torch=lambda x, p: None if is_dense(x) else layer._by_torch(x, p),
            _can_add_norm=_ignore,
            _saves_input=_ignore,
            **attributes,
        )
        return twin

    def _stock(self, layer: nn.Module) -> Forward:
        """Return a stock dropout's forward, which tells :meth:`rewrite` whose call it has met."""
        noisy = in_training(layer)

        def forward(*args: Any, **kwargs: Any) -> Any:
            before, self._running = self._running, layer
            try:
                return noisy(*args, **kwargs)
            finally:
                self._running = before

        return forward

    def forward_for(self, layer: nn.Module) -> Forward | None:
        """Return the forward that gives a module's noise, unless the mode will find that."""
        if is_noisy(layer):
            if isinstance(layer, VariationalLayer):
                if self._shared:
                    return _one_draw_of_the_weights(layer)
                twin = twin_of(layer)
                return lambda input: sample_layer(input, twin)
            if isinstance(layer, BernoulliDropout):
                return self._twin(layer).forward
            plain = type(layer).__module__.startswith("torch.nn.") and not self._shared
            return None if plain else self._stock(layer)
        if p := path_rate(layer):
            return lambda x: self._masked(x, _leading(x, 1), Factors(p), 0)
        return None

    def _dropout(self, function: Any, x: Tensor, p: float, inplace: bool) -> Tensor:
        shape: Sequence[int] = x.shape
        if function in _CHANNELS or function in _CHANNEL_ALPHAS:
            shape = _leading(x, 1 if _UNBATCHED_RANKS.get(function) == x.dim() else 2)
        if p < 1 and (function in _ALPHAS or function in _CHANNEL_ALPHAS):
            gain = ((_ALPHA**2 * p + 1) * (1 - p)) ** -0.5 * (1 - p)
            y = (self._masked(x - _ALPHA, shape, Factors(p), self._running) + _ALPHA) * gain
        else:
            y = self._masked(x, shape, Factors(p), self._running)
        return x.copy_(y) if inplace else y

    def _functional(
        self, x: Tensor, logit: Tensor, *, channels: bool, training: bool, **around: Any
    ) -> Tensor:
        """Stand in for ``lbd.functional.dropout``."""
        fused = functional._gather(x, channels, **around)
        factors = Factors(0.5, logit, functional._logit_shape(x, logit, channels))
        if self._shared and len(factors.logit_shape) == x.dim() and len(logit) > 1:
            raise ValueError("Each example has rates of its own. Leave out share_masks.")
        return self._masked(
            x, _leading(x, 2) if channels else x.shape, factors, self._running, fused
        )

    def rewrite(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """Return what to run for a call of one of ``REWRITTEN``, or None to run the call itself."""
        if function is functional.dropout:
            return lambda: self._functional(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return lambda: _as_torch_attention(*args, **kwargs)
        if function in _DROPOUTS:
            x, p, inplace = _dropout_arguments(*args, **kwargs)
            if not p:
                return lambda: x
            # torch's own function handles such an input or rate, or raises its usual error.
            if not (0 < p <= 1 and is_dense(x)):
                is_on = kwargs.get("training", kwargs.get("train", args[2:3] == (True,)))
                return None if is_on else lambda: function(x, p, True, *[True] * inplace)
            inplace = inplace or function.__name__.endswith("_")
            return lambda: self._dropout(function, x, float(p), inplace)
        kind, attributes = AttentionDropout, {}
        if function in RECURRENT:
            packed = type(args[4]) is bool
            p = args[5 + packed] * (args[4 + packed] > 1)
            kind, attributes = RecurrentDropout, {"_batch_dim": 0 if args[-1] else 1}  # type: ignore[assignment]
        else:
            place = 4 if function is F.scaled_dot_product_attention else MULTI_HEAD_RATE
            p = args[place] if len(args) > place else kwargs.get("dropout_p", 0)
        if not 0 < p < 1:
            return None
        return lambda: self._twin(_blank(kind), **attributes)._stand_in(
            None, function, args, kwargs
        )


def _rate_of(keep_logit: Tensor) -> float:
    if keep_logit.is_cpu:
        return float(keep_logit.detach().neg().sigmoid())
    return rate_on_host(keep_logit)[0]


def _as_torch_attention(*args: Any, keep_logit: Tensor | None, **options: Any) -> Tensor:
    query, key, value, mask, p, causal = args
    p = p if keep_logit is None else _rate_of(keep_logit)
    return F.scaled_dot_product_attention(query, key, value, mask, p, causal, **options)


def _dropout_arguments(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, *, train: Any = True
) -> Any:
    return input, p, inplace


def _attention_arguments(
    attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> Any:
    return attn_mask, dropout_p, is_causal
