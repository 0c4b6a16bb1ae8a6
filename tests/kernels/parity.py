"""Holds whichever backend is in force against the reference, through the public functions.

The expected values come from plain broadcasting, so they also check the layout arithmetic that
all backends share.
"""

import pytest
import torch

import lbd
from lbd_kernels import prepare_dropout, reference
from lbd_kernels._ops.dropout.form import make_form
from lbd_kernels._runtime import keys


def next_key(device="cpu"):
    """Return the key that the next dropout call will draw."""
    device = torch.device(device)
    with torch.random.fork_rng():
        if device.type == "cpu":
            return torch.randint(2**63 - 1, ())
        return keys.key_tensor(keys.key_source(device)(), device)


def nonzero(shape, dtype=torch.float32, order=None, device="cpu"):
    """Values of size 1 to 2, so that zero means dropped, with dimensions in `order` in memory."""
    values = (1 + torch.rand(shape)) * (torch.randint(2, shape) * 2 - 1)
    order = range(len(shape)) if order is None else order
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device).copy_(values)


def uniforms_of(key, y, channels):
    """Return the uniforms of an output, and their positions, shaped to broadcast against it."""
    count, key = y.shape[:2].numel() if channels else y.numel(), keys.key_tensor(key, y.device)
    both = reference.uniforms(key, count), torch.arange(count, device=y.device)
    if channels:
        return [t.view(y.shape[:2] + (1,) * (y.dim() - 2)) for t in both]
    return [t.as_strided(y.shape, y.stride()) for t in both]


def assert_masked_alike(actual, expected):
    assert torch.equal(actual == 0, expected == 0)
    # One rounding; Triton's interpreter truncates to bfloat16, and so may lose a whole unit.
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected, rtol=1.01 * eps, atol=0)


def assert_parity(x, logit_shape, channels=False, upstream=None):
    """Check both masks, the input gradient and both estimators. Returns the output."""
    x = x.detach().requires_grad_()
    upstream = nonzero(x.shape, x.dtype, device=x.device) if upstream is None else upstream
    logit = torch.randn(logit_shape, device=x.device, requires_grad=True)
    gap = torch.randn(x.shape[:1] or (1,), device=x.device)

    key = next_key(x.device)
    y, antithetic, token = lbd.functional.dropout_pair(x, logit, channels=channels)
    (one_pass,) = torch.autograd.grad(y, logit, upstream, retain_graph=True)
    grad_x, arm = torch.autograd.grad([y, token], [x, logit], [upstream, gap])

    spatial = (1,) * (x.dim() - 2) if channels else ()
    u, _ = uniforms_of(key, y, channels)
    operands = x.detach().double(), logit.detach().view(logit_shape + spatial), u
    gap = gap.view(x.shape[:1] + (1,) * (x.dim() - 1))

    assert y.dtype == antithetic.dtype == grad_x.dtype == x.dtype
    assert_masked_alike(y, reference.dropout_forward(*operands))
    assert_masked_alike(antithetic, reference.dropout_forward(*operands, antithetic=True))
    # Rounding in a sum follows the size of its terms, which is up to 4 / keep_prob.
    size = 4 / logit.detach().sigmoid().double() * (x.numel() / max(logit.numel(), 1)) ** 0.5
    for actual, given in ((one_pass, None), (arm, gap)):
        want_x, want = reference.dropout_backward(upstream.double(), *operands, gap=given)
        assert_masked_alike(grad_x, want_x)
        assert actual.dtype == torch.float32
        want = want.view(logit_shape)
        assert ((actual - want).abs() <= 2e-6 * (size + want.abs())).all()
    return y


def assert_the_last_rows(rows, channels, device="cpu"):
    """Check the end of a tensor with rows of 2^20 elements. The whole may be too large."""
    width = 2**20
    x = torch.zeros(rows, 4, width // 4, dtype=torch.bfloat16, device=device)
    tail = x[-2:].copy_(nonzero((2, 4, width // 4)))
    logit = torch.randn((4,) if channels else (4, 1), device=device, requires_grad=True)
    gap, key = torch.cat([torch.zeros(rows - 2), torch.randn(2)]).to(device), next_key(device)
    each = 4 if channels else width
    u = reference.uniforms(key, 2 * each, start=(rows - 2) * each).view(2, 4, -1)
    operands = tail.double(), logit.detach().view(4, 1), u

    # Not dropout_pair, which would need a third such tensor.
    y, token = prepare_dropout(
        x.requires_grad_(), logit, (4, 1), channels, None, "arm"
    ).with_token()
    assert_masked_alike(y[-2:].detach(), reference.dropout_forward(*operands))
    y.untyped_storage().resize_(0)
    grad_x, arm = torch.autograd.grad([y, token], [x, logit], [x.detach(), gap])
    want_x, want = reference.dropout_backward(operands[0], *operands, gap=gap[-2:, None, None])
    assert_masked_alike(grad_x[-2:], want_x)
    torch.testing.assert_close(arm.double().view(4, 1), want, rtol=1e-4, atol=0)


def untouched_giant(channels):
    """Over 2^31 elements, of which only the last example's are in memory. Returns the input, an
    output, their form, a key, and the last example's result at a logit of 0.
    """
    rows, width, key = 2**19 + 16, 4096, torch.tensor(12345)
    try:
        x, y = (torch.empty(rows, 4, width // 4, dtype=torch.float16) for _ in range(2))
    except RuntimeError:
        pytest.skip("needs 9 GB of address space")
    x[-1] = nonzero((4, width // 4))
    each = 4 if channels else width
    u = reference.uniforms(key, each, start=(rows - 1) * each).view(4, -1)
    form = make_form(x.shape, x.stride(), x.dtype, x.device, (), channels)
    return x, y, form, key, reference.dropout_forward(x[-1].double(), torch.zeros(1), u)
