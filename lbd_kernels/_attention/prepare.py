"""The way into attention: choose between our kernel and torch's, and bring the tensors to shape."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lbd_kernels._attention.autograd import attend
from lbd_kernels._backends import choice
from lbd_kernels._dropout import composed


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        query.is_cpu
        and (query.dtype in choice.KERNEL_DTYPES or choice.chosen == "reference")
        and not (query.is_nested or key.is_nested or value.is_nested)
        and min(query.numel(), key.numel(), value.numel()) > 0
        and (mask is None or type(mask).__module__ != "torch.nn.attention.bias")
    )


def _through_torch(
    operands: tuple[Any, ...], p: float, keep_logit: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """One more pass, without dropout, gives the logit its one-pass gradient."""
    run: Any = functools.partial(F.scaled_dot_product_attention, *operands, **options)
    output = run(p)
    if keep_logit is None or not (keep_logit.requires_grad and torch.is_grad_enabled()):
        return output
    with torch.no_grad():
        slope = (run() - output) / 2
    return _WithSlope.apply(output, keep_logit.reshape(()), slope)


class _WithSlope(torch.autograd.Function):
    """Sums in float32 at least, where a 16-bit product with a zero would overflow."""

    generate_vmap_rule = True
    forward = staticmethod(lambda output, keep_logit, slope: output.clone())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.device = inputs[1].device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        by_logit = (wide * ctx.saved_tensors[0]).sum().to(ctx.device)
        return grad, composed.final(by_logit) if torch.is_grad_enabled() else by_logit, None


def _autocast(tensor: Any) -> Any:
    """As autocast treats the operands of torch's function."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _misfit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> Exception:
    named = {"query": query, "key": key, "value": value, "attn_mask": mask}
    shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in named.items() if t is not None)
    heads = "divide the query's" if gqa else "be the query's, unless enable_gqa=True"
    return ValueError(
        f"Attention's shapes do not fit: {shapes}. Pass a query (..., L, E), a key (..., S, E), a "
        f"value (..., S, V) and a mask that broadcasts to (..., L, S). "
        f"The key's heads must {heads}."
    )


def _check_types(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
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
    if not (key.is_cpu and value.is_cpu and (mask is None or mask.is_cpu)):
        raise ValueError("The query is on the CPU, and another operand is not. Use .to(device).")


def _fits(q: torch.Size, k: torch.Size, v: torch.Size, mask: Tensor | None) -> bool:
    """Whether the shapes are as most models have them, so that :func:`_fit` has nothing to do."""
    if not (len(q) == len(k) == 4 and q[:2] == k[:2] and q[3] == k[3] and k == v):
        return False
    return mask is None or mask.shape == (q[0], 1, q[2], k[2])


def _fit(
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


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float | None,
    keep_logit: Tensor | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    """Take the arguments of torch's function, and a logit with one element if the rate trains.

    Torch's kernel needs the rate as a number. With a logit, ``p`` is a copy of its rate if the
    caller has one. If not, reading it waits for the logit's device.
    """
    if torch.is_autocast_enabled("cpu") and query.is_cpu:
        query, key, value, mask = map(_autocast, (query, key, value, mask))
    if not _is_ours(query, key, value, mask) or (keep_logit is None and p in (0, 1)):
        if p is None:
            assert keep_logit is not None
            p = 0.5 if keep_logit.is_meta else torch.sigmoid(-keep_logit.detach().float()).item()
        options = {"is_causal": causal, "scale": scale, "enable_gqa": gqa}
        return _through_torch((query, key, value, mask), p, keep_logit, options)
    _check_types(query, key, value, mask)
    operands: Any = query, key, value, mask
    shape = None
    if not _fits(query.shape, key.shape, value.shape, mask):
        operands, shape = _fit(query, key, value, mask, gqa)
    if keep_logit is None:
        assert p is not None
        logit: Tensor | float = math.log((1 - p) / p)
    else:
        logit = keep_logit if keep_logit.is_cpu else keep_logit.cpu()
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    output = attend(*operands, keep_logit=logit, causal=causal, scale=scale)
    return output if shape is None or len(shape) == 4 else output.reshape(shape)
