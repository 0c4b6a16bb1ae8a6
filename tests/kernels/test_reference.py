"""The reference against facts that owe nothing to this project's code."""

import pytest
import torch

from lbd_kernels import reference

KEY = torch.tensor(-0x1234_5678_9ABC_DEF0)
ALL_UNIFORMS = (torch.arange(65536) + 0.5) / 65536


# Counter, key and result, from Random123's tests/kat_vectors.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_known_answers(counter, key, expected):
    def words(text):
        return torch.tensor([int(word, 16) for word in text.split()])

    assert torch.equal(reference.philox4x32(words(counter), words(key)), words(expected))


def test_uniforms_are_the_half_words_of_philox():
    bits = reference.uniforms(torch.tensor(0), 8) * 65536 - 0.5
    assert bits.tolist() == [0xE8D5, 0x6627, 0xC58D, 0xE169, 0xAC4C, 0xBC57, 0xDBD8, 0x9B00]


def test_uniforms_depend_on_all_64_bits_of_key_and_position():
    u = reference.uniforms(KEY, 100)
    assert torch.equal(reference.uniforms(KEY, 50, start=13), u[13:63])
    assert not torch.equal(reference.uniforms(KEY, 100, start=2**35), u)
    assert not torch.equal(reference.uniforms(KEY ^ 2**62, 100), u)


def test_no_float32_logit_is_near_enough_a_boundary_for_two_sigmoids_to_disagree():
    boundaries = torch.arange(1, 65535).double() + 0.5
    near = (boundaries / 65536).logit().float()
    for logit in (near, near.nextafter(near + 1), near.nextafter(near - 1)):
        margin = (logit.double().sigmoid() * 65536 - boundaries).abs() / boundaries
        assert margin.min() > 4 * torch.finfo(torch.float64).eps


@pytest.mark.parametrize("antithetic", [False, True])
@pytest.mark.parametrize("logit", [-20.0, -1.3, 0.0, 2.2, 20.0])
def test_the_mask_has_mean_one_exactly(logit, antithetic):
    ones = torch.ones(65536, dtype=torch.float64)
    y = reference.dropout_forward(ones, torch.tensor(logit), ALL_UNIFORMS, antithetic=antithetic)
    assert y.mean().item() == pytest.approx(1, abs=1e-12)
    assert 0 < y.count_nonzero() < 65536


@pytest.mark.parametrize(
    ("loss", "arm"), [(torch.sin, True), (lambda y: (y - 0.3) ** 2, False)], ids=["ARM", "one pass"]
)
@pytest.mark.parametrize("start", [-1.3, 0.0, 2.2])
def test_the_gradient_averaged_over_every_uniform_is_exact(start, loss, arm):
    logit = reference.keep_prob(torch.tensor(start)).double().logit().requires_grad_()
    k, x = logit.sigmoid(), torch.full((65536,), 1.7, dtype=torch.float64)
    (exact,) = torch.autograd.grad(k * loss(x[0] / k) + (1 - k) * loss(x[0] * 0), logit)

    y = reference.dropout_forward(x, logit, ALL_UNIFORMS).requires_grad_()
    gap = loss(reference.dropout_forward(x, logit, ALL_UNIFORMS, antithetic=True)) - loss(
        y.detach()
    )
    (grad_y,) = torch.autograd.grad(loss(y).sum(), y)
    _, total = reference.dropout_backward(grad_y, x, logit, ALL_UNIFORMS, gap=gap if arm else None)
    assert total.item() / 65536 == pytest.approx(exact.item(), rel=1e-10)
