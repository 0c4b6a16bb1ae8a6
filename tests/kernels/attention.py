"""What the tests of attention share, on any device."""

import math

import torch

from lbd.functional import scaled_dot_product_attention as attention
from lbd_kernels import reference
from tests.kernels.parity import next_key

LOWEST = torch.finfo(torch.float32).min


def operands(
    batch=2, heads=2, queries=5, keys=7, width=4, value_width=None, shared=None, **options
):
    """Each has its heads split off by a view, as a model's have."""
    sizes = (queries, heads, width), (keys, shared or heads, width)
    sizes += ((keys, shared or heads, value_width or width),)
    return [torch.randn(batch, *size, **options).transpose(1, 2).requires_grad_() for size in sizes]


def assert_parity(q, k, v, mask=None, causal=False, learned=True):
    logit, key = torch.randn((), device=q.device, requires_grad=True), next_key(q.device)
    rate = (
        {"keep_logit": logit} if learned else {"dropout_p": logit.double().neg().sigmoid().item()}
    )
    y = attention(q, k, v, mask, is_causal=causal, scale=0.3, enable_gqa=True, **rate)
    trains, upstream = mask is not None and mask.requires_grad, torch.randn_like(y)
    actual = y, *torch.autograd.grad(y, [q, k, v, *[mask] * trains, *[logit] * learned], upstream)

    u = reference.attention_uniforms(key, (*q.shape[:3], k.shape[2]))
    exact = *(t.detach().double() for t in (q, k, v)), logit.detach(), u
    options = {"scale": 0.3, "causal": causal, "mask": None if mask is None else mask.detach()}
    *first, by_scores, by_logit = reference.attention_backward(upstream, *exact, **options)
    by_mask = [by_scores.sum_to_size(mask.shape)] if trains else []
    expected = (
        reference.attention_forward(*exact, **options),
        *first,
        *by_mask,
        *[by_logit] * learned,
    )
    assert y.dtype == q.dtype
    # Backward reads the rounded output, as every fused attention does.
    share = max(4 * torch.finfo(q.dtype).eps, 1e-5)
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        terms = max(q.shape[2] / 16, 1) if want.dim() else y.numel()  # Their errors add up.
        size = want.abs().max().item() + terms**0.5 / logit.sigmoid().item()
        assert (got.double() - want).abs().max() <= share * size * (1 + q.shape[3] / 16), i
    return y


KINDS = ["none", "boolean", "padding", "additive padding", "bias", "column"]
KINDS += ["left padding", "window", "additive triangle", "zero bias"]


def random_mask(rng, kind, batch, heads, queries, keys, dtype, device="cpu"):
    shape = [rng.choice([1, n]) for n in (batch, heads, queries)] + [keys]
    padding = torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1))
    left = torch.arange(keys) >= torch.randint(keys + 1, (batch, 1, 1, 1))
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    mask = {
        "none": None,
        "boolean": torch.rand(shape) < rng.choice([0.05, 0.9]),
        "padding": padding.expand(-1, 1, queries, -1).clone() if rng.random() < 0.5 else padding,
        "additive padding": torch.zeros(padding.shape).masked_fill(~padding, LOWEST),
        "bias": torch.randn(shape, dtype=rng.choice([dtype, torch.float32])).requires_grad_(),
        "column": torch.randn(queries, 1).requires_grad_(),
        "left padding": left.expand(-1, 1, queries, -1),
        "window": (distance.abs() < 40) | (torch.arange(keys) < 2),
        "additive triangle": torch.where(left & (distance >= 0), 0.0, LOWEST),
        "zero bias": torch.zeros(shape, dtype=dtype)
        .masked_fill(~padding[:1], -math.inf)
        .requires_grad_(),
    }[kind]
    return None if mask is None else mask.detach().to(device).requires_grad_(mask.requires_grad)


def results(call, *inputs, **options):
    torch.manual_seed(1)
    y = call(*inputs)
    return y, torch.autograd.grad(y.float().sin().sum(), inputs, **options)


def identity_beside(v):
    """Give values more columns, in which the output shows each weight under its mask."""
    eye = torch.eye(v.shape[2], dtype=v.dtype, device=v.device)
    return torch.cat([v, eye.expand(*v.shape[:2], -1, -1)], -1)


def error_with_an_offset(dtype, device="cpu", mask=None):
    """Return the relative error of the query's gradient, when all keys share a large offset."""
    q, k, v, upstream = torch.randn(4, 1, 2, 64, 32, device=device).to(dtype)
    q, k = q.requires_grad_(), k + 50
    if mask is not None:
        k = k.masked_fill(~mask[..., None], -3000)  # What is hidden must not matter.
    y = attention(q, k, identity_beside(v), None if mask is None else mask[None], dropout_p=0.1)
    (found,) = torch.autograd.grad(y[..., :32], q, upstream)
    wide = q.detach().double().requires_grad_()
    scores = wide @ k.double().mT / math.sqrt(32)
    weights = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1)
    exact = weights * (y[..., 32:] != 0) / 0.9 @ v.double()
    (expected,) = torch.autograd.grad(exact, wide, upstream.double())
    return ((found - expected).norm() / expected.norm()).item()


def errors_over_plain_torchs(dtype, device, causal, length=150):
    """For the output and each gradient, our error against float64 over plain torch's."""
    inputs = operands(1, 2, length, length, 64, dtype=dtype, device=device)
    u = reference.attention_uniforms(next_key(device), (1, 2, length, length))
    ours = attention(*inputs, dropout_p=0.125, is_causal=causal)
    upstream, hidden = torch.randn_like(ours), torch.ones_like(u[0, 0]).triu(1).bool() & causal

    def plain(q, k, v):
        weights = (q @ k.mT / 8).masked_fill(hidden, -math.inf).softmax(-1)
        return weights * (u < 0.875) / 0.875 @ v

    wide = [t.detach().double().requires_grad_() for t in inputs]
    found = [
        torch.stack([y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))]).double()
        for y, leaves in ((ours, inputs), (plain(*inputs), inputs), (plain(*wide), wide))
    ]
    errors = [(own - found[2]).flatten(1) for own in found[:2]]
    norms = [[e.norm(order, dim=1) for e in errors] for order in (2, math.inf)]
    return torch.cat([a / b for a, b in norms])
