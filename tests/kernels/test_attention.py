"""Attention: the reference against torch and exact enumeration, and the kernels against it."""

import contextlib
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lbd
from bench.speed.memory import saved_bytes
from lbd.functional import scaled_dot_product_attention as attention
from lbd_kernels import reference
from lbd_kernels._ops.attention import prepare, registered
from tests.kernels.attention import (
    KINDS,
    assert_parity,
    error_with_an_offset,
    errors_over_plain_torchs,
    operands,
    random_mask,
    results,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_the_reference_without_dropout_is_torchs_function():
    q, k, v = operands(heads=4, shared=2, value_width=3, dtype=torch.float64)
    seen = torch.rand(2, 1, 5, 7) < 0.6
    seen[0, 0, 1] = False
    for mask, causal in ((None, False), (None, True), (seen, False), (torch.randn(5, 7), False)):
        expected = F.scaled_dot_product_attention(
            q, k, v, mask, 0, causal, scale=2, enable_gqa=True
        )
        options = {"scale": 2, "mask": mask, "causal": causal}
        actual = reference.attention_forward(q, k, v, torch.zeros(()), torch.zeros(()), **options)
        torch.testing.assert_close(actual / 2, expected)


def test_the_references_backward_is_its_forwards_derivative():
    (q, k, v), logit = operands(heads=4, shared=2, dtype=torch.float64), torch.tensor(0.5)
    mask, u = torch.randn(2, 4, 5, 7).double().requires_grad_(), torch.rand(2, 4, 5, 7)
    options = {"scale": 0.7, "mask": mask, "causal": True}
    y = reference.attention_forward(q, k, v, logit, u, **options)
    upstream = torch.randn_like(y)
    *actual, by_logit = reference.attention_backward(upstream, q, k, v, logit, u, **options)
    torch.testing.assert_close(tuple(actual), torch.autograd.grad(y, [q, k, v, mask], upstream))
    clean = reference.attention_forward(q, k, v, 0 * logit, 0 * u, **options) / 2
    torch.testing.assert_close(by_logit, (upstream * (clean - y)).sum() / 2)


@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_match_the_reference(cpu_device, dtype, kind):
    rng, lengths = random.Random(f"{dtype}{kind}"), [1, 3, 16, 17, 63, 64, 65, 130]
    for _ in range(6):
        batch, (heads, shared) = rng.choice([1, 2]), rng.choice([(1, 1), (3, 3), (4, 2), (2, 1)])
        shape = batch, heads, rng.choice(lengths), rng.choice(lengths)
        widths = rng.choices([1, 5, 16, 24, 48, 64, 80], k=2)
        q, k, v = operands(*shape, *widths, shared, dtype=dtype)
        assert_parity(q, k, v, random_mask(rng, kind, *shape, dtype), rng.random() < 0.4)


def test_the_reference_backend_draws_the_same_noise():
    with lbd.use_backend("reference"):
        assert_parity(*operands(heads=4, shared=2), torch.randn(4, 1, 7, requires_grad=True), True)


def test_results_are_identical_on_any_number_of_threads(cpu_device):
    inputs = *operands(3, 4, 70, 70, shared=2), torch.randn(70, 70, requires_grad=True)
    logit, before, results = torch.zeros(1, requires_grad=True), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            y = attention(*inputs, enable_gqa=True, keep_logit=logit)
            results.append((y, *torch.autograd.grad(y.square().sum(), [*inputs, logit])))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))


def test_extreme_scores(cpu_device):
    q, k, v = operands(queries=20, keys=150)
    assert_parity((30 * q).detach().requires_grad_(), k, v)
    hidden = torch.zeros(20, 150).masked_fill(torch.arange(150) < 128, -math.inf)
    hidden[3] = -math.inf
    assert not assert_parity(q, k, v, hidden)[:, :, 3].any()
    q.data[0, 0, 0, 0] = math.nan
    assert attention(q, k, v, dropout_p=0.1).isnan().any(3).nonzero().tolist() == [[0, 0, 0]]
    assert attention(k, k, v, keep_logit=torch.tensor(math.nan)).isnan().all()


def test_weights_are_dropped_at_the_rate_and_independently():
    zeros = torch.zeros(7, 5, 90, 1)
    kept = attention(zeros, zeros, torch.eye(90), dropout_p=0.25) * 90 * 0.75
    assert set(kept.round(decimals=4).unique().tolist()) == {0, 1}
    centred, error = kept - 0.75, 4 / kept.numel() ** 0.5
    assert centred.mean().abs() < error * 0.44
    for dim, shift in [
        *itertools.product(range(4), [1, 2]),
        (2, 8),
        (2, 32),
        (3, 4),
        (3, 16),
        (2, 64),
        (3, 64),
    ]:
        assert (centred * centred.roll(shift, dim)).mean().abs() < error * 0.19


@pytest.mark.parametrize("p", [0.002, 0.1, 0.5, 0.97])
def test_the_noise_has_the_rate_to_16_bits_and_its_entries_are_independent(p):
    """A word's 32 queries share the bits that break ties, for a covariance of at most 2^-16."""
    keep = reference.keep_prob(torch.tensor(1 / p - 1).log()).item()
    u = reference.attention_uniforms(torch.tensor(7), (2, 4, 512, 512))
    centred, variance = (u < keep).double() - keep, keep * (1 - keep)
    error = 4.5 / u.numel() ** 0.5
    assert centred.mean().abs() < error * (variance + 31 / 65536) ** 0.5
    for dim, shift in [(0, 1), (1, 1), *itertools.product((2, 3), (1, 2, 3, 4, 8, 16, 32, 128))]:
        tie = (dim == 2 and shift < 32) / 65536
        assert (centred * centred.roll(shift, dim)).mean().abs() < error * variance + tie
    assert centred.sum(3).var() == pytest.approx(512 * variance, rel=0.12)
    assert len((u * 65536).long().unique()) > 65000


def test_backward_runs_on_the_backend_that_ran_forward():
    """The reference keeps no softmax for the kernels to read."""
    inputs = operands()
    expected = results(lambda *t: attention(*t, dropout_p=0.3), *inputs)

    def by_the_reference(*given):
        with lbd.use_backend("reference"):
            return attention(*given, dropout_p=0.3)

    torch.testing.assert_close(results(by_the_reference, *inputs), expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)], ids=str)
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_the_output_lies_in_memory_as_torchs_does(order, rank):
    x = torch.empty_permuted((2, 3, 5, 4), order).normal_()
    x = x[0] if rank == 3 else x if rank == 4 else x.expand(2, *x.shape)
    both = attention, F.scaled_dot_product_attention
    assert len({attend(x, x, x, dropout_p=0.1).stride() for attend in both}) == 1


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("mode", [False, True], ids=["direct", "registered"])
def test_the_output_may_be_edited_in_place(rank, mode):
    def doubled(double):
        def call(x):
            with FlopCounterMode(display=False) if mode else contextlib.nullcontext():
                return double(attention(x, x, x, dropout_p=0.1))

        return results(call, x)

    x = torch.randn((2, 4, 5, 8)[-rank:], requires_grad=True)
    torch.testing.assert_close(doubled(lambda y: y.mul_(2)), doubled(lambda y: y * 2))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_lose_no_more_than_their_rounding(cpu_device, half):
    assert error_with_an_offset(half) < torch.finfo(half).eps
    assert errors_over_plain_torchs(half, "cpu", causal=True).max() < 2


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 4), (7, 4), (7, 3), (7,)),
        ((2, 5, 4), (2, 7, 4), (1, 7, 3), (2, 1, 7)),
        ((1, 2, 5, 4), (3, 1, 7, 4), (3, 2, 7, 3), (5, 7)),
        ((2, 3, 2, 5, 4), (3, 2, 7, 4), (2, 1, 2, 7, 3), (3, 1, 5, 7)),
        ((0, 2, 5, 4), (0, 2, 7, 4), (0, 2, 7, 3), (5, 7)),
        ((2, 5, 4), (2, 0, 4), (2, 0, 3), (5, 0)),
    ],
    ids=str,
)
def test_it_broadcasts_as_torch_does(shapes):
    inputs, logit = [torch.randn(s, requires_grad=True) for s in shapes], torch.tensor(30.0)
    both = attention(*inputs, keep_logit=logit), F.scaled_dot_product_attention(*inputs)
    results = [
        (y, torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True)) for y in both
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_it_saves_its_inputs_and_two_numbers_for_each_query():
    q, k, v = operands(queries=200, keys=200)
    assert saved_bytes(lambda: attention(q, k, v, dropout_p=0.1)) == 3 * q.nbytes + q.nbytes // 2


def exact_and_estimated(loss, p):
    """Over all 64 masks of two queries by three keys."""
    q, k, v = (t.detach() for t in operands(1, 1, 2, 3))
    logit = torch.tensor(math.log(1 / p - 1), requires_grad=True)
    z = torch.tensor([*itertools.product([0.0, 1.0], repeat=6)]).view(64, 1, 2, 3)
    keep = logit.sigmoid()
    losses = loss(((q @ k.mT / 2).softmax(-1) * z / keep) @ v)
    chances = (z * keep + (1 - z) * (1 - keep)).flatten(1).prod(1)
    (exact,) = torch.autograd.grad((chances * losses).sum(), logit)
    y = attention(q.expand(200_000, -1, -1, -1), k, v, keep_logit=logit)
    return exact.item(), torch.autograd.grad(loss(y).mean(), logit)[0].item()


@pytest.mark.parametrize("kernel", ["ours", "torch's"])
def test_the_rates_gradient_against_exact_enumeration(kernel, monkeypatch):
    """It is exact for a quadratic loss. Three keys are the worst case for any other."""
    if kernel != "ours":  # As on a GPU.
        monkeypatch.setattr(prepare, "_is_ours", lambda *operands: False)
    for p in (0.1, 0.5):
        exact, found = exact_and_estimated(lambda y: (y - 1).square().sum((1, 2, 3)), p)
        assert found == pytest.approx(exact, rel=0.04)
        exact, found = exact_and_estimated(lambda y: -y.log_softmax(-1)[..., 0].sum((1, 2)), p)
        assert found == pytest.approx(exact, rel=0.1)


def plain(q, k, v, mask, logit):
    return attention(q, k, v, mask, is_causal=True, enable_gqa=True, keep_logit=logit)


@pytest.fixture
def inputs():
    torch.compiler.reset()
    small = torch.randn(4, 5, 7), torch.tensor([0.7])
    return *operands(heads=4, shared=2), *(t.requires_grad_() for t in small)


def under_a_mode(*inputs):
    with FlopCounterMode(display=False):
        return plain(*inputs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: under_a_mode,
        lambda: lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False),
        lambda: torch.fx.symbolic_trace(plain),
        lambda: torch.compile(plain, backend="aot_eager", fullgraph=True, dynamic=True),
        pytest.param(
            lambda: torch.compile(plain, fullgraph=True, options={"fallback_random": True}),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dispatch mode", "checkpoint", "fx", "compiled", "inductor"],
)
def test_torchs_tools_change_nothing(inputs, wrap):
    torch.testing.assert_close(results(wrap(), *inputs), results(plain, *inputs))


def test_torch_func_and_second_derivatives(inputs):
    expected = results(plain, *inputs)
    torch.manual_seed(1)
    actual = torch.func.grad(lambda *given: plain(*given).sin().sum(), tuple(range(5)))(*inputs)
    torch.testing.assert_close(actual, expected[1])
    again = results(plain, *inputs, create_graph=True)
    torch.testing.assert_close(again, expected)
    with pytest.raises(RuntimeError, match="cannot itself be differentiated"):
        again[1][-1].sum().backward()

    def call(*given):
        torch.manual_seed(1)
        return attention(*given, dropout_p=0.3)

    with lbd.use_backend("reference"):
        assert torch.autograd.gradgradcheck(call, operands(1, 1, 2, 3, 2, dtype=torch.float64))


def test_autocast_casts_as_it_does_for_torchs_function(inputs):
    expected = results(plain, *inputs)
    with torch.autocast("cpu", torch.float16):
        y, gradients = results(plain, *inputs)
    assert y.dtype == torch.float16
    torch.testing.assert_close((y.float(), gradients), expected, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("order", ["merged", "like query"])
@pytest.mark.parametrize("frozen", [None, 0.7])
def test_the_registered_ops_are_well_formed(inputs, frozen, order):
    q, k, v, mask, logit = (
        t.detach().requires_grad_() for t in (*inputs[:3], inputs[3][None], inputs[4])
    )
    if frozen:  # The columns have gaps.
        q, k, v = torch.randn(2, 5, 4, 4, 3, requires_grad=True).permute(4, 0, 2, 1, 3).unbind()
        q, k, v, mask = (t.detach().requires_grad_() for t in (q, k, v, mask[..., :5]))
    options = frozen, True, 0.5, order, None, None
    arguments = q, k, v, mask, None if frozen else logit, torch.tensor(5), *options
    with torch.no_grad():
        output, *kept, noise = registered.forward(*arguments)
    saved = *(t.detach() for t in (q, k, v, mask)), None, kept, noise
    for op, given in (
        (registered.forward, arguments),
        (registered.backward, (output, *saved, True, *options)),
    ):
        assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("dtype", "p"), [(torch.float32, 0), (torch.float32, 1), (torch.float64, 0.3)]
)
def test_what_goes_to_torchs_function(dtype, p):
    inputs = operands(dtype=dtype)
    both = attention, F.scaled_dot_product_attention
    actual, expected = (results(lambda *t, f=f: f(*t, dropout_p=p), *inputs) for f in both)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, r"\[0, 1\]"),
        ({"keep_logit": torch.zeros(1)}, ValueError, "dropout_p alone"),
        ({"dropout_p": 0, "keep_logit": torch.zeros(2)}, ValueError, "one element"),
        ({"key": [1.0]}, TypeError, "key must be a tensor"),
        ({"key": torch.ones(2, 4, 7, 4).half()}, TypeError, "one dtype"),
        ({"key": torch.ones(2, 4, 7, 5)}, ValueError, r"key \(2, 4, 7, 5\)"),
        ({"key": torch.ones(2, 2, 7, 4)}, ValueError, "unless enable_gqa"),
        ({"key": torch.ones(2, 3, 7, 4), "enable_gqa": True}, ValueError, "must divide"),
        ({"value": torch.ones(3, 4, 7, 4)}, ValueError, "do not fit"),
        ({"value": torch.ones(2, 4, 6, 4)}, ValueError, "do not fit"),
        ({"value": torch.ones(2, 4, 7, 4, device="meta")}, ValueError, r"\.to\(device\)"),
        ({"attn_mask": torch.ones(5, 6)}, ValueError, r"attn_mask \(5, 6\)"),
        ({"attn_mask": torch.ones(5, 7).long()}, TypeError, r"attn_mask\.bool\(\)"),
    ],
)
def test_bad_arguments(change, error, message):
    given = dict(zip(("query", "key", "value"), operands(heads=4), strict=True))
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        attention(**(given | {"dropout_p": 0.1} | change))
    assert torch.equal(torch.get_rng_state(), state)
