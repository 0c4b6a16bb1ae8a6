"""The four measurements. Each returns rows of numbers, and ``share`` scales its sample counts."""

import itertools
import math
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from bench.estimators.sampling import Draws, Sampler
from bench.models import dropouts
from bench.models.base import MakeDropout
from bench.models.encoder import Encoder
from bench.models.mlp import Mlp
from bench.speed import contenders, timing, workloads
from bench.speed.results import STOCK

Rows = list[dict[str, Any]]
EVERY = 8
_UNBIASED = {"ARM": "arm", "DisARM": "disarm", "flip": "flip"}
_SMOOTH = {"one pass": dropouts.learned, "Concrete": dropouts.concrete}


def _seeds(count: int, share: float, start: int = 0) -> range:
    return range(start, start + max(round(count * share), 3))


def _digits() -> tuple[Tensor, Tensor]:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x).float() / 16, torch.tensor(y)


def _trained(widths: tuple[int, ...], steps: int, lr: float) -> dict[str, Tensor]:
    """Return an MLP's weights after training on DIGITS, with half of its units dropped."""
    torch.manual_seed(0)
    (x, y), model = _digits(), Mlp(dropouts.stock, widths)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for rows in torch.randint(len(x), (steps, 128)):
        optimizer.zero_grad()
        contenders.plain(model, x[rows], y[rows]).backward()
        optimizer.step()
    return model.state_dict()


def _mlp(dropout: MakeDropout, widths: tuple[int, ...], weights: dict[str, Tensor]) -> Mlp:
    model = Mlp(dropout, widths)
    model.load_state_dict(weights, strict=False)
    return model


def _exact_gradient(model: Mlp, x: Tensor, y: Tensor) -> Tensor:
    """Sum over every mask of a net with two hidden layers, at a drop rate of a half."""
    width = model.first.out_features
    logit = torch.zeros(2 * width, requires_grad=True)
    z = torch.tensor([*itertools.product([0.0, 1.0], repeat=2 * width)])
    keep, h = logit.sigmoid(), model.first(x)
    for mask, linear in zip((z / keep)[:, None].chunk(2, -1), [*model.others][1::2], strict=True):
        h = linear(h.relu() * mask)
    losses = -h.log_softmax(-1)[:, range(len(y)), y].mean(1)
    chances = (z * keep + (1 - z) * (1 - keep)).prod(1)
    return torch.autograd.grad(chances @ losses, logit)[0].double()


def narrow(share: float) -> Rows:
    """Bias against exact enumeration, on a net that is small enough for it."""
    widths, (x, y) = (64, 6, 6, 10), (tensor[:32] for tensor in _digits())
    weights, seeds = _trained(widths, round(1000 * share), 0.01), _seeds(1000, share)
    exact = _exact_gradient(_mlp(dropouts.stock, widths, weights), x, y)
    x, y = x.repeat(256, 1), y.repeat(256)
    sampler = Sampler(_mlp(dropouts.learned, widths, weights), x, y)
    draws = {who: sampler.unbiased(name, seeds, split=False) for who, name in _UNBIASED.items()}
    for who, dropout in _SMOOTH.items():
        draws[who] = Sampler(_mlp(dropout, widths, weights), x, y).one_pass(seeds)
    size = exact.norm().item()
    return [
        {
            "estimator": who,
            "error": (own.mean - exact).norm().item() / size,
            "sampling_error": math.sqrt(own.variance() / len(seeds)) / size,
            "variance": own.variance() / draws["ARM"].variance(),
        }
        for who, own in draws.items()
    ]


def _step_times(widths: tuple[int, ...], preset: str) -> dict[str, float]:
    """Return multiples of the nn.Dropout step."""
    runs = {STOCK: contenders.CONTENDERS[STOCK]}
    runs |= {who: contenders.Contender(dropout, kl=True) for who, dropout in _SMOOTH.items()}
    for who, name in _UNBIASED.items():
        runs[who] = contenders.unbiased(estimator=name)
        runs[f"{who} between"] = contenders.unbiased(estimator=name, every=2, step=1)
    cpu = torch.device("cpu")
    calls = contenders.steps(workloads.mlp(*widths, batch=128), runs, cpu)
    samples = timing.measure_rounds(calls, cpu, preset)
    return {who: timing.Ratio.of(own, samples[STOCK]).median for who, own in samples.items()}


def wide(share: float, preset: str) -> Rows:
    """Bias, variance and cost on a wide net. A long run of flip stands in for the true gradient."""
    widths, (x, y) = (64, 512, 512, 10), (tensor[:128] for tensor in _digits())
    weights, seeds = _trained(widths, round(300 * share), 1e-3), _seeds(2000, share)
    sampler, times = (
        Sampler(_mlp(dropouts.learned, widths, weights), x, y),
        _step_times(widths, preset),
    )
    truth = sampler.unbiased("flip", _seeds(10_000, share, seeds.stop), split=False)
    truth_noise = truth.variance() / len(truth.base)
    size = max(truth.mean.square().sum().item() - truth_noise, truth_noise)  # The squared gradient.

    def row(who: str, draws: Draws, every: int, time: float) -> dict[str, Any]:
        return {
            "estimator": who + (f", every {every}th step" if every > 1 else ""),
            "every": every,
            "error": math.sqrt((draws.mean - truth.mean).square().sum().item() / size),
            "sampling_error": math.sqrt((draws.variance() / len(seeds) + truth_noise) / size),
            "variance": draws.variance(every) / size,
            "time": time,
        }

    scalar = sampler.unbiased("arm", seeds, split=False, scalar=True)
    rows = [row("ARM, scalar closure", scalar, 1, times["ARM"])]
    for who, name in _UNBIASED.items():
        draws = sampler.unbiased(name, seeds)
        for n in (1, EVERY):
            rows.append(row(who, draws, n, (times[who] + (n - 1) * times[f"{who} between"]) / n))
    for who, dropout in _SMOOTH.items():
        draws = Sampler(_mlp(dropout, widths, weights), x, y).one_pass(seeds)
        rows.append(row(who, draws, 1, times[who]))
    return rows


def _against_arm(sampler: Sampler, seeds: range, split: bool) -> dict[str, Any]:
    """ARM's variance settles much sooner than flip's, so it gets a third of the draws."""
    arm = sampler.unbiased("arm", seeds[: max(len(seeds) // 3, 3)], split=False)
    flip = sampler.unbiased("flip", seeds, split=split)
    return {
        "draws": len(seeds),
        "arm_over_flip": arm.variance() / flip.variance(),
        "relative_error": math.hypot(arm.relative_error(), flip.relative_error()),
        **({"longest_period": flip.longest_period(arm.variance())} if split else {}),
    }


def step_model(name: str, share: float) -> Rows:
    """Flip against ARM on a model of the step benchmark, as it is initialised."""
    torch.manual_seed(0)
    workload = workloads.WORKLOADS[name]
    sampler = Sampler(workload.build(dropouts.learned), *workload.draw(workload.batch))
    return [{"case": name, **_against_arm(sampler, _seeds(240, share), split=True)}]


def rounding(length: int, share: float) -> Rows:
    """The same on an encoder under autocast, as its sequences grow."""
    layers, width, heads, batch, rows = 2, 128, 2, max(256 // length, 1), []
    entries = width + length * (width + layers * (2 * width + heads * length))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        torch.manual_seed(0)
        model = Encoder(dropouts.learned, layers=layers, width=width, vocabulary=1000)
        sampler = Sampler(model, *workloads.sentences(length, batch), dtype)
        result = _against_arm(sampler, _seeds(120, share), split=False)
        rows.append({"entries": entries, "dtype": str(dtype).removeprefix("torch."), **result})
    return rows
