"""A layer's ``norm``: the kernels against torch's norm, and every call that they leave to it."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd._speed.compare import _saved_bytes
from lbd.baselines import GaussianDropout
from lbd_kernels import reference
from lbd_kernels._ops.add_norm import plan
from lbd_kernels._runtime import choice, tiling
from tests.kernels.parity import next_key, nonzero, uniforms_of


def is_fused(y):
    return type(y.grad_fn).__name__ == "_AddNormBackward"


def random(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def unfused(drop, x, *, norm, **operands):
    return norm(drop(x, **operands))


def both(drop, x, norm, call=lambda run, *given, **named: run(*given, **named), **operands):
    """Hold a call with `norm` against one without, and return its output."""
    leaves = x, *operands.values(), *drop.parameters(), *norm.parameters()
    leaves, found = [t for t in leaves if t.requires_grad], []
    for run in (drop, lambda *given, **named: unfused(drop, *given, **named)):
        torch.manual_seed(1)
        y = call(run, x, norm=norm, **operands)
        upstream = torch.randn(y.shape, dtype=y.dtype)
        found.append([y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)])
    coarse = any(t.dtype == torch.bfloat16 for t in found[0])
    tolerance = 0.1 if coarse else 1e-4
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
    return found[0][0]


def rows(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def assert_parity(x, norm, *, learn=True, bias=None, residual=None):
    """Against torch's norm and autograd in float64, under the reference's mask."""
    drop = lbd.LearnableDropout(0.3, learn=learn, device=x.device)
    given = [None if t is None else t.detach().requires_grad_() for t in (x, bias, residual)]
    u, _ = uniforms_of(next_key(x.device), x, False)
    y = drop(given[0], bias=given[1], residual=given[2], norm=norm)
    assert is_fused(y) == (choice.chosen != "cuda")  # That backend has no kernels for it.
    assert y.is_contiguous()
    upstream = nonzero(y.shape, y.dtype, device=x.device)
    leaves = [t for t in (*given, *norm.parameters(), *drop.parameters()) if t is not None]
    found = torch.autograd.grad(y, leaves, upstream)

    wide = [None if t is None else t.detach().double().requires_grad_() for t in given]
    k, twin = reference.keep_prob(torch.tensor(0.7).logit()).double(), copy.deepcopy(norm).double()
    m = ((u < k) / k).requires_grad_()
    total = (wide[0] if bias is None else wide[0] + wide[1]) * m
    expected = twin(total if residual is None else total + wide[2])
    leaves = [t for t in (*wide, *twin.parameters(), m) if t is not None]
    *gradients, by_mask = torch.autograd.grad(expected, leaves, upstream.double())
    terms = (1 - m) / 2 * by_mask

    assert torch.equal(found[0] == 0, m == 0)
    allowed = 2 * torch.finfo(x.dtype).eps + 2e-6
    for actual, exact in zip([y, *found], [expected, *gradients], strict=False):
        assert (actual - exact).norm() <= allowed * exact.norm()
    if learn:
        assert (found[-1] - terms.sum()).abs() <= 4 * allowed * terms.norm()


@pytest.mark.parametrize("shape", [(50,), (2, 3, 7), (5, 96), (3, 1031)], ids=str)
def test_parity(device, dtype, shape):
    x, residual, bias = (nonzero(own, dtype, device=device) for own in (shape, shape, shape[-1:]))
    norm = random(nn.LayerNorm(shape[-1], eps=0.01, dtype=dtype, device=device))
    assert_parity(x, norm, bias=bias, residual=residual)


NORMS = {
    "RMSNorm": lambda width: nn.RMSNorm(width, eps=0.01),
    "RMSNorm without a weight": lambda width: nn.RMSNorm(width, 1e-6, elementwise_affine=False),
    "no bias": lambda width: nn.LayerNorm(width, bias=False),
    "no affine": lambda width: nn.LayerNorm(width, elementwise_affine=False),
}


@pytest.mark.parametrize("kind", NORMS)
def test_parity_of_other_norms_with_a_frozen_rate(device, kind):
    norm = random(NORMS[kind](43)).to(device)
    assert_parity(nonzero((3, 43), device=device), norm, learn=False)


@pytest.mark.parametrize("learn", [False, True])
def test_parity_of_a_transposed_input_and_a_wider_residual(device, learn):
    x = nonzero((2, 3, 24), torch.bfloat16, (1, 0, 2), device)
    norm, residual = random(nn.LayerNorm(24, device=device)), nonzero(x.shape, device=device)
    assert_parity(x, norm, learn=learn, residual=residual)


def test_parity_where_a_program_has_many_rows(device, monkeypatch):
    monkeypatch.setattr(tiling, "STEPS", ((8, 1),))
    norm = random(nn.LayerNorm(16, eps=0, device=device))
    assert_parity(nonzero((11, 16), device=device), norm, residual=nonzero((11, 16), device=device))


@pytest.mark.parametrize("shape", [(7, 301, 67), (3, 23, 768), (3, 2**14)], ids=str)
def test_parity_over_many_blocks(cpu_device, shape):
    order = (1, 0, 2) if len(shape) == 3 else None
    x, norm = nonzero(shape, order=order), random(nn.RMSNorm(shape[-1], eps=0.01))
    assert_parity(x, norm, bias=nonzero(shape[-1:]), residual=nonzero(shape))


def test_results_do_not_depend_on_the_number_of_threads():
    drop, norm, x, bias = lbd.LearnableDropout(0.2), nn.LayerNorm(400), rows(333, 400), rows(400)
    leaves, found = [x, bias, *drop.parameters(), *norm.parameters()], []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            y = drop(x, bias=bias, norm=norm)
            assert is_fused(y)
            found.append([y, *torch.autograd.grad(y, leaves, x.detach())])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("frozen", ["x", "residual", "bias", "weight", "norm", "rate"])
def test_any_operand_may_need_no_gradient(frozen):
    drop, norm = lbd.LearnableDropout(0.2), random(nn.LayerNorm(9))
    given = {"x": rows(4, 9), "residual": rows(4, 9), "bias": rows(9)}
    (given | {"weight": norm.weight, "norm": norm, "rate": drop})[frozen].requires_grad_(False)
    assert is_fused(both(drop, given.pop("x"), norm, **given))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("residual", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_unfused_dtypes(kind, residual):
    x, residual = rows(4, 9, dtype=torch.bfloat16), rows(4, 9, dtype=residual)
    with torch.autocast("cpu"):
        assert is_fused(both(lbd.LearnableDropout(0.2), x, kind(9), residual=residual))


def test_the_output_is_float32_where_autocast_runs_the_norm_so(device, monkeypatch):
    if choice.chosen == "cuda":
        pytest.skip("the CUDA backend leaves the norm to torch")
    monkeypatch.setattr(plan, "output_dtype", lambda *given: torch.float32)  # As on a GPU.
    x, norm = nonzero((3, 16), torch.float16, device=device), nn.LayerNorm(16, device=device)
    assert lbd.LearnableDropout(0.2, device=device)(x, norm=norm).dtype == torch.float32
    assert_parity(x, norm, residual=x)


def test_rms_norm_has_torchs_default_eps(dtype):
    x, norm = (1e-4 * torch.randn(4, 9)).to(dtype), nn.RMSNorm(9, dtype=dtype)
    drop, found = lbd.LearnableDropout(0.5, learn=False), []
    for run in (lambda: drop(x, norm=norm), lambda: norm(drop(x))):
        torch.manual_seed(0)
        found.append(run())
    assert is_fused(found[0])
    torch.testing.assert_close(*found, rtol=0.02, atol=0)


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Tagged(torch.Tensor):
    pass


def hooked():
    norm = nn.LayerNorm(6)
    norm.register_forward_hook(lambda module, args, y: -y)
    return norm


DROP = lbd.LearnableDropout
UNFUSED = {
    "eval": lambda: {"drop": DROP(0.3).eval()},
    "off": lambda: {"drop": DROP(0.0, learn=False)},
    "all dropped": lambda: {"drop": DROP(1.0, learn=False)},
    "a rate per feature": lambda: {"drop": DROP(0.3, num_features=6)},
    "an activation": lambda: {"drop": DROP(0.3, activation="gelu")},
    "a bias along another dim": lambda: {"drop": DROP(0.3, dim=1), "bias": rows(6)},
    "channel masks": lambda: {"drop": lbd.LearnableDropout1d(0.3)},
    "other noise": lambda: {"drop": GaussianDropout(0.3)},
    "a subclass of the norm": lambda: {"norm": Doubled(6)},
    "a hook": lambda: {"norm": hooked()},
    "two dimensions": lambda: {"norm": nn.LayerNorm((6, 6))},
    "columns innermost": lambda: {"x": rows(2, 6, 6).mT},
    "float64": lambda: {"x": rows(2, 6, 6).double(), "norm": nn.LayerNorm(6).double()},
    "a tensor subclass": lambda: {"x": rows(2, 6, 6).as_subclass(Tagged)},
    "no rows": lambda: {"x": rows(0, 6)},
    "very wide rows": lambda: {"x": rows(2, 2**14 + 1), "norm": nn.LayerNorm(2**14 + 1)},
    "many short rows": lambda: {"x": rows(2000, 6)},
}


@pytest.mark.filterwarnings("ignore:lbd is running its pure-PyTorch.*float64")
@pytest.mark.parametrize("case", UNFUSED)
def test_what_the_kernels_do_not_take_is_composed(case):
    given = {"drop": DROP(0.3), "x": rows(2, 6, 6), "norm": nn.LayerNorm(6)} | UNFUSED[case]()
    assert not is_fused(both(**given, residual=rows(*given["x"].shape)))


def test_operands_with_gaps_are_copied():
    x, residual, bias = rows(4, 12)[:, ::2], rows(6).expand(4, 6), rows(12)[::2]
    assert is_fused(both(DROP(0.3), x, nn.LayerNorm(6), residual=residual, bias=bias))


def second_derivative(run, x, **named):
    y = run(x, **named)
    first = torch.autograd.grad(y.sin().sum(), [x, named["norm"].weight], create_graph=True)
    return first[0] * first[1]


def batched_gradients(run, x, **named):
    y = run(x, **named)
    many = torch.autograd.grad(y, x, torch.randn(2, *y.shape), True, is_grads_batched=True)
    return y * many[0].sum(0)


class Idle(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def recomputed_outside_a_mode(run, x, **named):
    with Idle():
        return checkpoint(lambda x: run(x, **named).sin(), x, use_reentrant=False)


def counted(run, x, **named):
    with FlopCounterMode(display=False):
        return run(x, **named)


CALLS = {
    "second derivative": second_derivative,
    "batched gradients": batched_gradients,
    "torch.func": lambda run, x, **named: torch.func.jvp(lambda x: run(x, **named), (x,), (x,))[0],
    "recomputed outside a mode": recomputed_outside_a_mode,
    "global hooks": counted,
    "an edited output": lambda run, x, **named: run(x, **named).mul_(3),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("case", CALLS)
def test_other_ways_to_call(case, learn):
    x, norm = rows(3, 2, 6).transpose(0, 1), random(nn.LayerNorm(6))
    both(DROP(0.3, learn=learn), x, norm, CALLS[case], residual=rows(2, 3, 6), bias=rows(6))


def test_backward_under_a_dispatch_mode():
    drop, norm, x, bias = DROP(0.3), random(nn.RMSNorm(6)), rows(4, 6), rows(6)
    y, leaves = drop(x, bias=bias, norm=norm), [x, bias, norm.weight, drop.keep_logit]
    expected = torch.autograd.grad(y, leaves, x, retain_graph=True)
    with Idle():
        torch.testing.assert_close(torch.autograd.grad(y, leaves, x), expected)


class Block(nn.Module):
    def __init__(self, fused=True, checkpointed=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(6, 6), random(nn.LayerNorm(6))
        self.drop, self.fused, self.checkpointed = DROP(0.3, **options), fused, checkpointed

    def inner(self, x):
        if self.fused:
            return self.drop(self.linear(x), residual=x, norm=self.norm).sin()
        return self.norm(self.drop(self.linear(x), residual=x)).sin()

    def forward(self, x):
        return (
            checkpoint(self.inner, x, use_reentrant=False) if self.checkpointed else self.inner(x)
        )


def arm(model, x):
    loss = lbd.arm_loss(model, lambda: model(x).sum(1))
    return torch.autograd.grad(loss, [*model.parameters()])


def compiled(model, x):
    y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    return y, *torch.autograd.grad(y.sum(), [*model.parameters()])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("use", "options"),
    [
        (arm, {}),
        (arm, {"checkpointed": True}),
        (compiled, {}),
        (lambda model, x: torch.fx.symbolic_trace(model)(x), {}),
        (lambda model, x: lbd.mc_predict(model, x, samples=3).mean, {}),
        (lambda model, x: lbd.mc_predict(model, x, samples=3, share_masks=True).mean, {}),
        (lambda model, x: (model(x), lbd.kl_divergence(model)), {"prior": 0.5}),
    ],
    ids=["arm", "arm, checkpointed", "compiled", "fx", "mc_predict", "shared masks", "kl"],
)
def test_a_model_does_the_same_with_its_norm_inside_or_outside(use, options):
    x = torch.randn(5, 6)
    torch.testing.assert_close(*(use(Block(fused, **options), x) for fused in (True, False)))


def test_a_frozen_rate_saves_no_more_than_no_dropout_and_leaves_the_inputs_free():
    drop, norm, x, residual = DROP(0.3, learn=False), nn.LayerNorm(64), rows(8, 64), rows(8, 64)
    ours = _saved_bytes(norm, lambda norm: drop(x, residual=residual, norm=norm))
    assert 0 < ours <= _saved_bytes(norm, lambda norm: norm(x + residual))

    def then_edit(run, x, residual, norm):
        x, residual = x.clone(), residual.clone()
        y = run(x, residual=residual, norm=norm)
        x.zero_(), residual.zero_()
        return y

    assert is_fused(both(drop, x, norm, then_edit, residual=residual))


def test_a_model_that_was_built_in_inference_mode():
    x = torch.randn(4, 6)
    expected = Block(False)(x)
    with torch.inference_mode():
        torch.testing.assert_close(Block()(x), expected)


def test_the_tuner_moves_the_rate_as_it_does_unfused():
    x, rates = torch.randn(16, 6), []
    for model in map(Block, (True, False)):
        nll = functools.partial(lambda model, x: (model(x) - x).square().sum(1), model)
        tuner = lbd.RateTuner(model, nll, [x], score="average", total_steps=10, every=1)
        for _ in range(10):
            tuner.step()
        rates.append(model.drop.drop_prob)
    assert abs(rates[0] - 0.3) > 1e-3
    torch.testing.assert_close(*rates, rtol=1e-3, atol=0)


def test_a_rate_that_changes_before_backward_is_an_error():
    drop = DROP(0.3)
    y = drop(rows(4, 6), norm=nn.LayerNorm(6))
    drop.p = 0.5
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        y.sum().backward()


def test_revert_refuses_a_layer_that_was_given_a_norm():
    model = nn.Sequential(DROP(0.3))
    model[0](rows(4, 6), norm=nn.LayerNorm(6))
    with pytest.raises(TypeError, match="or a norm"):
        lbd.revert(model)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"norm": nn.BatchNorm1d(6)}, TypeError, "got BatchNorm1d. Apply any other"),
        ({"norm": nn.LayerNorm(5)}, ValueError, r"normalized_shape=\(5,\).*Build the norm"),
        ({"norm": nn.RMSNorm(5, elementwise_affine=False)}, ValueError, "normalized_shape"),
        ({"residual": torch.ones(6)}, ValueError, "residual must have the input's shape"),
        ({"residual": torch.ones(4, 6).long()}, TypeError, "residual must be a floating-point"),
        ({"residual": torch.ones(4, 6).to_sparse()}, TypeError, "needs a dense tensor"),
        ({"residual": torch.ones(4, 6, device="meta")}, ValueError, "Move them to one device"),
        ({"residual": 1.0}, TypeError, "residual must be a floating-point"),
        ({"bias": torch.ones(4)}, ValueError, "bias needs one value for each"),
        ({"input": torch.ones(4, 6).long()}, TypeError, "needs a floating-point tensor"),
        ({"input": torch.ones(4, 6).to_sparse()}, TypeError, "needs a dense tensor"),
        ({"input": [1.0] * 6}, TypeError, "needs a tensor"),
    ],
)
def test_bad_input(given, error, message):
    with pytest.raises(error, match=message):
        DROP(0.3)(**{"input": torch.ones(4, 6), "norm": nn.LayerNorm(6)} | given)
