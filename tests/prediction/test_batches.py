"""Samples run in batches from one run of the model, and have the distribution of a plain loop."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lbd
from bench.speed.memory import peak_bytes
from lbd._prediction import batches, products, tape
from tests.prediction.nets import NOISES, Net, assert_alike, each_noise, in_training


@pytest.fixture(params=["batched", "one at a time"])
def _both_sizes(request, monkeypatch):
    if request.param != "batched":
        monkeypatch.setattr(batches, "_CPU_BYTES", 0)


@each_noise
def test_each_kind_of_noise(noise):
    head = nn.Linear(24, 3)
    model = Net(lambda m, x: m.head(m.noise(x).flatten(1)), noise=NOISES[noise](), head=head)
    x = torch.randn(1, 2, 3, 4).repeat(500, 1, 1, 1)
    expected = in_training(model, x, count=4).flatten(0, 1)[:, None].expand(-1, 2, -1)
    result = lbd.mc_predict(model.eval(), x[:2], samples=2000)
    assert_alike(result, expected, 0.1)
    assert model.calls <= 3
    pair = result.samples[:, :, 0].T
    assert torch.corrcoef(pair)[0, 1].abs() < 0.1  # Each example has its own noise.


def add_in_place(m, x):
    h = x * 2
    h += m.drop(h).tanh()
    return h


def fill_a_buffer(m, x):
    out = torch.zeros(2, *x.shape)
    out[0], out[1] = m.drop(x), x
    return out.sum(0)


def write_through_a_view(m, x):
    h = x * 2
    h[:, 1:].add_(m.drop(x)[:, :-1])
    return h


def edit_a_constant_later(m, x):
    h = x + 1
    y = m.drop(x) * h
    h.mul_(5)
    return y + h


def drop_as_a_statement(m, x):
    h = x * 2
    F.dropout(h, 0.4, m.training, inplace=True)
    return h


def write_through_data(m, x):
    h = m.drop(x)
    h.data.mul_(3)
    return h


def edit_a_constants_data(m, x):
    h = x + 1
    y = m.drop(x) * h
    h.data.mul_(5)
    return y


def write_through_a_reshape(m, x):
    h = torch.randn_like(m.drop(x).T)
    h.reshape(-1).zero_()  # A copy here, but a view if h were contiguous.
    return h


def own_autocast(m, x):
    with torch.autocast("cpu"):
        return (m.drop(x) @ x.T).float()


def out_of_sight(m, x):
    h = m.drop(x)
    with torch._C.DisableTorchFunction():
        h = h * 2
    return h + m.drop(x)


def filled_out_of_sight(m, x):
    h, out = m.drop(x), torch.empty(x.shape)
    with torch._C.DisableTorchFunction():
        out.copy_(h)
    return out + m.drop(x)


# Each with whether one run of the model is enough.
PROGRAMS = {
    "mixes examples": (lambda m, x: m.drop(x) - m.drop(x).mean(0), True),
    "all pairs": (lambda m, x: m.drop(x) @ m.drop(x).T, True),
    "examples last": (lambda m, x: m.drop(x.T).softmax(0), True),
    "a scalar": (lambda m, x: m.drop(x).sum(), True),
    "its own noise": (lambda m, x: m.drop(x) + torch.randn(4, 4), True),
    "its own mask": (lambda m, x: m.drop(x) * torch.ones(4, 1).bernoulli_(0.5), True),
    "noisy weights": (lambda m, x: F.linear(x, m.drop(x), m.drop(x[0])), True),
    "noisy indices": (lambda m, x: x[m.drop(x).argmax(1)], True),
    "a cast constant": (lambda m, x: (h := m.drop(x)) + x.type_as(h), True),
    "adds in place": (add_in_place, True),
    "fills a buffer": (fill_a_buffer, True),
    "drops as a statement": (drop_as_a_statement, True),
    "writes through data": (write_through_data, True),
    "its own autocast": (own_autocast, True),
    "writes through a reshape": (write_through_a_reshape, True),
    "rates for each example": (lambda m, x: lbd.functional.dropout(x, x[:, :1].tanh()), True),
    "noisy rates": (lambda m, x: lbd.functional.dropout(x, 9 * (m.drop(x) != 0).float()), True),
    "edits a constant's data": (edit_a_constants_data, False),
    "nested": (lambda m, x: torch.cat(m.drop(torch.nested.as_nested_tensor(x)).unbind()), False),
    "writes through a view": (write_through_a_view, False),
    "edits a constant later": (edit_a_constant_later, False),
    "branches": (lambda m, x: h if (h := m.drop(x))[0, 0] else h + 3, False),
    "reads a number": (lambda m, x: x * m.drop(x).sum().item(), False),
    "selects": (lambda m, x: (h := m.drop(x)) * len(h[h > 0]), False),
    "goes through numpy": (lambda m, x: torch.from_numpy(m.drop(x).numpy() * 2), False),
    "Python's generator": (lambda m, x: m.drop(x) + 4 * random.random(), False),
    "numpy's generator": (lambda m, x: m.drop(x) + 4 * np.random.rand(), False),
    "an extension": (out_of_sight, False),
    "an extension that fills": (filled_out_of_sight, False),
}


@pytest.mark.usefixtures("_both_sizes")
@pytest.mark.parametrize("name", PROGRAMS)
def test_whatever_the_model_does_with_its_noise(name):
    random.seed(0), np.random.seed(0)
    function, is_taped = PROGRAMS[name]
    model, x = Net(function, drop=nn.Dropout(0.4)), torch.randn(4, 4)
    expected = in_training(model, x, count=300)
    assert_alike(lbd.mc_predict(model, x, samples=300, output_kind="regression"), expected, 0.25)
    assert (model.calls == 1) == is_taped


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("form", ["batch first", "time first", "packed", "converted"])
def test_recurrent_layers(kind, form):
    def forward(m, x):
        if form == "packed":
            return m.rnn(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data
        y, state = m.rnn(x)
        return torch.cat([y.flatten(), state[-1].flatten()])

    rnn = kind(4, 5, 3, dropout=0.4, bidirectional=True, batch_first=form == "batch first")
    model, x = Net(forward, rnn=rnn), torch.randn(3, 2, 4)
    expected = in_training(model, x, count=200)
    if form == "converted":
        lbd.convert(model, "frozen")
    assert_alike(lbd.mc_predict(model.eval(), x, samples=200), expected, 0.2)
    assert model.calls == 1


@pytest.mark.usefixtures("_both_sizes")
def test_what_no_noise_reaches_is_computed_once():
    def forward(m, x):
        return m.head(m.drop(m.first(x))) + m.beside(x)

    parts = {"first": nn.Linear(50, 20), "beside": nn.Linear(50, 2), "head": nn.Linear(20, 2)}
    with FlopCounterMode(display=False) as counter:
        lbd.mc_predict(Net(forward, drop=nn.Dropout(), **parts), torch.randn(3, 50))
    assert counter.get_total_flops() == 2 * 3 * (50 * 20 + 50 * 2 + 30 * 20 * 2)


def test_memory_is_bounded_whatever_the_batch_and_the_samples(monkeypatch):
    monkeypatch.setattr(batches, "_CPU_BYTES", bound := 2**21)
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 2))

    def peak(rows, samples):
        x, options = torch.randn(rows, 4), {"samples": samples, "keep_samples": False}
        return peak_bytes(lambda: lbd.mc_predict(model, x, **options), x.device)

    assert bound / 2 < peak(16, 100) < 1.1 * bound
    assert peak(160, 10) < 1.1 * 2 * 160 * 2048 * 4  # That of one forward pass.


def test_weights_that_are_unpacked_on_the_way_are_not_all_kept(monkeypatch):
    def forward(m, x):
        for weight in m.packed:
            x = m.drop(x) @ weight.float()
        return x

    monkeypatch.setattr(tape, "_MOST_LATE_BYTES", size := 2**18)
    model = Net(forward, drop=nn.Dropout(), packed=torch.eye(256).char().repeat(20, 1, 1))
    x = torch.randn(1, 256)
    assert peak_bytes(lambda: lbd.mc_predict(model, x, samples=3), x.device) < 5 * size


def test_a_function_that_picks_the_output_may_hold_tensors():
    model, classes = Net(lambda m, x: m.drop(x), drop=nn.Dropout()), torch.tensor([0, 2])
    result = lbd.mc_predict(model, torch.ones(4, 3), output=lambda y: y[:, classes])
    assert (result.samples.shape, model.calls) == ((30, 4, 2), 1)


def test_a_seed_repeats_from_the_first_call():
    model, x = nn.Sequential(NOISES["attention"](), nn.Dropout()), torch.randn(2, 2, 3, 4)
    results = [(torch.manual_seed(1), lbd.mc_predict(model, x).samples)[1] for _ in range(2)]
    assert torch.equal(*results)
    assert len(results[0].unique(dim=0)) == 30


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
def test_the_faster_product_is_torchs(bias, monkeypatch):
    monkeypatch.setattr(products, "_is_faster", lambda: True)
    layer = nn.Linear(96, 130, bias).requires_grad_(False)
    leaf, upstream = torch.randn(96, 70, 5, requires_grad=True), torch.randn(130).expand(5, 70, -1)
    x = leaf.permute(2, 1, 0)
    ours, theirs = products.linear(x, layer.weight, layer.bias), layer(x)
    assert type(ours.grad_fn) is not type(theirs.grad_fn)
    results = [(y.relu_(), torch.autograd.grad(y, leaf, upstream, True)) for y in (ours, theirs)]
    torch.testing.assert_close(*results)
