"""arm_loss changes the rates' gradient, and nothing else about a step."""

import contextlib
import copy
import functools
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import lbd


class Stateful(nn.Module):
    """Reassigns one buffer, and grows another whose length it keeps in an attribute."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)
        self.length = 1

    def forward(self, x):
        self.calls = self.calls + 1
        if self.length < x.shape[1]:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1]) / 10
        return x * self.calls + self.table + torch.randn_like(x)


def busy_model():
    return nn.Sequential(
        nn.Linear(5, 8),
        nn.BatchNorm1d(8),
        lbd.LearnableDropout(0.3, num_features=8),
        parametrizations.spectral_norm(nn.Linear(8, 8)),
        Stateful(),
        nn.Dropout(0.2),
        lbd.LearnableDropout(0.2, learn=False),
        lbd.LearnableDropout(0.4),
        nn.ReLU(inplace=True),
        nn.Linear(8, 3),
    )


def small_model(*middle):
    return nn.Sequential(nn.Linear(5, 8), lbd.LearnableDropout(0.3), *middle, nn.Linear(8, 3))


@pytest.fixture
def x():
    return torch.randn(6, 5)


@pytest.fixture(params=["arm", "flip"])
def arm_loss(request):
    """Their passes run in opposite orders."""
    return functools.partial(lbd.arm_loss, estimator=request.param)


def losses(model, x):
    return model(x).float().square().sum(1)


def aftermath(model):
    gradients = {n: p.grad for n, p in model.named_parameters() if "keep_logit" not in n}
    return gradients, dict(model.named_buffers()), torch.get_rng_state()


def arm_gradients(model, closure, scale=1):
    torch.manual_seed(1)
    return torch.autograd.grad(scale * lbd.arm_loss(model, closure), list(model.parameters()))


@pytest.mark.parametrize(
    "context",
    [contextlib.nullcontext, lambda: torch.autocast("cpu"), parametrize.cached],
    ids=["plain", "autocast", "cached parametrisations"],
)
@pytest.mark.parametrize("reduce", [lambda t: t, torch.mean], ids=["per example", "scalar"])
def test_a_step_ends_as_an_ordinary_one_does(arm_loss, x, context, reduce):
    model = busy_model()
    results = []
    for net, arm in ((copy.deepcopy(model), False), (model, True)):
        torch.manual_seed(1)
        for step in range(3):
            with context():
                closure = lambda net=net: reduce(losses(net, x))  # noqa: E731
                loss = arm_loss(net, closure, every=2, step=step) if arm else closure().mean()
            loss.backward()
        results.append((loss, *aftermath(net)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_a_closure_that_raises_leaves_no_trace_of_the_antithetic_pass(x, failing_pass):
    model = busy_model()
    twin, passes = copy.deepcopy(model), []
    torch.manual_seed(1)
    if failing_pass == 2:
        twin(x)
    expected = aftermath(twin)

    def closure():
        passes.append(losses(model, x))
        if torch.is_grad_enabled() == (failing_pass == 2):
            raise KeyboardInterrupt
        return passes[-1]

    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        lbd.arm_loss(model, closure)
    torch.testing.assert_close(aftermath(model), expected, rtol=0, atol=0)
    assert torch.is_grad_enabled()
    assert not model[1]._forward_pre_hooks
    lbd.arm_loss(model, lambda: losses(model, x)).backward()


def test_work_before_the_closure_may_have_saved_a_buffer(arm_loss, x):
    model = busy_model()
    running_mean = model[1].running_mean
    h = model[:2](x)
    arm_loss(model, lambda: losses(model[2:], h)).backward()
    assert model[0].weight.grad.any()
    assert model[1].running_mean is running_mean
    assert model[1].num_batches_tracked == 1


def test_what_the_closure_stashes_comes_from_the_ordinary_pass(x):
    model, stash = small_model(), {}

    def closure():
        stash["losses"] = losses(model, x)
        return stash["losses"]

    assert lbd.arm_loss(model, closure) == stash["losses"].mean()
    assert stash["losses"].requires_grad


def test_the_gap_follows_the_scale_of_the_loss(x):
    model = small_model()
    plain, scaled = (arm_gradients(model, lambda: losses(model, x), s) for s in (1, 1024))
    torch.testing.assert_close([1024 * g for g in plain], list(scaled))


def test_the_loss_can_be_edited_in_place_and_steps_can_overlap(arm_loss, x):
    model = small_model()
    torch.manual_seed(1)
    apart = [
        torch.autograd.grad(arm_loss(model, lambda: losses(model, x)), model[1].keep_logit)[0]
        for _ in range(2)
    ]
    torch.manual_seed(1)
    loss = arm_loss(model, lambda: losses(model, x))
    loss += arm_loss(model, lambda: losses(model, x))
    loss.backward()
    torch.testing.assert_close(model[1].keep_logit.grad, sum(apart))


def test_checkpointing_gives_the_same_gradients_or_is_refused(x):
    model = small_model(nn.Tanh(), lbd.LearnableDropout(0.5))
    x.requires_grad_()

    def closure(reentrant):
        return checkpoint(losses, model, x, use_reentrant=reentrant)

    expected = arm_gradients(model, lambda: losses(model, x))
    torch.testing.assert_close(
        arm_gradients(model, lambda: closure(False)), expected, rtol=0, atol=0
    )
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        lbd.arm_loss(model, lambda: closure(True))


def test_with_gradients_off_the_closure_runs_once(arm_loss, x):
    model, runs = small_model().eval(), []
    with torch.no_grad():
        loss = arm_loss(model, lambda: runs.append(1) or losses(model, x))
    assert (loss, runs) == (losses(model, x).mean(), [1])


def test_a_rate_that_needs_no_gradient_keeps_its_mask_in_both_passes(arm_loss, x):
    model, seen = small_model(), []
    model[1].requires_grad_(False)
    arm_loss(model, lambda: seen.append(losses(model, x)) or seen[-1]).backward()
    assert torch.equal(seen[0], seen[-1])
    assert model[1].keep_logit.grad is None


def test_another_thread_is_not_drawn_into_the_passes(arm_loss, x):
    model, other, outputs = small_model(), lbd.LearnableDropout(0.5), []

    def closure():
        result = losses(model, x)
        thread = threading.Thread(target=lambda: outputs.append(other(x)))
        thread.start()
        thread.join()
        return result

    arm_loss(model, closure)
    assert {output.requires_grad for output in outputs} == {True}


@pytest.mark.parametrize(
    ("reshape", "error", "message"),
    [
        (lambda y: y, ValueError, r'shape \(6,\), but got \(6, 3\).*reduction="none"'),
        (lambda y: y[:, :1], ValueError, r"but got \(6, 1\)"),
        (lambda y: y.sum(0), ValueError, r"but got \(3,\)"),
        (lambda y: y.flatten(), ValueError, r"but got \(18,\)"),
        (lambda y: y.sum().item(), TypeError, r"got float.*\.item\(\)"),
        (lambda y: (y.sum(), y), TypeError, "got tuple"),
        (lambda y: y.argmax(1), TypeError, "got torch.int64"),
        (lambda y: y.sum(1) if torch.is_grad_enabled() else y.sum(), ValueError, "same thing"),
    ],
)
def test_bad_losses(arm_loss, x, reshape, error, message):
    model = small_model()
    with pytest.raises(error, match=message):
        arm_loss(model, lambda: reshape(model(x)))


def test_a_closure_that_calls_no_learnable_layer(arm_loss, x):
    model, frozen = small_model(), lbd.LearnableDropout(0.5, learn=False)
    outside = losses(model, x)
    for closure in (lambda: outside, lambda: losses(frozen, x), lambda: losses(model.eval(), x)):
        with pytest.raises(RuntimeError, match=r"called no learnable dropout.*model\.train\(\)"):
            arm_loss(model, closure)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda m, x: m[1](x), "call 1 was LearnableDropout '0' on .*then LearnableDropout '1'"),
        (lambda m, x: m(x), "call 2 was missing, then LearnableDropout '1'"),
        (lambda m, x: x, "then missing"),
        (lambda m, x: m[0](x[:3]), r"on \(6, 5\), then LearnableDropout '0' on \(3, 5\)"),
        (lambda m, x: m[0](x + torch.rand(1)), "different random numbers"),
        (lambda m, x: m[0](x.T.contiguous().T), r"\.contiguous\(\)"),
    ],
)
def test_passes_that_differ(x, second, message):
    model = nn.Sequential(lbd.LearnableDropout(0.5), lbd.LearnableDropout(0.5))
    passes = itertools.chain([lambda m, x: m[0](x)], itertools.repeat(second))
    with pytest.raises(RuntimeError, match=message):
        lbd.arm_loss(model, lambda: next(passes)(model, x).sum(1))


def test_noise_that_cannot_be_replayed(arm_loss, x):
    model = small_model(nn.RReLU(), lbd.LearnableDropout(0.5))
    with pytest.raises(RuntimeError, match="RReLU"):
        arm_loss(model, lambda: losses(model, x))
    model = small_model(nn.LazyLinear(8))
    with pytest.raises(RuntimeError, match=r"lazy LazyLinear '2'\. Run one batch"):
        arm_loss(model, lambda: losses(model, x))


def test_logits_that_depend_on_an_earlier_mask(x):
    drop = lbd.LearnableDropout(0.5)
    with pytest.raises(RuntimeError, match="different logits"):
        lbd.arm_loss(drop, lambda: lbd.functional.dropout(x, drop(x)).sum(1))


def test_misuse(arm_loss, x):
    model = small_model()
    with pytest.raises(TypeError, match="lambda"):
        arm_loss(model, losses(model, x))
    with pytest.raises(RuntimeError, match="its own closure"):
        arm_loss(model, lambda: arm_loss(model, lambda: losses(model, x)))
    with pytest.raises(RuntimeError, match=r"Use lbd\.functional\.dropout"):
        arm_loss(model, lambda: lbd.functional.dropout_pair(x, torch.zeros(1)))


@pytest.mark.parametrize("estimator", ["arm", "disarm", "flip"])
def test_every_runs_the_extra_pass_on_multiples_alone_and_weights_it(x, estimator):
    model, runs = small_model(nn.Tanh()), []

    def gradient(**options):
        torch.manual_seed(1)
        runs.append(0)

        def closure():
            runs[-1] += 1
            return losses(model, x)

        loss = lbd.arm_loss(model, closure, estimator=estimator, **options)
        return torch.autograd.grad(loss, model[1].keep_logit)[0]

    gradient()  # Flip tests the closure in its first step.
    period = [gradient(every=3, step=step) for step in range(5, 8)]
    torch.testing.assert_close(sum(period) / 3, gradient())
    assert runs[1:] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimator": "one-pass"}, ValueError, "needs no arm_loss"),
        ({"every": 0}, ValueError, "whole number"),
        ({"every": 2.0, "step": 0}, ValueError, "whole number"),
        ({"every": 2}, TypeError, "Pass step="),
        ({"every": 2, "step": 0.5}, TypeError, "Pass step="),
    ],
)
def test_bad_options(x, options, error, message):
    model = small_model()
    with pytest.raises(error, match=message):
        lbd.arm_loss(model, lambda: losses(model, x), **options)


def test_flips_extra_pass_starts_where_the_ordinary_one_did_and_changes_one_entry_each():
    """With buffers, attributes and other noise replayed, nothing else can differ."""
    model = nn.Sequential(Stateful(), nn.Dropout(0.2), lbd.LearnableDropout(0.4))
    x, seen, changed = torch.randn(6, 5), [], []
    for _ in range(30):
        lbd.arm_loss(model, lambda: seen.append(model(x)) or seen[-1].sum(1), estimator="flip")
        changed.append(seen[-1] != seen[0])
        seen.clear()
    assert torch.stack(changed).sum(2).eq(1).all()
    assert torch.stack(changed).any(0).float().mean() > 0.9


def test_flip_keeps_what_modules_stored_in_the_ordinary_pass_even_if_its_own_raises(x):
    model = busy_model()
    model[0].register_forward_hook(lambda module, _, y: setattr(module, "penalty", y.sum()))
    twin, passes = copy.deepcopy(model), []
    torch.manual_seed(1)
    twin(x)
    expected = aftermath(twin)

    def closure():
        passes.append(losses(model, x))
        if len(passes) == 2:
            raise KeyboardInterrupt
        return passes[-1]

    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        lbd.arm_loss(model, closure, estimator="flip")
    torch.testing.assert_close(aftermath(model), expected, rtol=0, atol=0)
    assert model[0].penalty.requires_grad


@pytest.mark.parametrize(
    "second",
    [lambda m, x: m(x), lambda m, x: m[0](x[:3]), lambda m, x: m[0](x[:, :1]), lambda m, x: x],
)
def test_flips_that_were_drawn_for_other_calls_are_refused(x, second):
    model = nn.Sequential(lbd.LearnableDropout(0.5), lbd.LearnableDropout(0.5))
    passes = itertools.chain([lambda m, x: m[0](x)], itertools.repeat(second))
    with pytest.raises(RuntimeError, match="different dropout layers"):
        lbd.arm_loss(model, lambda: next(passes)(model, x).sum(1), estimator="flip")


@pytest.mark.parametrize("shape", [(0, 5), (6, 0), (1, 5), ()], ids=str)
def test_empty_and_single_inputs(arm_loss, shape):
    drop, x = lbd.LearnableDropout(0.5), torch.ones(shape)
    arm_loss(drop, lambda: drop(x).sum(1) if x.dim() and len(x) else drop(x).sum()).backward()
    assert drop.keep_logit.grad.isfinite()
    assert x.numel() or drop.keep_logit.grad == 0


@pytest.mark.parametrize("source", ["own generator", "attribute"])
def test_flip_refuses_a_closure_that_does_not_repeat(x, source):
    model, generator, calls = small_model(), torch.Generator().manual_seed(0), []

    def closure():
        calls.append(1)
        noise = torch.rand(6, generator=generator) if source == "own generator" else len(calls)
        return losses(model, x) + 9 * noise

    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"same masks.*out of the closure"):
            lbd.arm_loss(model, closure, estimator="flip")
