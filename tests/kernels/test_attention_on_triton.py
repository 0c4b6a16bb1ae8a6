"""Attention's Triton kernels. Without a GPU they run in the interpreter."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lbd
from bench.speed.memory import saved_bytes
from lbd.functional import scaled_dot_product_attention as attention
from lbd_kernels import reference
from lbd_kernels._ops.attention import choosing, form, op, prepare
from lbd_kernels._runtime import choice, proof
from tests.conftest import forget_plans
from tests.kernels.attention import (
    KINDS,
    assert_parity,
    error_with_an_offset,
    errors_over_plain_torchs,
    operands,
    random_mask,
    results,
)
from tests.kernels.parity import next_key

kernels = pytest.importorskip("lbd_kernels._ops.attention.triton", exc_type=ImportError)
launcher = pytest.importorskip("lbd_kernels._runtime.triton.launcher", exc_type=ImportError)
pytestmark = [
    pytest.mark.parametrize("device", ["triton"], indirect=True),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning"),
]


@pytest.fixture(autouse=True)
def _new_memory_holds_nan(device):
    """Or the largest integer. That is a side effect of this setting."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that have run."""
    names, launch = [], launcher.Launcher.__call__

    def noting(own, *arguments):
        names.append(own.kernel.__name__.removesuffix("_kernel"))
        launch(own, *arguments)

    monkeypatch.setattr(launcher.Launcher, "__call__", noting)
    return names


def any_tiles(rng, monkeypatch):
    """The interpreter can also run the tiles of another card."""
    tiling, hopper = rng.choice(form.TILINGS), rng.random() < 0.5
    monkeypatch.setattr(choosing, "_best_stored", lambda contest: tiling)
    if choice.interpreting():
        monkeypatch.setattr(kernels.tiles, "_is_hopper", lambda: hopper)
    forget_plans()


@pytest.mark.quick
def test_a_learned_rate_takes_one_pass_each_way_and_is_never_read(device, launches, monkeypatch):
    q, k, v = operands(1, 2, 70, 135, 80, 16, 1, device=device)
    assert_parity(q, k, v, torch.arange(135, device=device) > 2, causal=True)
    assert launches == ["survey", "draw", "forward", "queries", "keys"]
    logit = torch.ones(1, device=device, requires_grad=True)
    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, None)
    attention(q[:, :1, :3], k[:, :, :3], v[:, :, :3], keep_logit=logit).sum().backward()
    monkeypatch.undo()
    assert logit.grad != 0


@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_match_the_reference(device, dtype, kind, monkeypatch):
    rng, lengths = random.Random(f"{dtype}{kind}"), [1, 3, 17, 63, 64, 65, 128, 130, 197, 270]
    for _ in range(1 if device.type == "cuda" else 2):  # A GPU compiles for each.
        any_tiles(rng, monkeypatch)
        batch, heads, shared = rng.choice([(1, 1, 1), (2, 1, 1), (1, 2, 2), (1, 2, 1)])
        shape = batch, heads, rng.choice(lengths), rng.choice(lengths)
        widths = [rng.choice([5, 16, 32, 40, 64, 80, 96, 112, 128]) for _ in range(2)]
        q, k, v = operands(*shape, *widths, shared, dtype=dtype, device=device)
        mask = random_mask(rng, kind, *shape, dtype, device)
        assert_parity(q, k, v, mask, rng.random() < 0.4, learned=rng.random() < 0.5)


def test_strided_inputs(device):
    """Slices of one projection with the sequence first, an odd address, gaps, and a shared key."""
    q, k, v = torch.randn(20, 2, 3, 2, 16, device=device).requires_grad_().permute(2, 1, 3, 0, 4)
    assert_parity(q, k, v)
    odd = torch.randn(2, 2, 20, 33, device=device).requires_grad_()
    assert_parity(odd[..., 1:17], odd[:1, :, :, 3:19].expand(2, -1, -1, -1), odd[..., 1::2])


@pytest.mark.parametrize(("queries", "keys"), [(2100, 70), (70, 2100)])
@pytest.mark.parametrize("kind", ["none", "left padding"])
def test_cells_that_hold_several_tiles(device, queries, keys, kind):
    assert form.cell_shift(2100) == 7
    mask = random_mask(random.Random(0), kind, 1, 1, queries, keys, torch.float32, device)
    inputs = operands(1, 1, queries, keys, 16, dtype=torch.float16, device=device)
    assert_parity(*inputs, mask, causal=queries > keys)


def test_the_last_of_32_cells(device):
    mask = (torch.arange(2048, device=device) // 64 % 30 == 1)[None]
    assert_parity(*operands(1, 1, 3, 2048, 16, dtype=torch.float16, device=device), mask)
    assert_parity(*operands(1, 1, 2048, 3, 16, dtype=torch.float16, device=device), mask.T)


def test_a_long_mask_is_drawn_again_a_few_heads_at_a_time(device, launches, monkeypatch):
    monkeypatch.setattr(form, "_MOST_SAVED", 0)
    monkeypatch.setattr(kernels, "SCRATCH_BYTES", 4 * form.mask_bytes(30, 70))
    mask = torch.arange(70, device=device) < torch.tensor([70, 9, 0], device=device).view(
        3, 1, 1, 1
    )
    assert_parity(*operands(3, 2, 30, 70, 16, shared=1, device=device), mask)
    assert launches == ["survey", *["draw", "forward"] * 2, *["draw", "queries", "keys"] * 2]


@pytest.mark.quick
def test_saved_memory_is_linear_past_1024_tokens(device, monkeypatch):
    monkeypatch.setattr(launcher.Launcher, "__call__", lambda *arguments: None)

    def beyond_the_tensors(length):
        q, k, v = operands(1, 2, length, length, 64, device=device)
        return saved_bytes(lambda: attention(q, k, v, dropout_p=0.1)) - 4 * q.nbytes

    assert beyond_the_tensors(1024) == 2 * (1024 * 4 + 1024**2 // 4)
    assert [*map(beyond_the_tensors, (1152, 2048, 8192))] == [2 * n * 4 for n in (1152, 2048, 8192)]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("hidden", [(0, 128), (128, 256), (256, 384)], ids=str)
def test_hidden_blocks_are_skipped(device, hidden, additive):
    """A product with these keys or values would be NaN, and so would one with these queries."""
    inputs, (start, stop) = operands(1, 1, 384, 384, 16, dtype=torch.float16, device=device), hidden
    seen = torch.ones(384, 384, dtype=torch.bool, device=device)
    seen[:, start:stop] = seen[start:stop] = False
    mask = torch.where(seen, 0.0, -math.inf) if additive else seen
    if additive:
        mask[:start, start:stop] = mask[stop:, start:stop] = torch.finfo(torch.float32).min
    expected = results(lambda *t: attention(*t, mask, 0.1), *inputs)
    for tensor in inputs:
        tensor.data[:, :, start:stop] = math.nan
    y, (_, *gradients) = results(lambda *t: attention(*t, mask, 0.1), *inputs)
    assert torch.equal(y, expected[0])
    for found, wanted in zip(gradients, expected[1][1:], strict=True):
        assert torch.equal(found, wanted)


def test_blocks_past_the_diagonal_are_skipped(device):
    q, k, v = operands(1, 1, 256, 256, 16, dtype=torch.float16, device=device)
    v.data[:, :, 128:] = math.nan
    y, (by_query, *_) = results(lambda *t: attention(*t, None, 0.1, True), q, k, v)
    assert torch.cat([y, by_query])[:, :, :128].isfinite().all()


def test_extreme_scores_and_nan(device):
    q, k, v = operands(1, 1, 20, 150, 16, device=device)
    assert_parity((30 * q).detach().requires_grad_(), k, v)
    q.data[0, 0, 3, 0] = math.nan
    assert attention(q, k, v, dropout_p=0.1).isnan().any(3).nonzero().tolist() == [[0, 0, 3]]
    assert attention(k, k, v, keep_logit=torch.tensor(math.nan)).isnan().all()
    mask = torch.full((20, 150), -math.inf, device=device)
    mask[5, 140] = math.nan
    assert attention(k[:, :, :20], k, v, mask, 0.1).isnan().any(3).nonzero().tolist() == [[0, 0, 5]]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_err_at_most_twice_as_much_as_plain_torch(device, half, causal):
    assert errors_over_plain_torchs(half, device, causal).max() <= 2


@pytest.mark.parametrize("masked", [False, True])
def test_an_offset_that_the_keys_share_does_no_harm(device, masked):
    mask = torch.arange(64, device=device) > 20 if masked else None
    assert error_with_an_offset(torch.bfloat16, device, mask) < 0.01


@pytest.mark.parametrize("p", [0.002, 0.1, 0.75])
def test_the_mask_is_the_references_in_both_directions(device, p):
    """So the tests of the noise's rate and independence hold for it too."""
    zeros = torch.zeros(2, 1, 128, 16, device=device)
    eye = torch.eye(128, device=device).repeat(2, 1, 1, 1)
    u = reference.attention_uniforms(next_key(device), (2, 1, 128, 128))
    y = attention(zeros, zeros, eye.requires_grad_(), dropout_p=p)
    kept = u < reference.keep_prob(torch.tensor(math.log(1 / p - 1))).item()
    assert torch.equal(y != 0, kept)
    assert torch.equal(torch.autograd.grad(y, eye, eye.detach())[0].mT != 0, kept)
    assert 1 - kept.float().mean().item() == pytest.approx(p, abs=5 * (p * (1 - p) / 2**15) ** 0.5)


def plain(q, k, v, mask, logit=None):
    rate = {"dropout_p": 0.2} if logit is None else {"keep_logit": logit}
    return attention(q, k, v, mask, is_causal=True, enable_gqa=True, **rate)


def under_a_mode(*inputs):
    with FlopCounterMode(display=False):
        return plain(*inputs)


def with_rounded_bytes(*inputs):
    def pack(t):
        return t.dtype, t if t.is_floating_point() else t.bfloat16()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        return plain(*inputs)


TOOLS = {
    "dispatch mode": lambda: under_a_mode,
    "hooks": lambda: with_rounded_bytes,
    "checkpoint": lambda: lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False),
    "reentrant checkpoint": lambda: lambda *inputs: checkpoint(plain, *inputs, use_reentrant=True),
    "compiled": lambda: torch.compile(plain, backend="aot_eager", fullgraph=True, dynamic=True),
    "inductor": lambda: torch.compile(plain, fullgraph=True, options={"fallback_random": True}),
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools_change_nothing(device, tool, learned, launches):
    if device.type == "cuda" and tool in ("compiled", "inductor"):
        pytest.skip("a compiled graph draws other keys there")
    torch.compiler.reset()
    small = [torch.randn(2, 5, 7, device=device), *[torch.tensor([0.7], device=device)] * learned]
    inputs = (
        *operands(1, 2, width=16, shared=1, device=device),
        *map(torch.Tensor.requires_grad_, small),
    )

    def step(call):
        leaves = [t.detach().requires_grad_() for t in inputs]
        torch.manual_seed(1)
        (y := call(*leaves)).sin().sum().backward()
        return y, [leaf.grad for leaf in leaves]

    actual = step(TOOLS[tool]())
    assert launches[-1] == "keys"
    torch.testing.assert_close(actual, step(plain))


def test_autocast_and_second_derivatives(device):
    inputs = (
        *operands(1, 1, width=16, device=device),
        torch.randn(5, 7, device=device).requires_grad_(),
    )
    expected = results(plain, *inputs)
    torch.testing.assert_close(results(plain, *inputs, create_graph=True), expected)
    with torch.autocast(device.type, torch.float16):
        y, gradients = results(plain, *inputs)
    assert y.dtype == torch.float16
    torch.testing.assert_close((y.float(), gradients), expected, rtol=0.02, atol=0.03)


def test_a_logit_that_changes_before_backward_gets_an_error(device):
    logit = torch.ones(1, device=device, requires_grad=True)
    y = attention(*operands(1, 1, width=16, device=device), keep_logit=logit)
    logit.detach().add_(1)
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        y.sum().backward()


@pytest.mark.quick
def test_what_goes_to_torchs_function(device, launches):
    cases = [({"width": 136}, None), ({"dtype": torch.float64}, None), ({}, 0.0), ({}, -1.0)]
    for given, scale in cases:
        inputs = operands(device=device, **given)
        actual, expected = (
            results(lambda *t, f=f, scale=scale: f(*t, dropout_p=0.2, scale=scale), *inputs)
            for f in (attention, F.scaled_dot_product_attention)
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not launches


@pytest.mark.quick
def test_the_output_lies_as_that_of_the_kernel_which_torch_would_run(device, monkeypatch):
    monkeypatch.setattr(launcher.Launcher, "__call__", lambda *arguments: None)
    x = torch.empty(5, 2, 3, 16, device=device).permute(1, 2, 0, 3)
    for kernel, order in (
        ("MATH", (0, 1, 2, 3)),
        ("EFFICIENT_ATTENTION", (0, 2, 1, 3)),
        ("FLASH_ATTENTION", (2, 0, 1, 3)),
    ):
        number = getattr(SDPBackend, kernel).value
        monkeypatch.setattr(prepare, "attention_kernel", lambda *_, n=number, **__: n)
        assert attention(x, x, x, dropout_p=0.1).permute(order).is_contiguous()


def test_a_converted_model_runs_the_kernels(device, launches):
    model = torch.nn.TransformerEncoderLayer(32, 2, 8, batch_first=True, device=device)
    lbd.convert(model, "learnable", learn="all")
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    model(torch.randn(2, 9, 32, device=device), src_key_padding_mask=padding).sin().sum().backward()
    assert {"survey", "draw", "forward", "queries", "keys"} <= set(launches)
    assert model.self_attn.attention_call_0.keep_logit.grad != 0


@pytest.mark.parametrize("spoilt", [None, "draw", "queries", "keys"])
def test_the_trial_passes_and_finds_a_kernel_that_does_nothing(device, spoilt, monkeypatch):
    launch, backend = launcher.Launcher.__call__, choice.load("triton")

    def skipping(own, swept, *rest):
        if own.kernel.__name__ == f"{spoilt}_kernel":
            return swept[0].zero_() if spoilt == "draw" else None
        return launch(own, swept, *rest)

    monkeypatch.setattr(launcher.Launcher, "__call__", skipping)
    trials = [
        trial for own in op.OP.trials("triton", device, torch.bfloat16).values() for trial in own
    ]
    for trial in trials[: 1 if spoilt else None]:
        fault = proof.fault(backend, trial)
        expected = {"draw": "output", "queries": "query's gradient", "keys": "key's gradient"}
        assert f"the {expected[spoilt]} is off" in fault if spoilt else fault is None
