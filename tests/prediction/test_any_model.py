"""mc_predict finds all of a model's dropout and nothing else, and leaves no trace."""

import copy
import dataclasses
import pickle

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lbd
from tests import models
from tests.prediction.nets import Attention, Functional, Gated, Net, assert_alike, in_training

both_ways = pytest.mark.parametrize("linearise", [False, True])


def only_attention(name, implementation):
    options = {"initializer_range": 0.3, "attn_implementation": implementation}
    if name == "gpt2":
        return models.gpt2(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.3, **options)
    if name == "bert":
        return models.bert(hidden_dropout_prob=0.0, **options)
    sizes = {**models.ENCODER, **models.WORDS, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, attention_dropout=0.2, **options))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_attention_drops_in_a_model_that_was_not_converted(name, implementation):
    model, one = only_attention(name, implementation).eval(), models.text()
    many = {key: x.repeat(400, 1) for key, x in one.items()}
    expected = in_training(model, count=1, pick=lambda result: result.logits, **many)
    assert_alike(
        lbd.mc_predict(model, **one, samples=400), expected[0].unflatten(0, (400, -1)), 0.2
    )
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("to", [None, "learnable"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "bart")) for n in models.CASES]
)
def test_real_models_run_once_and_match_a_plain_loop(name, to):
    case, calls = models.CASES[name], []
    model, inputs = case.build(), case.inputs()
    if to or case.options:
        lbd.convert(model, to or "frozen", **case.options)
    expected = in_training(model, count=100, pick=lambda r: getattr(r, "logits", r), **inputs)
    lbd.mc_predict(model.eval(), **inputs, samples=2)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_alike(lbd.mc_predict(model, **inputs, samples=200), expected, 0.3)
    assert len(calls) == 1


@both_ways
@pytest.mark.parametrize("kind", ["dynamic", "static", "empty"])
def test_a_cache_of_keys_and_values_is_left_as_it_was(kind, linearise):
    model = models.gpt2(initializer_range=0.5, resid_pdrop=1e-6, embd_pdrop=0.0, attn_pdrop=0.0)
    ids, past = torch.randint(3, 20, (2, 6)), 0 if kind == "empty" else 5
    cache = hf.StaticCache(model.config, 8) if kind == "static" else hf.DynamicCache()
    if past:
        model.eval()(ids[:, :past], past_key_values=cache)  # Its tensors have a graph.
    options = {"output": lambda result: result.logits[:, -1], "linearise": linearise}
    result = lbd.mc_predict(model, ids[:, past:], past_key_values=cache, **options)
    expected = model.eval()(ids).logits[:, -1].softmax(-1)
    torch.testing.assert_close(result.probs, expected, atol=0.01, rtol=0)
    assert cache.get_seq_length() == past


@dataclasses.dataclass(slots=True)
class Memory:
    steps: list


@both_ways
@pytest.mark.parametrize("branches", [False, True])
def test_arguments_and_state_are_the_same_for_each_sample_and_afterwards(branches, linearise):
    def forward(m, x, memory, named):
        memory.steps.append(x)
        named["x"] += 1
        m.total += 1
        m.history.append(x)
        m.hidden = m.drop(x) + (0 if m.hidden is None else m.hidden)
        if branches:
            bool(m.hidden.sum())
        return m.hidden + len(memory.steps) + named["x"] + m.total + len(m.history)

    model = Net(forward, drop=nn.Dropout(1e-9), hidden=None, history=[])
    model.register_buffer("total", torch.zeros(()))
    x, memory, named = torch.ones(2, 3), Memory([]), {"x": torch.zeros(())}
    result = lbd.mc_predict(model, x, memory, named, linearise=linearise)
    torch.testing.assert_close(result.samples, torch.full((30, 2, 3), 5.0), atol=1e-3, rtol=0)
    assert (memory.steps, named["x"], model.total, model.history) == ([], 0, 0, [])
    assert model.hidden is None


class Trains(nn.Module):
    """In training mode it does something that is not dropout."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.drop, self.attention = habit, nn.Dropout(0.3), Attention()

    def forward(self, x):
        y = self.drop(self.attention(x))
        return self.habit(y) if self.training else y


@pytest.mark.parametrize(
    "habit",
    [
        lambda y: (y, F.dropout(y)),
        lambda y: y.sum(),
        lambda y: y + 5,
        lambda y: y * (torch.rand(()) > 0.2),
        lambda y: y + torch.randn_like(y),
    ],
    ids=["has an auxiliary head", "returns a loss", "shifts", "skips a layer", "is a VAE"],
)
def test_the_rest_of_training_mode_stays_off(habit):
    model, x = Trains(habit), torch.randn(2, 2, 3, 4)
    expected = in_training(Trains(torch.clone), x)
    assert_alike(lbd.mc_predict(model, x, samples=400), expected)


class Learns(nn.Module):
    """In training mode it updates statistics, a weight and a count."""

    def __init__(self):
        super().__init__()
        self.drop, self.codes, self.steps = nn.Dropout(0.3), nn.Linear(2, 2), 0
        self.register_buffer("statistics", torch.ones(2, 2))

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.codes.weight.data.mul_(0.5)
        return self.drop(F.batch_norm(x, *self.statistics, training=self.training))


@both_ways
def test_trying_training_mode_leaves_no_trace(linearise):
    model = nn.Sequential(Learns(), timm.layers.BatchNormAct2d(2), Attention())
    before = copy.deepcopy(model.state_dict())
    lbd.mc_predict(model, torch.randn(2, 2, 3, 4), linearise=linearise)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].steps == 0


class Shifts(Gated):
    def forward(self, x):
        return self.inner(x) + 1 if self.training else x


class ReturnsMore(Attention):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


@pytest.mark.parametrize("kind", [Shifts, ReturnsMore])
def test_dropout_that_cannot_be_had_alone_is_refused(kind):
    with pytest.raises(RuntimeError, match=r"'1' drops only in training mode.*module of its own"):
        lbd.mc_predict(nn.Sequential(nn.Dropout(), kind()), torch.ones(2, 2, 3, 4))


def test_a_rate_that_is_set_later_is_found():
    model, x = nn.Sequential(Attention(), nn.Dropout(1e-9)), torch.randn(2, 2, 3, 4)
    model[0].rate = 0.0
    assert lbd.mc_predict(model, x).variance.max() < 1e-6
    model[0].rate = 0.3
    assert lbd.mc_predict(model, x).variance.min() > 1e-6


@torch.library.custom_op("lbd_tests::fused", mutates_args=())
def fused(x: torch.Tensor, p: float) -> torch.Tensor:
    return F.dropout(x, p).clone()


class Foreign(nn.Module):
    attention_dropout = 0.3

    def forward(self, x):
        return fused(x, self.attention_dropout if self.training else 0.0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "build",
    [lambda: timm.layers.DropBlock2d(0.3, 2), lambda: torch.jit.script(nn.Dropout(0.3)), Foreign],
    ids=["DropBlock", "scripted", "another library's operator"],
)
def test_noise_of_an_unknown_kind_is_sampled_but_not_linearised(build):
    model, x = nn.Sequential(build(), nn.Dropout(0.05)).eval(), torch.rand(1, 2, 5, 5)
    assert_alike(lbd.mc_predict(model, x, samples=400), in_training(model, x))
    with pytest.raises((RuntimeError, ValueError), match="leave out linearise"):
        lbd.mc_predict(model, x, linearise=True)


@both_ways
def test_inference_mode_and_autocast_around_the_call(linearise):
    model = nn.Sequential(nn.Linear(4, 30), nn.Dropout(0.2), nn.Linear(30, 3))
    with torch.inference_mode(), torch.autocast("cpu"):
        x = torch.randn(5, 4)
        result = lbd.mc_predict(model, x, samples=400, linearise=linearise)
    assert (result.samples.dtype, result.mean.dtype) == (torch.bfloat16, torch.float32)
    assert_alike(pickle.loads(pickle.dumps(result)), in_training(model, x.clone()))


@both_ways
def test_an_empty_batch_and_a_lazy_layer(linearise):
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.LazyLinear(3))
    for rows in (2, 0):
        result = lbd.mc_predict(model, torch.ones(rows, 5), linearise=linearise)
        assert (result.samples.shape, result.probs.shape) == ((30, rows, 3), (rows, 3))
    assert copy.deepcopy(model)(torch.ones(2, 5)).shape == (2, 3)


def test_a_parent_reads_what_its_attention_has_stored():
    class Storing(nn.Module):
        def forward(self, x):
            self.weights = F.dropout(x, 0.5 if self.training else 0.0)

    model = Net(lambda m, x: m.inner(x) or m.inner.weights, inner=Storing())
    assert lbd.mc_predict(model, torch.ones(2, 3)).variance.all()


def masks_by_vmap(m, x):
    h, at = m.drop(x), torch.arange(4)
    return h * torch.vmap(lambda i: (at <= i).to(x.device) & i.new_ones((), dtype=torch.bool))(at)


def counts_by_vmap(m, x):
    torch.vmap(lambda row: row.add_(1))(m.count)
    return m.drop(x) + m.count


# Each with whether the noise stays outside the transform.
TRANSFORMS = {
    "a mask": (masks_by_vmap, True),
    "a write to the state": (counts_by_vmap, True),
    "a large product": (lambda m, x: m.drop(torch.vmap(m.wide)(x.repeat(2, 1, 256))[0]), True),
    "a slope": (lambda m, x: m.drop(torch.func.grad(lambda x: x.sin().sum())(x)), True),
    "noise that goes in": (lambda m, x: torch.vmap(torch.detach)(m.drop(x)), False),
    "noise inside": (lambda m, x: torch.vmap(m.drop, randomness="different")(x), False),
    "its own noise inside": (
        lambda m, x: m.drop(x) + torch.vmap(torch.randn_like, randomness="different")(x),
        False,
    ),
    "a noisy slope": (lambda m, x: torch.func.grad(lambda x: m.drop(x).square().sum())(x), False),
    "a noisy tangent": (lambda m, x: torch.func.jvp(torch.sin, (x,), (m.drop(x),))[1], False),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_model_that_uses_torch_func(name):
    function, is_outside = TRANSFORMS[name]
    parts = {"wide": nn.Linear(1024, 128), "count": torch.zeros(4, 4)}
    model, x = Net(function, drop=nn.Dropout(0.4), **parts), torch.randn(4, 4)
    expected = in_training(model, x, count=300)
    if name == "a write to the state":
        expected -= torch.arange(300)[:, None, None]
    options = {"samples": 300, "output_kind": "regression"}
    assert_alike(lbd.mc_predict(model, x, **options), expected, 0.25)
    if is_outside:
        assert_alike(lbd.mc_predict(model, x, linearise=True, **options), expected, 0.25)
    else:
        with pytest.raises(RuntimeError, match=r"through torch\.vmap or torch\.func"):
            lbd.mc_predict(model, x, linearise=True, **options)
    assert not model.count.any()


def test_a_models_own_noise_is_refused_as_it_goes_into_vmap():
    model = Net(lambda m, x: F.dropout(x) + torch.vmap(torch.sin)(torch.randn(4, 4)))
    with pytest.raises(RuntimeError, match=r"noise of its own, by randn"):
        lbd.mc_predict(model, torch.ones(4, 4), linearise=True)


@pytest.mark.parametrize("linearise", [False, True])
def test_a_model_that_replaces_its_layers_is_left_whole(linearise):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.BigBirdForSequenceClassification(hf.BigBirdConfig(vocab_size=99, **sizes)).eval()
    before, ids = [*model.modules()], torch.randint(1, 99, (1, 6))
    with pytest.raises(RuntimeError, match=r"new BigBirdSelfAttention.*Call the model once"):
        lbd.mc_predict(model, ids, linearise=linearise)
    assert [*model.modules()] == before
    assert {getattr(m, "attention_type", "block_sparse") for m in before} == {"block_sparse"}
    model(ids)
    assert lbd.mc_predict(model, ids, linearise=linearise).variance.all()


@pytest.mark.parametrize("linearise", [False, True])
def test_a_layer_without_weights_may_be_made_in_each_call(linearise):
    def forward(m, x):
        m.drop = nn.Dropout()
        return m.drop(x)

    model = Net(forward)
    result = lbd.mc_predict(model, torch.ones(1, 50), samples=200, linearise=linearise)
    assert result.variance.mean().item() == pytest.approx(1, abs=0.02)
    assert not [*model.children()]


class Block(nn.Module):
    """No name says that it drops."""

    def __init__(self, form):
        super().__init__()
        self.form, self.q = form, 0.3

    def forward(self, x):
        if not self.training:
            return x
        match self.form:
            case "as LeViT":
                return x * torch.rand(len(x), 1).ge_(self.q).div(1 - self.q).detach()
            case "bernoulli":
                return torch.bernoulli(x * 0 + self.q) * x
            case "in place":
                x = x.clone()
                x *= x.new_empty(x.shape).bernoulli_(self.q)
                return x
            case "floor":
                return x * (torch.rand_like(x) + self.q).floor().type_as(x)
            case "masked_fill":
                return x.masked_fill(torch.rand(x.shape) < self.q, 0)
            case "where":
                return torch.where(torch.empty(4).uniform_() > self.q, x, 0.0)
            case "a random range":
                return x.masked_fill(torch.arange(4) < 4 * torch.rand(len(x), 1), 0)
            case "a random gain":
                return x * torch.rand(len(x), 1)
            case "a mask token":
                return x.masked_fill(torch.rand(x.shape) < self.q, 7.0)
        return x * (torch.rand(x.shape) > self.q) + torch.randn_like(x)


@pytest.mark.parametrize(
    "form", ["as LeViT", "bernoulli", "in place", "floor", "masked_fill", "where"]
)
def test_dropout_that_is_written_by_hand_is_on(form):
    model, x = nn.Sequential(Block(form), nn.Dropout(0.01)), torch.randn(8, 4)
    assert_alike(lbd.mc_predict(model, x, samples=400), in_training(model, x))


@pytest.mark.parametrize("form", ["a random range", "a random gain", "a mask token"])
def test_augmentation_stays_off(form):
    model, x = nn.Sequential(Block(form), nn.Dropout(0.1)), torch.randn(8, 4)
    assert_alike(lbd.mc_predict(model, x, samples=400), in_training(model[1], x))


def test_dropout_by_hand_beside_other_noise_is_refused():
    with pytest.raises(RuntimeError, match=r"'0' drops only in training mode"):
        lbd.mc_predict(nn.Sequential(Block("both"), nn.Dropout()), torch.ones(2, 4))


class Encoder(nn.Module):
    drop_rate = 0.3

    def forward(self, x):
        x = F.dropout(x, self.drop_rate, self.training)
        return x + 9 * torch.randn_like(x) if self.training else x


class EncoderWithAChild(Gated):
    drop_rate = 0.3

    def forward(self, x):
        x = self.inner(x) if self.drop_rate else x
        return x + 9 * torch.randn_like(x) if self.training else x


@pytest.mark.parametrize(("kind", "same"), [(Encoder, Functional), (EncoderWithAChild, Gated)])
def test_a_rate_does_not_turn_on_a_modules_other_noise(kind, same):
    x = torch.randn(8, 4)
    expected = in_training(nn.Sequential(same(), nn.Dropout(0.01)), x)
    assert_alike(lbd.mc_predict(nn.Sequential(kind(), nn.Dropout(0.01)), x, samples=400), expected)
