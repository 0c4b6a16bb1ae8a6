"""Tools that trace or intercept torch calls get registered ops in place of raw pointers."""

import sys
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd_kernels._ops.dropout import registered
from lbd_kernels._ops.dropout.form import FLIPPED, ORDINARY, make_form
from lbd_kernels._ops.variational import kl, sampling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def model():
    torch.compiler.reset()
    return nn.Sequential(
        nn.Conv2d(2, 4, 1),
        lbd.LearnableDropout(0.3, num_features=4, dim=1),
        nn.Tanh(),
        lbd.LearnableDropout2d(0.2),
        lbd.LearnableDropout(0.2, learn=False),
        nn.Flatten(),
    )


def step(model, loss_of):
    torch.manual_seed(1)
    loss = loss_of()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.slow
def test_a_whole_graph_gives_the_eager_gradients(model, backend, dynamic, memory_format):
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    x = torch.randn(5, 2, 3, 6).to(memory_format=memory_format)
    with torch._inductor.config.patch(fallback_random=True):
        actual = step(model, lambda: compiled(x).sin().mean())
    assert model[3].feature_count == 4
    torch.testing.assert_close(actual, step(model, lambda: model(x).sin().mean()))


def test_two_compiled_calls_draw_different_masks():
    drop = lbd.LearnableDropout(0.5, learn=False)
    first, second = torch.compile(lambda x: (drop(x), drop(x)), fullgraph=True)(torch.ones(200))
    assert not torch.equal(first, second)


def test_a_dispatch_mode_changes_nothing(model):
    x = torch.randn(5, 2, 3, 6)
    with FlopCounterMode(display=False):
        actual = step(model, lambda: model(x).sin().mean())
    torch.testing.assert_close(actual, step(model, lambda: model(x).sin().mean()), rtol=0, atol=0)


def test_make_fx_records_the_op():
    drop = lbd.LearnableDropout(0.5, learn=False)
    graph = make_fx(drop)(torch.ones(200))
    assert set(graph(torch.full((200,), 3.0)).tolist()) == {0, 6}


def test_the_registered_ops_are_well_formed():
    x, logit, key = torch.randn(3, 4, 5).transpose(1, 2), torch.randn(4), torch.tensor(7)
    flips, narrow, bias = torch.tensor([0, -1, 45]), x.bfloat16(), torch.randn(4)
    plain = registered.describe(make_form(x.shape, x.stride(), x.dtype, x.device, (4,)))
    form = make_form(
        x.shape, x.stride(), narrow.dtype, x.device, (4,), False, 0, "gelu", 2, x.dtype
    )
    fused, noise = registered.describe(form), registered.as_bytes(key, logit)
    token = torch.tensor([[0.5, -1, 2], [1, 2, 3], [0, -1, 0], [0, 2**24 - 1, 45]])
    draws = torch.tensor([[3, 5, 1], [-1, 0, 1], [19, 2**23, 7]])
    learned = x.clone().requires_grad_(), logit.clone().requires_grad_()
    for op, arguments in (
        (registered.dropout, (*learned, None, None, key, None, ORDINARY, "arm", [3], *plain)),
        (registered.dropout, (narrow, logit, bias, x, key, flips, FLIPPED, "flip", [], *fused)),
        (
            registered.dropout_backward,
            (x.contiguous(), narrow, bias, noise, token, [True] * 3, "flip", *fused),
        ),
        (registered.pick_flips, (narrow, bias, draws, *fused)),
        *(
            (sampling._sample_op, (x.half(), x.abs(), key, x.stride(), way))
            for way in (False, True)
        ),
        *((kl._kl_op, ([narrow], [x], [0.6, 1.9, 1.5], gradients)) for gradients in (False, True)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("way", ["arm", "flip", "by hand"])
@pytest.mark.slow
def test_compiling_a_whole_arm_objective_keeps_its_gradient(model, way):
    x = torch.randn(5, 2, 3, 6)

    def objective():
        if way != "by hand":
            return lbd.arm_loss(model, lambda: model(x).sin().sum(1), estimator=way)
        *branches, token = lbd.functional.dropout_pair(model(x), model[3].keep_logit)
        return lbd.functional.pair_loss(*(y.sin().sum(1) for y in branches), [token])

    compiled = torch.compile(objective, backend="aot_eager")
    torch.testing.assert_close(step(model, compiled), step(model, objective))


def test_a_tensor_subclass(model):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(5, 2, 3, 6)
    actual, expected = (
        step(model, lambda x=x: lbd.arm_loss(model, lambda: model(x).sin().sum(1)))[1]
        for x in (x.as_subclass(Tagged), x)
    )
    assert all(map(torch.equal, actual, expected))


@pytest.mark.slow
def test_the_compiler_never_reads_a_weak_table(model, monkeypatch):
    """It would guard on the entries, and crash if the garbage collector then removed one."""
    traced = []

    def spy(kind, name):
        def note(method):
            def noting(*args):
                if torch.compiler.is_dynamo_compiling():
                    traced.append(name)
                return method(*args)

            return noting

        methods = [m for m in ("__contains__", "get", "add", "setdefault") if hasattr(kind, m)]
        return type("Spy", (kind,), {m: note(getattr(kind, m)) for m in methods})()

    kinds = weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary
    for module in [m for name, m in sys.modules.items() if name.startswith("lbd.")]:
        for name, table in vars(module).items():
            if type(table) in kinds:
                monkeypatch.setattr(module, name, spy(type(table), name))
    x = torch.randn(5, 2, 3, 6)

    def objective():
        loss = lbd.arm_loss(model, lambda: model(x).sin().sum(1), estimator="flip")
        return loss + lbd.kl_divergence(model)

    torch.compiler.reset()
    torch.compile(objective, backend="eager")()
    assert not traced
