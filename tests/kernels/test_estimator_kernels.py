"""Each estimator's backward, and the flipped forward, on every backend against the reference."""

import random

import pytest
import torch

from lbd_kernels import PICK_LEVELS, Fused, prepare_dropout, reference
from lbd_kernels._ops.dropout import composed, tokens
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
    call = prepare_dropout(x, logit, logit_shape, channels, None, estimator)
    y, token = call.with_token()
    u, positions = uniforms_of(call.key, y, channels)
    operands, options = (x.double(), logit.detach(), u), {}
    if not paired:
        (actual,) = torch.autograd.grad(call.masked(), logit, upstream)
    else:
        gap, weight = torch.randn(rows, device=x.device), 1 + 9 * torch.rand(rows, device=x.device)
        column, gradient = (-1,) + (1,) * (x.dim() - 1), gap
        options["gap"] = gap.view(column)
        if estimator == "flip":
            flips = positions.flatten(1)[range(rows), torch.randint(u[0].numel(), (rows,))]
            flips[1::3] = -1
            options["flipped"] = (positions == flips.view(column)) * weight.view(column)
            gradient = torch.cat([gap[None], tokens.write_flips(flips, weight)])
            flipped = call.flipped(flips)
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
    gradient = torch.cat([torch.ones(1, 4), tokens.write_flips(flips, torch.ones(4))])
    assert torch.equal(tokens.read(gradient).flips, flips)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("width", [3, 25])
def test_picks_count_every_live_entry_once_on_average(quick_device, order, width):
    """Over all places and levels, an entry's weights sum to the same, unless its input is zero."""
    x, bias, levels = nonzero((2, width)), torch.linspace(-1, 1, width), 400
    many = torch.empty_permuted((2 * width * levels, 2, width), order).copy_(x).to(quick_device)
    draws = torch.cartesian_prod(*map(torch.arange, (2 * width, levels, 1)))
    draws[:, 1], draws[:, 2] = (2 * draws[:, 1] + 1) * PICK_LEVELS // (2 * levels), 3
    fused, logit = Fused("relu", bias.to(quick_device), 2, None), many.new_zeros(1)
    call = prepare_dropout(many, logit, (), False, fused, "flip")

    entries, weights = (t.cpu() for t in call.pick_flips(draws))
    totals = torch.zeros(many.numel()).index_add_(0, entries, weights / 3)
    totals = totals.as_strided(many.shape, many.stride())
    assert (totals > 0).sum((1, 2)).eq(1).all()
    torch.testing.assert_close(totals.sum(0) / levels, (x + bias > 0).float(), atol=0.03, rtol=0)
    many.fill_(-2)
    assert call.pick_flips(draws)[0].eq(-1).all()


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("case", CASES)
def test_picks_match_their_specification(device, dtype, case, activation):
    shape, _, order, channels = CASES[case]
    x, bias = nonzero(shape, dtype, order, device), torch.randn(shape[1], device=device)
    fused = activation and Fused(activation, bias, 1, None)
    call = prepare_dropout(x, bias.new_zeros(1), (), channels, fused, "flip")
    limits = call.form.layout.row_length, PICK_LEVELS, 1000
    draws = torch.stack([torch.randint(n, (len(x),)) for n in limits], 1).to(device)
    draws[1::3, 0] = -1
    expected = composed.pick_flips(call.form, x, fused and bias, draws)
    assert expected[0].ge(0).any()
    torch.testing.assert_close(call.pick_flips(draws), expected, rtol=1e-4, atol=0)
