"""Choosing a backend, falling back aloud, and the check that guards an untried one."""

import shutil
import sys
import warnings

import pytest
import torch

import lbd
from lbd.__main__ import main
from lbd_kernels import backend_name
from lbd_kernels._ops.dropout import op as dropout
from lbd_kernels._ops.dropout.form import ORDINARY, Wanted, make_form
from lbd_kernels._ops.dropout.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime import choice, cpu, proof, stamp, survey
from lbd_kernels._runtime.backend import Backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _fresh_choice():
    caches = choice.load, choice._unfit, choice._failure, choice._warn_once
    for cache in caches:
        cache.cache_clear()
    with lbd.use_backend(None):
        yield
    for cache in caches:
        cache.cache_clear()


def _roll(i):
    return lambda operands: operands.__setitem__(i, operands[i].roll(1, 0))


def _set(i, value):
    return lambda operands: operands.__setitem__(i, value)


def _fail(operands):
    raise RuntimeError("ptxas failed")


def _with_gap(estimator):
    return lambda wanted: wanted.paired and wanted.estimator == estimator


# What the check should report: the op, the variants that go wrong, and a change to their operands.
FAULTS = {
    "mask of the output": ("dropout_forward", bool, _set(0, 1)),
    "output is off": ("dropout_forward", "flipped".__eq__, _set(7, None)),
    "input gradient": ("dropout_backward", bool, _set(8, None)),
    "bias gradient": ("dropout_backward", bool, _set(10, None)),
    "arm gradient": ("dropout_backward", _with_gap("arm"), _roll(5)),
    "disarm gradient": ("dropout_backward", _with_gap("disarm"), _roll(5)),
    "flip gradient": ("dropout_backward", _with_gap("flip"), _roll(7)),
    "flipped entry": ("pick_flips", lambda _: True, _roll(2)),
    "variance gradient": ("sample", bool, _set(0, 1)),
    "KL": ("variational_kl", bool, _set(2, (0.63576, 1.87320, 1.48695))),
    "RuntimeError": ("dropout_forward", bool, _fail),
}


class Faulty(Backend):
    """The reference, with one result slightly wrong."""

    def __init__(self, fault, label=None):
        self.entry, self.affects, self.spoil = FAULTS.get(fault, (None, None, None))
        self.label = label

    def bind(self, entry, form, variant):
        if entry.name != self.entry or not self.affects(variant):
            return super().bind(entry, form, variant)

        def kernel(*operands):
            self.spoil(operands := list(operands))
            Backend().bind(entry, form, variant)(*operands)

        return kernel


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
    pytest.importorskip("lbd_kernels._runtime.triton.backend", exc_type=ImportError)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with lbd.use_backend("triton"), pytest.raises(RuntimeError, match="runs cuda tensors, not cpu"):
        lbd.LearnableDropout(0.5)(torch.ones(3))


def test_without_the_extension_the_reference_runs_and_says_so_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lbd_kernels._runtime.cpu", None)
    monkeypatch.setitem(sys.modules, "lbd_kernels._runtime.triton.backend", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.bfloat16, torch.float32):
            lbd.LearnableDropout(0.5)(torch.ones(9, dtype=dtype)).sum().backward()
        assert lbd.backend() == "reference"
    assert len(caught) == 1
    assert "Install a C++17 compiler" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="did not load"):
        lbd.use_backend("cpu")
    assert main(["check"]) == 1
    assert "FAILED   No kernel loaded for cpu" in capsys.readouterr().out


def test_a_binary_from_other_sources_is_not_run(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shutil.copytree(stamp.CSRC, tmp_path / "csrc")
    monkeypatch.setattr(stamp, "CSRC", tmp_path / "csrc")
    assert not cpu.is_stale()
    (tmp_path / "csrc/common/philox.h").write_text("// Edited.")
    with pytest.warns(UserWarning, match="other sources than this checkout's. Install it again"):
        assert lbd.backend() == "reference"
    assert main(["check"]) == 1
    assert "other sources" in capsys.readouterr().out


@pytest.mark.parametrize("second", ["No nvcc.", Faulty(None)], ids=["neither", "one"])
def test_the_check_needs_one_backend_for_each_gpu(second, monkeypatch, capsys):
    found = [("cpu", Faulty(None), CPU), ("triton", "No Triton.", GPU), ("cuda", second, GPU)]
    monkeypatch.setattr(survey, "_candidates", lambda: found)
    monkeypatch.setattr(survey, "first_fault", lambda *trial: None)
    assert main(["check"]) == isinstance(second, str)
    assert ("No kernel loaded for cuda" in capsys.readouterr().out) == isinstance(second, str)


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_check_finds_a_fault_and_leaves_the_rng_alone(fault, monkeypatch):
    monkeypatch.setattr(dropout, "LAYOUTS", dict(list(dropout.LAYOUTS.items())[1:3]))
    op = "variational" if fault in ("variance gradient", "KL") else "dropout"
    state, found = torch.get_rng_state(), survey.first_fault(Faulty(fault), op, CPU, torch.bfloat16)
    assert found is None if fault is None else fault in found
    assert torch.equal(torch.get_rng_state(), state)


def gpu_form(*shape):
    return make_form(shape, torch.empty(shape).stride(), torch.float32, GPU, ())


@pytest.fixture
def trials(monkeypatch):
    """The first-use checks that were made for a GPU. They run on the CPU."""
    made, fault = [], proof.fault

    def on_the_cpu(backend, trial):
        made.append(trial)
        return fault(backend, trial._replace(form=trial.form._replace(device=CPU)))

    monkeypatch.setattr(proof, "fault", on_the_cpu)
    return made


@pytest.mark.parametrize("faulty", [0, 1, 2])
def test_a_gpu_gets_the_first_backend_whose_kernel_passes_at_first_use(monkeypatch, trials, faulty):
    order, arm = ["triton", "cuda", "reference"], Wanted(True, True, False, "arm", True)
    monkeypatch.setattr(choice, "load", lambda n: Faulty("arm gradient" * (n in order[:faulty]), n))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for form in (gpu_form(4, 8), gpu_form(32, 128, 768)):
            assert choice.select(None, BACKWARD, form, arm).label == order[faulty]
    assert [str(w.message).count("arm gradient is off") for w in caught] == [faulty] * bool(faulty)
    for name in order[:faulty]:
        with pytest.raises(RuntimeError, match="first-use check"):
            choice.select(name, BACKWARD, form, arm)
    # Only what was used has been checked, once for all shapes.
    assert [trial.variant for trial in trials] == [arm] * min(faulty + 1, 2)
    assert choice.select(None, FORWARD, form, ORDINARY).label == "triton"


def test_a_graph_cannot_record_the_first_use_check_or_flips_choice(monkeypatch, trials):
    monkeypatch.setattr(choice, "load", lambda name: Faulty(None))
    drop = lbd.LearnableDropout()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="Run one step of each kind before capturing"):
            backend_name(GPU)
        with pytest.raises(RuntimeError, match="same entries in every replay"):
            lbd.arm_loss(drop, lambda: drop(torch.ones(3)), estimator="flip")
    assert backend_name(GPU) == Faulty.name


def test_a_layer_follows_a_change_of_backend(monkeypatch):
    drop, x, load = lbd.LearnableDropout(0.5), torch.ones(9), choice.load
    drop(x)
    monkeypatch.setattr(choice, "load", lambda n: load(n) if n == "cpu" else Faulty("RuntimeError"))
    with lbd.use_backend("reference"), pytest.raises(RuntimeError, match="ptxas failed"):
        drop(x)
    assert set(drop(x).tolist()) == {0, 2}


def test_the_first_use_check_passes_on_triton_under_autocast_and_inference_mode():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with lbd.use_backend("triton"), torch.autocast(device), torch.inference_mode():
        assert lbd.backend(device) == "triton"


def test_the_check_command(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["check"]) == 0
    assert (
        "ok       cpu (portable), torch.float16: add_norm, attention, dropout, lora, variational"
        in capsys.readouterr().out
    )
    monkeypatch.setattr(survey, "_candidates", lambda: [("broken", Faulty("arm gradient"), CPU)])
    assert main(["check"]) == 1
    assert "FAILED   broken" in capsys.readouterr().out
