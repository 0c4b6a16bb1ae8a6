"""The benchmarks of whole steps and of the estimators, and the models that they share."""

import gc
import json

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

import lbd
from bench.__main__ import main
from bench.estimators import studies
from bench.estimators.sampling import Draws, Sampler
from bench.models import dropouts
from bench.models.densenet import FcDenseNet
from bench.models.encoder import Encoder
from bench.models.mlp import Mlp
from bench.models.sivae import Sivae
from bench.models.vgg import Vgg19
from bench.speed import contenders, memory, timing, workloads
from bench.speed.workloads import Workload

CPU = torch.device("cpu")
SMALL = {
    "mlp": workloads.mlp(5, 6, 7, 3, batch=4),
    "vgg": Workload(
        lambda d: Vgg19(d, width=2, hidden=8),
        lambda n: (torch.randn(n, 3, 32, 32), torch.randint(10, (n,))),
        2,
    ),
    "densenet": Workload(
        lambda d: FcDenseNet(d, first=4, growth=3, depths=(1, 2), bottleneck=2),
        lambda n: (torch.randn(n, 3, 13, 18), torch.randint(12, (n, 13, 18))),
        1,
    ),
    "sivae": Workload(
        lambda d: Sivae(d, 20, hidden=6, latent=4), lambda n: (torch.rand(n, 20).round(),) * 2, 5
    ),
    "encoder": Workload(
        lambda d: Encoder(d, layers=1, width=8, vocabulary=1000),
        lambda n: workloads.sentences(5, n),
        3,
    ),
}


@pytest.mark.parametrize(
    ("build", "weights", "rates"),
    [
        (lambda d: Vgg19(d, image=224, classes=1000), 143_667_240, 2 * 4096),  # As torchvision's.
        (FcDenseNet, pytest.approx(9.3e6, abs=5e4), 15 * 16),
    ],
)
def test_the_full_models_have_their_published_sizes(build, weights, rates):
    with torch.device("meta"):
        groups = lbd.param_groups(build(dropouts.learned))
    assert [sum(p.numel() for p in group["params"]) for group in groups] == [weights, rates]


@pytest.mark.parametrize("name", SMALL)
def test_every_contender_trains_the_same_weights(name):
    workload = SMALL[name]
    names = [who for who in contenders.CONTENDERS if "compiled" not in who]
    calls = contenders.steps(workload, contenders.available(names), CPU)
    weights = lbd.param_groups(calls["nn.Dropout"].args[0])[0]["params"]
    for who, call in calls.items():
        model, contender, _, x, y = call.args
        assert set(weights) <= set(model.parameters())
        gradients = torch.autograd.grad(contender.objective(model, x, y), [*model.parameters()])
        assert all(gradient.isfinite().all() for gradient in gradients), who
        call()
    assert call.args[2].state[weights[0]]["step"] == len(calls)


@pytest.mark.parametrize("name", SMALL)
def test_fusing_a_model_changes_no_gradient(name):
    results, batch = [], SMALL[name].draw(SMALL[name].batch)
    for dropout in (dropouts.learned, dropouts.fused):
        torch.manual_seed(1)
        model = SMALL[name].build(dropout)
        results.append(torch.autograd.grad(contenders.plain(model, *batch), [*model.parameters()]))
    torch.testing.assert_close(*results)


def test_the_sivae_objective_against_torchs_distributions():
    model, x = SMALL["sivae"].build(dropouts.stock), torch.rand(5, 20).round()
    torch.manual_seed(1)
    actual = model.losses(model.prefix(x), x)
    torch.manual_seed(1)
    mean, log_std = model._posterior(model.prefix(x))
    h = (mean + log_std.exp() * torch.randn_like(mean)).transpose(0, 1)
    posterior = MixtureSameFamily(
        Categorical(torch.ones(5, 3)), Independent(Normal(mean, log_std.exp()), 1)
    )
    log_ratio = posterior.log_prob(h) - Normal(0, 1).log_prob(h).sum(-1)
    nll = -(model.decoder(h).log_softmax(-1) * x).sum(-1)
    torch.testing.assert_close(actual, (nll + 0.25 * log_ratio).mean(0))


def test_the_variance_of_a_period_is_that_of_its_steps():
    base, noise = torch.randn(2, 20_000, 3, dtype=torch.float64)
    draws = Draws(base, 1 + noise / 2 - base / 3)
    period = torch.cat([base + 4 * draws.extra, base, base, base])
    assert draws.variance(4) == pytest.approx(period.var(0).sum().item(), rel=1e-3)
    assert [draws.longest_period(draws.variance(4) + d) for d in (1e-6, -1e-6, -99)] == [4, 3, 0]


def test_the_benchmarks_exact_gradient_is_what_flip_averages_to():
    weights, x, y = Mlp(dropouts.stock, (3, 2, 2, 2)).state_dict(), torch.randn(4, 3), [0, 1] * 2
    weights = {name: weight.abs() for name, weight in weights.items()}  # No unit is dead.
    stock, ours = (
        studies._mlp(d, (3, 2, 2, 2), weights) for d in (dropouts.stock, dropouts.learned)
    )
    sampler = Sampler(ours, x.repeat(50_000, 1), torch.tensor(y * 50_000))
    exact = studies._exact_gradient(stock, x, torch.tensor(y))
    assert (sampler.unbiased("flip", range(5)).mean - exact).norm() < 0.05 * exact.norm()


def test_ratios_pair_each_round_with_its_own_baseline():
    drift = np.linspace(1, 9, 21)
    assert timing.Ratio.of(1.5 * drift, drift) == timing.Ratio(1.5, 1.5, 1.5)
    ratio = timing.Ratio.of(drift, np.ones(21))
    assert 3 < ratio.low < ratio.median == 5 < ratio.high < 7


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        kept = torch.empty(1000)
        for size in (500, 2000, 100):
            torch.empty(size)
        return kept

    assert memory.peak_bytes(call, CPU) == 4 * 3000


@pytest.mark.parametrize("who", ["lbd one pass", "lbd ARM", "lbd flip"])
@pytest.mark.slow
def test_memory_follows_the_batch_and_steps_leave_nothing_behind(who, monkeypatch):
    # Lightning sets this, and a CUDA build of torch with no GPU then leaves cycles in each step.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    small, large = (
        contenders.steps(workloads.mlp(13, 50, 50, 10, batch=n), contenders.available([who]), CPU)
        for n in (32, 320)
    )
    for step in (small[who], large[who]) * 3:
        step()
    assert memory.peak_bytes(large[who], CPU) <= 10 * memory.peak_bytes(small[who], CPU)
    gc.collect()
    gc.disable()  # A cycle would hold its tensors until the collector came.
    try:
        before = len(gc.get_objects())
        for _ in range(200):
            small[who]()
        assert len(gc.get_objects()) - before < 100
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "key", "text"),
    [
        ("fused", "rows", "lbd fused"),
        ("scaling", "growth", "kB gained"),
        ("estimators", "rounding", "flip, every 8th step"),
    ],
)
@pytest.mark.slow
def test_the_commands_write_a_table_json_and_a_plot(name, key, text, tmp_path):
    assert main([name, "--preset", "smoke", "--threads", "1", "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / f"{name}.json").read_text())[key]
    assert text in (tmp_path / f"{name}.md").read_text(encoding="utf-8")
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
