"""Attention with Bernoulli dropout on its weights, given the uniforms.

The query, key and value are shaped ``(batch, heads, length, width)``. The key and value may have
fewer heads, each of which serves a run of the query's. Arithmetic is in float32 at least.
"""

import math

import torch
from torch import Tensor

from lbd_kernels.reference.bernoulli import keep_prob
from lbd_kernels.reference.philox import LEVELS, philox4x32

_SHARED_BITS = 9


def attention_uniforms(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the uniform of each weight, for a ``shape`` of ``(batch, heads, queries, keys)``.

    Each is the midpoint of one of 65,536 equal cells of (0, 1). Eight random words serve one key
    and 32 queries. Seven give each query one of the top bits of its cell's number. The other gives
    all 32 the same low 9 bits, which only break ties. So a kernel can compare the 32 numbers with
    the rate in seven steps, the rate is exact, and a query's weights are independent.

    A head's words are those of Philox at the counters ``(0, head), (1, head), ...``. They go by
    runs of 32 queries, then by runs of 16 keys, then by the eight, and then by key.
    """
    batch, heads, queries, keys = shape
    runs, groups, device = -(-queries // 32), -(-keys // 16), key.device
    index, head = torch.broadcast_tensors(
        torch.arange(runs * groups * 32, device=device),
        torch.arange(batch * heads, device=device)[:, None],
    )
    counter = torch.stack([index, head, 0 * index, 0 * index], -1)
    words = philox4x32(counter, torch.stack([key & 0xFFFFFFFF, (key >> 32) & 0xFFFFFFFF]))
    words = words.view(batch, heads, runs, 1, groups, 8, 16).movedim(5, 0).flatten(5)
    # Queries take the bits in the order in which a GPU's threads hold them.
    query = torch.arange(32, device=device)[:, None]
    bit = query % 8 // 2 * 8 + query // 8 * 2 + query % 2
    number = words[0] % 2**_SHARED_BITS
    for i in range(7):
        number = number + (words[1 + i] >> bit) % 2 * 2 ** (_SHARED_BITS + i)
    return (number.flatten(2, 3)[:, :, :queries, :keys].float() + 0.5) / LEVELS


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
