"""mc_predict(linearise=True) is exact for a model that is linear in its noise."""

import copy

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lbd
from lbd._prediction import gradients
from tests import models
from tests.prediction.nets import NOISES, Functional, Net, assert_alike, each_noise, in_training


def linearised(model, *args, **options):
    return lbd.mc_predict(model, *args, linearise=True, **options)


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_variance_of_a_linear_model_is_exact(outputs, dtype):
    model, x = nn.Sequential(nn.Dropout(0.2), nn.Linear(9, outputs)).to(dtype), torch.randn(6, 9)
    result = linearised(model, x := x.to(dtype))
    variance = x.square() @ model[1].weight.square().T * 0.2 / 0.8
    torch.testing.assert_close((result.mean, result.variance), (model[1](x), variance))
    low, high = result.interval(noise_std=0.5, level=0.9)
    normal = torch.distributions.Normal(model[1](x), (variance + 0.25).sqrt())
    torch.testing.assert_close(normal.cdf(low), torch.full_like(low, 0.05))
    torch.testing.assert_close(normal.cdf(high), torch.full_like(low, 0.95))


@each_noise
def test_each_kind_of_noise(noise):
    model = nn.Sequential(NOISES[noise](), nn.Flatten(), nn.Linear(24, 3))
    x = torch.randn(2, 2, 3, 4)
    expected = in_training(model, x.repeat(10_000, 1, 1, 1), count=1).view(-1, 2, 3)
    result = linearised(model.eval(), x, samples=10_000)
    assert_alike(result, expected, 0.04)
    ours, theirs = (torch.corrcoef(own[:, 1].T) for own in (result.samples, expected))
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)


@pytest.mark.parametrize("to", [None, "learnable"])
def test_the_dropout_between_recurrent_layers(to):
    model = Net(lambda m, x: m.rnn(x)[0][-1], rnn=nn.LSTM(4, 8, 2, dropout=0.2))
    if to:
        lbd.convert(model, to, learn="all")
    x = torch.randn(3, 2, 4)
    expected = in_training(model, x.repeat(1, 2000, 1), count=1).view(-1, 2, 8)
    assert_alike(linearised(model.eval(), x), expected, 0.1)


@pytest.mark.parametrize(
    ("head", "outputs", "kind"),
    [
        (torch.clone, 1, None),
        (torch.clone, 2, None),
        (torch.clone, 7, None),
        (torch.clone, 2, "binary_logits"),
        (lambda y: y.softmax(-1), 2, None),
        (lambda y: y.softmax(-1), 4, None),
        (lambda y: y.softmax(-1), 16, None),
        (lambda y: y.log_softmax(-1), 2, "log_probs"),
        (lambda y: y.log_softmax(-1), 4, "log_probs"),
        (F.logsigmoid, 1, "log_probs"),
        (torch.sigmoid, 3, None),
        (lambda y: y.sigmoid()[:, 0], 1, None),
        (torch.clone, 3, "binary_logits"),
        (lambda y: y.view(-1, 3, 2, 2), 12, None),
        (lambda y: y.view(-1, 2, 3).softmax(-1), 6, None),
    ],
)
def test_each_kind_of_output(head, outputs, kind):
    model = Net(
        lambda m, x: head(m.last(m.drop(x))), drop=nn.Dropout(), last=nn.Linear(80, outputs)
    )
    x = 2 * torch.randn(3, 80)
    ours = linearised(model, x, output_kind=kind, samples=4000)
    theirs = lbd.mc_predict(model, x, output_kind=kind, samples=4000)
    assert ours.samples.shape == theirs.samples.shape
    for name in ("probs", "predictive_entropy", "mutual_information"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0.025, rtol=0)
    assert theirs.mutual_information.min() > 0.04
    assert all(own.is_contiguous() for own in (ours.samples, ours.mean, ours.probs, theirs.probs))
    assert_alike(ours, theirs.samples, 0.1)


@pytest.mark.parametrize("shared", [0.0, 20.0])
def test_two_classes_agree_with_the_integral_over_their_gap(shared):
    """Noise that moves both logits alike changes no probability."""
    weight = torch.tensor([[1.0, 0.0, shared], [0.0, 1.0, shared]])
    model = Net(lambda m, x: m.drop(x) @ weight.T, drop=nn.Dropout(0.2))
    x = torch.tensor([[0.5, 0.2, 1.0], [3.0, -1.0, 1.0], [4.0, 5.0, 1.0]])
    z = torch.linspace(-8, 8, 4001)[:, None]
    probs = (x[:, 0] - x[:, 1] + z * x[:, :2].norm(dim=1) / 2).sigmoid()
    expected = (probs * (-z.square() / 2).softmax(0)).sum(0)
    torch.testing.assert_close(linearised(model, x).probs[:, 0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("head", [torch.sigmoid, lambda y: y.softmax(-1)])
def test_probabilities_that_have_rounded_to_0_and_1(head):
    model = Net(lambda m, x: head(m.drop(x)), drop=nn.Dropout(0.01))
    result = linearised(model, torch.tensor([[200.0, -200.0], [30.0, 0.0]]))
    assert result.mutual_information.max() < 1e-4
    torch.testing.assert_close(result.probs[0], torch.tensor([1.0, 0.0]))


def mixes(m, x):
    h = m.drop(x)
    return h.sum((1, 2)) - h.roll(1, 0)[:, 0].sum(1) / 2


# Each is linear, and takes [N, 4, 2].
LAYOUTS = {
    "examples second": lambda m, x: m.drop(x.transpose(0, 1)).sum((0, 2)),
    "flattened": lambda m, x: m.drop(x.flatten(0, 1)).view(len(x), -1).sum(1),
    "flattened time first": lambda m, x: (
        m.drop(x.transpose(0, 1).flatten(0, 1)).view(4, -1, 2).sum((0, 2))
    ),
    "no examples": lambda m, x: (x * m.drop(torch.ones(4, 2))).sum((1, 2)),
    "mixes examples": mixes,
    "an unused dropout": lambda m, x: (m.drop(x[0, 0, 0]), m.drop(x).sum((1, 2)))[1],
    "adds in place": lambda m, x: x.add_(m.drop(x)).sum((1, 2)),
    "frozen": lambda m, x: torch.no_grad()(lambda: m.drop(x) * 2)().sum((1, 2)),
    "detached": lambda m, x: (m.drop(x).detach() + m.drop(x).data + m.drop(x)).sum((1, 2)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_wherever_the_examples_are(name):
    """With 4 examples, only a trial tells them from the 4 steps. One model meets each size."""
    model = Net(LAYOUTS[name], drop=nn.Dropout(0.2))
    for rows in (4, 4, 3, 1, 8):
        x = torch.randn(rows, 4, 2) * 2 ** torch.arange(rows)[:, None, None]
        expected = lbd.mc_predict(model, x, samples=4000).variance
        torch.testing.assert_close(linearised(model, x).variance, expected, rtol=0.12, atol=0)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda h, order: h[torch.tensor(order)],
        lambda h, order: h[order],
        lambda h, order: torch.stack([h[i] for i in order]),
        lambda h, order: torch.stack([*map(h.unbind().__getitem__, order)]),
    ],
)
def test_a_proof_does_not_outlast_the_order_of_the_examples(reorder):
    model = Net(lambda m, x, order: reorder(m.drop(x), order).sum(1), drop=nn.Dropout())
    x = torch.randn(3, 5)
    for order in ([0, 1, 2], [2, 0, 1]):
        torch.testing.assert_close(linearised(model, x, order).variance, x[order].square().sum(1))


@pytest.mark.parametrize("to", [None, "learnable", "variational"])
def test_a_transformer_takes_one_backward_pass_for_each_output(to, monkeypatch):
    rates = {"hidden_dropout_prob": 0.02, "attention_probs_dropout_prob": 0.02}
    model, inputs = models.bert(initializer_range=0.1, **rates), models.text()
    if to:
        lbd.convert(model, to)
    model(**inputs).logits.sum().backward()
    model.classifier.requires_grad_(False)
    before = [(p.grad is None or p.grad.clone(), p.requires_grad) for p in model.parameters()]
    first, grad, passes = linearised(model, **inputs), torch.autograd.grad, []
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: passes.append(grad(*a, **k)))
    result = linearised(model, **inputs)
    assert len(passes) == 2
    assert torch.equal(result.mutual_information, first.mutual_information)
    assert not any(x.requires_grad for x in (result.mean, result.variance, result.samples))
    after = [(p.grad is None or p.grad, p.requires_grad) for p in model.parameters()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert_alike(result, lbd.mc_predict(model, **inputs, samples=1500).samples, 0.2)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_layer_after_a_dropout_is_refused():
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 3), nn.Dropout())
    with pytest.raises(RuntimeError, match=r"quantized.*no gradient"):
        linearised(torch.ao.quantization.quantize_dynamic(model), torch.randn(2, 4))


@pytest.mark.parametrize("how", ["built in inference mode", "offloaded", "traced"])
def test_weights_that_are_not_plain(how):
    model = nn.Sequential(Functional(), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    expected = linearised(model, x := torch.randn(2, 4)).variance
    if how == "offloaded":
        model = accelerate.cpu_offload(model, torch.device("cpu"))
    elif how == "traced":
        model = torch.fx.symbolic_trace(model)
    else:
        model = torch.inference_mode()(copy.deepcopy)(model)
    torch.testing.assert_close(linearised(model, x).variance, expected)
    assert_alike(lbd.mc_predict(model, x, samples=300), linearised(model, x, samples=2000).samples)


def test_too_many_outputs_are_refused_before_any_backward_pass(monkeypatch):
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(5, 1000)), torch.randn(3, 5)
    few = linearised(model, x, output=lambda logits: logits.topk(5).values)
    assert few.probs.shape == (3, 5)
    monkeypatch.delattr(torch.autograd, "grad")
    with pytest.raises(ValueError, match=r"at most 128.*\(3, 1000\).*topk"):
        linearised(model, x)
    monkeypatch.setattr(gradients, "_MOST_BYTES", 100)
    with pytest.raises(ValueError, match=r"GiB of gradients.*fewer examples"):
        linearised(model, x, output=lambda logits: logits[:, :9])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (mixes, "reaches several rows.*fewer examples"),
        (lambda m, x: (m.drop(x) + torch.randn_like(x))[:, 0], "noise of its own, by randn_like"),
        (lambda m, x: torch.inference_mode()(m.drop)(x)[:, 0], "inference_mode"),
        (lambda m, x: torch.inference_mode()(torch.tanh)(m.drop(x))[:, 0], "inference_mode"),
        (lambda m, x: checkpoint(m.drop, x, use_reentrant=False)[:, 0], "checkpointing"),
        (lambda m, x: checkpoint(m.drop, m.drop(x), use_reentrant=True)[:, 0], "checkpointing"),
        (lambda m, x: torch.tensor(m.drop(x).tolist())[:, 0], "no gradient"),
        (lambda m, x: (m.drop(x), x[:, 0])[1], "No gradient leads"),
        (lambda m, x: torch.autograd.grad(m.drop(x.requires_grad_()).sum(), x), "through grad"),
        (lambda m, x: m.drop(x).exp().add_(1)[:, 0], "backward pass, which failed"),
    ],
)
def test_what_gradients_cannot_answer_is_refused(function, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        linearised(Net(function, drop=nn.Dropout()), torch.randn(200, 4, 2))
