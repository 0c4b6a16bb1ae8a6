"""The dropout on attention's weights, in each of the functions that models call for attention."""

from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.libraries import is_sdpa_function
from lbd._common.modules import NARROW, refuse_narrowed
from lbd._common.uncompiled import uncompiled
from lbd._layers.calls import AtCall, Redirect, dropout_arguments
from lbd._layers.host_rates import rate_on_host
from lbd_kernels import (
    TORCH,
    attention,
    chosen_backend,
    fused_attention,
    is_accelerated,
    one_cpu_key,
    prepare_dropout,
    through_torch,
    watch_races,
)

MULTI_HEAD_RATE = 10  # The place of dropout_p among multi_head_attention_forward's arguments.
_MULTI_HEAD_NAMES = F.multi_head_attention_forward.__code__.co_varnames
_FUSED_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# For each layer, whether a kind of call is left to torch. Kinds past the limit are redirected.
_left_to_torch: WeakKeyDictionary[object, dict[object, bool]] = WeakKeyDictionary()
_MOST_KINDS = 4096


def _by_name(names: tuple[str, ...], count: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the same arguments, with exactly the first ``count`` given by position."""
    kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
    return tuple(kwargs.pop(name) for name in names[:count]), kwargs


class AttentionDropout(AtCall, nn.Dropout):  # type: ignore[misc]
    """A learned rate gets the one-pass gradient, inside ``arm_loss`` too.

    An example has millions of weights, so the unbiased estimators would give little but noise.
    """

    _merged = False  # The caller only merges the output's heads, so any layout will do.

    def _knows(self, function: Any) -> bool:
        return (
            function is F.scaled_dot_product_attention
            or function is F.multi_head_attention_forward
            or function is F.dropout
        )

    def _stand_in(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        # The attention function computes its weights, and then drops them.
        if function is F.dropout:
            weights, passed, training, _ = dropout_arguments(*args, **kwargs)
            if (p := self._rate(owner, passed, training)) is None:
                return function(*args, **kwargs)
            return self._drop_weights(weights, p) if p else weights
        if function is F.scaled_dot_product_attention:
            if len(args) not in (3, 4):
                args, kwargs = _by_name(_FUSED_NAMES, 3, args, kwargs)
            p, reach = self._rate(owner, kwargs.get("dropout_p")), _attend
            if p is not None:
                kwargs["dropout_p"] = p
        else:
            if len(args) != 13:
                args, kwargs = _by_name(_MULTI_HEAD_NAMES, 13, args, kwargs)
            p = self._rate(owner, args[MULTI_HEAD_RATE], kwargs.get("training", True))
            reach = _reach_multi_head
            if p is not None:
                args = *args[:MULTI_HEAD_RATE], p, *args[MULTI_HEAD_RATE + 1 :]
                kwargs["training"] = p > 0
        return self._choose(reach, function, args, kwargs, 0) if p else function(*args, **kwargs)

    def _enter(self, owner: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Know a function of transformers' ``AttentionInterface`` by its arguments."""
        if not args or args[0] is not owner or "dropout" not in kwargs:
            return super()._enter(owner, function, args, kwargs)
        if len(args) < 3:
            args, kwargs = _by_name(("module", "query", "key"), 3, args, kwargs)
        if (p := self._rate(owner, kwargs["dropout"])) is not None:
            kwargs["dropout"] = p
        return (
            self._choose(_redirect, function, args, kwargs, 1) if p else function(*args, **kwargs)
        )

    def _choose(self, reach: Any, function: Any, args: Any, kwargs: Any, first: int) -> Any:
        """Put our kernels inside the function, unless torch's kernel would run there anyway."""
        query, key = args[first], args[first + 1]
        # transformers' eager function drops only if its module, the first argument, is training.
        needed = self._own_logit() is not None or (first and not args[0].training)
        if needed or not is_accelerated(query) or query.is_nested:
            return reach(self, function, args, kwargs)
        if torch.compiler.is_compiling():
            known = reach is not _redirect or is_sdpa_function(function)
            return reach(self, function, args, kwargs) if known else function(*args, **kwargs)

        # Reaching into the function costs the host, so do it only where our kernels win. A kind of
        # call keeps its first answer, so that a recomputation draws the same mask. However a mask
        # is passed, it makes another kind.
        masks = args[-1] is None, kwargs.get("attn_mask") is kwargs.get("key_padding_mask")
        kind = function, query.shape, key.shape, query.dtype, masks, chosen_backend()
        answers = _left_to_torch.get(self)
        if answers is None:
            answers = _left_to_torch[self] = {}
        elif answers.get(kind):
            return function(*args, **kwargs)
        with watch_races(every_call=False) as races:
            result = reach(self, function, args, kwargs)
        lost = all(own.winner == TORCH for own in races.values())
        if len(answers) < _MOST_KINDS:
            answers.setdefault(kind, lost and not chosen_backend())
        return result

    def _logit(self, keys: int) -> Tensor | None:
        """Return the logit, and record the site's width for the KL."""
        keep_logit = self._own_logit()
        if (keep_logit is not None or not torch.compiler.is_compiling()) and keys > self._width[0]:
            self._set_width(keys)
        if keep_logit is not None and keep_logit.dtype in NARROW:
            refuse_narrowed("keep_logit", keep_logit)
        return keep_logit

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        merged: bool = False,
    ) -> Tensor:
        operands, options = (query, key, value, attn_mask), (is_causal, scale, enable_gqa, merged)
        if self._shared and query.dim() > 2 and len(query) > 1:
            return self._attend_alike(operands, dropout_p, options)
        return self._run(operands, dropout_p, options)

    def _run(self, operands: Any, p: float, options: tuple[Any, ...]) -> Tensor:
        keep_logit = self._logit(operands[1].size(-2))
        if keep_logit is None:
            return attention(operands, p, *options)
        if operands[0].is_cpu or operands[0].is_meta:
            return attention(operands, keep_logit, *options)
        output = fused_attention(operands, keep_logit, *options)
        return _learned_by_torch(operands, keep_logit, options[:3]) if output is None else output

    def _attend_alike(self, operands: Any, p: float, options: Any) -> Tensor:
        """Run attention with one mask for all examples.

        Each example gets the same key or, in torch's kernel, the same state of the generator.
        """
        query, outputs = operands[0], []

        def attend(i: int) -> Tensor:
            whole = (t is None or t.dim() < query.dim() or len(t) == 1 for t in operands)
            own = [t if it else t[i : i + 1] for t, it in zip(operands, whole, strict=True)]
            return self._run(own, p, options)

        if query.is_cpu and query.dtype != torch.float64:
            with one_cpu_key():
                return torch.cat([*map(attend, range(len(query)))])
        devices = [] if query.is_cpu else [query.device]
        for i in range(len(query)):
            with torch.random.fork_rng(devices, enabled=i + 1 < len(query)):
                outputs.append(attend(i))
        return torch.cat(outputs)

    def _drop_weights(self, weights: Tensor, p: float) -> Tensor:
        """For attention that stores its weights."""
        keep_logit = self._logit(weights.shape[-1])
        if keep_logit is None:
            return self._drop(weights, p, None)
        # This bypasses arm_loss, which would otherwise give the mask an antithetic twin.
        return prepare_dropout(weights, keep_logit, ()).masked()


@uncompiled  # A graph would have to be compiled again for each new rate.
def _learned_by_torch(operands: Any, keep_logit: Tensor, options: Any) -> Tensor:
    return through_torch(operands, *rate_on_host(keep_logit), *options)


# The ways into each kind of function. They take the layer, the function and its arguments.
def _attend(layer: AttentionDropout, function: Any, args: Any, kwargs: Any) -> Any:
    return layer._attend(*args, **kwargs, merged=layer._merged)


def _reach_multi_head(layer: AttentionDropout, function: Any, args: Any, kwargs: Any) -> Any:
    rate = _Rate(layer, args[MULTI_HEAD_RATE], heads=args[4])
    return _multi_head(*args[:MULTI_HEAD_RATE], rate, *args[MULTI_HEAD_RATE + 1 :], **kwargs)


def _redirect(layer: AttentionDropout, function: Any, args: Any, kwargs: Any) -> Any:
    p, merged = kwargs["dropout"], is_sdpa_function(function)

    def handle(inner: Any, args: Any, kwargs: Any) -> Any:
        if inner is F.scaled_dot_product_attention:
            return layer._attend(*args, **kwargs, merged=merged)
        if inner is F.dropout:
            return layer._drop_weights(args[0], p)
        return inner(*args, **kwargs)

    with Redirect(layer, handle) as redirect:
        result = function(*args, **kwargs)
    needed = layer._shared or layer._own_logit() is not None
    if needed and not (torch.compiler.is_compiling() or redirect.used):
        raise RuntimeError(
            f"lbd cannot reach the dropout in {getattr(function, '__name__', function)}, to "
            'learn or share it. Load the model with attn_implementation="sdpa".'
        )
    return result


class _Rate:
    """Stands in for ``dropout_p`` in torch's multi-head function, and holds the layer."""

    def __init__(self, layer: AttentionDropout, p: float, heads: int) -> None:
        self.layer, self.p, self.heads = layer, p, heads

    def __gt__(self, other: float) -> bool:
        return True


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, rate: _Rate, causal: bool
) -> Tensor:
    return rate.layer._attend(query, key, value, mask, rate.p, causal, merged=True)


def _stored(weights: Tensor, p: _Rate) -> Tensor:
    if not p.layer._shared:  # A recomputation by torch's own function must save the same shapes.
        return p.layer._drop_weights(weights, p.p)
    return p.layer._drop_weights(weights.unflatten(0, (-1, p.heads)), p.p).flatten(0, 1)


# A copy of torch's function in which three global names are ours. The original is not patched.
_names = {name: value for name, value in vars(F).items() if name != "__name__"}
_names |= {"scaled_dot_product_attention": _fused, "dropout": _stored}
# Dispatching to a torch function mode would call torch's original, and not this copy.
_names["has_torch_function"] = lambda tensors: False
_multi_head = FunctionType(
    F.multi_head_attention_forward.__code__,
    _names,
    argdefs=F.multi_head_attention_forward.__defaults__,
)
