"""Checking attention's operands, and bringing them to four dimensions."""

from typing import Any

import torch
from torch import Tensor


def _misfit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> Exception:
    named = {"query": query, "key": key, "value": value, "attn_mask": mask}
    shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in named.items() if t is not None)
    heads = "divide the query's" if gqa else "be the query's, unless enable_gqa=True"
    return ValueError(
        f"Attention's shapes do not fit: {shapes}. Pass a query (..., L, E), a key (..., S, E), a "
        f"value (..., S, V) and a mask that broadcasts to (..., L, S). "
        f"The key's heads must {heads}."
    )


def check_types(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"The query, key and value must have one dtype, but have {query.dtype}, {key.dtype} "
            f"and {value.dtype}. Cast them, or use autocast."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"attn_mask must be boolean, float32 or of the query's dtype, but is {mask.dtype}. "
            "For a mask of ones and zeros, pass attn_mask.bool()."
        )
    device = query.device
    if not (device == key.device == value.device and (mask is None or mask.device == device)):
        raise ValueError(f"The query is on {device}, and another operand is not. Use .to(device).")


def fits(q: torch.Size, k: torch.Size, v: torch.Size, mask: Tensor | None) -> bool:
    """Whether the shapes are as most models have them, so that :func:`fit` has nothing to do."""
    if not (len(q) == len(k) == 4 and q[:2] == k[:2] and q[3] == k[3] and k == v):
        return False
    return mask is None or mask.shape == (q[0], 1, q[2], k[2])


def fit(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool
) -> tuple[list[Any], tuple[int, ...]]:
    """Return the operands as ``(batch, heads, rows, columns)``, and the shape of the output."""
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    rank = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < 2 or tensors[-1].dim() > rank:
        raise _misfit(query, key, value, mask, gqa)
    q, k, v, *masks = [
        t if t.dim() == max(rank, 4) else t[(None,) * (max(rank, 4) - t.dim())] for t in tensors
    ]
    *batch, heads = [max(sizes) for sizes in zip(q.shape[:-2], k.shape[:-2], v.shape[:-2])]  # noqa: B905
    (queries, width), keys = q.shape[-2:], k.shape[-2]
    wanted: list[Any] = [(t.shape[:-3], batch) for t in (q, k, v)] + [((q.shape[-3],), (heads,))]
    wanted += [(m.shape, (*batch, heads, queries, keys)) for m in masks]
    grouped = [heads % n == 0 if gqa else n in (1, heads) for n in (k.shape[-3], v.shape[-3])]
    broadcasts = [a == 1 or a == b for own, full in wanted for a, b in zip(own, full, strict=True)]
    if not all(grouped + broadcasts) or k.shape[-1] != width or v.shape[-2] != keys:
        raise _misfit(query, key, value, mask, gqa)
    if k.shape[-3] != v.shape[-3]:
        k, v = (t.repeat_interleave(heads // t.shape[-3], -3) for t in (k, v))

    def flat(t: Tensor, own_heads: int) -> Tensor:
        shape = *batch, own_heads, *t.shape[-2:]
        return (t if t.shape == shape else t.expand(shape)).flatten(0, -4)

    operands = [flat(q, heads), flat(k, k.shape[-3]), flat(v, v.shape[-3])]
    operands += [m if len(batch) == 1 else flat(m, m.shape[-3]) for m in masks]
    return [*operands, None][:4], (*batch, heads, queries, v.shape[-1])[-rank:]
