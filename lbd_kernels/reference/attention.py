"""Attention with Bernoulli dropout on its weights, given the uniforms.

The query, key and value are shaped ``(batch, heads, length, width)``. The key and value may have
fewer heads, each of which serves a run of the query's. Arithmetic is in float32 at least.
"""

import math

import torch
from torch import Tensor

from lbd_kernels.reference.bernoulli import keep_prob
from lbd_kernels.reference.philox import uniforms

_RUN = 16


def attention_uniforms(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the uniform of each weight, for a ``shape`` of ``(batch, heads, queries, keys)``.

    The noise holds the weights of 16 queries at a time, key after key. Both lengths are rounded up
    to a multiple of 16.
    """
    batch, heads, queries, keys = shape
    runs, columns = -(-queries // _RUN), -(-keys // _RUN) * _RUN
    u = uniforms(key, batch * heads * runs * columns * _RUN).view(batch, heads, runs, columns, _RUN)
    return u.transpose(3, 4).flatten(2, 3)[:, :, :queries, :keys]


def for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    wide = tensor.to(torch.promote_types(query.dtype, torch.float32))
    return wide.repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def add_up_heads(gradient: Tensor, like: Tensor) -> Tensor:
    """The backward of :func:`for_each_head`."""
    batch, heads, length, width = like.shape
    if gradient.shape[1] != heads:
        gradient = gradient.reshape(batch, heads, -1, length, width).sum(2)
    return gradient.to(like.dtype)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """Return the softmax of the scores. A query that sees no key gets zeros."""
    scores = for_each_head(query, query) @ for_each_head(key, query).mT * scale
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else torch.where(mask, scores, -math.inf)
    if causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).tril()
        scores = torch.where(seen, scores, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Return ``(softmax(scale * query @ key.mT + mask) * z / k) @ value``, with ``z = [u < k]``.

    A boolean ``mask`` is true for the keys that a query sees. With ``causal``, query ``i`` sees
    none after key ``i``.

    Example:
        >>> x, u = torch.ones(1, 1, 2, 1), torch.tensor([[0.1, 0.9], [0.1, 0.1]])
        >>> attention_forward(x, x, x, torch.zeros(()), u, scale=1).flatten()
        tensor([1., 2.])
    """
    weights = attention_weights(query, key, mask, causal, scale)
    k = keep_prob(keep_logit).to(weights.dtype)
    return (weights * ((u < k) / k) @ for_each_head(value, query)).to(query.dtype)


def attention_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep_logit: Tensor,
    u: Tensor,
    *,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key, the value, the scores and ``keep_logit``.

    An additive mask's is the sum of the scores'. The logit's is the one-pass gradient, which equals
    ``sum(grad_output * (output without dropout - output)) / 2``.
    """
    weights = attention_weights(query, key, mask, causal, scale)
    k, upstream = keep_prob(keep_logit).to(weights.dtype), grad_output.to(weights.dtype)
    m = (u < k) / k
    g = weights * (upstream @ for_each_head(value, query).mT)
    grad_scores = g * m - weights * (g * m).sum(-1, keepdim=True)
    return (
        (grad_scores @ for_each_head(key, query) * scale).to(query.dtype),
        add_up_heads(grad_scores.mT @ for_each_head(query, query) * scale, key),
        add_up_heads((weights * m).mT @ upstream, value),
        grad_scores,
        ((1 - m) * g).sum() / 2,
    )
