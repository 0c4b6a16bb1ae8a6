"""Each estimator's backward, and the flipped forward, on every backend against the reference."""

import random

import pytest
import torch

from lbd_kernels import reference
from lbd_kernels._dropout import autograd as _autograd
from lbd_kernels._dropout import call as _call
from lbd_kernels._dropout import picking as _picking
from lbd_kernels._dropout import tokens as _tokens
from lbd_kernels._dropout.options import Fused
from tests.kernels.parity import assert_masked_alike, nonzero, uniforms_of

# Shape, logits' shape, order in memory, channel masks.
CASES = {
    "one rate": ((7, 88), (), None, False),
    "short rows": ((61, 10), (10,), None, False),
    "examples inside": ((5, 3, 11), (3, 1), (1, 0, 2), False),
    "channel masks": ((4, 5, 1100), (5, 1), None, True),
    "channels-last": ((4, 21, 9), (), (0, 2, 1), True),
}


def assert_estimator_parity(x, logit_shape, channels, estimator, paired):
    logit = torch.randn(logit_shape, device=x.device, requires_grad=True)
    upstream, rows = nonzero(x.shape, x.dtype, device=x.device), len(x)
    call = _call.prepare(x, logit, logit_shape, channels, estimator)
    y, token = _autograd.dropout_with_token(x, call)
    u, positions = uniforms_of(call.key, y, channels)
    operands, options = (x.double(), logit.detach(), u), {}
    if not paired:
        (actual,) = torch.autograd.grad(_autograd.dropout(x, call), logit, upstream)
    else:
        gap, weight = torch.randn(rows, device=x.device), 1 + 9 * torch.rand(rows, device=x.device)
        column, gradient = (-1,) + (1,) * (x.dim() - 1), gap
        options["gap"] = gap.view(column)
        if estimator == "flip":
            flips = positions.flatten(1)[range(rows), torch.randint(u[0].numel(), (rows,))]
            flips[1::3] = -1
            options["flipped"] = (positions == flips.view(column)) * weight.view(column)
            gradient = torch.cat([gap[None], _tokens.write_flips(flips, weight)])
            flipped = _autograd.flipped_dropout(x, call, flips)
            expected = reference.dropout_forward(*operands, flipped=options["flipped"])
            assert_masked_alike(flipped, expected)
            assert not torch.equal(flipped, y)
        (actual,) = torch.autograd.grad([y, token], logit, [upstream, gradient])
    _, want = reference.dropout_backward(
        upstream.double(), *operands, estimator=estimator, **options
    )
    size = 40 / logit.detach().sigmoid().double() * (x.numel() / logit.numel()) ** 0.5
    assert ((actual - want).abs() <= 1e-6 * (size + want.abs())).all()


@pytest.mark.parametrize("paired", [True, False], ids=["two passes", "between"])
@pytest.mark.parametrize("estimator", ["arm", "disarm", "flip"])
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(device, case, estimator, paired):
    shape, logit_shape, order, channels = CASES[case]
    x = nonzero(shape, order=order, device=device)
    assert_estimator_parity(x, logit_shape, channels, estimator, paired)


def test_random_shapes_across_chunks_and_blocks(quick_device, dtype):
    rng = random.Random(str(dtype))
    for _ in range(20):
        shape = (rng.choice([1, 2, 9]), rng.choice([1, 3, 40]), rng.choice([1, 7, 600]))
        channels, order = rng.random() < 0.4, rng.sample(range(3), 3)
        logit_shape = rng.choice([(), (shape[1], 1), (shape[0], 1, 1)])
        x = nonzero(shape, dtype, order, quick_device)
        assert_estimator_parity(x, logit_shape, channels, rng.choice(["disarm", "flip"]), True)


def test_a_token_carries_positions_that_float32_cannot_hold():
    flips = torch.tensor([-1, 0, 2**24 + 1, 2**47 + 2**24 - 1])
    gradient = torch.cat([torch.ones(1, 4), _tokens.write_flips(flips, torch.ones(4))])
    assert torch.equal(_tokens.read(gradient, "flip").flips, flips)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("width", [3, 25])
def test_picks_count_every_live_entry_once_on_average(order, width):
    """Over all places and levels, an entry's weights sum to the same, unless its input is zero."""
    x, bias, levels = nonzero((2, 2, width), order=order), torch.linspace(-1, 1, width), 400
    call = _call.prepare(x, torch.zeros(1), (), False, "flip", Fused("relu", bias, 2, None))
    rows = 2 * width * levels
    many = torch.empty_permuted((rows, 2, width), order).copy_(x[0])
    call = call._replace(layout=_call.prepare(many, torch.zeros(1), (), False).layout)
    draws = torch.cartesian_prod(torch.arange(2 * width), torch.arange(levels)).T.contiguous()
    draws[1] = (2 * draws[1] + 1) * _picking.LEVELS // (2 * levels)

    entries, factors = _picking.pick_flips(many, call, draws)
    totals = torch.zeros(many.numel()).index_add_(0, entries, factors)
    totals = totals.as_strided(many.shape, many.stride())
    assert (totals > 0).sum((1, 2)).eq(1).all()
    torch.testing.assert_close(totals.sum(0) / levels, (x[0] + bias > 0).float(), atol=0.03, rtol=0)
    assert _picking.pick_flips(many.fill_(-2), call, draws)[0].eq(-1).all()
