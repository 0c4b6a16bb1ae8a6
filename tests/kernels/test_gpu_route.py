"""What a call does differently for a GPU, tried on CPU tensors."""

import copy
import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._inductor import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode

import lbd
from lbd_kernels import reference
from lbd_kernels._runtime import keys
from tests.objective.test_unbiased import ESTIMATORS, arm, errors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def compiled_for_a_gpu(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(keys, "is_gpu", lambda device: torch.compiler.is_dynamo_compiling())
    yield
    torch.compiler.reset()


class Scheduled(Exception):
    pass


def count_kernels(model, x, monkeypatch):
    """Return those of the forward and the backward, as Inductor's scheduler for GPUs fuses them."""
    counts = []

    def stop(graph):
        graph._update_scheduler()
        counts.append(sum(type(n) is not NopKernelSchedulerNode for n in graph.scheduler.nodes))
        raise Scheduled

    def schedule(graph, inputs, **options):
        with pytest.raises(Scheduled), DebugContext():
            compile_fx.fx_codegen_and_compile(copy.deepcopy(graph), inputs, [], **options)
        return make_boxed_func(graph)

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop)
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    backend = functools.partial(compile_fx.compile_fx, inner_compile=schedule)
    with torch._inductor.config.patch(cpu_backend="triton", force_disable_caches=True):
        torch.compile(model, backend=backend, fullgraph=True)(x).sum().backward()
    return counts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*caches")
@pytest.mark.usefixtures("compiled_for_a_gpu")
def test_a_compiled_encoder_block_has_no_more_kernels_than_with_stock_dropout(monkeypatch):
    counts, x = {}, torch.randn(4, 32, 64, requires_grad=True)
    for to in ("stock", "frozen", "learnable", "opaque"):
        block = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, activation="gelu")
        block.self_attn.dropout = 0
        if to != "stock":
            lbd.convert(block, "learnable" if to == "learnable" else "frozen")
        if to == "opaque":  # The registered ops, which nothing can be fused with.
            monkeypatch.setattr(keys, "is_gpu", lambda device: False)
        torch.compiler.reset()
        counts[to] = count_kernels(block, x, monkeypatch)
    assert len(counts["stock"]) == 2
    stock, frozen, learnable, opaque = map(sum, counts.values())
    assert frozen <= stock
    assert learnable <= stock + 2 * 3 < opaque  # Two for each of the three rates.


@pytest.mark.usefixtures("compiled_for_a_gpu")
@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("kind", [lbd.LearnableDropout, lbd.LearnableDropout1d])
def test_a_compiled_layers_gradients_belong_to_its_mask(kind, learn):
    layer = kind(0.25, learn=learn, activation="relu")
    x, bias = 1 + torch.rand(400, 20, 20), torch.rand(20, requires_grad=True)
    residual, upstream = torch.randn(2, 400, 20, 20)
    x.requires_grad_()
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, bias=bias, residual=residual)
    y.backward(upstream)
    h = (x + (bias if kind is lbd.LearnableDropout else bias[:, None])).detach()
    kept = y != residual
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert kept.all(2).eq(kept.any(2)).all() == (kind is lbd.LearnableDropout1d)
    torch.testing.assert_close(y, h * kept / 0.75 + residual)
    torch.testing.assert_close(x.grad, upstream * kept / 0.75)
    if learn:
        operands = upstream.double(), h.double(), layer.keep_logit.detach(), 1.0 - kept.float()
        want = reference.dropout_backward(*operands)[1].float()
        torch.testing.assert_close(layer.keep_logit.grad, want, rtol=1e-3, atol=1e-2)


@pytest.mark.usefixtures("compiled_for_a_gpu")
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_compiled_masks_give_an_unbiased_gradient(estimator):
    backend = "aot_eager" if estimator == "disarm" else "inductor"

    def objective(net, x, y):
        if "forward" not in vars(net):
            net.forward = torch.compile(net.forward, backend=backend, fullgraph=True)
        return arm(net, x, y, estimator)

    deviations, share = errors(objective)
    assert deviations < 4
    assert share < (0.1 if estimator == "flip" else 0.02)


class Generator:
    """As a GPU's. Its handles share a state."""

    def __init__(self, state):
        self.state = state

    def graphsafe_get_state(self):
        return Generator(self.state)

    def initial_seed(self):
        return self.state["seed"]

    def get_offset(self):
        return self.state["offset"]

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.state["offset"] = offset


def test_a_gpus_keys_follow_its_generator_and_differ_between_gpus(monkeypatch):
    states = [{}, {}]
    monkeypatch.setattr(torch.cuda, "default_generators", [*map(Generator, states)])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def drawn(index, seed, offset=0):
        states[index].update(seed=seed, offset=offset)
        draw = keys.key_source(torch.device("cuda", index))
        return [draw() for _ in range(50)]

    assert drawn(0, 1) == drawn(0, 1)
    assert drawn(0, 1)[10:] == drawn(0, 1, offset=40)[:40]
    every = [key for index in (0, 1) for seed in (0, 1, 2, 2**64 - 1) for key in drawn(index, seed)]
    assert len(set(every)) == len(every)
    assert all(type(key) is int and 0 <= key < 2**63 for key in every)


def test_a_captured_graph_draws_its_key_on_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", [Generator(None)])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert isinstance(keys._gpu_key_source(torch.device("cpu"))(), torch.Tensor)
