"""What only a GPU can show. `python -m bench gpu` picks these tests by words in their names.

Each also has a rehearsal on the CPU, which tests the test.
"""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from lbd._layers.attention import AttentionDropout
from lbd_kernels import reference, sample
from lbd_kernels._runtime import race
from tests.backends.test_cuda_kernels import run_each_kernel
from tests.kernels.parity import assert_the_last_rows, next_key, nonzero
from tests.kernels.test_variational_kernels import PAPER, assert_near, kl_of
from tests.objective.test_unbiased import ESTIMATORS, arm, errors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_objectives = pytest.mark.parametrize("paired", [False, True], ids=["one pass", "two passes"])


@pytest.fixture(params=["triton", "cuda", "rehearsal"])
def gpu(request):
    """Unlike `device`, this goes through the real choice of backend, and its first-use check."""
    if request.param == "rehearsal":
        yield torch.device("cpu")
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "cuda" and torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    with lbd.use_backend(request.param):
        yield torch.device("cuda", 0)


class Step:
    """A forward and backward whose gradients can be worked out from its outputs."""

    def __init__(self, device, paired):
        self.layer = self.forward = lbd.LearnableDropout(0.5, num_features=160, device=device)
        self.x, self.paired = nonzero((48, 160), device=device).requires_grad_(), paired

    @staticmethod
    def losses(y):
        return y.sum(1).div(30).sin()

    def __call__(self):
        outputs = []

        def closure():
            y = self.forward(self.x)
            outputs.append(y.detach().clone())
            return self.losses(y)

        if self.paired:
            loss = lbd.arm_loss(self.layer, closure, estimator="disarm")
        else:
            loss = closure().mean()
        gradients = torch.autograd.grad(loss, [self.x, self.layer.keep_logit])
        return *gradients, outputs[-1], outputs[0]

    def check(self, results):
        """Return the mask."""
        grad_x, grad_logit, y, other, x = (t.detach().cpu().double() for t in (*results, self.x))
        m, upstream = y / x, y.sum(1, keepdim=True).div(30).cos() / 30 / len(x)
        assert set(m.unique().tolist()) == {0, 2}
        terms = (1 - m) * upstream * x / 2
        if self.paired:
            assert torch.equal(other / x, 2 - m)
            gap = (self.losses(other) - self.losses(y))[:, None] / len(x)
            terms = gap * (1 - m) / 4 - m * upstream * x / 2
        torch.testing.assert_close(grad_x, upstream * m, rtol=1e-4, atol=1e-8)
        torch.testing.assert_close(grad_logit, terms.sum(0), rtol=1e-4, atol=1e-6)
        return m


def assert_all_differ(tensors):
    assert len(torch.stack(tensors).flatten(1).unique(dim=0)) == len(tensors) > 1


def captured(step, device):
    """Return a function that replays the step, and gives its outputs."""
    if device.type == "cpu":
        return step
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        outputs = step()

    def replay():
        graph.replay()
        return outputs

    return replay


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_exact_enumeration(gpu, estimator):
    deviations, share = errors(functools.partial(arm, estimator=estimator), steps=12, device=gpu)
    assert deviations < 5
    assert share < (0.15 if estimator == "flip" else 0.03)


def huge_rows(device):
    """Rows of 2^20 elements."""
    if device.type == "cpu":
        return 4
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < 15 * 2**30:
        pytest.skip("needs 15 GB of free memory")
    return 2**11 + 3


@pytest.mark.parametrize("channels", [False, True])
def test_masks_of_more_than_2_to_the_31_elements(gpu, channels):
    assert_the_last_rows(huge_rows(gpu), channels, gpu)


def test_sampling_and_the_kl_of_more_than_2_to_the_31_elements(gpu):
    numel = huge_rows(gpu) * 2**20 + 5
    x = torch.zeros(numel, dtype=torch.bfloat16, device=gpu)
    tail, key = x[-999:].copy_(1 + torch.rand(999)).double(), next_key(gpu)
    eps = reference.normals(key, 999, start=numel - 999)
    assert_near(sample(x, x)[-999:], reference.sample_forward(tail, tail, eps), 1e-5)
    kl = kl_of(x, torch.zeros(numel, device=gpu), PAPER)
    assert_near(kl, reference.kl_forward(tail, torch.zeros_like(tail)).sum(), 0)


@both_objectives
def test_a_graphs_replays_differ_and_each_backward_matches_its_forward(gpu, paired):
    step, masks = Step(gpu, paired), []
    replay = captured(step, gpu)
    for _ in range(3):
        step.x.detach().copy_(nonzero(step.x.shape))
        masks.append(step.check(replay()))
    assert_all_differ(masks)


def test_a_graph_of_sampling_draws_new_noise(gpu):
    variance, noise = torch.ones(999, device=gpu, requires_grad=True), []

    def step():
        y = sample(torch.zeros_like(variance), variance)
        return y.detach(), *torch.autograd.grad(y.sum(), variance)

    replay = captured(step, gpu)
    for _ in range(3):
        y, gradient = replay()
        torch.testing.assert_close(gradient, y / 2)
        noise.append(y.cpu().clone())
    assert_all_differ(noise)


@both_objectives
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_layer(gpu, mode, paired):
    torch.compiler.reset()
    step, masks = Step(gpu, paired), []
    options = {"mode": mode} if gpu.type == "cuda" else {"backend": "aot_eager"}
    step.forward = torch.compile(step.layer, fullgraph=True, **options)
    for _ in range(5):  # Past the warm-up and the recording.
        torch.compiler.cudagraph_mark_step_begin()
        masks.append(step.check(step()))
    assert_all_differ(masks)


@both_objectives
def test_a_side_stream(gpu, paired):
    """A kernel on any other stream would start while the input is still NaN."""
    module = torch.get_device_module(gpu)
    step, side, values = Step(gpu, paired), module.Stream(), nonzero((48, 160), device=gpu)
    with module.stream(side):
        module.synchronize()
        step()
        step.x.detach().fill_(torch.nan)
        if gpu.type == "cuda":
            torch.cuda._sleep(10**9)
        step.x.detach().copy_(values)
        results = step()
    module.synchronize()
    step.check(results)


def test_a_second_gpu_while_the_first_is_current(gpu):
    if gpu.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    steps = [Step(torch.device(gpu.type, i if gpu.type == "cuda" else None), True) for i in (0, 1)]
    torch.manual_seed(1)
    assert_all_differ([step.check(step()) for step in steps])


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("estimator", [None, *ESTIMATORS])
def test_after_its_first_step_training_never_waits(gpu, estimator):
    """The rehearsal is on the meta device, whose tensors cannot be read either."""
    model = nn.Sequential(
        lbd.LearnableDropout1d(0.2, num_features=6),
        lbd.VariationalLinear(10, 12),
        lbd.LearnableDropout(0.2, num_features=12, activation="gelu"),
        lbd.LearnableDropout(0.2, learn=False),
        lbd.LearnableDropout(0.2),
    ).to(gpu)
    x = torch.randn(5, 6, 10, device=gpu)

    def step():
        def losses():
            return model(x).sum((1, 2)).sin()

        loss = lbd.arm_loss(model, losses, estimator=estimator) if estimator else losses().mean()
        return torch.autograd.grad(loss + lbd.kl_divergence(model), list(model.parameters()))

    step()
    if gpu.type == "cpu":
        model, x = model.to("meta"), x.to("meta")
    with no_waiting() if x.is_cuda else lbd.use_backend("reference"):
        gradients = step()
        with pytest.raises(RuntimeError):
            gradients[0].sum().item()


def test_every_kernel(gpu):
    run_each_kernel(gpu)


class AttentionStep:
    """Each output shows its mask, from which its gradients can be worked out."""

    def __init__(self, device, learn):
        self.layer = self.forward = AttentionDropout(0.25, learn=learn, device=device)
        self.layer._given = 0.25
        self.q, self.k, self.upstream = torch.randn(3, 4, 2, 64, 64, device=device)
        self.v = torch.eye(64, device=device).repeat(4, 2, 1, 1).requires_grad_()
        self.mask = torch.arange(64, device=device) < 50

    def __call__(self):
        operands = self.q, self.k, self.v, self.mask
        y = self.forward(None, F.scaled_dot_product_attention, *operands, dropout_p=0.25)
        leaves = [self.v, *self.layer.parameters()]
        return y.detach(), *torch.autograd.grad(y, leaves, self.upstream)

    def check(self, results):
        y, by_value, *by_logit = results
        weights = (self.q @ self.k.mT / 8).masked_fill(~self.mask, -torch.inf).softmax(-1)
        near = {"rtol": 1e-2, "atol": 1e-3}
        assert (y[..., :50] == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)
        torch.testing.assert_close(y, weights * (y != 0) / 0.75, **near)
        torch.testing.assert_close(by_value, y.mT @ self.upstream, **near)
        for found in by_logit:
            expected = (self.upstream * (weights - y)).sum() / 2
            torch.testing.assert_close(found[0], expected, rtol=1e-2, atol=0.02)
        return (y != 0).cpu()


@pytest.mark.parametrize("way", ["eager", "captured", "default", "reduce-overhead"])
@pytest.mark.parametrize("learn", [False, True])
def test_attentions_backward_matches_its_forward(gpu, learn, way):
    if learn and way != "eager" and gpu.type == "cuda" and lbd.backend(gpu) == "cuda":
        pytest.skip("torch's attention reads a learned rate on the host")
    torch.compiler.reset()
    run = step = AttentionStep(gpu, learn)
    step()
    if way == "captured":
        run = captured(step, gpu)
    elif way != "eager":
        options = {"mode": way} if gpu.type == "cuda" else {"backend": "aot_eager"}
        step.forward = torch.compile(step.layer, fullgraph=True, **options)
    masks = []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        strict = gpu.type == "cuda" and way == "eager" and lbd.backend(gpu) == "triton"
        with no_waiting() if strict else contextlib.nullcontext():
            results = run()
        masks.append(step.check(results))
    assert_all_differ(masks)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads first", "rows first"])
def test_attentions_output_lies_in_memory_as_torchs_does(gpu, order):
    x = torch.empty_permuted((2, 3, 64, 64), order, dtype=torch.bfloat16, device=gpu).normal_()
    for mask in (None, torch.ones(2, 1, 64, 64, dtype=torch.bool, device=gpu)):
        both = lbd.functional.scaled_dot_product_attention, F.scaled_dot_product_attention
        assert len({attend(x, x, x, mask, 0.1).stride() for attend in both}) == 1


def test_a_raced_step_draws_what_later_ones_do(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("LBD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(race, "_decided", {})
    x, drop = torch.randn(32, 8, 512, 64, device=gpu).bfloat16(), lbd.LearnableDropout(learn=False)
    x, outputs = x if x.is_cuda else x[:1, :1], []
    with lbd.use_backend(None), race.watch_races() as seen:
        for _ in range(2):
            torch.manual_seed(1)
            outputs.append(drop(lbd.functional.scaled_dot_product_attention(x, x, x, None, 0.1)))
    assert torch.equal(*outputs)
    assert [(r.faults, r.untimed) for r in seen.values()] == [({}, "")] * 2 * x.is_cuda


@pytest.mark.parametrize("tuned_sizes", [False, True])
def test_a_branch_skips_dropped_examples(gpu, tuned_sizes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", tuned_sizes)
    layer, branch = lbd.LearnableDropPath(0.5, learn=False), torch.nn.Conv1d(64, 64, 1).to(gpu)
    x = torch.randn(64, 64, 256, device=gpu, requires_grad=True)
    y = layer.residual(branch, x)
    kept = (y != x).flatten(1).any(1)[:, None, None]
    assert layer._verdicts and not any(layer._verdicts.values())  # noqa: PT018
    assert 16 < kept.sum() < 48
    found = [
        (z, *torch.autograd.grad(z.sin().mean(), [x, branch.weight]))
        for z in (y, x + 2 * kept * branch(x))
    ]
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-2)
