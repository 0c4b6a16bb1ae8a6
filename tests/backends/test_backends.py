"""Choosing a backend, falling back aloud, and the check that guards an untried one."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import lbd
from lbd.__main__ import main
from lbd_kernels._backends import choice as _dispatch
from lbd_kernels._backends import proof as _check
from lbd_kernels._backends.reference import ReferenceBackend
from lbd_kernels._dropout import call as _call

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _fresh_dispatch():
    caches = _dispatch.load, _dispatch._obstacle, _dispatch._warn_once, _dispatch._select
    for cache in caches:
        cache.cache_clear()
    with lbd.use_backend(None):
        yield
    for cache in caches:
        cache.cache_clear()


class Faulty(ReferenceBackend):
    """Gets one result slightly wrong."""

    def __init__(self, fault):
        self.fault = fault

    def dropout_forward(self, x, keep_logit, key, layout, y, antithetic, flips=None, fused=None):
        flips = None if self.fault == "fused output" else flips
        super().dropout_forward(x, keep_logit, key, layout, y, antithetic, flips, fused)
        if self.fault == "mask":
            y.view(-1)[-1] = not y.view(-1)[-1]
        if self.fault == "RuntimeError":
            raise RuntimeError("ptxas failed")

    def dropout_backward(self, grad_y, x, keep_logit, key, layout, evidence, grad_x, *rest):
        if self.fault == "input gradient":
            grad_x = None
        if str(self.fault).lower() == evidence.estimator:
            evidence = evidence._replace(gap=evidence.gap.roll(1))
        super().dropout_backward(grad_y, x, keep_logit, key, layout, evidence, grad_x, *rest)

    def sample_backward(self, grad_y, variance, key, grad_variance):
        key = key + (self.fault == "variance gradient")
        super().sample_backward(grad_y, variance, key, grad_variance)

    def variational_kl(self, weight, log_sigma2, constants, *outputs):
        constants = (0.63576, 1.87320, 1.48695) if self.fault == "KL" else constants
        super().variational_kl(weight, log_sigma2, constants, *outputs)


def test_use_backend_as_a_statement_and_as_a_block():
    assert lbd.backend() == "cpu"
    with pytest.raises(KeyError), lbd.use_backend("reference"):
        raise KeyError(lbd.backend("cpu"))
    assert lbd.backend() == "cpu"
    lbd.use_backend("reference")
    assert lbd.backend() == "reference"
    with pytest.raises(ValueError, match=r"Unknown backend 'fast'.*'cpu', 'triton', 'cuda'"):
        lbd.use_backend("fast")
    assert lbd.backend() == "reference"


def test_float64_falls_back_aloud_once_unless_a_backend_was_named():
    drop, x = lbd.LearnableDropout(0.5), torch.ones(9, dtype=torch.float64)
    with pytest.warns(UserWarning, match=r"reference.*not torch\.float64") as caught:
        outputs = [drop(x) for _ in range(3)]
    assert (len(caught), outputs[0].dtype) == (1, torch.float64)
    with lbd.use_backend("cpu"), pytest.raises(RuntimeError, match="cannot be honoured"):
        drop(x)


def test_triton_by_name_refuses_a_cpu_tensor(monkeypatch):
    pytest.importorskip("lbd_kernels._backends.triton.backend", exc_type=ImportError)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with lbd.use_backend("triton"), pytest.raises(RuntimeError, match="runs cuda tensors, not cpu"):
        lbd.LearnableDropout(0.5)(torch.ones(3))


def test_without_the_extension_the_reference_runs_and_says_so_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lbd_kernels._backends.cpu", None)
    monkeypatch.setitem(sys.modules, "lbd_kernels._backends.triton.backend", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.bfloat16, torch.float32):
            lbd.LearnableDropout(0.5)(torch.ones(9, dtype=dtype)).sum().backward()
        assert lbd.backend() == "reference"
    assert len(caught) == 1
    assert "Install a C++17 compiler" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="did not load"):
        lbd.use_backend("cpu")
    assert main(["check"]) == 0
    assert "No kernel was checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fault",
    [
        "mask",
        "input gradient",
        "ARM",
        "DisARM",
        "flip",
        "fused output",
        "variance gradient",
        "KL",
        "RuntimeError",
    ],
)
def test_the_check_finds_a_fault_and_leaves_the_rng_alone(fault):
    state = torch.get_rng_state()
    assert _check.first_fault(Faulty(None), CPU, torch.bfloat16, _check.QUICK_CASES) is None
    assert fault in _check.first_fault(Faulty(fault), CPU, torch.bfloat16, _check.QUICK_CASES)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("faulty", [0, 1, 2])
def test_a_gpu_gets_the_first_backend_that_passes_at_first_use(monkeypatch, faulty):
    checks, order = [], ["triton", "cuda", "reference"]

    def check_on_the_cpu(backend, device, dtype, cases):
        checks.append(device)
        return _check.first_fault(backend, CPU, dtype, cases)

    monkeypatch.setattr(_dispatch, "first_fault", check_on_the_cpu)
    monkeypatch.setattr(_dispatch, "load", lambda n: Faulty("ARM" if n in order[:faulty] else None))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [_dispatch.select(GPU, torch.float32)[0] for _ in range(2)] == [order[faulty]] * 2
    assert [str(w.message).count("ARM is off") for w in caught] == [faulty] * bool(faulty)
    for name in order[:faulty]:
        with lbd.use_backend(name), pytest.raises(RuntimeError, match="first-use check"):
            _dispatch.select(GPU, torch.float32)
    assert checks == [GPU] * min(faulty + 1, 2)


def test_a_graph_cannot_record_the_first_use_check_or_flips_choice(monkeypatch):
    monkeypatch.setattr(_dispatch, "first_fault", lambda *args: None)
    monkeypatch.setattr(_dispatch, "load", lambda name: Faulty(None))
    drop = lbd.LearnableDropout()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="Run one step before capturing"):
            _dispatch.select(GPU, torch.float32)
        with pytest.raises(RuntimeError, match="same entries in every replay"):
            lbd.arm_loss(drop, lambda: drop(torch.ones(3)), estimator="flip")
    assert _dispatch.select(GPU, torch.float32)[0] == "triton"


def test_two_gpus_with_one_seed_draw_different_keys(monkeypatch):
    randint, keys = torch.randint, []
    monkeypatch.setattr(torch, "randint", lambda *args, device: randint(*args))
    for index in (0, 1, 0):
        torch.manual_seed(1)
        x = SimpleNamespace(is_cpu=False, device=torch.device("cuda", index))
        keys.append(_call.draw_key(x, None))
    assert keys[2] == keys[0] != keys[1]


def test_the_first_use_check_passes_on_triton_under_autocast_and_inference_mode():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with lbd.use_backend("triton"), torch.autocast(device), torch.inference_mode():
        assert lbd.backend(device) == "triton"


def test_the_check_command(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["check"]) == 0
    assert "ok       cpu (portable), torch.float16" in capsys.readouterr().out
    monkeypatch.setattr("lbd._cli.check._candidates", lambda: [("broken", Faulty("ARM"), CPU)])
    assert main(["check"]) == 1
    assert "FAILED   broken" in capsys.readouterr().out
