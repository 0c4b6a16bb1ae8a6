import itertools
import math
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import lbd
from tests.pruning.helpers import Net, checked_prune, conv, kill, linear, trained_norm


def pair():
    """Unit 0 is constant, and nothing reads unit 2."""
    return {"a": kill(linear(3, 4), outputs=[0]), "b": kill(linear(4, 2), inputs=[2])}


def conv_pair(**options):
    return {"a": kill(conv(2, 4, 3), outputs=[0]), "b": kill(conv(4, 3, 3, **options), inputs=[2])}


def test_the_report_of_an_mlp():
    first, second = kill(linear(5, 4), [1], [0, 4]), kill(linear(4, 3, False), inputs=[3])
    model = nn.Sequential(first, nn.Sigmoid(), second, nn.Softmax(1), kill(linear(3, 2), [1]))
    small, report = checked_prune(model, torch.randn(6, 5))
    assert (small[0].out_features, small[2].in_features) == (2, 2)
    assert str(report) == (
        "44 parameters became 29.\n"
        "0: 4 x 5 -> 2 x 5, with 6 nonzero; 2 outputs removed; 2 inputs unused\n"
        "2: 3 x 4 -> 3 x 2, with 6 nonzero; 0 outputs removed\n"
        "  Not narrowed further: its outputs stay, since softmax() mixes them.\n"
        "4: 2 x 3 -> 2 x 3, with 3 nonzero; 0 outputs removed; 1 dead outputs kept\n"
        "  Not narrowed further: its outputs stay, since they are the model's outputs."
    )
    assert (report.layers["0"].removed_outputs, report.layers["4"].stuck_outputs) == ((1, 3), (1,))
    assert lbd.sparsity(model) == (11 + 3 + 3) / 38


def test_removals_spread_both_ways_to_a_fixed_point():
    layers = [linear(3, 3) for _ in range(5)]
    for layer in layers:
        layer.log_sigma2.data[~torch.eye(3, dtype=torch.bool)] = 10  # Three separate strands.
    kill(layers[0], outputs=[0])
    kill(layers[-1], inputs=[2])
    model = nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))
    _, report = checked_prune(model, torch.randn(4, 3))
    assert [layer.removed_outputs for layer in report.layers.values()] == [(0, 2)] * 4 + [()]


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_keep_their_outputs_and_no_needless_unit(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def some(n):
        return [i for i in range(n) if rng.random() < 0.3]

    def pointwise(width):
        return rng.choice([nn.ReLU(True), nn.GELU(), nn.Sigmoid(), nn.PReLU(width), nn.Dropout()])

    modules, width, x = [], 3, torch.randn(2, 3, 12, 12, dtype=torch.float64)
    for _ in range(3):
        out, mode = rng.randint(2, 6), rng.choice(["zeros", "reflect", "circular"])
        layer = conv(
            width, out, 2, 1, rng.randint(0, 1), bias=rng.random() < 0.6, padding_mode=mode
        )
        between = [
            trained_norm(nn.BatchNorm2d, out, track_running_stats=rng.random() < 0.8),
            pointwise(out),
            nn.MaxPool2d(2, 1, 1),
            nn.AvgPool2d(2, 1, rng.randint(0, 1), count_include_pad=rng.random() < 0.5),
        ]
        modules += [kill(layer, some(out), some(width)), *rng.sample(between, rng.randint(0, 4))]
        width = out
    columns = [4 * unit + i for unit in some(width) for i in range(4)] + some(4 * width)
    modules += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), kill(linear(4 * width, 5), some(5), columns)]
    modules += [trained_norm(nn.BatchNorm1d, 5), pointwise(5), kill(linear(5, 2), (), some(5))]
    small, _ = checked_prune(nn.Sequential(*modules).double(), x)

    layers = [m for m in small if isinstance(m, nn.Linear | nn.Conv2d)]
    for layer, reader in itertools.pairwise(layers):
        read = reader.weight.reshape(len(reader.weight), len(layer.weight), -1).any(2).any(0)
        assert read.all() or len(read) == 1
        if isinstance(layer, nn.Linear):
            assert layer.weight.any(1).all() or len(read) == 1


ACTIVATIONS = {
    "function": lambda x: F.leaky_relu(x, 0.3),
    "keyword": lambda x: F.gelu(x, approximate="tanh"),
    "method": lambda x: x.sigmoid().contiguous(),
    "in place": lambda x: F.relu(x, inplace=True),
    "torch": torch.tanh,
    "dropout": lambda x: F.dropout(x, 0.5, False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_functions_between_layers(name):
    model = Net(lambda m, x: m.b(ACTIVATIONS[name](m.a(x))), **pair())
    _, report = checked_prune(model, torch.randn(5, 7, 3))
    assert report.layers["a"].removed_outputs == (0, 2)


FLATTENS = {
    "flatten": lambda x, h: torch.flatten(F.max_pool2d(h, 2), 1),
    "size": lambda x, h: F.avg_pool2d(h, 2).view(h.size(0), -1),
    "the input's shape": lambda x, h: F.adaptive_max_pool2d(h, 1).reshape((x.shape[0], -1)),
    "mean": lambda x, h: h.mean((2, 3)),
    "mean that keeps": lambda x, h: h.mean(dim=[-1, -2], keepdim=True).flatten(1),
}


@pytest.mark.parametrize("name", FLATTENS)
def test_ways_to_flatten(name):
    model = Net(lambda m, x: m.b(FLATTENS[name](x, m.a(x))), a=conv_pair()["a"], b=pair()["b"])
    _, report = checked_prune(model, torch.randn(5, 2, 4, 4))
    assert report.layers["a"].removed_outputs == (0, 2)


def test_a_constant_channel_stays_before_zero_padding_unless_it_is_zero():
    for bias, removed in [(1.0, (2,)), (-1.0, (0, 2))]:
        a, b = conv_pair(padding="same").values()
        a.bias.data[0] = bias
        _, report = checked_prune(nn.Sequential(a, nn.ReLU(), b), torch.randn(2, 2, 6, 6))
        assert report.layers["0"].removed_outputs == removed
        assert report.layers["0"].stuck_outputs == (0,) * (bias > 0)
        assert (report.layers["0"].reason is not None) == (bias > 0)


def test_with_two_readers_a_unit_goes_only_if_both_can_spare_it():
    def forward(m, x):
        h = m.a(x).tanh()
        return m.b(h), m.c(h.relu())

    layers = pair() | {"c": kill(linear(4, 1), inputs=[3])}
    _, report = checked_prune(Net(forward, **layers), torch.randn(5, 3))
    assert report.layers["a"].removed_outputs == (0,)


def test_an_in_place_step_on_another_branch_reaches_the_constants():
    def forward(m, x):
        h = m.a(x)
        h.relu_()
        return m.b(h)

    model = Net(forward, **pair())
    model.a.bias.data[0] = -3
    assert checked_prune(model, torch.randn(5, 3))[1].layers["a"].removed_outputs == (0, 2)


def test_the_inside_of_a_residual_block_shrinks_and_its_trunk_does_not():
    def forward(m, x):
        h = m.stem(x)
        return h + m.b(m.a(h).relu())

    model = Net(forward, stem=kill(linear(3, 3), [1]), a=pair()["a"], b=kill(linear(4, 3), (), [2]))
    _, report = checked_prune(model, torch.randn(5, 3))
    assert report.layers["a"].removed_outputs == (0, 2)
    assert report.layers["stem"].stuck_outputs == (1,)
    assert "the model's outputs" in report.layers["stem"].reason


def _hooked(m):
    m.a.register_forward_hook(lambda module, inputs, output: output.flip(-1))


def _aliased(m):
    m.block = Net(lambda m, x: m.inner(x) if x.sum() > 0 else -m.inner(x), inner=m.a)


UNSAFE = {
    "reach layer_norm()": [lambda m, x: m.b(F.layer_norm(m.a(x), (4,)))],
    "max_pool1d() mixes": [lambda m, x: m.b(F.max_pool1d(m.a(x), 3, 1, 1))],
    "code depends on their number": [
        lambda m, x: m.b(m.a(x).view(-1, 4)),
        lambda m, x: m.b(m.a(x)[..., [1, 0, 3, 2]]),
        lambda m, x: m.b(h := m.a(x)) / h.shape[-1],
        lambda m, x: m.b(m.a(x)) / math.sqrt(m.b.in_features),
        lambda m, x: m.b(h := m.a(x)) + 1e-12 * x[..., :1] / h.size(-1),
    ],
    "are the model's": [
        lambda m, x: (m.b(h := m.a(x)), h),
        lambda m, x: (m.b(h := m.a(x)), SimpleNamespace(features=h)),
    ],
    "reach sum()": [lambda m, x: m.b(m.a(x)) + m.a(x).sum()],
    "values that no layer gave": [lambda m, x: m.b(m.a(x)) + m.b(F.pad(x, (0, 1)))],
    "also reads the weight": [lambda m, x: m.b(m.a(x)) + m.b.weight.sum()],
    "may branch on a tensor's value": [
        lambda m, x: m.b(m.a(x) if x.sum() < 1e6 else m.a(x).softmax(-1)),
        lambda m, x: m.b(m.a(x) if x.sum().item() < 1e6 else m.a(x).softmax(-1)),
    ],
    "no example ran it": [lambda m, x: x],
}


@pytest.mark.parametrize(
    ("reason", "forward"), [(reason, f) for reason, every in UNSAFE.items() for f in every]
)
def test_what_is_not_provably_safe_keeps_its_width_and_says_why(reason, forward):
    model = Net(forward, **pair())
    model.b.weight.data[:, 2] = 0  # For the forward that reads the raw weight.
    small, report = checked_prune(model, torch.randn(5, 3))
    assert (small.a.out_features, report.layers["a"].stuck_outputs) == (4, (0,))
    assert reason in report.layers["a"].reason


@pytest.mark.parametrize(("change", "left"), [(_hooked, 3), (_aliased, 4)])
def test_hooks_and_aliases_survive_and_are_followed(change, left):
    def forward(m, x):
        return m.b(m.a(x)) + (m.block(x).sum() if hasattr(m, "block") else 0)

    change(model := Net(forward, a=kill(linear(3, 4), [0]), b=linear(4, 2)))
    small, _ = checked_prune(model, torch.randn(5, 3))
    assert small.a.out_features == left
    assert change is _hooked or small.block.inner is small.a


def test_a_submodule_that_branches_spoils_only_itself():
    odd = Net(lambda m, x: m.b(m.a(x if x.sum() > 0 else -x)), **pair())
    model = nn.Sequential(odd, nn.Linear(2, 3), *pair().values())
    _, report = checked_prune(model, torch.randn(5, 3))
    assert "Net '0' may branch" in report.layers["0.a"].reason
    assert report.layers["2"].removed_outputs == (0, 2)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Flatten(), linear(4 * 11 * 11, 2)], (2, 13, 13)),
        (lambda: [nn.MaxPool2d(2), nn.Flatten(), linear(4 * 3 * 7, 2)], (2, 8, 16)),
    ],
)
def test_the_inputs_size_is_found_from_the_layer_that_fixes_it(layers, shape):
    model = nn.Sequential(conv_pair()["a"], *layers())
    assert checked_prune(model, torch.randn(3, *shape))[0][0].out_channels == 3


def test_other_kinds_of_input_are_guessed():
    image = nn.Sequential(
        nn.Unflatten(1, (2, 28, 28)), *conv_pair().values(), nn.Flatten(), nn.Linear(1728, 1)
    )
    assert checked_prune(image, torch.randn(3, 1568))[0][1].out_channels == 2
    words = nn.Sequential(nn.Embedding(9, 3), pair()["a"], nn.Flatten(), nn.Linear(4 * 5, 1))
    assert checked_prune(words, torch.randint(9, (3, 5)))[0][1].out_features == 3


def test_a_model_whose_inputs_cannot_be_guessed_keeps_its_widths():
    model = Net(lambda m, x: m.b(m.a(x["row"])), **pair())
    small, report = checked_prune(model, {"row": torch.randn(5, 3)})
    assert small.a.out_features == 4
    assert "needs example_inputs" in report.layers["a"].reason
    model.function = lambda m, x: F.linear(m.a(x["row"]), m.a.weight.t())
    with pytest.raises(ValueError, match="reads a weight without calling its layer"):
        lbd.prune(model)


def test_a_branch_behind_an_optional_argument_counts():
    class Gated(nn.Sequential):
        def forward(self, x, gate=None):
            h = self[0](x)
            return self[3](self[2](self[1](h if gate is None else h * gate)))

    model = Gated(*pair().values(), kill(linear(2, 3), [1]), linear(3, 1))
    small, report = checked_prune(model, torch.randn(5, 3), torch.randn(4))
    assert (report.layers["0"].removed_outputs, report.layers["2"].removed_outputs) == ((), (1,))
    torch.testing.assert_close(small(torch.ones(1, 3)), model(torch.ones(1, 3)))


def test_convolutions_that_are_grouped_or_read_along_another_axis():
    a, x = conv_pair()["a"], torch.randn(2, 2, 6, 6)
    for after, reason in [(conv(4, 4, 1, groups=2), "groups them"), (pair()["b"], "stay, since")]:
        _, report = checked_prune(nn.Sequential(a, after), x)
        assert reason in report.layers["0"].reason


def test_conv1d_in_bfloat16_with_learnable_dropout():
    a, b = (lbd.VariationalConv1d(i, 4, 2, dilation=2, init_log_sigma2=-30) for i in (3, 4))
    drop = lbd.LearnableDropout1d(0.1, num_features=4)
    drop.keep_logit.data.zero_()
    model = nn.Sequential(kill(a, [0]), trained_norm(nn.BatchNorm1d, 4), drop, kill(b, (), [2]))
    small, _ = checked_prune(
        model.bfloat16(), torch.randn(2, 3, 9).bfloat16(), atol=0.02, rtol=0.02
    )
    assert (small[0].out_channels, small[1].num_features, small[3].in_channels) == (2, 2, 2)
    assert (type(small[2]), small[2].p) == (nn.Dropout1d, 0.5)


def test_a_wholly_dead_layer_keeps_one_unit():
    a, b = kill(conv(2, 4, 3), range(4)), conv(4, 3, 3)
    small, report = checked_prune(nn.Sequential(a, b), torch.randn(2, 2, 6, 6))
    assert (small[0].out_channels, report.layers["0"].reason) == (1, "a layer needs one output")


def test_a_bare_layer_and_the_threshold_argument():
    layer = lbd.VariationalLinear(20, 20, threshold=-7)
    assert type(checked_prune(layer, torch.randn(20))[0]) is nn.Linear
    for threshold in (None, -5, math.inf):
        small, _ = lbd.prune(layer, threshold=threshold)
        zeros = (small.weight == 0).double().mean().item()
        assert lbd.sparsity(layer, threshold=threshold) == pytest.approx(zeros)
        assert (zeros > 0) == (threshold != math.inf)
    assert layer.threshold == -7


def test_tied_parametrised_and_frozen_weights():
    table, layers = nn.Embedding(4, 3), pair()
    layers["a"].weight = table.weight
    parametrizations.spectral_norm(layers["b"]).requires_grad_(False)
    small, _ = checked_prune(nn.Sequential(table, *layers.values()), torch.arange(4))
    assert small[1].out_features == 2
    assert [p.requires_grad for p in small.parameters()] == [True] * 3 + [False] * 2


def test_the_copy_trains_and_stays_channels_last_even_from_inference_mode():
    model = nn.Sequential(kill(conv(1, 4, 3), [0]), conv(4, 3, 3))
    with torch.inference_mode():
        small, _ = lbd.prune(model.to(memory_format=torch.channels_last))
    x = torch.randn(2, 1, 7, 7)
    assert all(part(x).stride(1) == 1 for part in (small[0], small))
    small(x).sum().backward()
    assert all(p.grad.any() for p in small.parameters())


def test_skipping_unused_inputs(tmp_path):
    model = nn.Sequential(kill(linear(40, 64), (), range(5, 35)), kill(linear(64, 2), (), [0]))
    small, x = lbd.prune(model)[0], torch.randn(3, 2, 40)
    stream = pickle.dumps(fast := lbd.skip_unused_inputs(small))
    assert b"lbd" not in stream
    assert (fast[0].linear.in_features, small[0].in_features, type(fast[1])) == (10, 40, nn.Linear)
    for each in (fast, pickle.loads(stream), lbd.skip_unused_inputs(fast)):
        torch.testing.assert_close(each(x), small(x))
    torch.testing.assert_close(lbd.skip_unused_inputs(small[0])(x), small[0](x))
    with pytest.raises(RuntimeError, match="size of dim"):
        fast(torch.randn(3, 41))
    with pytest.raises(ValueError, match="call skip_unused_inputs after loading"):
        lbd.save_pruned(fast, tmp_path / "file")
    with pytest.raises(ValueError, match="needs a pruned model"):
        lbd.skip_unused_inputs(model)

    reads_weight = Net(lambda m, x: m.a(x) + m.a.weight.mean(), a=small[0])
    assert type(lbd.skip_unused_inputs(reads_weight).a) is nn.Linear
    reads_width = Net(lambda m, x: m.a(x) / m.a.in_features, a=small[0])
    assert type(lbd.skip_unused_inputs(nn.Sequential(reads_width))[0].a) is nn.Linear


def test_errors():
    class Doubled(lbd.VariationalLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    for function in (lbd.prune, lbd.sparsity):
        with pytest.raises(ValueError, match="found no variational layer in this Linear"):
            function(nn.Linear(2, 2))
        with pytest.raises(ValueError, match="threshold is NaN"):
            function(linear(2, 2), threshold=math.nan)
        with pytest.raises(ValueError, match="off the meta device"):
            function(linear(2, 2, device="meta"))
        with pytest.raises(TypeError, match="needs a module"):
            function(linear(2, 2).state_dict())
    with pytest.raises(TypeError, match="Doubled '0' has a forward of its own"):
        lbd.prune(nn.Sequential(Doubled(2, 2)))
    with pytest.raises(TypeError, match="A hook computes the weight"):
        lbd.prune(nn.utils.spectral_norm(linear(2, 2)))
