"""Local reparameterisation and the KL: the reference against the mathematics, the kernels
against the reference."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import lbd
from lbd_kernels import reference, sample, variational_kl
from lbd_kernels._runtime import keys
from lbd_kernels.reference.variational import KL_CONSTANTS
from tests.kernels.parity import next_key, nonzero

PAPER = KL_CONSTANTS["2016"]
SHAPES = [(), (1,), (3, 50), (2, 1031), (0, 4)]


def kl_of(weight, log_sigma2, constants):
    (kl,) = variational_kl([(weight, log_sigma2)], constants)
    return kl


def assert_near(actual, expected, atol):
    rtol = max(1.01 * torch.finfo(actual.dtype).eps, 2e-5)
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_sampling_parity(mean, variance, upstream=None):
    mean, variance = mean.detach().requires_grad_(), variance.detach().requires_grad_()
    if upstream is None:
        upstream = nonzero(mean.shape, mean.dtype, device=mean.device)
    key = next_key(mean.device)
    y = sample(mean, variance)
    grad_mean, grad_variance = torch.autograd.grad(y, [mean, variance], upstream)
    eps = reference.normals(key, y.numel()).as_strided(y.shape, y.stride())
    assert (y.dtype, grad_variance.dtype) == (mean.dtype, variance.dtype)
    assert torch.equal(grad_mean, upstream)
    assert_near(y, reference.sample_forward(mean.double(), variance, eps), 1e-5)
    want = reference.sample_backward(upstream.double(), variance.double(), eps)
    assert_near(grad_variance, want, 1e-5)
    return y


def assert_kl_parity(weight, log_sigma2, constants=PAPER):
    weight, log_sigma2 = weight.detach().requires_grad_(), log_sigma2.detach().requires_grad_()
    kl = kl_of(weight, log_sigma2, constants)
    actual = torch.autograd.grad(kl / 64, [weight, log_sigma2])
    operands = weight.detach().double(), log_sigma2.detach()
    assert kl.dtype == actual[1].dtype == torch.float32
    assert_near(kl, reference.kl_forward(*operands, constants=constants).sum(), 1e-12)
    for got, want in zip(
        actual, reference.kl_backward(*operands, constants=constants), strict=True
    ):
        assert_near(got, want / 64, 1e-7)
    with torch.no_grad():
        torch.testing.assert_close(kl_of(weight, log_sigma2, constants), kl, equal_nan=True)


def test_normals_are_box_muller_on_the_uniforms_at_any_start():
    key = torch.tensor(7)
    u, v = reference.uniforms(key, 1000).double().view(-1, 2).T
    pairs = torch.polar((-2 * u.log()).sqrt(), 2 * math.pi * v)
    normals = reference.normals(key, 1000)
    torch.testing.assert_close(normals, torch.view_as_real(pairs).flatten().float())
    for start, count in [(3, 4), (3, 5), (8, 1), (11, 0)]:
        torch.testing.assert_close(
            reference.normals(key, count, start=start), normals[start : start + count]
        )


def test_the_kernels_normals_are_standard_and_independent(cpu_device):
    n = 2**20
    eps, again = (sample(torch.zeros(n), torch.ones(n)).double() for _ in range(2))
    assert stats.kstest(eps.numpy(), "norm").pvalue > 0.001
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(eps.pow(power).mean() - moment) < 4 * math.sqrt(variance / n)
    for other in (again, eps.roll(1), eps.roll(2), eps.roll(8)):
        assert abs((eps * other).mean()) < 4 / math.sqrt(n)
        assert abs(((eps.square() - 1) * (other.square() - 1)).mean()) < 8 / math.sqrt(n)


@pytest.mark.parametrize(("name", "error"), [("2016", 0.0135), ("2017", 0.0095)])
def test_the_kl_approximates_the_integral(name, error):
    # Up to a constant the KL is E log|mu + eps| with mu^2 = 1 / alpha. That square is noncentral
    # chi-squared, a Poisson mixture of central ones, whose expected logs are digammas.
    log_alpha = torch.linspace(-8, 10, 181, dtype=torch.float64)
    j = torch.arange(4000, dtype=torch.float64)[:, None]
    mixture = torch.distributions.Poisson(torch.exp(-log_alpha) / 2).log_prob(j).exp()
    exact = (mixture * (torch.digamma(j + 0.5) - torch.digamma(j[0] + 0.5))).sum(0) / 2
    actual = reference.kl_forward(torch.ones_like(exact), log_alpha, constants=KL_CONSTANTS[name])
    assert error - 0.001 < (actual - exact).abs().max() < error


def test_the_reference_passes_gradcheck():
    mean, variance = torch.randn(2, 3, 4, dtype=torch.float64)
    variance = variance.abs() + 0.1
    weight, log_sigma2 = mean.clone().requires_grad_(), (3 * variance - 4).requires_grad_()
    inputs = mean.requires_grad_(), variance.requires_grad_()
    with lbd.use_backend("reference"):
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda m, v: sample(m, v, torch.tensor(5)), inputs)
            assert check(lambda w, s: kl_of(w, s, PAPER), (weight, log_sigma2))
            zero = torch.zeros_like(weight, requires_grad=True)
            assert check(lambda w, s: kl_of(w, s, PAPER), (zero, log_sigma2))
    assert torch.autograd.gradcheck(reference.kl_forward, (weight, log_sigma2))
    assert torch.autograd.gradcheck(lambda m, v: reference.sample_forward(m, v, zero + 1), inputs)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sampling_matches_the_reference(device, dtype, shape):
    mean = nonzero(shape, dtype, device=device)
    for variance_dtype in {dtype, torch.float32}:
        assert_sampling_parity(mean, nonzero(shape, variance_dtype, device=device).abs())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kl_matches_the_reference(device, dtype, shape):
    weight = (torch.randn(shape) * torch.exp(3 * torch.randn(shape) - 4)).to(device, dtype)
    log_sigma2 = (4 * torch.randn(shape) - 6).to(device)
    assert_kl_parity(weight, log_sigma2, KL_CONSTANTS["2017" if len(shape) % 2 else "2016"])


@pytest.mark.parametrize(("count", "dtype"), [(3, torch.bfloat16), (35, torch.float32)], ids=str)
def test_a_gpu_takes_the_kl_of_many_weights_together(device, dtype, count, monkeypatch):
    monkeypatch.setattr(keys, "is_gpu", lambda device: True)
    shapes = [(9, 1031), (1,), (3, 5, 2), *[(7 + i,) for i in range(count - 3)]]
    weights = [nonzero(s, dtype, range(len(s))[::-1], device).requires_grad_() for s in shapes]
    log_sigma2s = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    pairs = list(zip(weights, log_sigma2s, strict=True))
    (kl,) = variational_kl(pairs, PAPER)
    gradients = torch.autograd.grad(kl / 2, weights + log_sigma2s)
    exact = [(weight.detach().double(), other.detach()) for weight, other in pairs]
    assert_near(kl, sum(reference.kl_forward(*pair).sum() for pair in exact), 0)
    for i, pair in enumerate(exact):
        for got, want in zip(gradients[i::count], reference.kl_backward(*pair), strict=True):
            assert_near(got, want / 2, 1e-7)
    with torch.no_grad():
        torch.testing.assert_close(variational_kl(pairs, PAPER), [kl])


def test_operands_may_lie_differently_in_memory(device):
    shape, last = (2, 3, 4, 5), (0, 2, 3, 1)
    a, b = nonzero(shape, order=last, device=device), nonzero(shape, device=device).abs()
    y = assert_sampling_parity(a, b, upstream=torch.ones((), device=device).expand(shape))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_sampling_parity(a[..., ::2], b[..., 1:4])
    assert_kl_parity(a, b)
    assert_kl_parity(b[..., ::2], a[:1, ..., ::2].expand(2, -1, -1, -1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in Triton's interpreter.
def test_sampling_at_extreme_variances(device):
    variance = torch.tensor([0, -0.0, -1e-9, 1e-44, 1e-39, 1e-30, 3e38, math.nan], device=device)
    y = assert_sampling_parity(torch.ones_like(variance), variance)
    assert y[:3].tolist() == [1, 1, 1]
    assert y[:-1].isfinite().all()
    assert y[-1].isnan()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kl_at_extremes(device):
    weights = torch.tensor([0, -0.0, 1e-42, 1e-30, -1e-12, 1, -3e38], device=device)
    for log_sigma2 in (-1e4, -60.0, 0.0, 200.0):
        weight = weights if log_sigma2 > -100 else weights[weights.abs() != 1e-42]
        assert_kl_parity(weight, torch.full_like(weight, log_sigma2))
    for weight, log_sigma2 in [(math.nan, 0), (1, math.nan), (0, math.nan)]:
        operands = [torch.tensor([1.0, x], device=device) for x in (weight, log_sigma2)]
        kl = kl_of(*(x.requires_grad_() for x in operands), PAPER)
        assert kl.isnan()
        assert all(g.isnan().tolist() == [False, True] for g in torch.autograd.grad(kl, operands))


def test_the_kl_up_to_the_edges_of_the_short_way(cpu_device):
    for log_sigma2 in (-79.0, -10.0, 79.0):
        log_alpha = torch.linspace(-31.8, 70, 5000)
        weight = torch.exp((log_sigma2 - log_alpha) / 2)
        assert_kl_parity(weight, torch.full_like(weight, log_sigma2))
        assert_kl_parity(weight[2000:], torch.full_like(weight[2000:], log_sigma2))


def test_many_blocks_agree_on_any_number_of_threads(cpu_device):
    a, b = nonzero((100_003,)).requires_grad_(), nonzero((100_003,)).abs().requires_grad_()
    assert_sampling_parity(a, b)
    assert_kl_parity(a, b)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            y, kl = sample(a, b, torch.tensor(1)), kl_of(a, b, PAPER)
            results.append((y, kl, *torch.autograd.grad(y.sum() + kl, [a, b])))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_the_kl_can_be_differentiated_twice_from_one_graph():
    weight, log_sigma2 = torch.randn(9, requires_grad=True), torch.randn(9, requires_grad=True)
    kl = kl_of(weight, log_sigma2, PAPER)
    (3 * kl).backward(retain_graph=True)
    (3 * kl).backward()
    want = reference.kl_backward(weight.detach(), log_sigma2.detach())
    torch.testing.assert_close((weight.grad / 6, log_sigma2.grad / 6), want)


def test_a_kl_of_millions_of_terms_is_summed_accurately():
    weight = torch.from_numpy(np.full(5_000_000, 0.3, np.float32))
    kl = kl_of(weight, torch.zeros_like(weight), PAPER)
    assert lbd.backend(weight.device) == "cpu"
    assert_near(kl, reference.kl_forward(weight[0].double(), torch.zeros(())) * len(weight), 0)


@pytest.mark.parametrize("other", [torch.ones(3), torch.ones(4, device="meta")], ids=str)
def test_mismatched_operands_never_reach_a_kernel(other):
    with pytest.raises(ValueError, match="Give log_sigma2 the shape and the device"):
        sample(torch.ones(4), other)
    with pytest.raises(ValueError, match="Give log_sigma2 the shape and the device"):
        kl_of(torch.ones(4), other, PAPER)
