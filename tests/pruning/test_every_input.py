"""A pruned model is the trained one on inputs that are unlike the example."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lbd
from lbd._pruning.checking import Expected
from lbd._pruning.running import Example
from tests.pruning.helpers import Net, conv, kill, linear
from tests.pruning.test_real_architectures import build


def half_dead(inputs, outputs, bias=0.5):
    layer = kill(linear(inputs, outputs), range(outputs // 2))
    layer.bias.data[: outputs // 2] = bias
    return layer


def same(small, model, *inputs):
    torch.testing.assert_close(small(*inputs), model.eval()(*inputs), rtol=1e-4, atol=1e-4)


POOLS = {
    "sum": (lambda h: h.sum(1), 8),
    "mean": (lambda h: h.mean(1), 4),
    "max": (lambda h: h.amax(1), 4),
    "over the length's root": (lambda h: h.mean(1) / math.sqrt(h.shape[1]), 8),
    "over the batch's size": (lambda h: h.mean(1) / len(h), 8),
    "softmax": (lambda h: h.softmax(1)[:, 0], 8),
    "with a first token": (lambda h: torch.cat([2 * h[:, :1], h], 1).mean(1), 8),
    "padded to a multiple": (lambda h: F.pad(h.mT, (0, -h.shape[1] % 5)).mean(2), 8),
}


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("pool", POOLS)
def test_a_constant_goes_into_a_bias_only_if_no_size_changes_it(pool, length):
    function, left = POOLS[pool]
    model = Net(lambda m, x: m.b(function(m.a(x).relu())), a=half_dead(4, 8), b=linear(8, 2))
    small, report = lbd.prune(model, example_inputs=torch.randn(1, length, 4))
    same(small, model, torch.randn(6, 43, 4))
    assert small.a.out_features == left
    assert (report.layers["a"].reason is None) == (left == 4)


def test_a_zero_goes_even_through_a_sum():
    model = Net(lambda m, x: m.b(m.a(x).relu().sum(1)), a=half_dead(4, 8, -1), b=linear(8, 2))
    assert lbd.prune(model, example_inputs=torch.randn(2, 5, 4))[0].a.out_features == 4


def test_a_padded_average_is_not_judged_by_an_image_of_one_pixel():
    model = nn.Sequential(kill(conv(2, 4, 1), [0]), nn.AvgPool2d(3, 1, 1), conv(4, 2, 1))
    same(lbd.prune(model, example_inputs=torch.ones(1, 2, 1, 1))[0], model, torch.randn(2, 2, 5, 6))


@pytest.mark.parametrize("huge", [-1e9, -math.inf, 1e6])
def test_a_huge_output_excuses_no_error_in_another(huge):
    def forward(m, x):
        y = m.a(x)
        return torch.cat([y[:, :1], y[:, 1:] * huge if huge > 0 else y[:, 1:] + huge], 1)

    model = Net(forward, a=nn.Linear(4, 9))
    expected = Expected(model, Example.of(torch.randn(20, 4)))
    assert expected.is_met_by(model)
    model.a.bias.data[0] += 0.01
    assert not expected.is_met_by(model)


class Attention(nn.Module):
    def __init__(self, bias=0.0):
        super().__init__()
        self.dim, self.num_heads = 16, 4
        self.q, self.k, self.v = linear(8, 16), linear(8, 16), half_dead(8, 16, bias)
        self.out = linear(16, 2)

    def forward(self, x, mask=None):
        heads = (f(x).unflatten(-1, (self.num_heads, -1)) for f in (self.q, self.k, self.v))
        q, k, v = (own.transpose(1, 2) for own in heads)
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=self.dim**-0.5)
        return self.out(y.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("make", [torch.ones, torch.zeros, torch.randn])
def test_a_width_that_is_also_a_scale_stays_as_it_was(make):
    small, _ = lbd.prune(model := Attention(), example_inputs=make(3, 1, 8))
    assert (small.num_heads, small.dim) == (2, 16)
    same(small, model, 3 * torch.randn(2, 6, 8))


def test_constant_values_stay_where_a_mask_can_hide_them_all():
    small, _ = lbd.prune(model := Attention(0.5), example_inputs=torch.randn(3, 6, 8))
    same(small, model, torch.randn(2, 4, 8), torch.ones(4, 4).tril(-1).bool())


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(half_dead(4, 8), nn.ReLU(), half_dead(8, 6))
        self.heads = nn.ModuleDict({"policy": linear(6, 3), "value": linear(6, 1)})

    def forward(self, x, head="policy"):
        return self.heads[head](self.body(x).relu())


def test_what_a_head_that_did_not_run_may_read_stays_until_an_example_runs_it():
    model, x = Heads(), torch.randn(5, 4)
    for examples, left in (x, 6), (None, 6), ([(x,), {"x": x, "head": "value"}], 3):
        small, report = lbd.prune(model, example_inputs=examples)
        same(small, model, x, "value")
        assert (small.body[0].out_features, small.body[2].out_features) == (4, left)
        assert left == 3 or "no example used 'heads.value.weight'" in report.layers["body.2"].reason


def test_the_sparsifier_takes_nothing_that_prune_would_have_to_keep():
    model, x = Heads(), torch.randn(5, 4)
    model.body[2].group_sparsity = True
    with pytest.raises(ValueError, match=r"out of reach.*no example used"):
        lbd.Sparsifier(model, keep=0.5, total_steps=9, example_inputs=x)
    lbd.Sparsifier(model, keep=0.5, total_steps=9, example_inputs=[(x,), (x, "value")])


class Options(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = half_dead(4, 8), linear(8, 2), function

    def forward(self, x, flag=False, factor=1.0, count=1, extra=None):
        return self.function(self.a(x), self.b, flag, factor, count, extra)


@pytest.mark.parametrize(
    "function",
    [
        lambda h, b, flag, *_: h if flag else b(h),
        lambda h, b, flag, *_: b(h.softmax(-1) if flag else h),
        lambda h, b, flag, factor, *_: b(h * factor),
        lambda h, b, flag, factor, count, _: b(h + count),
        lambda h, b, *rest: b(h if rest[-1] is None else h * rest[-1]),
    ],
)
def test_options_that_the_example_did_not_use(function):
    model, x = Options(function), torch.randn(5, 4)
    same(lbd.prune(model, example_inputs=x)[0], model, x, True, 3.0, 5, torch.randn(8))


def test_what_one_call_leaves_for_the_next_counts():
    def forward(m, x):
        h, before = m.a(x), m.last
        m.last = h
        return m.b(h if before is None else h + before)

    model, x = Net(forward, a=half_dead(4, 8), b=linear(8, 2)), torch.randn(5, 4)
    model.last = None
    small, _ = lbd.prune(model, example_inputs=x)
    for _ in range(2):
        same(small, model, x)


def test_a_test_that_only_raises_is_no_branch():
    def forward(m, x):
        if x.isnan().any():
            raise ValueError("NaN")
        return m.b(m.a(x))

    assert lbd.prune(Net(forward, a=half_dead(4, 8), b=linear(8, 2)))[0].a.out_features == 4


def test_a_fixed_order_of_units_is_noticed_though_no_output_shows_it():
    """Only huge inputs get past the bias."""
    model = Net(lambda m, x: m.b(m.a(x).relu().roll(1, -1)), a=linear(4, 6), b=linear(6, 2))
    model.a.bias.data.fill_(-1e3)
    kill(model.a, [5])
    small, _ = lbd.prune(model, example_inputs=torch.randn(5, 4))
    same(small, model, 1e4 * torch.randn(9, 4))


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_rounding_in_16_bits_hides_no_wrong_cut(kind):
    def forward(m, x):
        h = m.a(x)
        h.detach().add_(0.01)  # Through an alias, which the pruner does not follow.
        return m.c(m.b(h))

    model = Net(forward, a=half_dead(4, 8), b=half_dead(8, 6), c=linear(6, 2, False)).to(kind)
    small, _ = lbd.prune(model, example_inputs=torch.randn(3, 4).to(kind))
    assert (small.a.out_features, small.b.out_features, small.c.bias.dtype) == (8, 3, kind)
    assert {p.dtype for p in small.parameters()} == {kind}


@pytest.mark.parametrize("example", [None, torch.ones(2, 4)])
def test_a_decoder_that_reads_the_weight_itself_is_refused(example):
    model = Net(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.t()), a=half_dead(4, 8))
    with pytest.raises(ValueError, match="without calling the layer"):
        lbd.prune(model, example_inputs=example)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|[Ss]parse)")
def test_a_scripted_module_and_a_sparse_input_spoil_nothing_else():
    def forward(m, inputs):
        graph, x = inputs
        return m.b(m.a(m.scripted(graph @ x)))

    scripted = torch.jit.script(nn.Linear(4, 4))
    inner = nn.Sequential(half_dead(2, 8), linear(8, 2))
    model = Net(forward, scripted=scripted, a=nn.Linear(4, 2), b=Net(lambda m, x: m.a(x), a=inner))
    inputs = [torch.eye(5).to_sparse(), torch.randn(5, 4)]
    small, _ = lbd.prune(model, example_inputs=inputs)
    same(small, model, inputs)
    assert small.b.a[0].out_features == 4


GATES = {
    "GLU": lambda m, h: F.glu(h),
    "split": lambda m, h: torch.mul(*h.split(m.hidden, -1)),
    "sizes": lambda m, h: torch.mul(*h.split([m.hidden, m.both - m.hidden], dim=-1)),
    "slices": lambda m, h: h[..., : m.hidden] * F.silu(h[..., m.hidden :]),
    "half of the shape": lambda m, h: h[..., : h.shape[-1] // 2] * h[..., h.shape[-1] // 2 :],
    "unflatten": lambda m, h: torch.mul(*h.unflatten(-1, (2, m.hidden)).unbind(-2)),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_goes_with_its_value_and_reloads(gate, tmp_path):
    def make():
        model = Net(lambda m, x: m.b(GATES[gate](m, m.a(x))), a=linear(4, 12), b=linear(6, 2))
        model.hidden, model.both, model.longest = 6, 12, 6
        return model

    kill((model := make()).a, [1, 7, 2])
    model.a.bias.data[2] = 0  # A value of zero needs no gate.
    small, report = lbd.prune(model, example_inputs=torch.randn(2, 4))
    assert (report.layers["a"].removed_outputs, small.longest) == ((1, 2, 7, 8), 6)
    lbd.save_pruned(small, tmp_path / "file")
    same(lbd.load_pruned(make(), tmp_path / "file"), model, torch.randn(3, 5, 4))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embeddings_rows_lose_what_nothing_reads(kind, tmp_path):
    def make():
        return nn.Sequential(kind(9, 6), nn.Tanh(), kill(linear(6, 2), inputs=[0, 4]))

    small, report = lbd.prune(model := make(), example_inputs=torch.zeros(1, 1, dtype=torch.long))
    assert (report.layers["0"].shape_after, small[0].embedding_dim) == ((9, 4), 4)
    lbd.save_pruned(small, tmp_path / "file")
    same(lbd.load_pruned(make(), tmp_path / "file"), model, torch.arange(9).view(3, 3))


def test_an_embedding_with_a_largest_norm_stays():
    model = nn.Sequential(nn.Embedding(9, 6, max_norm=100), kill(linear(6, 2), inputs=[0]))
    assert lbd.prune(model)[0][0].embedding_dim == 6


@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_generate_works_with_every_cache(name, tmp_path):
    model, ids = build(name).eval(), torch.randint(3, 30, (1, 5))
    lbd.convert(model, "variational", include="**.o_proj" if name == "Llama" else "**.attn.c_proj")
    readers = [m for m in model.modules() if hasattr(m, "log_sigma2")]
    width = 8 if name == "Llama" else 4  # Of the heads that share keys.
    for reader, heads in zip(readers, (2, 3), strict=True):
        reader.weight.data.narrow(int(name == "Llama"), 0, heads * width).zero_()
    small, report = lbd.prune(model, example_inputs={"input_ids": ids})
    left = [m.weight.numel() for n, m in small.named_modules() if model.get_submodule(n) in readers]
    assert left == [2 * width * 16] * 2
    assert "as many heads in every block" in str(report)
    lbd.save_pruned(small, tmp_path / "file")
    stream = pickle.dumps(small)
    assert b"lbd" not in stream
    options = {"max_new_tokens": 4, "eos_token_id": -1, "do_sample": False}
    expected = model.generate(ids, **options)
    for own in small, pickle.loads(stream), lbd.load_pruned(build(name), tmp_path / "file"):
        for cache in (
            {"use_cache": False},
            {"cache_implementation": "dynamic"},
            {"cache_implementation": "static"},
            {"cache_implementation": "static", "prefill_chunk_size": 2},
            {"cache": hf.StaticCache(own.config, 12)},
        ):
            assert torch.equal(own.generate(ids, **options, **cache), expected)
    if name == "Llama":
        paged = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        (found,) = small.generate_batch(
            ids.tolist(), hf.GenerationConfig(**options), paged, progress_bar=False
        ).values()
        assert found.generated_tokens == expected[0, 5:].tolist()
