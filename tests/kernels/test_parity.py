"""Every backend, instruction set and dtype against the reference."""

import random

import pytest
import torch

import lbd
from lbd_kernels import reference
from lbd_kernels._runtime.workspace import level_boundaries
from tests.kernels.parity import assert_masked_alike, assert_parity, next_key, nonzero

LAST = (0, 2, 3, 1)

# Shape, logits' shape, order in memory.
ELEMENT_CASES = {
    "scalar": ((), (), None),
    "vector": ((13,), (13,), None),
    "one rate": ((5, 231), (1,), None),
    "short rows": ((131, 10), (10,), None),
    "aligned rows": ((9, 128), (128,), None),
    "rate per channel": ((3, 5, 7, 7), (5, 1, 1), None),
    "channels-last": ((3, 5, 7, 7), (5, 1, 1), LAST),
    "transposed": ((33, 19), (19,), (1, 0)),
    "rate per example": ((6, 37), (6, 1), None),
    "rate per example and feature": ((4, 3, 11), (4, 1, 11), (2, 0, 1)),
}
CHANNEL_CASES = {
    "one rate": ((3, 5, 7, 7), (1,), None),
    "rate per channel": ((2, 19, 37), (19,), None),
    "channels-last": ((2, 21, 5, 9), (21,), LAST),
    "channels in the middle": ((2, 3, 4, 5), (3,), (2, 0, 1, 3)),
    "no area": ((4, 6), (6,), None),
    "rate per example": ((3, 4, 2, 2, 3), (3, 1), None),
}


@pytest.mark.parametrize("case", ELEMENT_CASES)
def test_element_masks(device, dtype, case):
    shape, logit_shape, order = ELEMENT_CASES[case]
    x = nonzero(shape, dtype, order, device)
    assert assert_parity(x, logit_shape).stride() == x.stride()


@pytest.mark.parametrize("case", CHANNEL_CASES)
def test_channel_masks(device, dtype, case):
    shape, logit_shape, order = CHANNEL_CASES[case]
    assert_parity(nonzero(shape, dtype, order, device), logit_shape, channels=True)


@pytest.mark.parametrize("channels", [False, True])
def test_sliced_and_expanded_tensors(device, channels):
    base = nonzero((4, 12, 15), device=device)
    upstream = torch.full((), 1.5, device=device).expand(4, 6, 5)
    for x in (base[:, ::2, 1::3], base[:1, :6, :5].expand(4, 6, 5)):
        assert_parity(x, (6,) if channels else (6, 1), channels, upstream)


def test_unaligned_storage(device, dtype):
    assert_parity(nonzero((641,), dtype, device=device)[1:].view(10, 64), (64,))


def test_lazily_negated_input(device):
    x = torch.tensor(1 + 2j, device=device).conj().imag
    assert lbd.functional.dropout(x, torch.tensor(20.0, device=device)).item() < 0


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("shape", [(0, 4, 4), (3, 4, 0)], ids=str)
def test_empty_tensors(device, shape, channels):
    x = torch.empty(shape, device=device, requires_grad=True)
    logit = torch.zeros((4,) if channels else (4, 1), device=device, requires_grad=True)
    y = lbd.functional.dropout(x, logit, channels=channels)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert torch.equal(logit.grad, torch.zeros_like(logit))


@pytest.mark.parametrize("layer", [lbd.LearnableDropout, lbd.LearnableDropout1d])
def test_frozen_rate(device, dtype, layer):
    x = nonzero((3, 11, 31), dtype, device=device).requires_grad_()
    upstream, key = nonzero(x.shape, dtype, device=device), next_key(device)
    y = layer(0.3, learn=False)(x)
    y.backward(upstream)
    shape = x.shape if layer is lbd.LearnableDropout else torch.Size((3, 11, 1))
    noise = (
        torch.tensor(0.7, device=device).logit(),
        reference.uniforms(key, shape.numel()).view(shape),
    )
    assert_masked_alike(y, reference.dropout_forward(x.detach().double(), *noise))
    assert_masked_alike(x.grad, reference.dropout_forward(upstream.double(), *noise))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From numpy, in Triton's interpreter.
@pytest.mark.parametrize("channels", [False, True])
def test_a_nan_logit_shows_and_infinite_ones_do_not_stick(device, channels):
    logit = torch.tensor([torch.nan, torch.inf, -torch.inf, 0], device=device, requires_grad=True)
    x = torch.ones(40, 4, device=device)
    y, antithetic, token = lbd.functional.dropout_pair(x, logit, channels=channels)
    lbd.functional.pair_loss(y[:, 1:].sum(1), antithetic[:, 1:].sum(1), [token]).backward()
    assert y[:, 0].isnan().all()
    assert antithetic[:, 0].isnan().all()
    assert logit.grad[0].isnan()
    assert torch.equal(y[:, 1], 65536 / torch.full((40,), 65535.0, device=device))
    assert not y[:, 2].any()
    assert logit.grad[1:].isfinite().all()
    assert logit.grad[1:].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_dropped_nan_stays_nan_as_in_stock_dropout(device, dtype):
    x = torch.full((64,), torch.nan, dtype=dtype, device=device)
    assert lbd.functional.dropout(x, torch.zeros(1, device=device)).isnan().all()


def test_logits_next_to_a_rounding_boundary_give_one_mask_everywhere(device):
    levels = torch.cat([torch.randint(1, 65535, (400,)), torch.arange(32760, 32776)])
    near = ((levels.double() + 0.5) / 65536).logit().float()
    logit = torch.cat([near, near.nextafter(near + 1), near.nextafter(near - 1)]).to(device)
    y, antithetic, _ = lbd.functional.dropout_pair(torch.ones_like(logit), logit)
    scale = torch.maximum(y, antithetic)
    assert torch.equal(scale[scale > 0], (1 / reference.keep_prob(logit))[scale > 0])
    assert (scale > 0).float().mean() > 0.6


def test_every_level_starts_at_the_same_logit_everywhere(quick_device):
    upper = level_boundaries()[32768:].to(quick_device)
    for logit in (upper, upper.nextafter(upper - 1), upper + 3e-6, upper - 3e-6):
        y, antithetic, _ = lbd.functional.dropout_pair(torch.ones_like(logit), logit)
        assert torch.equal(torch.maximum(y, antithetic), 1 / reference.keep_prob(logit))


def test_the_gpus_table_has_every_boundary_between_two_levels():
    boundaries, levels = level_boundaries()[1:-1], torch.arange(1, 65535)
    below = boundaries.nextafter(torch.tensor(-torch.inf))
    assert torch.equal(reference.keep_prob(below) * 65536, levels)
    assert torch.equal(reference.keep_prob(boundaries) * 65536, levels + 1)


def test_the_scale_is_correctly_rounded_at_every_keep_probability(quick_device):
    keep = torch.arange(32768, 65536, dtype=torch.float64) / 65536
    logit = keep.logit().float().to(quick_device)
    y, antithetic, _ = lbd.functional.dropout_pair(torch.ones_like(logit), logit)
    # The smaller ones are these over a power of two. From a half up, one of the masks keeps.
    assert torch.equal(torch.maximum(y, antithetic).cpu(), (1 / keep).float())


def test_random_shapes_across_chunks_and_blocks(quick_device, dtype):
    rng = random.Random(str(dtype))
    sizes = [1, 2, 3, 7, 8, 16, 49, 100, 511, 512, 513, 1031, 4096, 20011]
    for _ in range(40):
        while not 1 < torch.Size(shape := rng.choices(sizes, k=rng.randint(2, 4))).numel() < 2e5:
            pass
        channels = rng.random() < 0.4
        logit_shape = tuple(rng.choice([1, n]) for n in (shape[:2] if channels else shape))
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else None
        assert_parity(nonzero(tuple(shape), dtype, order, quick_device), logit_shape, channels)
