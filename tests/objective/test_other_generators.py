"""Both of arm_loss's passes get the same draws from Python and NumPy."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lbd

pytestmark = [
    pytest.mark.parametrize("estimator", ["arm", "flip"]),
    pytest.mark.parametrize(
        ("seed", "draw"),
        [
            (random.seed, random.random),
            (random.seed, lambda: random.gauss(0, 1)),
            (np.random.seed, np.random.randn),
        ],
        ids=["uniform", "normal", "NumPy"],
    ),
]


def test_a_step_draws_what_a_plain_one_does(estimator, seed, draw):
    drop, x, seen = lbd.LearnableDropout(0.2), torch.randn(8, 16), []

    def closure():
        seen.append(draw())
        return drop(x * seen[-1]).square().sum(1)

    seed(0)
    for _ in range(3):
        lbd.arm_loss(drop, closure, estimator=estimator)
    seen.append(draw())
    seed(0)
    assert [*dict.fromkeys(seen)] == [draw() for _ in range(4)]


def test_a_generator_that_another_thread_draws_from_is_left_to_it(estimator, seed, draw):
    drop, x, seen = lbd.LearnableDropout(0.2), torch.randn(8, 16), []
    with ThreadPoolExecutor(1) as pool:

        def closure():
            count = 1 + 2 * torch.is_grad_enabled()
            seen.extend(pool.submit(draw).result() for _ in range(count))
            return drop(x).square().sum(1)

        lbd.arm_loss(drop, closure, estimator=estimator)
        seen.clear()
        for _ in range(3):
            lbd.arm_loss(drop, closure, estimator=estimator)
    assert len(set(seen)) == len(seen) == 12
