"""torch.func, forward-mode derivatives and torch.fx."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import lbd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Linear(5, 6),
        lbd.LearnableDropout(0.3, num_features=6, activation="gelu"),
        lbd.VariationalLinear(6, 4, init_log_sigma2=-2),
        lbd.LearnableDropout1d(0.2),
        nn.Tanh(),
        lbd.LearnableDropout(0.2, learn=False),
    )


class Objective(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        torch.manual_seed(1)
        return self.model(x).sin().sum() + lbd.kl_divergence(self.model) / 10


def test_func_grad_gives_the_kernels_masks_and_gradients(model):
    objective, x = Objective(model), torch.randn(7, 3, 5)
    parameters = dict(objective.named_parameters())
    actual = func.grad(lambda given: func.functional_call(objective, given, x))(parameters)
    expected = torch.autograd.grad(objective(x), list(parameters.values()))
    torch.testing.assert_close(tuple(actual.values()), expected, rtol=1e-4, atol=1e-5)


def test_every_kind_of_jacobian_agrees(model):
    x, tangent = torch.randn(2, 2, 3, 5)

    def call(x):
        torch.manual_seed(1)
        return model(x)

    expected = torch.autograd.functional.jacobian(call, x)
    assert expected.any()
    for actual in (
        torch.autograd.functional.jacobian(call, x, vectorize=True),
        func.jacrev(call)(x),
        func.jacfwd(call, randomness="same")(x),
    ):
        torch.testing.assert_close(actual, expected)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(call(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(pushed, torch.tensordot(expected, tangent, 3))
    torch.testing.assert_close(func.functionalize(call)(x), call(x))


@pytest.mark.parametrize("learn", [False, True])
def test_vmap_follows_its_randomness_flag(learn):
    drop, x = lbd.LearnableDropout(0.5, learn=learn), torch.ones(4, 200)
    for randomness, masks in (("same", 1), ("different", 4)):
        slopes, y = func.vmap(
            func.grad(lambda x: ((y := drop(x)).sum(), y), has_aux=True), randomness=randomness
        )(x)
        assert torch.equal(slopes, y)
        assert (len(y.unique(dim=0)), y.unique().tolist()) == (masks, [0, 2])
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(drop)(x)


def test_an_ensemble_has_a_rate_for_each_member():
    members = [lbd.LearnableDropout(p) for p in (0.1, 0.5, 0.8)]
    call = func.vmap(
        lambda own: func.functional_call(members[0], own, torch.ones(20_000)),
        randomness="different",
    )
    dropped = call(func.stack_module_state(members)[0]).eq(0).float().mean(1)
    torch.testing.assert_close(dropped, torch.tensor([0.1, 0.5, 0.8]), atol=0.015, rtol=0)


def test_what_a_transform_cannot_do_is_refused():
    drop, x = lbd.LearnableDropout(), torch.randn(3, 4)
    with pytest.raises(RuntimeError, match=r"do not run under torch\.func"):
        func.grad(lambda x: lbd.arm_loss(drop, lambda: drop(x).sum(1)))(x)
    slope = func.grad(lambda logit: lbd.functional.dropout(x, logit).square().sum())
    with pytest.raises(RuntimeError, match="cannot itself be differentiated"):
        func.grad(slope)(torch.tensor(0.0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.logit = lbd.LearnableDropout(0.3), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return lbd.functional.dropout(self.drop(x, residual=x), self.logit, activation="relu")


def test_symbolic_trace_keeps_each_layer_whole(model):
    model, x = nn.Sequential(model, Block()), torch.randn(7, 3, 5)
    model[0][1].register_forward_hook(lambda module, inputs, output: output + 1)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    assert isinstance(traced.get_submodule("1.drop"), lbd.LearnableDropout)
    for training in (True, False):  # The graph must not have fixed the mode.
        results = []
        for net in (model, traced):
            torch.manual_seed(1)
            y = net.train(training)(x)
            results.append((y, torch.autograd.grad(y.sum(), net.get_parameter("0.0.weight"))))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"Put it in an nn\.Sequential"):
        torch.fx.symbolic_trace(lbd.LearnableDropout())
