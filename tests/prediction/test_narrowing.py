"""Repeated samples compute only the rows that are read, and are the same as if they did all."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd._prediction import batches, predict
from tests.prediction.nets import NOISES, Net, assert_alike, each_noise, in_training

# Every dimension has one size, so that no mix-up of them shows in a shape.
SHAPE = 4, 4, 4
# Each takes the model, the last value and an earlier one.
STEPS = {
    "linear": lambda m, h, g: m.linear(h),
    "linear by keywords": lambda m, h, g: F.linear(input=h, weight=m.linear.weight),
    "noisy weights": lambda m, h, g: F.linear(h, g[0]),
    "a noisy bias": lambda m, h, g: F.linear(h, m.linear.weight, g[0, 0]),
    "a bias for each row": lambda m, h, g: F.linear(h, m.linear.weight, m.table[0]),
    "norm": lambda m, h, g: F.layer_norm(h, (4,), m.linear.bias),
    "norm of two dimensions": lambda m, h, g: F.layer_norm(h, (4, 4)),
    "Llama's norm": lambda m, h, g: h * (h.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "mean of rows": lambda m, h, g: h - h.mean(1, keepdim=True),
    "mean that moves a dimension": lambda m, h, g: h - h.mean(-1),
    "softmax": lambda m, h, g: h.softmax(-1),
    "softmax of rows": lambda m, h, g: F.softmax(h, dim=1),
    "gelu": lambda m, h, g: F.gelu(h),
    "relu in place": lambda m, h, g: (h.mT, F.relu(h, True))[0].softmax(1) + h,
    "adds in place": lambda m, h, g: h.add_(g * 2),
    "adds into": lambda m, h, g: (h.mT, torch.add(g * 1, 1, out=h))[0].softmax(1) + h,
    "residual": lambda m, h, g: h + g,
    "square": lambda m, h, g: h * h,
    "a table": lambda m, h, g: h + m.table,
    "broadcasts": lambda m, h, g: h + g[:, :1],
    "reads another row": lambda m, h, g: h + g[:, 2].sum(),
    "writes to a row": lambda m, h, g: (g[:, 0].mul_(2), h)[1],
    "casts": lambda m, h, g: h.to(g),
    "transposes": lambda m, h, g: h.transpose(0, 1),
}
PICKS = {
    "first": lambda y: y[:, 0],
    "last": lambda y: y[..., -1, :],
    "slices": lambda y: y[1:, ::2, :3],
    "a number": lambda y: y[-1, 2, 1],
    "an example": lambda y: y[1],
    "a column": lambda y: y[..., 0],
    "twice": lambda y: y[:, 0] * y[:, 0, :].add_(1),
    "two rows": lambda y: y[:, 0] - y[:, 1],
    "a new dimension": lambda y: y[None, 0],
    "a list": lambda y: y[:, [0, 2]],
    "a tensor's slice": lambda y: y[:, : torch.tensor(2)],
    "a bool": lambda y: y[True, 0],
    "nothing": lambda y: y[:, :0].sum() + y[0, 0],
    "strides": lambda y: y.contiguous().tanh()[:, 0].as_strided((4, 4), (16, 1)),
}


def assert_as_on_the_whole_tape(names, pick, monkeypatch):
    def forward(m, x):
        values = [m.drop(x).cumsum(1).cumsum(0)]  # So all of the noise is drawn in both.
        for name in names:
            values.append(STEPS[name](m, values[-1], values[max(len(values) - 3, 0)]))
        return PICKS[pick](values[-1])

    def sample():
        torch.manual_seed(0)
        model.calls = 0
        return lbd.mc_predict(model, x, samples=4).samples, model.calls

    table, x = nn.Parameter(torch.randn(SHAPE)), torch.randn(SHAPE)
    model = Net(forward, drop=nn.Dropout(), linear=nn.Linear(4, 4), table=table)
    found = sample()
    with monkeypatch.context() as patch:
        patch.setattr(predict, "narrowed", lambda tape: tape)
        torch.testing.assert_close(found, sample(), msg=f"{names}, then {pick}")


@pytest.mark.parametrize("pick", PICKS)
def test_each_step_before_each_pick(pick, monkeypatch):
    for name in STEPS:
        assert_as_on_the_whole_tape([name], pick, monkeypatch)


@pytest.mark.parametrize("is_batched", [True, False])
def test_random_programs(is_batched, monkeypatch):
    if not is_batched:
        monkeypatch.setattr(batches, "_CPU_BYTES", 0)
    rng, names = random.Random(is_batched), [*STEPS]
    for _ in range(150):
        assert_as_on_the_whole_tape(rng.choices(names, k=4), rng.choice([*PICKS]), monkeypatch)


def made_noisy(x):
    """A dropout of a constant is never narrowed."""
    return F.dropout(x, 1e-6)


@each_noise
def test_each_kind_of_noise(noise):
    model = Net(lambda m, x: m.noise(made_noisy(x))[:, 1, 1:], noise=NOISES[noise]())
    x = torch.randn(1, 2, 3, 4).repeat(2000, 1, 1, 1)
    expected = in_training(model, x, count=4).flatten(0, 1)
    result = lbd.mc_predict(model.eval(), x[:1], samples=8000, output=lambda y: y[0])
    assert_alike(result, expected, 0.1)
    assert model.calls <= 3 or "CausalBias" in noise  # A tape cannot see that being made.


def test_rows_that_share_a_mask_still_do():
    model = Net(lambda m, x: F.dropout1d(made_noisy(x))[:, :2, 0])
    samples = lbd.mc_predict(model, torch.ones(SHAPE), share_masks=True).samples
    assert torch.equal(samples, samples[:, :1].expand_as(samples))
    assert not torch.equal(samples[..., 0], samples[..., 1])


@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_a_language_models_head_is_repeated_for_the_picked_token_alone(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its products go uncounted.
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {"attention_dropout": 0.1, "intermediate_size": 8} if name == "Llama" else {}
    config = getattr(transformers, f"{name}Config")(vocab_size=60_000, **sizes, **own)
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(9, (1, 10))
    for _ in range(2):  # The first call has trial runs.
        with FlopCounterMode(display=False) as counter:
            lbd.mc_predict(model, ids, samples=30, output=lambda y: y.logits[:, -1])
    assert counter.get_total_flops() == pytest.approx((10 + 29) * 2 * 8 * 60_000, rel=0.05)
