"""peft's LoRA layer as one node, against peft's own forward under the same masks."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from peft.tuners.lora import layer as peft_layer
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils import checkpoint as checkpoints
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import lbd
from lbd._conversion import blocks
from lbd._conversion.recipes import peft as recipe
from lbd.integrations import drop_rates
from lbd_kernels import TORCH, chosen_backend, watch_races
from lbd_kernels._ops.lora import autograd
from tests.backends.test_race import gpu  # noqa: F401
from tests.conversion.helpers import without_blocks

KINDS = pytest.mark.parametrize("to", ["frozen", "learnable"])


class Net(nn.Module):
    def __init__(self, product=nn.Linear):
        super().__init__()
        self.first, self.second = product(8, 8), nn.Linear(8, 8, bias=False)

    def forward(self, x, **options):
        return self.second(self.first(x, **options).tanh(), **options)


class Edits(Net):
    def forward(self, x):
        h = x * 1
        h += self.first(h)
        h += self.second(h)
        return h


def config(**options):
    own = {"r": 3, "lora_dropout": 0.3, "init_lora_weights": False}
    return peft.LoraConfig(target_modules=["first", "second"], **own | options)


def stock(net=Net, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(net(), config(**options)).train()


def converted(to="learnable", net=Net, **options):
    lbd.convert(model := stock(net, **options), to, adapters=True)
    return model


@pytest.fixture
def x():
    return torch.randn(4, 5, 8, requires_grad=True)


@pytest.fixture
def nodes(monkeypatch):
    """An item for each call that lbd took over, once the proof is out of the way."""
    converted()
    calls, outputs = [], autograd._outputs
    monkeypatch.setattr(autograd, "_outputs", lambda *given: calls.append(1) or outputs(*given))
    return calls


def step(model, x, run=lambda model, x: model(x)):
    torch.manual_seed(1)
    x.grad = None
    model.zero_grad()
    (y := run(model, x)).float().sin().sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()]


def assert_as_peft(model, x, run=lambda model, x: model(x), **tolerance):
    twin = without_blocks(model)
    torch.testing.assert_close(step(model, x, run), step(twin, x, run), **tolerance)


@KINDS
def test_a_layer_is_one_node(to, x):
    model = converted(to)
    inputs = {type(node).__name__ for node, _ in model.first(x).grad_fn.next_functions if node}
    assert inputs == {"AccumulateGrad"}
    assert_as_peft(model, x)


def test_a_learned_rate_counts_its_features(x):
    twin = without_blocks(model := converted())
    model(x), twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def second_adapter(model, active, convert=True):
    model.add_adapter("other", config(r=2))
    if convert:
        lbd.convert(model, "learnable", adapters=True)
    model.base_model.set_adapter(active)
    model.train()


def replaced(model):
    second_adapter(model, "other")
    model.delete_adapter("default")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def dropout_of(model):
    return model.first.lora_dropout["default"]


# Each with the number of layers that are still one node.
CHANGES = {
    "merged": (lambda m: m.merge_adapter(), 0),
    "unmerged": (lambda m: (m.merge_adapter(), m.unmerge_adapter()), 2),
    "disabled": (lambda m: m.disable_adapter_layers(), 0),
    "two adapters": (partial(second_adapter, active=["default", "other"]), 0),
    "another adapter": (partial(second_adapter, active="other"), 2),
    "an unconverted adapter": (partial(second_adapter, active="other", convert=False), 0),
    "an adapter deleted": (replaced, 2),
    "none left": (lambda m: m.first.delete_adapter("default"), 1),
    "scaled": (lambda m: m.first.scale_layer(3), 2),
    "a base that trains": (lambda m: m.requires_grad_(True), 2),
    "a frozen lora_A": (lambda m: m.first.lora_A.requires_grad_(False), 1),
    "a frozen lora_B": (lambda m: m.first.lora_B.requires_grad_(False), 2),
    "a held rate": (lambda m: dropout_of(m).requires_grad_(False), 2),
    "a rate switched off": (lambda m: setattr(dropout_of(m), "p", 0), 1),
    "eval": (lambda m: m.eval(), 0),
    "an unusual base": (lambda m: setattr(m.first.base_layer, "__class__", Doubled), 1),
    "an unusual lora_B": (lambda m: setattr(m.first.lora_B["default"], "__class__", Doubled), 1),
    "a parametrised base": (lambda m: nn.utils.parametrizations.weight_norm(m.first.base_layer), 1),
    "accelerate's hook": (lambda m: add_hook_to_module(m.first.base_layer, ModelHook()), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes(name, x, nodes):
    model, (change, count) = converted(), CHANGES[name]
    change(model)
    assert_as_peft(model, x)
    assert len(nodes) == count


@pytest.mark.filterwarnings("ignore:`lora_bias=True`", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"use_dora": True}, 0),
        ({"lora_bias": True}, 0),
        ({"use_rslora": True, "bias": "all"}, 2),
        ({"net": partial(Net, Conv1D)}, 2),
    ],
    ids=["DoRA", "lora_bias", "rsLoRA and biases", "Conv1D"],
)
def test_kinds_of_adapter(options, count, x, nodes):
    assert_as_peft(converted(**options), x)
    assert len(nodes) == count


def test_a_rate_for_each_feature_is_left_to_peft(x, nodes):
    lbd.convert(model := stock(), "learnable", adapters=True, per_feature=True, example_inputs=x)
    assert_as_peft(model, x)
    assert dropout_of(model).keep_logit.grad.shape == (8,)
    assert not nodes


class Wrapper(torch.Tensor):
    pass


def functional(model, x):
    return torch.func.vjp(model, x)[1](torch.ones_like(x))[0]


def mixed(model, x):
    return model.base_model.model(x, adapter_names=["default", "__base__"] * 2)


CALLS = {
    "transposed": (lambda model, x: model(x.transpose(0, 1)), 1),
    "a vector": (lambda model, x: model(x[0, 0]), 2),
    "empty": (lambda model, x: model(x[:0]), 0),
    "float64": (lambda model, x: model.double()(x.double()), 0),
    "a subclass": (lambda model, x: model(x.as_subclass(Wrapper)), 0),
    "torch.func": (functional, 0),
    "a mixed batch": (mixed, 0),
    "a penalty": (lambda m, x: torch.autograd.grad(m(x).sum(), x, create_graph=True)[0], 2),
}


@pytest.mark.filterwarnings("ignore:lbd is running its pure-PyTorch reference")
@pytest.mark.parametrize("name", CALLS)
def test_kinds_of_call(name, x, nodes):
    assert_as_peft(converted("frozen"), x, CALLS[name][0])
    assert len(nodes) == CALLS[name][1]


def test_a_wrong_input_gets_torchs_own_error(x):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        converted()(x[..., :7].contiguous())
    with pytest.raises(RuntimeError, match="same dtype"):
        converted()(x.bfloat16())


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bfloat16_base(autocast, x, nodes):
    def run(model, x):
        with torch.autocast("cpu", enabled=autocast):
            return model(x.bfloat16())

    assert_as_peft(converted(net=lambda: Net().bfloat16()), x, run, rtol=0.05, atol=0.2)
    assert len(nodes) == 2


def test_backward_inside_an_autocast_that_forward_was_not_in(x):
    model = converted()
    expected = step(model, x)[1]
    torch.manual_seed(1)
    loss = model(x).sin().sum()
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize("child", ["base_layer", "lora_dropout", "lora_A", "lora_B"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "global"])
def test_a_hook_on_any_child_is_called(child, kind, x):
    model, seen = converted(), []
    module = model.first.get_submodule(child if child == "base_layer" else f"{child}.default")
    register = getattr(module, f"register_{kind}_hook", register_module_forward_hook)
    with register(lambda module, *_: seen.append(module)):
        step(model, x)
    assert seen.count(module) == 1


def selective():
    policy = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    return checkpoints.create_selective_checkpoint_contexts(policy)


@KINDS
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {}, {"context_fn": selective}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(to, options, x, nodes):
    run = partial(checkpoints.checkpoint, **{"use_reentrant": False} | options)
    model = converted(to)
    torch.testing.assert_close(step(model, x, run), step(copy.deepcopy(model), x))
    assert len(nodes) == 6


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_recomputation_does_as_its_forward_pass_did(watched, x):
    """The counter is a dispatch mode, and it also adds hooks to every module."""
    model = converted()
    expected = step(model, x)[1]
    torch.manual_seed(1)
    with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
        loss = checkpoints.checkpoint(model, x * 1, use_reentrant=False).sin().sum()
    x.grad = None
    with FlopCounterMode(display=False) if watched == "backward" else nullcontext():
        loss.backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"estimator": name} for name in ("arm", "disarm", "flip")]
    + [{"estimator": "flip", "every": 2, "step": 1}],
    ids=str,
)
def test_the_unbiased_estimators(options, checkpointed, x, nodes):
    def run(model, x):
        net = partial(checkpoints.checkpoint, model, use_reentrant=False) if checkpointed else model
        return lbd.arm_loss(model, lambda: net(x).square().sum((1, 2)), **options)

    assert_as_peft(converted(), x, run, rtol=1e-3, atol=1e-3)
    assert nodes


def test_a_loss_with_no_path_to_the_masks_still_moves_the_rates(x):
    def run(model, x):
        return lbd.arm_loss(model, lambda: (model(x) > 0).float().sum((1, 2)), estimator="arm")

    twin = without_blocks(model := converted())
    step(model, x, run), step(twin, x, run)
    torch.testing.assert_close(*(dropout_of(m).keep_logit.grad for m in (model, twin)))
    assert dropout_of(model).keep_logit.grad != 0


def test_both_passes_round_alike(x):
    """Or rounding would pass for an effect of the masks."""
    model, outputs = converted(net=lambda: Net().bfloat16()), []

    def losses():
        outputs.append(model(x.bfloat16()))
        return outputs[-1].float().sum((1, 2))

    for name in drop_rates(model):  # Both masks now keep everything.
        model.get_submodule(name).keep_logit.data.fill_(20)
    lbd.arm_loss(model, losses, estimator="arm")
    assert torch.equal(*outputs[:2])


def test_the_tuner_moves_the_rates_as_it_would(x, nodes):
    def tuned(model):
        torch.manual_seed(1)
        nll = lambda batch: model(batch).square().sum((1, 2))  # noqa: E731
        tuner = lbd.RateTuner(model, nll, [x.detach()], score="average", every=1, total_steps=9)
        for _ in range(3):
            model(x).sum().backward()
            model.second.lora_B["default"].weight.data *= 1.01
            tuner.step()
        return drop_rates(model)

    twin = without_blocks(model := converted())
    before, after = drop_rates(model), tuned(model)
    assert before != after == pytest.approx(tuned(twin), rel=1e-4)
    assert len(nodes) > 6  # Its own passes too.


@pytest.mark.parametrize("share_masks", [False, True])
def test_mc_predict(share_masks, x):
    def variance(model):
        torch.manual_seed(1)
        return lbd.mc_predict(model, x, share_masks=share_masks).variance

    model = converted()
    assert (variance(model) > 0).all()
    torch.testing.assert_close(variance(model), variance(without_blocks(model)))


@KINDS
@pytest.mark.parametrize("narrow", [False, True])
def test_a_model_may_edit_the_input_afterwards(to, narrow, x, nodes):
    """With a narrow base, peft's forward shows the dropout only a copy, which is never edited."""
    dtype = torch.bfloat16 if narrow else torch.float32
    model, run = converted(to, lambda: Edits().to(dtype)), lambda model, x: model(x.to(dtype))
    with model.first.base_layer.register_forward_hook(lambda *_: None):
        step(model, x, run), step(model, x, run)
    nodes.clear()
    for _ in range(3):
        assert_as_peft(model, x, run, **{"rtol": 0.1, "atol": 0.5} if narrow else {})
    assert len(nodes) == 6


def test_copying_stops_when_no_edit_comes(x):
    class Harmless(Net):
        def forward(self, x):
            y = self.first(x)
            y += x
            return y

    model = converted(net=Harmless)
    assert dropout_of(model)._copies_input
    step(model, x), step(model, x)
    assert not dropout_of(model)._copies_input


@KINDS
def test_the_compiler_gets_pefts_forward_in_one_graph(to, x, nodes):
    model = converted(to)
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="eager")
    found = step(model, x, lambda _, x: compiled(x))
    assert not nodes
    torch.testing.assert_close(found, step(copy.deepcopy(model), x))
    torch.compiler.reset()


def test_copies_files_and_reverting(tmp_path, x, nodes):
    model, loaded = converted(), stock()
    lbd.save_conversion(model, tmp_path / "lbd.pt")
    lbd.load_conversion(loaded, tmp_path / "lbd.pt")
    for again in (loaded, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(step(again, x), step(model, x))
    assert len(nodes) == 8
    lbd.revert(model)
    for ours, theirs in zip(model.first.modules(), stock().first.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_a_forward_that_differs_stays_and_is_reported(monkeypatch, x, nodes):
    def forward(self, x, *args, **kwargs):
        update = self.lora_B["default"](self.lora_A["default"](self.lora_dropout["default"](x)))
        return self.base_layer(x) + update  # It has no scaling.

    saved = pickle.dumps(converted())
    monkeypatch.setattr(peft_layer.Linear, "forward", forward)
    report = lbd.convert(model := stock(), "frozen", adapters=True)
    assert ["peft's own forward" in text for text in report.converted.values()] == [True] * 2
    nodes.clear()
    model(x), pickle.loads(saved)(x)
    assert not nodes


def test_the_proof_leaves_the_seed_and_the_backend_alone(monkeypatch):
    monkeypatch.setattr(recipe, "_proved", {})
    model, state = stock(), torch.get_rng_state()
    with lbd.use_backend("triton"), torch.no_grad():
        lbd.convert(model, "frozen", adapters=True)
        assert chosen_backend() == "triton"
    assert blocks.BLOCK in vars(model.first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def card(request, nodes):
    """A pretended GPU, which comes after the proof on the CPU."""
    return request.getfixturevalue("gpu")


@KINDS
@pytest.mark.parametrize("wins", [False, True])
def test_on_a_gpu_the_node_runs_only_if_it_wins(card, to, wins, x, nodes):
    card.seconds = {"lora_forward": 0.001 if wins else 9, "lora_backward": 0.001}
    model = converted(to)
    with watch_races() as races:
        step(model, x)
    assert [r.winner for own, r in races.items() if "LoRA" in str(own)] == [
        "lbd" if wins else TORCH
    ]
    nodes.clear()
    with watch_races(every_call=False) as races:
        assert_as_peft(model, x)
    assert len(nodes) == 2 * wins
    assert any("LoRA" in str(own) for own in races) == wins  # A loser does not even ask again.


def test_on_a_gpu_a_wrong_kernel_loses(card, x):
    card.fault, model = "wrong", converted("frozen")
    with pytest.warns(UserWarning, match="could not run"):
        found = step(model, x)
    torch.testing.assert_close(found, step(stock(), x))
