"""A model's own code cannot tell that it has been converted."""

import copy
import functools
import pickle
import subprocess
import sys

import accelerate
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import lbd
from tests import models
from tests.conftest import ROOT
from tests.conversion.helpers import picture
from tests.stored_models import Net

either = pytest.mark.parametrize("to", ["frozen", "learnable"])


def dropped(call, *shape):
    y = call(torch.ones(*shape or (200, 100)))
    return pytest.approx((y == 0).float().mean().item(), abs=0.02)


def converted(module, to, **options):
    """Beside an ordinary site, so that there is always a rate to learn."""
    lbd.convert(nn.Sequential(module, nn.Dropout(0.1)), to, **options)
    return module


class Functional(nn.Module):
    def __init__(self, p=0.2):
        super(self.__class__, self).__init__()
        self.p, self.run = p, self.noisy

    def noisy(self, x):
        return F.dropout(x, self.p, self.training)

    def forward(self, x):
        return self.run(x)


@either
def test_its_class_is_its_own_and_other_instances_stay_stock(to):
    model, x = converted(Functional(), to), torch.ones(50)
    assert type(model) is Functional
    torch.manual_seed(1)
    expected = F.dropout(x, 0.5)
    torch.manual_seed(1)
    assert torch.equal(type(model)(0.5)(x), expected)


def test_a_stored_bound_method_reaches_the_layer():
    model = nn.Sequential(Functional(), nn.Dropout(0.3))
    model.held = model[1].forward
    lbd.convert(model, "learnable")
    model.held(model[0](torch.randn(30, 4))).square().sum().backward()
    assert [p.grad.item() != 0 for p in model.parameters()] == [True, True]
    lbd.revert(model)
    assert model.held.__func__ is nn.Dropout.forward


def test_frozen_sites_add_no_module():
    model = nn.Sequential(models.bart(attention_dropout=0.1), nn.LSTM(2, 2, 2, dropout=0.2))
    before = [(name, isinstance(m, nn.Dropout)) for name, m in model.named_modules()]
    assert len(lbd.convert(model, "frozen").converted) > 10
    assert [(name, isinstance(m, nn.Dropout)) for name, m in model.named_modules()] == before


@either
def test_a_rate_that_is_set_later_counts(to):
    model = converted(Functional(), to, p=0.3)
    assert dropped(model) == 0.3
    for rate in (0.5, 0.0, 0.1, 1.0):
        model.p = rate
        assert dropped(model) == rate
    model.p = 2
    with pytest.raises(ValueError, match="between 0 and 1"):
        model(torch.ones(3))


def test_a_learned_rate_comes_back_after_the_models_was_0():
    model = converted(Functional(), "learnable")
    model.dropout_call_0.keep_logit.data.zero_()
    model.p = 0
    assert dropped(model) == 0
    model.p = 0.2
    assert dropped(model) == 0.5


@pytest.mark.parametrize("learn", [False, True])
def test_attention_follows_the_layer_that_holds_its_rate(learn):
    model = models.bert(hidden_dropout_prob=0.0).train()
    lbd.convert(model, *(["learnable"] if learn else ["frozen"]), learn="all" if learn else None)
    inputs = models.text()
    assert not torch.equal(model(**inputs).logits, model(**inputs).logits)
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.p = 0.0
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    with pytest.raises(RuntimeError, match="Nothing random ran"):
        lbd.mc_predict(model, **inputs)


class AlwaysOn(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3, training=True)


@either
def test_the_flag_that_the_call_passes_counts(to):
    model = converted(Functional(), to)
    model.training = False
    assert dropped(model) == 0
    model.eval().training = True
    assert dropped(model) == 0.2
    for module in model.eval().modules():  # As people sample a stock model.
        module.train(isinstance(module, nn.Dropout))
    assert dropped(model) == 0
    assert dropped(converted(AlwaysOn(), to).eval()) == 0.3


class OverChildren(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.second, self.way = nn.Identity(), nn.Identity(), way

    def parts(self):
        return self.children() if self.way else self._modules.values()

    def forward(self, x):
        return F.dropout(sum(layer(x) for layer in self.parts()), 0.3, self.training)


class Stack(nn.Sequential):
    def forward(self, x):
        return F.dropout(x * len(self), 0.3, self.training)


@either
@pytest.mark.parametrize(
    "build", [lambda: OverChildren(0), lambda: OverChildren(1), lambda: Stack(nn.ReLU(), nn.ReLU())]
)
def test_a_loop_over_children_meets_no_new_one(build, to):
    y = converted(build(), to)(torch.ones(999))
    assert y.unique().tolist() == pytest.approx([0, 2 / 0.7], rel=1e-4)


def test_a_chain_of_another_modules_children_passes_over_a_learned_site():
    x = torch.ones(9)
    assert torch.equal(nn.Sequential(*converted(Functional(), "learnable").children())(x), x)


def count_parts(module):
    return len(module._modules)


class Counting(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training) + count_parts(self)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        if type(self.drop) is not nn.Dropout:
            raise TypeError("It takes no other.")
        return self.drop(x)


@pytest.mark.parametrize("block", [Counting, Picky])
def test_a_block_that_would_differ_stays_stock(block):
    model = nn.Sequential(Functional(), block(), nn.Dropout(0.1), block())
    report = lbd.convert(model, "learnable", example_inputs=torch.randn(4, 5))
    assert list(report.converted) == ["0.dropout_call_0", "2"]
    reason = f"with it converted, a {block.__name__} differed on the example inputs"
    assert list(report.skipped.values()) == [reason] * 2
    assert picture(model[1])[0][0][2:] == picture(block())[0][0][2:]


class Overwriting(nn.Module):
    def __init__(self, functional):
        super().__init__()
        self.drop = None if functional else nn.Dropout(0.5, inplace=True)

    def forward(self, x):
        if self.drop is None:
            F.dropout(x, 0.5, self.training, inplace=True)
        else:
            self.drop(x)
        return x


@either
@pytest.mark.parametrize("functional", [False, True])
def test_in_place_dropout_overwrites_its_input(to, functional):
    model = converted(Overwriting(functional), to)
    assert dropped(model) == 0.5
    x = torch.ones(99, requires_grad=True)
    (y := model(x * 1)).sum().backward()
    assert torch.equal(x.grad, y)
    assert lbd.mc_predict(model, torch.ones(4, 99), share_masks=True).variance.min() > 0


def test_in_place_dropout_spoils_no_batch_that_is_read_twice():
    model, x = nn.Sequential(nn.Dropout(0.5, inplace=True), nn.Linear(8, 1)), torch.ones(6, 8)
    lbd.convert(model, "learnable")
    for estimator in ("arm", "flip"):
        lbd.arm_loss(model, lambda: model(x.clone())[:, 0], estimator=estimator).backward()
        with pytest.raises(ValueError, match="Give the model a clone"):
            lbd.arm_loss(model, lambda y=x.clone(): model(y)[:, 0], estimator=estimator)  # noqa: B008
    lbd.RateTuner(
        model, lambda x: model(x)[:, 0], [x], score="average", total_steps=2, examples=None
    ).step()
    assert (x == 1).all()


class Residual(nn.Module):
    """The dropout's parent, or the module above that, adds to the dropout's input in place."""

    def __init__(self, nested):
        super().__init__()
        self.stem, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 8)
        if nested:
            self.drop = nn.Sequential(self.drop)

    def forward(self, x, in_place=True):
        h = self.stem(x)
        if not in_place:
            return h + self.last(self.drop(h))
        h += self.last(self.drop(h))
        return h


@pytest.mark.parametrize(("nested", "order"), [(False, (0, 0, 1)), (True, (1, 0, 1))])
def test_the_model_may_edit_a_learned_dropouts_input_afterwards(nested, order):
    model, x, found = converted(Residual(nested), "learnable"), torch.randn(5, 4), []
    for in_place in order:
        torch.manual_seed(1)
        found.append(torch.autograd.grad(model(x, in_place).sin().sum(), [*model.parameters()]))
    torch.testing.assert_close(found[:2], found[1:])


def test_an_input_that_is_left_alone_is_copied_only_in_the_first_step():
    def clones():
        with torch.profiler.profile() as profile:
            model(torch.ones(3, 4)).sum().backward()
        return sum(event.name == "CloneBackward0" for event in profile.events())

    model = converted(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)), "learnable")
    assert [clones() for _ in range(3)] == [1, 0, 0]


@pytest.mark.parametrize("offload", [False, True])
def test_accelerates_hooks_stay_and_go(offload):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), Functional())
    if offload:
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.dispatch_model(model, dict.fromkeys("012", "cpu"), "cpu", force_hooks=True)
    lbd.convert(model, "learnable")
    model(torch.randn(30, 4)).square().sum().backward()
    assert [rate.grad.item() != 0 for rate in lbd.param_groups(model)[1]["params"]] == [True] * 2
    lbd.revert(model)
    assert dropped(model[1]) == 0.2


@either
@pytest.mark.parametrize(
    ("stock", "attribute"),
    [(timm.layers.DropPath(0.1), "drop_prob"), (torchvision.ops.StochasticDepth(0.1, "row"), "p")],
    ids=["timm", "torchvision"],
)
def test_a_drop_path_can_still_be_found_and_scheduled(to, stock, attribute):
    model = nn.Sequential(copy.deepcopy(stock))
    lbd.convert(model, to, learn="all" if to == "learnable" else None)
    (layer,) = [m for m in pickle.loads(pickle.dumps(model)) if isinstance(m, type(stock))]
    setattr(layer, attribute, 0.4)
    assert dropped(layer, 9000, 2) == 0.4
    lbd.revert(layer)
    assert (type(layer), getattr(layer, attribute)) == (type(stock), 0.4)


@pytest.mark.filterwarnings("ignore")
def test_torchs_tools_take_it_for_what_it_was():
    model = nn.Sequential(nn.LSTM(2, 2, 2, dropout=0.2))
    lbd.convert(model, "frozen")
    assert "Quantized" in str(torch.ao.quantization.quantize_dynamic(model))
    for to in ("frozen", "learnable"):
        traced = torch.fx.symbolic_trace(nn.Sequential(converted(Functional(), to)))
        assert dropped(traced) == 0.2
    replica = converted(Functional(), "frozen")._replicate_for_data_parallel()
    assert dropped(functools.partial(Functional.noisy, replica)) == 0.2


def test_a_call_leaves_to_torch_what_only_torch_takes():
    x = torch.ones(999)
    nested = torch.nested.nested_tensor([x, x[:5]], layout=torch.jagged)
    for module in (Functional(), nn.Dropout()):
        assert (converted(module, "frozen")(nested).values() == 0).any()


def test_hooks_may_go_between_a_checkpointed_pass_and_its_backward():
    sizes = {"hidden_size": 384, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 99}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).train()
    lbd.convert(model, "frozen")
    dense = model.bert.encoder.layer[0].output.dense
    model.gradient_checkpointing_enable()
    inputs, found = models.text(), []
    for leaves_early in (False, True):
        torch.manual_seed(1)
        with dense.register_forward_hook(lambda *_: None) as hook:
            y = model(**inputs).logits.sum()
            if leaves_early:
                hook.remove()
            found.append(torch.autograd.grad(y, [*model.parameters()]))
    torch.testing.assert_close(*found)


def test_a_pickle_reaches_its_layers_in_a_new_process(tmp_path):
    torch.save(converted(Net(), "learnable"), tmp_path / "net.pt")
    code = (
        "import sys, torch; net = torch.load(sys.argv[1], weights_only=False);"
        "net(torch.ones(9, 3, 2)).sum().backward(); assert net.dropout_call_0.keep_logit.grad"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "net.pt"], check=True, cwd=ROOT)
