"""The unbiased gradients against exact enumeration of the masks, which is the oracle."""

import functools
import itertools

import pytest
import torch
from torch import nn

import lbd
from lbd._cli.demo import load_digits
from lbd_kernels.reference import bernoulli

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


def errors(objective, copies=COPIES, steps=STEPS, device="cpu"):
    """Return the mean gradient's error in standard errors, and as a share of the gradient."""
    net, x, y = Net(), torch.randn(3, 2), torch.randn(3)
    exact = exact_gradient(net, x, y)
    net, x, y = net.to(device), x.repeat(copies, 1).to(device), y.repeat(copies).to(device)
    samples = torch.stack(
        [torch.cat(torch.autograd.grad(objective(net, x, y), net.logits)) for _ in range(steps)]
    ).cpu()
    error = samples.mean(0) - exact
    return (error / (samples.std(0) / steps**0.5)).abs().max(), error.norm() / exact.norm()


ESTIMATORS = ["arm", "disarm", "flip"]


def arm(net, x, y, estimator="arm", every=1, reduce=lambda losses: losses):
    """The mean over one period of steps."""
    closure, options = lambda: reduce(net(x, y)), {"estimator": estimator, "every": every}
    return sum(lbd.arm_loss(net, closure, step=step, **options) for step in range(every)) / every


def arm_by_hand(net, x, y, estimator):
    """The two branches written out, as users of dropout_pair write them."""
    pair = functools.partial(lbd.functional.dropout_pair, estimator=estimator)
    h, g, first = pair(x, net.logits[0])
    h, g = (net.linears[0](v).tanh() for v in (h, g))
    h, g, second = pair(h, net.logits[1], antithetic_input=g)
    h, g = (net.linears[1](v).tanh().view(-1, 2, 2) for v in (h, g))
    h, g, third = pair(h, net.logits[2], antithetic_input=g, channels=True)
    h, g = ((net.linears[2](v.flatten(1)).squeeze(1) - y).square().log1p() for v in (h, g))
    return lbd.functional.pair_loss(h, g, [first, second, third])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("backend", "every"), [(None, 1), (None, 3), ("reference", 1)])
def test_every_setting_matches_exact_enumeration(backend, every, estimator):
    with lbd.use_backend(backend):
        deviations, share = errors(functools.partial(arm, estimator=estimator, every=every))
    assert deviations < 4
    # A linear guess is poor on so narrow and saturated a net, so here flip is the noisiest.
    assert share < (0.1 if estimator == "flip" else 0.02) * every**0.5


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_steps_between_second_passes_do_not(estimator):
    options = {"estimator": estimator, "every": 2, "step": 1}
    deviations, _ = errors(lambda net, x, y: lbd.arm_loss(net, lambda: net(x, y), **options))
    assert deviations > 40


def test_arm_without_the_scale_term_does_not(monkeypatch):
    monkeypatch.setattr(bernoulli, "g_factor", lambda estimator, m, k: 0 * m)
    with lbd.use_backend("reference"):
        deviations, share = errors(arm)
    assert deviations > 40
    assert share > 0.3


def test_nor_does_the_one_pass_gradient():
    deviations, _ = errors(lambda net, x, y: net(x, y).mean())
    assert deviations > 40


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_a_scalar_closure_is_unbiased(estimator):
    objective = functools.partial(arm, estimator=estimator, reduce=torch.mean)
    deviations, share = errors(objective, 1, 2500)
    assert deviations < 4
    assert share < (1.5 if estimator == "flip" else 0.5)  # Its noise is far greater.


class Tangle(nn.Module):
    """Two examples under every kind of credit: 10 mask entries, of which two have no effect."""

    def __init__(self):
        super().__init__()
        self.drops = nn.ModuleList(
            [
                lbd.LearnableDropout(0.4, batch_dim=None),  # Mixes the examples.
                lbd.LearnableDropout(0.3),  # A run of two rows for each.
                lbd.LearnableDropout(0.6, batch_dim=1, activation="relu"),  # Sequence first.
            ]
        )

    def forward(self, drops):
        x = drops[0](torch.tensor([[1.0], [-0.7]]))
        h = drops[1]((x + x.flip(0) / 2 + torch.tensor([0.5, -1])).view(4, 1)).view(2, 2)
        h = h.sum(1).sin() / 2 + torch.tensor([[1.5, -2], [0.6, 1]])
        return (drops[2](h) + h / 3).sum(0).cos()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_masks_that_answer_for_examples_runs_and_the_whole_batch(estimator):
    net, expectation, steps = Tangle(), 0, 2500
    logits = list(net.parameters())
    k = torch.cat(logits).sigmoid().repeat_interleave(torch.tensor([2, 4, 4]))
    for z in map(torch.tensor, itertools.product([0.0, 1.0], repeat=10)):
        a, b, c = (z / k).split([2, 4, 4])
        losses = net([a[:, None].mul, b[:, None].mul, lambda h, c=c: h.relu() * c.view(2, 2)])
        expectation = expectation + (z * k + (1 - z) * (1 - k)).prod() * losses.mean()
    exact = torch.cat(torch.autograd.grad(expectation, logits))
    losses = (lbd.arm_loss(net, lambda: net(net.drops), estimator=estimator) for _ in range(steps))
    samples = torch.stack([torch.cat(torch.autograd.grad(loss, logits)) for loss in losses])
    allowed = 4 * samples.std(0) / steps**0.5
    assert ((samples.mean(0) - exact).abs() < allowed).all()
    assert allowed.norm() < exact.norm() / 2


def test_flip_picks_among_more_entries_than_its_window_without_bias():
    x = torch.cat([torch.zeros(45), torch.tensor([0.02, 2.0]), torch.zeros(20), torch.ones(1)])
    drop = lbd.LearnableDropout(0.4, num_features=len(x))
    k, live = drop.keep_logit.sigmoid()[x > 0], x[x > 0]
    z = torch.tensor([*itertools.product([0.0, 1.0], repeat=3)])
    expectation = (z * k + (1 - z) * (1 - k)).prod(1) @ (z / k @ live).cos()
    x = x.repeat(400_000, 1)
    loss = lbd.arm_loss(drop, lambda: drop(x).sum(1).cos(), estimator="flip")
    actual, exact = (torch.autograd.grad(y, drop.keep_logit) for y in (loss, expectation))
    torch.testing.assert_close(actual, exact, rtol=0.02, atol=0.002)


def test_on_a_wide_mlp_flip_has_under_a_hundredth_of_arms_variance():
    (x, y), drops = load_digits(), [lbd.LearnableDropout(0.5, num_features=512) for _ in range(2)]
    net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), drops[0], nn.Linear(512, 512), nn.ReLU())
    net.extend([drops[1], nn.Linear(512, 10)])
    weights, logits = (group["params"] for group in lbd.param_groups(net))
    optimizer, criterion = torch.optim.Adam(weights), nn.CrossEntropyLoss(reduction="none")
    for rows in torch.randint(len(x), (60, 128)):
        optimizer.zero_grad()
        criterion(net(x[rows]), y[rows]).mean().backward()
        optimizer.step()

    def variance(estimator):
        def gradient():
            loss = lbd.arm_loss(net, lambda: criterion(net(x[:128]), y[:128]), estimator=estimator)
            return torch.cat(torch.autograd.grad(loss, logits))

        return torch.stack([gradient() for _ in range(40)]).var(0).sum()

    assert 100 * variance("flip") < variance("arm") > variance("disarm")


@pytest.mark.parametrize("estimator", ["arm", "disarm"])
def test_the_two_branches_by_hand_give_arm_losss_gradient(device, estimator):
    net, x, y = Net().to(device), torch.randn(9, 2, device=device), torch.randn(9, device=device)
    gradients = []
    for objective in (arm, arm_by_hand):
        torch.manual_seed(1)
        gradients.append(
            torch.autograd.grad(objective(net, x, y, estimator), list(net.parameters()))
        )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shared", [False, True], ids=["own masks", "one mask for the batch"])
@pytest.mark.parametrize("estimator", ["arm", "flip"])
@pytest.mark.slow
def test_a_layer_called_twice_and_a_loss_without_a_derivative(shared, estimator):
    drop = lbd.LearnableDropout(0.3)
    ones = torch.ones(1 if shared else 500, 1)

    def closure():  # 1 if both calls keep, so the expectation is k^2.
        return (drop(drop(ones)) > 0).float().flatten().expand(500)

    losses = (lbd.arm_loss(drop, closure, estimator=estimator) for _ in range(1000))
    samples = torch.stack([torch.autograd.grad(loss, drop.keep_logit)[0] for loss in losses])
    assert abs(samples.mean() - 2 * 0.7 * 0.7 * 0.3) < 4 * samples.std() / 1000**0.5 < 0.05


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_logits_that_a_network_computes_for_each_example(estimator):
    gate, x = nn.Linear(1, 1), torch.tensor([[-1.0], [2.0]])
    k = gate(x).sigmoid()
    exact = torch.autograd.grad((k * (x / k).cos() + 1 - k).mean(), list(gate.parameters()))
    x = x.repeat(500_000, 1)
    loss = lbd.arm_loss(
        gate, lambda: lbd.functional.dropout(x, gate(x)).cos().sum(1), estimator=estimator
    )
    estimate = torch.autograd.grad(loss, list(gate.parameters()))
    torch.testing.assert_close(estimate, exact, rtol=0.02, atol=0.002)
