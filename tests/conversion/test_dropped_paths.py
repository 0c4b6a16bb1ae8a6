"""A residual branch runs on the kept examples alone, and gives what the stock one would."""

import copy
import functools
import pickle
import types

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd._layers import kept_rows, skipping
from lbd._speed.compare import _saved_bytes
from lbd.integrations import drop_rates
from tests.conversion import zoo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
BATCH = 6


def torchvisions(kind):
    own = torchvision.models
    if kind == "convnext":
        stages = [own.convnext.CNBlockConfig(8, 16, 2), own.convnext.CNBlockConfig(16, None, 1)]
        return own.ConvNeXt(stages, 0.3, layer_scale=1.0, num_classes=3)
    block = getattr(own.swin_transformer, f"SwinTransformerBlock{kind[4:]}")
    sizes = [4, 4], 8, [2, 2], [2, 2], [4, 4]
    return own.SwinTransformer(*sizes, stochastic_depth_prob=0.3, num_classes=3, block=block)


TIMM = """vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 beit_base_patch16_224
    eva02_tiny_patch14_224 swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 convnext_atto
    convnextv2_atto"""
MODELS = [
    *(f"timm/{name}" for name in TIMM.split()),
    *"beit dinov2 dinov2_with_registers dinov3_vit swin swinv2 convnext convnextv2".split(),  # noqa: SIM905
    *("torchvision/convnext", "torchvision/swin", "torchvision/swinV2"),
]


def build(name):
    """A model whose only noise is its drop paths, a function that runs it, and a batch."""
    if name.startswith("torchvision"):
        model, inputs = torchvisions(name.partition("/")[2]), {"x": torch.empty(2, 3, 32, 32)}
    else:
        model, inputs = zoo.build(name)
    for module in model.modules():
        for key, value in vars(module).items():
            if type(value) is float and (key == "p" or "drop" in key):
                vars(module)[key] = 0.4 * is_path(module)
    for weight in model.parameters():
        if weight.dim() < 2:  # A layer scale of 1e-6 would hide the branch.
            weight.data += 0.3 * torch.randn_like(weight)
    x = torch.randn(BATCH, *next(iter(inputs.values())).shape[1:])
    return model.train(), x


def is_path(module):
    return type(module).__name__.endswith(("DropPath", "StochasticDepth"))


def results(model, x, seed=1):
    """With the masks of timm's DropPath, which are also those of a branch that skips."""
    torch.manual_seed(seed)
    y = zoo.output_of(model(x))
    leaves = [p for p in model.parameters() if p.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def with_timms_masks(stock):
    for module in filter(is_path, stock.modules()):
        module.forward = timm.layers.DropPath(0.4).forward
    return stock


def flops(model, x, seed=1):
    torch.manual_seed(seed)
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_the_stock_models_for_less_work(name, monkeypatch):
    stock, x = build(name)
    report = lbd.convert(model := copy.deepcopy(stock), "frozen", example_inputs=x)
    notes = [note for note in report.converted.values() if "DropPath" in note]
    assert notes
    assert all(note.endswith("skips dropped examples") for note in notes), report
    expected = results(with_timms_masks(stock), x)
    for long_row in (1, 10**9):
        monkeypatch.setattr(kept_rows, "_LONG_ROW", long_row)
        torch.testing.assert_close(results(model, x), expected, rtol=1e-3, atol=2e-4)
    assert sum(flops(model, x, seed) for seed in range(3)) < 0.9 * 3 * flops(stock, x)


@pytest.fixture
def vit():
    stock, x = build("timm/vit_tiny_patch16_224")
    lbd.convert(model := copy.deepcopy(stock), "frozen")
    return stock, model, x


def skips(model, x):
    return len({flops(model, x, seed) for seed in range(4)}) > 1


def test_saved_memory_falls_with_the_rate(vit):
    _, model, x = vit
    block, h = model.blocks[1], model.patch_embed(x.repeat(20, 1, 1, 1)).detach()
    ours = _saved_bytes(block, lambda block: block(h))
    block.drop_path1.p = block.drop_path2.p = 0
    assert ours < 0.7 * _saved_bytes(block, lambda block: block(h))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_from_the_first_call(vit, reentrant):
    stock, model, x = vit
    found = []
    for net in (stock, model):
        torch.manual_seed(1)
        h = checkpoint(net.blocks, net.patch_embed(x), use_reentrant=reentrant)
        h.sin().sum().backward()
        found.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)
    assert skips(model, x)


@pytest.mark.parametrize("name", ["timm/convnext_atto", "torchvision/convnext", "dinov2"])
@pytest.mark.parametrize("long_row", [1, 10**9])
def test_under_autocast_and_channels_last(name, long_row, monkeypatch):
    monkeypatch.setattr(kept_rows, "_LONG_ROW", long_row)
    stock, x = build(name)
    stock.to(memory_format=torch.channels_last)
    lbd.convert(model := copy.deepcopy(stock), "frozen")
    with torch.autocast("cpu"):
        ours, theirs = (results(net, x)[0] for net in (model, with_timms_masks(stock)))
        assert skips(model, x)
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_hook_sees_the_whole_batch_once(vit):
    _, model, x = vit
    seen = []
    model.blocks[1].register_forward_hook(lambda m, args, y: seen.append(len(y)))
    assert skips(model.blocks[1], h := model.patch_embed(x))
    model.blocks[1].mlp.register_forward_hook(lambda m, args, y: seen.append(len(y)))
    assert not skips(model.blocks[1], h)
    assert seen == [BATCH] * 12


def test_a_recomputation_does_as_its_forward_pass_did_though_a_hook_has_gone(vit):
    stock, model, x = vit
    found = []
    for net in (stock, model):
        with net.blocks[1].mlp.register_forward_hook(lambda *_: None):
            y = seeded(checkpoint, net, x, use_reentrant=False)
        found.append(torch.autograd.grad(y.sin().sum(), [*net.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)


def test_transformers_inner_outputs_are_whole():
    model, x = build("dinov2")
    lbd.convert(model, "frozen")
    assert {len(h) for h in model(x, output_hidden_states=True).hidden_states} == {BATCH}
    assert skips(model, x)
    model.set_attn_implementation("eager")
    assert {len(a) for a in model(x, output_attentions=True).attentions} == {BATCH}
    model, x = build("swinv2")
    lbd.convert(model, "frozen")
    model(x)
    assert {len(a) % BATCH for a in model(x, output_attentions=True).attentions} == {0}


def test_a_mask_with_a_row_for_each_example_is_respected(vit):
    stock, model, x = vit
    h = stock.patch_embed(x).detach()
    mask = torch.randn(BATCH, 1, h.shape[1], h.shape[1])
    assert skips(model.blocks[1], h)
    found = [seeded(net.blocks[1], h, attn_mask=mask) for net in (model, stock)]
    torch.testing.assert_close(*found)
    assert not skips(functools.partial(model.blocks[1], attn_mask=mask), h)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x - self.gate * x.mean(0) if self.training else x


class ByPlace(nn.Module):
    def forward(self, x):
        return x * torch.arange(1, len(x) + 1).view(-1, 1, 1)


class Keeping(nn.Module):
    def forward(self, x):
        self.penalty = x.square().mean()
        return x


@pytest.mark.parametrize(
    ("part", "reason"), [(Centring, "mixes"), (Keeping, "keeps something"), (ByPlace, "depends on")]
)
def test_a_branch_that_needs_the_batch_is_computed_whole_and_reported(part, reason):
    stock, x = build("timm/vit_tiny_patch16_224")
    stock.blocks[1].ls2 = part()
    report = lbd.convert(copy.deepcopy(stock), "frozen", example_inputs=x)
    assert reason in report.converted["blocks.1.drop_path2"].partition("computed whole")[2]
    lbd.convert(model := copy.deepcopy(stock), "frozen")
    torch.testing.assert_close(results(model, x), results(stock, x), rtol=1e-3, atol=2e-4)
    assert not skips(model.blocks[1], model.patch_embed(x))


def test_batch_norm_is_reported_without_examples():
    model, _ = zoo.build("timm/resnet18")
    notes = [n for n in lbd.convert(model, "frozen").converted.values() if "DropPath" in n]
    assert {"computed whole" in note for note in notes} == {True}


def test_a_rate_that_needs_its_gradient_gets_it_and_a_tuned_one_skips():
    model, x = build("timm/vit_tiny_patch16_224")
    lbd.convert(model, "learnable", learn="drop_path")
    assert not skips(model, x)
    lbd.arm_loss(model, lambda: model(x).sin().sum(1)).backward()
    assert all(rate.grad != 0 for rate in lbd.param_groups(model)[1]["params"])
    before = drop_rates(model)
    tuner = lbd.RateTuner(
        model, lambda x: model(x).sin().sum(1), [x], score="average", total_steps=4
    )
    assert skips(model, x)
    for _ in range(4):
        model(x).sum().backward()
        tuner.step()
    assert drop_rates(model) != before
    assert skips(model, x)
    assert lbd.mc_predict(model, x, samples=20).variance.min() > 0


def test_arm_gets_every_row_of_a_learned_dropout_in_the_branch():
    model, x = build("timm/vit_tiny_patch16_224")
    model.blocks[1].mlp.drop1.p = 0.2
    lbd.convert(model, "learnable")
    model.set_grad_checkpointing()
    assert skips(model.blocks[1], h := model.patch_embed(x))
    lbd.arm_loss(model, lambda: model(x).sin().sum(1)).backward()
    assert model.blocks[1].mlp.drop1.keep_logit.grad != 0
    assert not skips(model.blocks[1], h)


def test_a_copy_skips_and_a_reverted_model_is_stock(vit):
    _, model, x = vit
    model(x)
    assert skips(pickle.loads(pickle.dumps(model)), x)
    lbd.revert(model)
    assert b"lbd" not in pickle.dumps(model)
    assert not skips(model, x)


@pytest.mark.slow
def test_a_compiled_model_has_one_graph(vit):
    _, model, x = vit
    graphs = []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert len({compiled(x).sum().item() for _ in range(5)}) > 1
    assert len(graphs) == 1


class TestResidual:
    @pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 2, 3, 3)], ids=str)
    @pytest.mark.parametrize("long_row", [1, 10**9])
    def test_first_and_second_derivatives(self, shape, long_row, monkeypatch):
        monkeypatch.setattr(kept_rows, "_LONG_ROW", long_row)
        layer = lbd.LearnableDropPath(0.4, learn=False)

        def function(x, seed=1):
            torch.manual_seed(seed)
            return layer.residual(torch.sin, x)

        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for seed in range(8):
            y = function(x, seed)
            torch.manual_seed(seed)
            torch.testing.assert_close(y, x + timm.layers.DropPath(0.4)(x.sin()))
        assert torch.autograd.gradcheck(function, x)
        assert torch.autograd.gradgradcheck(function, x)

    def test_examples_are_dropped_independently_and_the_branch_runs_once(self):
        layer, sizes = lbd.LearnableDropPath(0.25, learn=False), []

        def branch(x):
            sizes.append(len(x))
            return torch.ones_like(x)

        kept = torch.stack([layer.residual(branch, torch.zeros(8)) > 0 for _ in range(2000)])
        assert sizes == kept.sum(1).clamp(min=1).tolist()
        assert (kept.float().mean(0) - 0.75).abs().max() < 0.04
        assert kept.sum(1).float().var().item() == pytest.approx(8 * 0.25 * 0.75, rel=0.1)

    @pytest.mark.parametrize("long_row", [1, 10**9])
    def test_it_saves_no_rows_of_its_own(self, long_row, monkeypatch):
        monkeypatch.setattr(kept_rows, "_LONG_ROW", long_row)
        layer, x = lbd.LearnableDropPath(0.4, learn=False), torch.randn(20, 99, requires_grad=True)
        assert _saved_bytes(layer, lambda layer: layer.residual(torch.neg, x)) <= 8 * len(x)

    def test_with_none_kept_the_weights_get_zeros(self):
        linear, x = nn.Linear(3, 3), torch.randn(4, 3, requires_grad=True)
        y = lbd.LearnableDropPath(1 - 1e-9, learn=False).residual(linear, x)
        y.sum().backward()
        assert torch.equal(y, x)
        assert (linear.weight.grad.any(), (x.grad == 1).all()) == (False, True)

    def test_rows_that_fill_up_a_batch_count_for_nothing(self, monkeypatch):
        monkeypatch.setattr(skipping.Paths, "_choose", lambda *_: ([0, 2, 1], 2))
        linear, x = nn.Linear(3, 3), torch.randn(4, 3, requires_grad=True)
        ours = lbd.LearnableDropPath(0.5, learn=False).residual(linear, x)
        stock = x + linear(x) * torch.tensor([[2], [0], [2], [0]])
        found = [(y, torch.autograd.grad(y.sin().sum(), [x, linear.weight])) for y in (ours, stock)]
        torch.testing.assert_close(*found)

    @pytest.mark.parametrize("wrapped", [False, True])
    def test_batch_norm_gets_the_whole_batch_while_it_trains(self, wrapped):
        norm, x = nn.BatchNorm1d(3).eval(), torch.randn(40, 3)
        layer, seen = lbd.LearnableDropPath(0.5, learn=False), []
        branch = (lambda x: seen.append(len(x)) or norm(x)) if wrapped else norm
        layer.residual(branch, x)
        norm.train()
        layer.residual(branch, x)
        assert norm.num_batches_tracked == 1
        torch.testing.assert_close(norm.running_mean, x.mean(0) / 10)
        assert not wrapped or seen[0] < seen[1] == 40

    def test_a_branch_that_reads_another_row_for_each_example(self):
        layer, x = lbd.LearnableDropPath(0.5, learn=False), torch.zeros(40, 1)
        for other in (torch.ones(1, 1), torch.arange(40.0)[:, None]):
            y = layer.residual(lambda x: x + other, x)  # noqa: B023
            assert ((y == 0) | (y == 2 * other)).all()

    def test_a_branch_that_keeps_or_edits_its_input_gets_every_example_once(self):
        layer, x, kept = lbd.LearnableDropPath(0.5, learn=False), torch.randn(40, 3), []
        layer.residual(lambda x: kept.append(x) or x.sin(), x)
        cache = types.SimpleNamespace(parts=[])
        layer.residual(lambda x: cache.parts.append(x) or x.sin(), x)
        assert [len(part) for part in (*kept, *cache.parts)] == [40, 40]
        assert layer.residual(lambda x: x.relu_().sin().abs(), x.clone()).min() == 0

    def test_eval_a_learned_rate_and_a_bad_call(self):
        layer, x = lbd.LearnableDropPath(0.5), torch.randn(40, 3)
        layer.residual(torch.sin, x).square().sum().backward()
        assert layer.keep_logit.grad != 0
        assert torch.equal(layer.eval().residual(torch.sin, x), x + x.sin())
        with pytest.raises(TypeError, match=r"residual\(branch, x\)"):
            layer.residual(x, x)
