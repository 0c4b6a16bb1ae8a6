import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical

import lbd


class Function(nn.Module):
    """Applies a function to a masked input."""

    def __init__(self, function, drop=None):
        super().__init__()
        self.function, self.drop = function, drop or lbd.LearnableDropout(0.4)

    def forward(self, x, **kwargs):
        return self.function(self.drop(x), **kwargs)


@pytest.mark.parametrize(
    ("shape", "class_dim", "dim"),
    [((5, 3), None, -1), ((2, 6, 3), None, -1), ((2, 3, 4, 5), None, 1), ((2, 3, 6), 1, 1)],
)
@pytest.mark.parametrize("head", [torch.clone, F.softmax, F.log_softmax])
def test_the_summaries(shape, class_dim, dim, head):
    x, options = torch.randn(shape), {"class_dim": class_dim, "samples": 12}
    model = Function(head if head is torch.clone else lambda h: head(h, dim))
    torch.manual_seed(1)
    result = lbd.mc_predict(model, x, **options)
    samples = result.samples
    assert samples.shape == (12, *shape)
    torch.testing.assert_close(result.mean, samples.mean(0))
    torch.testing.assert_close(result.variance, samples.var(0, correction=0))
    last = samples.movedim(dim % len(shape) + 1, -1)
    each = Categorical(probs=last) if head is F.softmax else Categorical(logits=last)
    entropy = Categorical(each.probs.mean(0)).entropy()
    torch.testing.assert_close(result.probs.movedim(dim, -1), each.probs.mean(0))
    torch.testing.assert_close(result.predictive_entropy, entropy)
    torch.testing.assert_close(result.mutual_information, entropy - each.entropy().mean(0))

    torch.manual_seed(1)
    streamed = lbd.mc_predict(model, x, keep_samples=False, **options)
    assert torch.equal(streamed.mutual_information, result.mutual_information)
    with pytest.raises(AttributeError, match="keep_samples"):
        _ = streamed.samples


@pytest.mark.parametrize(
    ("shape", "summary"), [((5,), (5,)), ((5, 1), (5,)), ((2, 1, 3, 4), (2, 3, 4))]
)
def test_one_logit_is_binary(shape, summary):
    result = lbd.mc_predict(Function(torch.clone), torch.randn(shape))
    expected = Bernoulli(result.samples.sigmoid().mean(0)).entropy().view(summary)
    torch.testing.assert_close(result.predictive_entropy, expected)


def test_variance_survives_a_large_mean_and_a_narrow_dtype():
    result = lbd.mc_predict(Function(lambda h: h + 1e4), torch.ones(2000), samples=50)
    assert result.variance.mean() == pytest.approx(0.4 / 0.6 * 49 / 50, abs=0.01)
    result = lbd.mc_predict(Function(torch.clone), torch.ones(2000).bfloat16(), samples=400)
    assert result.samples.dtype == torch.bfloat16
    torch.testing.assert_close(result.mean, result.samples.float().mean(0))


def test_streaming_keeps_no_samples():
    model = Function(torch.clone)
    result = lbd.mc_predict(model, torch.randn(4, 3), samples=2000, keep_samples=False)
    assert len(pickle.dumps(result)) < 5000


@pytest.mark.parametrize("share_masks", [False, True])
@pytest.mark.parametrize("fail", [False, True])
def test_batch_norm_is_frozen_and_everything_is_put_back(fail, share_masks):
    def head(h):
        if fail:
            raise KeyboardInterrupt
        return h

    model = nn.Sequential(
        nn.Dropout(0.5, inplace=True).eval(), nn.BatchNorm1d(3), nn.Tanh().eval(), Function(head)
    )
    flags, x = [module.training for module in model.modules()], torch.ones(4, 3)
    try:
        assert not lbd.mc_predict(model, x, share_masks=share_masks).mean.requires_grad
    except KeyboardInterrupt:
        assert fail
    assert [module.training for module in model.modules()] == flags
    assert not any(module._forward_hooks for module in model.modules())
    assert (model[1].num_batches_tracked, x.sum()) == (0, 12)
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("to", [None, "learnable", "variational"])
def test_the_transformer_fast_path_is_defeated(to):
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0.0 if to == "variational" else 0.1, batch_first=True
    )
    model = nn.TransformerEncoder(layer, 2).eval()
    if to:
        lbd.convert(model, to)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    result = lbd.mc_predict(model, torch.randn(2, 5, 8), src_key_padding_mask=padding)
    assert (result.variance > 0).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dropout(0.5, inplace=True),
        lambda: nn.Dropout1d(0.5),
        lambda: lbd.LearnableDropout(0.5, num_features=4),
        lambda: lbd.LearnableDropout1d(0.5),
        lambda: lbd.VariationalLinear(4, 2, init_log_sigma2=0),
        lambda: lbd.VariationalConv1d(3, 2, 2, init_log_sigma2=0),
    ],
)
def test_shared_noise_is_one_function_with_the_same_moments(build):
    layer, x = build(), torch.linspace(0.5, 1, 12).view(1, 3, 4).repeat(2, 1, 1)
    shared, apart = (lbd.mc_predict(layer, x, samples=1000, share_masks=s) for s in (True, False))
    torch.testing.assert_close(shared.samples[:, 0], shared.samples[:, 1])
    assert not torch.allclose(apart.samples[:, 0], apart.samples[:, 1])
    assert ((shared.mean - apart.mean).abs() < 0.22 * apart.variance.sqrt()).all()
    torch.testing.assert_close(shared.variance, apart.variance, rtol=0.3, atol=0)


@pytest.mark.parametrize("to", [None, "frozen"])
def test_masks_are_shared_along_the_batch_of_a_sequence_first_model(to):
    model, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 1, 8).repeat(1, 3, 1)
    if to:
        lbd.convert(model, to)
    compiled = torch.compile(nn.Sequential(model).eval(), backend="eager")
    compiled(x)
    result = lbd.mc_predict(compiled, x, share_masks=True)
    torch.testing.assert_close(result.samples[:, :, 0], result.samples[:, :, 2])
    assert (result.variance > 0).all()


def test_masks_that_cannot_be_shared():
    x = torch.ones(6, 4)
    for model in (lbd.LearnableDropout(batch_dim=None), Function(lambda h: h.view(3, 8))):
        with pytest.raises(ValueError, match=r"(?i)leave out share_masks"):
            lbd.mc_predict(model, x, share_masks=True)


class Idle(nn.Module):
    def __init__(self, drop, draws):
        super().__init__()
        self.drop, self.draws = drop, draws

    def forward(self, x):
        torch.rand(self.draws)
        return F.dropout(x, 0.0, self.training)


@pytest.mark.parametrize(
    "model",
    [nn.Linear(3, 2), nn.Dropout(0), Idle(nn.Dropout(), 0), Idle(None, 1)],
    ids=["no dropout", "rate 0", "never called", "idle draws"],
)
@pytest.mark.parametrize("linearise", [False, True])
def test_nothing_random_is_an_error(model, linearise):
    with pytest.raises(RuntimeError, match=r"Nothing random ran.*lbd\.convert"):
        lbd.mc_predict(model, torch.ones(4, 3), linearise=linearise)


def test_noise_that_ran_to_no_effect_is_not_an_error():
    assert not lbd.mc_predict(nn.Dropout(), torch.zeros(4, 3)).variance.any()
    for linearise in (False, True):
        assert not lbd.mc_predict(nn.Dropout(1), torch.ones(4, 3), linearise=linearise).mean.any()


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda h: {"aux": None, "out": h}, None),
        (lambda h: {"loss": h.sum(), "logits": h}, None),
        (lambda h: {"a": h.sum(), "b": h}, "b"),
        (lambda h: {"a": h.sum(), "b": h}, 1),
        (lambda h: (h.sum(), h), -1),
        (lambda h: [[h]], lambda result: result[0][0]),
    ],
)
def test_picking_the_output(wrap, output):
    assert lbd.mc_predict(Function(wrap), x=torch.ones(4, 3), output=output).mean.shape == (4, 3)


def test_arguments_whose_names_are_taken():
    model = Function(lambda h, samples, model: h[:samples, :model])
    result = lbd.mc_predict(model, torch.ones(4, 3), model=1, model_kwargs={"samples": 2})
    assert result.samples.shape == (30, 2, 1)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda h: (h, h), {}, "a tuple.*output="),
        (lambda h: {"a": h}, {"output": "b"}, "with 'a'.*output='b'"),
        (lambda h: h, {"output": 0}, "output=0"),
        (lambda h: h.argmax(1), {}, "int64"),
        (lambda h: h[h > 0], {}, "fixed shape"),
        (lambda h: h, {"samples": 1}, "2 or more"),
        (lambda h: h, {"linearise": True, "share_masks": True}, "one of the two"),
        (lambda h: h, {"class_dim": 2}, "class_dim is 2"),
    ],
)
def test_misuse(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lbd.mc_predict(Function(function), torch.ones(4, 3), **options)
