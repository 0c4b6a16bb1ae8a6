"""What one thread does with lbd does not reach another. Events fix the order of the calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lbd
from lbd._common.modes import eagerly, modes, no_cudnn


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def encoder(to):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    if to:
        lbd.convert(model, to)
    return model.eval()


@pytest.mark.parametrize("to", [None, "learnable", "variational"])
@pytest.mark.parametrize("share_masks", [False, True])
def test_a_thread_that_serves_the_model_gets_no_noise(to, share_masks):
    model, x, served = encoder(to), torch.randn(2, 5, 8), []

    def meanwhile(output):
        served.append(elsewhere(lambda: (model(x), torch.backends.mha.get_fastpath_enabled())))
        return output

    result = lbd.mc_predict(model, x, samples=3, output=meanwhile, share_masks=share_masks)
    assert result.variance.all()
    torch.testing.assert_close(served, [(model(x), True)])
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("training", [False, True])
def test_predictions_that_overlap_each_get_their_noise_and_leave_none(training):
    model, x = encoder("frozen").train(training), torch.randn(1, 5, 8).repeat(2, 1, 1)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def predict(announce, wait, shared):
        def pause(output):
            announce.set()
            assert wait.wait(60)
            return output

        return lbd.mc_predict(model, x, samples=4, output=pause, share_masks=shared).samples

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(predict, first_in, second_in, False)
        assert first_in.wait(60)
        second = pool.submit(predict, second_in, first_out, True)
        apart = first.result()
        first_out.set()
        shared = second.result()
    assert (apart[:, 0] != apart[:, 1]).flatten(1).any(1).all()
    torch.testing.assert_close(shared[:, 0], shared[:, 1])
    assert (shared[1:] != shared[:-1]).flatten(1).any(1).all()
    assert {module.training for module in model.modules()} == {training}


def test_settings_that_overlap_end_as_they_began():
    layer, compiled = (
        nn.Dropout(),
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager"),
    )

    def state():
        return layer.training, torch.backends.cudnn.enabled, bool(compiled(torch.zeros(())))

    first, second = ([modes({layer: False}), no_cudnn, eagerly()] for _ in range(2))
    for context in (*first, *second):
        context.__enter__()
    for contexts, expected in ((first, False), (second, True)):
        for context in contexts:
            context.__exit__(None, None, None)
        assert state() == (expected,) * 3


def test_masks_stay_shared_while_another_thread_draws():
    model, x = encoder("frozen"), torch.randn(1, 5, 8).repeat(6, 1, 1)
    done = threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            samples = lbd.mc_predict(model, x, samples=10, share_masks=True).samples
        finally:
            done.set()
    torch.testing.assert_close(samples, samples[:, :1].expand_as(samples))


@pytest.mark.parametrize("estimator", ["arm", "flip"])
@pytest.mark.parametrize("before_the_mask", [False, True])
def test_arm_loss_names_a_thread_that_draws_from_its_generator(estimator, before_the_mask):
    drop = lbd.LearnableDropout(0.2)
    with ThreadPoolExecutor(1) as pool:

        def closure():
            def draw(now):
                pool.submit(torch.rand, int(now and torch.is_grad_enabled())).result()

            draw(before_the_mask)
            loss = drop(torch.ones(8, 4)).sum()
            draw(not before_the_mask)
            return loss

        with pytest.raises(RuntimeError, match=r"another thread.*torch.Generator of its own"):
            lbd.arm_loss(drop, closure, estimator=estimator)
