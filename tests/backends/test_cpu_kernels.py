"""What is particular to the C++ kernels: threads, 16-bit conversions and 64-bit positions."""

import pytest
import torch

import lbd
from lbd_kernels import reference
from tests.kernels.parity import assert_the_last_rows, next_key, nonzero


@pytest.mark.parametrize(
    ("logit_shape", "channels"), [((1,), False), ((33,), False), ((24, 1), False), ((24,), True)]
)
def test_results_are_identical_on_any_number_of_threads(cpu_device, logit_shape, channels):
    x, upstream = nonzero((301, 24, 33)).requires_grad_(), nonzero((301, 24, 33))
    logit, gap = torch.randn(logit_shape, requires_grad=True), torch.randn(301)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            y, antithetic, token = lbd.functional.dropout_pair(x, logit, channels=channels)
            gradients = torch.autograd.grad([y, token], [x, logit], [upstream, gap])
            results.append((y, antithetic, *gradients))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keep", [0.9, 2 / 3, 0.5])
def test_every_16_bit_value_rounds_as_torch_rounds_it(cpu_device, half, keep):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).repeat(8)[3:]
    logit, key = torch.tensor(keep).logit(), next_key()
    expected = reference.dropout_forward(x, logit, reference.uniforms(key, len(x)))
    actual = lbd.functional.dropout(x, logit)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _free_gigabytes():
    try:
        with open("/proc/meminfo") as lines:
            return next(int(x.split()[1]) for x in lines if x.startswith("MemAvailable")) / 2**20
    except OSError:
        return 0


@pytest.mark.slow
@pytest.mark.skipif(_free_gigabytes() < 13, reason="needs 13 GB of free memory")
@pytest.mark.parametrize("channels", [False, True])
def test_more_than_2_to_the_31_elements(channels):
    if lbd.backend("cpu") != "cpu":
        pytest.skip("the C++ kernels are not built")
    assert_the_last_rows(2**11 + 3, channels)


def test_the_kernels_follow_torchs_cap_on_the_instruction_set(monkeypatch):
    cpu = pytest.importorskip("lbd_kernels._runtime.cpu", exc_type=ImportError)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert cpu.CpuBackend().instruction_set == "portable"
    monkeypatch.delenv("ATEN_CPU_CAPABILITY")
    assert cpu.CpuBackend().instruction_set == cpu.instruction_sets()[0]
