"""Each example's loss is credited to its own masks, wherever the batch lies."""

import itertools

import pytest
import torch
from torch import nn

import lbd


def arm_gradient(layer, closure):
    torch.manual_seed(1)
    return torch.autograd.grad(lbd.arm_loss(layer, closure), layer.keep_logit)[0]


@pytest.mark.parametrize("dim", [1, -1])
def test_another_batch_dim_is_a_transposition(device, dim):
    x = torch.randn(5, 9, 3, device=device)
    ours = lbd.LearnableDropout(0.3, num_features=5, dim=0, batch_dim=dim, device=device)
    usual = lbd.LearnableDropout(0.3, num_features=5, dim=dim, device=device)
    torch.testing.assert_close(
        arm_gradient(ours, lambda: ours(x).transpose(0, dim).sum((1, 2)).sin()),
        arm_gradient(usual, lambda: usual(x.transpose(0, dim)).sum((1, 2)).sin()),
    )


@pytest.mark.parametrize("kind", [lbd.LearnableDropout, lbd.LearnableDropout1d])
def test_no_batch_dim_is_the_gradient_of_the_mean_loss(kind):
    x, layer = torch.randn(4, 6, 3), kind(0.3, batch_dim=None)

    def losses():
        return layer(x).sum((1, 2)).cumsum(0).sin()

    expected = arm_gradient(layer, lambda: losses().mean())
    torch.testing.assert_close(arm_gradient(layer, losses), expected)


def test_sequence_first_credit_matches_exact_enumeration():
    x, copies = torch.tensor([[1.0, -2.0], [0.5, 1.5], [2.0, 1.0]]), 100_000  # (length, batch)
    logit = torch.tensor(0.4, requires_grad=True)
    keep, masks = logit.sigmoid(), torch.tensor([*itertools.product([0.0, 1.0], repeat=3)])
    chances = (masks * keep + (1 - masks) * (1 - keep)).prod(1)
    (chances @ (masks @ x / keep).sin().mean(1)).backward()
    layer = lbd.LearnableDropout(1 - keep.item(), batch_dim=1)
    actual = arm_gradient(layer, lambda: layer(x.repeat(1, copies)).sum(0).sin())
    assert actual.item() == pytest.approx(logit.grad.item(), abs=0.02)
    assert abs(logit.grad) > 0.1


class SequenceFirst(nn.Module):
    def __init__(self, pool, **options):
        super().__init__()
        self.norm, self.pool = nn.BatchNorm1d(4), pool
        self.drop = lbd.LearnableDropout(0.3, **options)

    def forward(self, x):
        return self.pool(self.drop(self.norm(x))).square().sum(1)


@pytest.mark.parametrize("pool", [lambda h: h.mean(0), lambda h: h[0], lambda h: h[-1]])
def test_a_wrong_dimension_of_the_right_size_is_found(pool):
    x, model = torch.randn(4, 4, 7), SequenceFirst(pool)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"not dimension 0 .*'drop'.*batch_dim"):
            lbd.arm_loss(model, lambda: model(x))
    assert (model.norm.training, model.norm.num_batches_tracked) == (True, 0)
    model.drop.batch_dim = 1
    lbd.arm_loss(model, lambda: model(x))
    model.drop.batch_dim = 0
    with pytest.raises(ValueError, match="not dimension 0"):
        lbd.arm_loss(torch.compile(model, backend="eager"), lambda: model(x))


@pytest.mark.parametrize(("length", "runs"), [(4, [5, 7]), (5, [2, 4])])
def test_the_experiment_runs_once_if_at_all_and_leaves_no_trace(length, runs):
    x, model, seen = torch.randn(length, 4, 7), SequenceFirst(None, batch_dim=1), []
    model.pool = lambda h: seen.append(1) or h.mean(0)
    results, counts = [], []
    for _ in range(2):
        torch.manual_seed(1)
        loss = lbd.arm_loss(model, lambda: model(x))
        results.append((torch.autograd.grad(loss, model.drop.keep_logit), torch.get_rng_state()))
        counts.append(len(seen))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (counts, model.norm.num_batches_tracked) == (runs, 2)


def test_bad_batch_dims():
    for build in (
        lambda: lbd.LearnableDropout2d(batch_dim=1),
        lambda: lbd.LearnableDropout(batch_dim="1"),
    ):
        with pytest.raises(ValueError, match="or None"):
            build()
    layer = lbd.LearnableDropout(batch_dim=2)
    with pytest.raises(ValueError, match=r"batch_dim=2.*\(3, 4\)"):
        lbd.arm_loss(layer, lambda: layer(torch.ones(3, 4)).sum(1))
