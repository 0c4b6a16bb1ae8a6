"""Each example's loss is credited to its own masks, wherever the batch lies."""

import contextlib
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


@pytest.mark.parametrize("length", [4, 5])
def test_the_experiment_runs_once_and_leaves_no_trace(length):
    x, model, seen = torch.randn(length, 4, 7), SequenceFirst(None, batch_dim=1), []
    model.pool = lambda h: seen.append(1) or h.mean(0)
    results, counts = [], []
    for _ in range(2):
        torch.manual_seed(1)
        loss = lbd.arm_loss(model, lambda: model(x))
        results.append((torch.autograd.grad(loss, model.drop.keep_logit), torch.get_rng_state()))
        counts.append(len(seen))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (counts, model.norm.num_batches_tracked) == ([6, 8], 2)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("compiled", [False, True])
def test_windows_merged_into_the_batch_are_credited_to_their_example(batch, compiled):
    x, layer = torch.randn(batch, 4, 5), lbd.LearnableDropout(0.3, num_features=5)
    forward = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    torch.testing.assert_close(
        arm_gradient(layer, lambda: forward(x.flatten(0, 1)).view(batch, -1).sum(1).sin()),
        arm_gradient(layer, lambda: layer(x).sum((1, 2)).sin()),
    )


def test_rows_that_are_not_in_runs_are_refused_even_after_a_step_that_fitted():
    x, layer = torch.randn(12, 5), lbd.LearnableDropout(0.3)
    lbd.arm_loss(layer, lambda: layer(x).sum(1))
    with pytest.raises(ValueError, match=r"but got \(3,\).*not dimension 0"):
        lbd.arm_loss(layer, lambda: layer(x).view(4, 3, 5).sum((0, 2)))
    with pytest.raises(ValueError, match="could not confirm"):
        lbd.arm_loss(layer, lambda: 0 * layer(x).view(4, 3, 5).sum((0, 2)))


@pytest.mark.parametrize("leak", [0, 0.01])
def test_one_weak_leak_shows_among_strong_layers_and_kernels_that_do_not_repeat(leak):
    x, layers = torch.rand(4, 4, 7), nn.ModuleList(lbd.LearnableDropout(0.3) for _ in range(2))
    generator = torch.Generator().manual_seed(0)

    def closure():
        losses = layers[0](x).sum((1, 2)) + leak * layers[1](x).sum((0, 2))
        return losses + 1e-3 * torch.rand(4, generator=generator)

    with pytest.raises(ValueError, match="interact") if leak else contextlib.nullcontext():
        lbd.arm_loss(layers, closure)


MIXERS = {
    "a ring of nodes": lambda h: h.roll(1, 0),
    "every second node": lambda h: h.roll(2, 0),
    "two views of each example": lambda h: h * h.roll(len(h) // 2, 0),
    "mixup": lambda h: h + h.flip(0) / 9,
    "a mean over the batch": lambda h: h - h.mean(0),
}


@pytest.mark.parametrize("estimator", ["arm", "flip"])
@pytest.mark.parametrize("batch", [4, 6, 40])
@pytest.mark.parametrize("mixer", MIXERS)
def test_examples_that_interact_are_found_on_the_first_step(mixer, batch, estimator):
    x, layer = 1 + torch.rand(batch, 33), lbd.LearnableDropout(0.3)

    def losses():
        return MIXERS[mixer](layer(x)).square().sum(1)

    with pytest.raises(ValueError, match=r"interact.*return the mean loss"):
        lbd.arm_loss(layer, losses, estimator=estimator)
    lbd.arm_loss(layer, lambda: losses().mean(), estimator=estimator)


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
