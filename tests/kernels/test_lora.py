"""LoRA's node on every backend, against float64 under the mask that a dropout layer draws."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd_kernels import chosen_backend, prepare_dropout, prepare_lora, reference
from lbd_kernels._runtime import choice, survey

P, SCALING = 0.3, 1.5
# The input's shape, the outputs and the rank. On Triton, 520 rows are two bands.
SIZES = [
    ((1,), 1, 1),
    ((3, 13, 75), 43, 3),
    ((2, 35, 136), 72, 8),
    ((520, 8), 16, 5),
    ((9, 8), 7, 70),
]


@pytest.fixture
def device(device):
    if chosen_backend() == "cuda":
        pytest.skip("LoRA's GPU kernels are Triton's")
    return device


def operands(shape, outputs, rank, dtype=torch.float32, adapter=None, device="cpu"):
    """Return x, the weight, the bias, a, b and the logit."""
    shapes = shape, (outputs, shape[-1]), (outputs,), (rank, shape[-1]), (outputs, rank)
    dtypes = [dtype] * 3 + [adapter or dtype] * 2
    tensors = [(torch.randn(s) / 2).to(device, d) for s, d in zip(shapes, dtypes, strict=True)]
    logit = torch.tensor([math.log((1 - P) / P)], device=device)
    return [tensor.requires_grad_() for tensor in (*tensors, logit)]


def ours(x, weight, bias, a, b, logit):
    torch.manual_seed(1)
    frozen = not logit.requires_grad
    adapter = prepare_lora(x, weight, bias, a, b, SCALING, frozen)
    rate = (logit.item(), None) if frozen else (logit, ())
    return adapter.around(prepare_dropout(adapter.x, *rate)).masked()


def exact(*given):
    """The mask carries the one-pass gradient's factor, (1 - m) / 2."""
    x, weight, bias, a, b, logit = (None if t is None else t.double() for t in given)
    torch.manual_seed(1)
    m = lbd.LearnableDropout(P, learn=False)(torch.ones_like(x, dtype=torch.float32)).double()
    m = m + (1 - m) / 2 * (logit - logit.detach())
    return F.linear(x, weight, bias) + SCALING * (x * m) @ a.T @ b.T


def results(layer, given):
    y = layer(*given)
    leaves = [t for t in given if t is not None and t.requires_grad]
    upstream = torch.arange(y.numel(), device=y.device).remainder(7).sub(2).view_as(y) / 4
    return [y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))]


def assert_near(actual, expected, dtype):
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == want.shape
        # The logit's gradient is one sum, whose terms cancel.
        size = expected[0].norm() if got.shape == (1,) else 0
        assert (got.double() - want).norm() <= tolerance * (want.norm() + size), i


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_output_and_every_gradient(device, dtype, sizes):
    given = operands(*sizes, dtype, device=device)
    actual = results(ours, given)
    assert actual[0].dtype == dtype
    assert_near(actual, results(exact, given), dtype)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("wants_x", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_adapter_on_a_narrow_layer_works_in_float32(device, dtype, wants_x, learned):
    x, weight, _, a, b, logit = operands((37, 40), 24, 4, dtype, torch.float32, device)
    given = x.requires_grad_(wants_x), weight.detach(), None, a, b, logit.requires_grad_(learned)
    actual, expected = results(ours, given), results(exact, given)
    assert_near(actual, expected, dtype)
    assert_near(actual[1 + wants_x :], expected[1 + wants_x :], torch.float32)


@pytest.mark.quick
@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_makes_no_float32_copy(device, base):
    given, saved = operands((37, 40), 24, 4, base, torch.float32, device), []

    def narrow(*given):
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t) or t, lambda t: t
        )
        with hooks, torch.autocast(device.type, torch.bfloat16):
            return ours(*given)

    actual = results(narrow, given)
    assert actual[0].dtype == torch.bfloat16
    assert [t.dtype for t in saved if t.shape == (37, 40)] == [torch.bfloat16]
    assert_near(actual, results(exact, given), torch.bfloat16)


def test_the_trials_pass(device, dtype):
    assert survey.first_fault(choice.select(), "lora", device, dtype) is None


def test_the_reference_is_the_derivative_of_its_forward():
    x, _, _, a, b, logit = (t.double() for t in operands((5, 6), 4, 3))
    u, upstream = torch.rand(5, 6), torch.randn(5, 4).double()
    y = reference.lora_forward(x, a, b, logit, u, scaling=SCALING)[1]
    found = reference.lora_backward(upstream, x, a, b, logit, u, scaling=SCALING)
    torch.testing.assert_close(found[:3], torch.autograd.grad(y, (x, a, b), upstream))


def test_second_derivatives():
    def second(layer):
        leaves = given[:5]
        first = torch.autograd.grad(layer(*given).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    given = operands((2, 3, 9), 5, 2)
    given[5].requires_grad_(False)
    assert_near(second(ours), second(exact), torch.float32)


def test_batched_and_expanded_gradients():
    given, upstream = operands((4, 9), 5, 2), torch.randn(3, 4, 5)

    def gradients(layer):
        y = layer(*given)
        rows = upstream.to(y.dtype)
        batched = torch.autograd.grad(y, given, rows, is_grads_batched=True, retain_graph=True)
        return [*batched, *torch.autograd.grad(y.sum(), given)]

    torch.testing.assert_close(gradients(ours), gradients(exact), rtol=1e-4, atol=1e-5)


def test_a_dispatch_mode_sees_the_products():
    given = operands((4, 9), 5, 2)
    with FlopCounterMode(display=False) as counter:
        actual = results(ours, given)
    assert counter.get_total_flops() >= 3 * 2 * 4 * (9 * 5 + 9 * 2 + 2 * 5)
    assert_near(actual, results(exact, given), torch.float32)


def test_weights_with_other_strides():
    given = operands((4, 9), 5, 2)
    given[1:5] = [t.detach().t().contiguous().t().requires_grad_() for t in given[1:5]]
    assert_near(results(ours, given), results(exact, given), torch.float32)


@pytest.mark.parametrize("which", [0, 1, 3, 4])
def test_freed_storage_is_an_error(which):
    given = operands((4, 9), 5, 2)
    y = ours(*given)
    given[which].untyped_storage().resize_(0)
    for call in (y.sum().backward, lambda: ours(*given)):
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            call()


def test_a_logit_that_moved_before_backward_is_an_error():
    y = ours(*(given := operands((4, 9), 5, 2)))
    given[5].detach().add_(1)
    with pytest.raises(RuntimeError, match="cannot draw the same mask"):
        y.sum().backward()


def test_a_high_rank_over_several_bands(device):
    given = operands((1030, 8), 8, 65, device=device)
    assert_near(results(ours, given), results(exact, given), torch.float32)
