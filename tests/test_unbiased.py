"""The ARM gradient against exact enumeration of the masks, which is the oracle."""

import itertools

import pytest
import torch
from torch import nn

import lbd
from lbd_kernels import reference

COPIES, STEPS = 20_000, 24  # Each of 3 examples appears COPIES times in a batch.


class Net(nn.Module):
    """Three dropouts over 2, 3 and 2 x 2 values: 7 mask entries with channel masks last."""

    def __init__(self):
        super().__init__()
        self.drops = nn.ModuleList(
            [
                lbd.LearnableDropout(0.3, num_features=2),
                lbd.LearnableDropout(0.6),
                lbd.LearnableDropout1d(0.4, num_features=2),
            ]
        )
        self.linears = nn.ModuleList([nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 1)])
        for parameter in self.parameters():
            parameter.data.normal_()

    def forward(self, x, y, drops=None):
        first, second, third = drops or self.drops
        h = self.linears[0](first(x)).tanh()
        h = self.linears[1](second(h)).tanh().view(-1, 2, 2)
        return (self.linears[2](third(h).flatten(1)).squeeze(1) - y).square().log1p()

    @property
    def logits(self):
        return [drop.keep_logit for drop in self.drops]


def exact_gradient(net, x, y):
    keeps = [logit.sigmoid().expand(n) for logit, n in zip(net.logits, (2, 3, 2), strict=True)]
    k, expectation = torch.cat(keeps), 0
    for z in map(torch.tensor, itertools.product([0.0, 1.0], repeat=7)):
        a, b, c = (z / k).split([2, 3, 2])
        loss = net(x, y, [a.mul, b.mul, c[:, None].mul]).mean()
        expectation = expectation + (z * k + (1 - z) * (1 - k)).prod() * loss
    return torch.cat(torch.autograd.grad(expectation, net.logits))


def errors(objective, copies=COPIES, steps=STEPS):
    """Return the mean gradient's error in standard errors, and as a share of the gradient."""
    net, x, y = Net(), torch.randn(3, 2), torch.randn(3)
    exact = exact_gradient(net, x, y)
    x, y = x.repeat(copies, 1), y.repeat(copies)
    samples = torch.stack(
        [torch.cat(torch.autograd.grad(objective(net, x, y), net.logits)) for _ in range(steps)]
    )
    error = samples.mean(0) - exact
    return (error / (samples.std(0) / steps**0.5)).abs().max(), error.norm() / exact.norm()


def arm(net, x, y):
    return lbd.arm_loss(net, lambda: net(x, y))


def arm_by_hand(net, x, y):
    """The two branches written out, as users of dropout_pair write them."""
    pair = lbd.functional.dropout_pair
    h, g, first = pair(x, net.logits[0])
    h, g = (net.linears[0](v).tanh() for v in (h, g))
    h, g, second = pair(h, net.logits[1], antithetic_input=g)
    h, g = (net.linears[1](v).tanh().view(-1, 2, 2) for v in (h, g))
    h, g, third = pair(h, net.logits[2], antithetic_input=g, channels=True)
    h, g = ((net.linears[2](v.flatten(1)).squeeze(1) - y).square().log1p() for v in (h, g))
    return lbd.functional.pair_loss(h, g, [first, second, third])


@pytest.mark.parametrize("backend", [None, "reference"])
def test_arm_matches_exact_enumeration(backend):
    with lbd.use_backend(backend):
        deviations, share = errors(arm)
    assert deviations < 4
    assert share < 0.02


def test_arm_without_the_scale_term_does_not(monkeypatch):
    complete = reference.dropout_backward

    def without_scale_term(grad_y, x, keep_logit, u, *, gap):
        return complete(grad_y, x * 0, keep_logit, u, gap=gap)  # x enters that term alone.

    monkeypatch.setattr(reference, "dropout_backward", without_scale_term)
    with lbd.use_backend("reference"):
        deviations, share = errors(arm)
    assert deviations > 40
    assert share > 0.3


def test_nor_does_the_one_pass_gradient():
    deviations, _ = errors(lambda net, x, y: net(x, y).mean())
    assert deviations > 40


def test_a_scalar_closure_is_unbiased():
    deviations, share = errors(
        lambda net, x, y: lbd.arm_loss(net, lambda: net(x, y).mean()), 1, 3000
    )
    assert deviations < 4
    assert share < 0.5  # Its noise is far greater.


def test_the_two_branches_by_hand_give_arm_losss_gradient(device):
    net, x, y = Net().to(device), torch.randn(9, 2, device=device), torch.randn(9, device=device)
    gradients = []
    for objective in (arm, arm_by_hand):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(objective(net, x, y), list(net.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shared", [False, True], ids=["own masks", "one mask for the batch"])
def test_a_layer_called_twice_and_a_loss_without_a_derivative(shared):
    drop = lbd.LearnableDropout(0.3)
    ones = torch.ones(1 if shared else 500, 1)

    def closure():  # 1 if both calls keep, so the expectation is k^2.
        return (drop(drop(ones)) > 0).float().flatten().expand(500)

    samples = torch.stack(
        [torch.autograd.grad(lbd.arm_loss(drop, closure), drop.keep_logit)[0] for _ in range(1000)]
    )
    assert abs(samples.mean() - 2 * 0.7 * 0.7 * 0.3) < 4 * samples.std() / 1000**0.5 < 0.05


def test_logits_that_a_network_computes_for_each_example():
    gate, x = nn.Linear(1, 1), torch.tensor([[-1.0], [2.0]])
    k = gate(x).sigmoid()
    exact = torch.autograd.grad((k * (x / k).cos() + 1 - k).mean(), list(gate.parameters()))
    x = x.repeat(500_000, 1)
    loss = lbd.arm_loss(gate, lambda: lbd.functional.dropout(x, gate(x)).cos().sum(1))
    estimate = torch.autograd.grad(loss, list(gate.parameters()))
    torch.testing.assert_close(estimate, exact, rtol=0.02, atol=0.002)
