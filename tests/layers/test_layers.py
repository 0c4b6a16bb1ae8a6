import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import lbd
from bench.speed.memory import saved_bytes

CHANNEL_LAYERS = [
    (lbd.LearnableDropout1d, nn.Dropout1d, (40, 6, 5), 1),
    (lbd.LearnableDropout1d, nn.Dropout1d, (60, 5), 0),
    (lbd.LearnableDropout2d, nn.Dropout2d, (40, 6, 3, 2), 1),
    (lbd.LearnableDropout2d, nn.Dropout2d, (40, 6, 3), 1),
    (lbd.LearnableDropout3d, nn.Dropout3d, (40, 6, 2, 3, 2), 1),
    (lbd.LearnableDropout3d, nn.Dropout3d, (60, 2, 3, 2), 0),
]


@pytest.mark.parametrize("learn", [True, False])
def test_it_drops_at_its_rate_and_keeps_the_mean(learn):
    drop, x = lbd.LearnableDropout(0.2, learn=learn, inplace=True), torch.ones(1000, 500)
    y = drop(x)
    assert isinstance(drop, nn.Dropout)
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.002)
    assert y.mean().item() == pytest.approx(1, abs=0.003)
    assert x.all()
    assert not torch.equal(drop(x), y)
    assert drop.eval()(x) is x


@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_each_feature_has_its_own_rate(dim):
    drop = lbd.LearnableDropout(0.5, num_features=3, dim=dim)
    rates = torch.tensor([0.1, 0.5, 0.8])
    drop.keep_logit.data = (1 - rates).logit()
    y = drop(torch.ones(3, 200, 200).movedim(0, dim).contiguous())
    torch.testing.assert_close(
        (y == 0).movedim(dim, 0).float().mean((1, 2)), rates, atol=0.01, rtol=0
    )
    torch.testing.assert_close(drop.drop_prob, rates)


@pytest.mark.parametrize(("layer", "stock", "shape", "dim"), CHANNEL_LAYERS)
def test_channel_layers_drop_whole_channels(layer, stock, shape, dim):
    drop = layer(0.5, num_features=shape[dim])
    y = drop(torch.ones(shape))
    assert isinstance(drop, stock)
    assert y.shape == shape
    assert set(y.flatten(dim + 1).mean(-1).flatten().tolist()) == {0, 2}
    y.mul_(2).sum().backward()
    assert drop.keep_logit.grad.shape == (shape[dim],)


def test_channel_masks_do_not_depend_on_the_memory_format():
    drop, x, outputs = lbd.LearnableDropout2d(0.5), torch.randn(4, 6, 3, 3), []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(1)
        outputs.append(drop(x.to(memory_format=memory_format)))
        assert outputs[-1].is_contiguous(memory_format=memory_format)
    assert torch.equal(*outputs)


@pytest.mark.parametrize("layer", [lbd.LearnableDropout, lbd.LearnableDropout2d])
def test_channels_last_is_not_copied(layer):
    x = torch.randn(4, 6, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    drop, upstream = layer(0.5), torch.ones_like(x)
    drop(x)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(drop(x), [x, drop.keep_logit], upstream)
    names = {event.name for event in profile.events()}
    assert "aten::empty_like" in names
    assert "aten::copy_" not in names


def test_no_mask_is_saved():
    x = torch.randn(100, 100, requires_grad=True)
    assert saved_bytes(lambda: lbd.LearnableDropout(0.5, learn=False)(x)) == 0
    assert saved_bytes(lambda: lbd.LearnableDropout(0.5).requires_grad_(False)(x)) == 0
    assert saved_bytes(lambda: lbd.LearnableDropout(0.5)(x)) == x.nbytes


def test_a_frozen_layer_has_no_state_and_takes_the_end_rates():
    x = torch.randn(4, 4, requires_grad=True)
    assert lbd.LearnableDropout(0, learn=False)(x) is x
    drop = lbd.LearnableDropout(1, learn=False)
    assert not drop.state_dict()
    assert drop.drop_prob.tolist() == [1]
    y = drop(x)
    y.sum().backward()
    assert not y.any()
    assert not x.grad.any()


def test_assigning_p_resets_the_rate_and_zero_turns_it_off():
    drop, x = lbd.LearnableDropout(0.1, num_features=2), torch.ones(3, 2)
    parameter = drop.keep_logit
    drop.p = 0.25
    assert (drop.p, type(drop.p), drop.keep_logit is parameter) == (0.25, float, True)
    torch.testing.assert_close(drop.drop_prob, torch.full((2,), 0.25))
    with pytest.raises(ValueError, match="learn=False"):
        drop.p = 1
    assert drop.p == 0.25
    drop.p = 0
    assert drop(x) is x
    assert not drop.drop_prob.any()
    assert lbd.kl_divergence(drop) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casting_the_model_leaves_the_logits_in_float32(dtype):
    model = nn.Sequential(nn.Linear(2, 2), lbd.LearnableDropout(0.123))
    model(torch.ones(3, 2)).sum().backward()
    before = copy.deepcopy(model[1].state_dict()), model[1].keep_logit.grad.clone()
    model.to(dtype).type(dtype)
    assert model[0].weight.dtype == dtype
    after = model[1].state_dict(), model[1].keep_logit.grad
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_state_survives_a_checkpoint_and_a_pickle():
    drop = lbd.LearnableDropout(0.2, prior=0.4)
    drop(torch.ones(2, 7))
    drop.keep_logit.data += 1
    torch.save(drop.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh = lbd.LearnableDropout(0.9)
    fresh.load_state_dict(state := torch.load(file))
    fresh(torch.ones(2, 3))
    assert list(state) == ["keep_logit", "prior_logit", "feature_count"]
    for twin in (fresh, pickle.loads(pickle.dumps(drop))):
        assert lbd.kl_divergence(twin) == lbd.kl_divergence(drop)


def test_building_on_the_meta_device():
    with torch.device("meta"):
        drop = lbd.LearnableDropout(0.2, num_features=3)
        drop(torch.ones(2, 3)).sum().backward()
    drop.eval().to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(
        drop.state_dict(), lbd.LearnableDropout(0.2, num_features=3).state_dict()
    )


def test_a_parametrised_logit():
    drop = lbd.LearnableDropout(0.5)
    parametrize.register_parametrization(drop, "keep_logit", nn.Softplus())
    lbd.arm_loss(drop, lambda: drop(torch.ones(8, 3)).sum(1).sin()).backward()
    assert drop.parametrizations.keep_logit.original.grad.any()
    assert len(lbd.param_groups(drop)[1]["params"]) == 1


@pytest.mark.parametrize("learn", [True, False])
def test_a_gradient_penalty_can_be_differentiated(learn):
    drop, x = lbd.LearnableDropout(0.3, learn=learn), torch.randn(3, 4).double().requires_grad_()

    def function(x):
        torch.manual_seed(1)
        return drop(x).sin()

    with lbd.use_backend("reference"):
        assert torch.autograd.gradgradcheck(function, x)


def test_the_logit_gradient_cannot():
    drop = lbd.LearnableDropout(0.3)
    loss = drop(torch.randn(3, 4)).square().sum()
    (plain,) = torch.autograd.grad(loss, drop.keep_logit, retain_graph=True)
    (gradient,) = torch.autograd.grad(loss, drop.keep_logit, create_graph=True)
    assert gradient == plain
    with pytest.raises(RuntimeError, match="cannot itself be differentiated"):
        gradient.backward()


def test_a_collapsed_rate_is_reported_once_on_the_switch_to_eval():
    model = nn.Sequential(lbd.LearnableDropout(0.2), lbd.LearnableDropout(0.001))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.eval().train()
        model[0].keep_logit.data.fill_(9)
        model(torch.ones(2, 2))
        assert not caught
        model.eval().train().eval()
    assert len(caught) == 1
    assert "collapsed to 0.00012" in str(caught[0].message)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"p": p}, ValueError, "strictly between.*learn=False") for p in (0, 1, -1, torch.nan)),
        ({"p": 1.5, "learn": False}, ValueError, r"\[0, 1\]"),
        ({"p": "0.1"}, TypeError, "one number"),
        ({"prior": 1}, ValueError, "prior must be"),
        ({"prior": 0.5, "learn": False}, ValueError, "no prior"),
        ({"num_features": 0}, ValueError, "positive integer"),
        ({"num_features": 2.5}, ValueError, "positive integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        lbd.LearnableDropout(**arguments)


@pytest.mark.parametrize(
    ("drop", "x", "error", "message"),
    [
        (lbd.LearnableDropout(num_features=4), torch.ones(4, 5), ValueError, "num_features=5"),
        (lbd.LearnableDropout(dim=2), torch.ones(4, 5), ValueError, "dim=2"),
        (lbd.LearnableDropout3d(), torch.ones(4, 5), ValueError, r"\(N, C, D, H, W\)"),
        (lbd.LearnableDropout(), torch.ones(3).long(), TypeError, r"int64.*\.float\(\)"),
        (lbd.LearnableDropout(), torch.ones(3).cfloat(), TypeError, "complex64"),
        (lbd.LearnableDropout(), [1.0], TypeError, "got list"),
        (lbd.LearnableDropout(), torch.eye(2).to_sparse(), TypeError, "dense"),
        (lbd.LearnableDropout(device="meta"), torch.ones(3), ValueError, r"meta.*\.to\(device\)"),
    ],
)
def test_bad_inputs_change_nothing(drop, x, error, message):
    before = torch.get_rng_state(), drop._count_features()
    with pytest.raises(error, match=message):
        drop(x)
    torch.testing.assert_close((torch.get_rng_state(), drop._count_features()), before)


@pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore::torch.jit.TracerWarning")
def test_jit_tracing_is_refused_clearly():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lbd.LearnableDropout(), torch.ones(3))
