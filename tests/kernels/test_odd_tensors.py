"""Whatever a tensor is made of, an op gives what it gives for a plain one, or a clear error."""

import contextlib
import random

import pytest
import torch
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import lbd
from lbd_kernels import KL_CONSTANTS, sample, variational_kl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Tagged(torch.Tensor):
    pass


def reordered(t):
    return torch.empty_permuted(t.shape, tuple(range(t.dim()))[::-1], dtype=t.dtype).copy_(t)


def inference(t):
    with torch.inference_mode():
        return t.clone()


def with_storage(t, share):
    t = t.clone()
    t.untyped_storage().resize_(int(t.nbytes * share))
    return t


# Each gives a tensor with the same values.
SAME = {
    "plain": torch.clone,
    "reordered": reordered,
    "with gaps": lambda t: torch.stack([t, -t], -1)[..., 0],
    "unaligned": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "lazily negated": lambda t: torch._neg_view(-t),
    "inference": inference,
    "subclass": lambda t: t.clone().as_subclass(Tagged),
}
# Each gives one whose elements are all alike.
FLAT = {
    "expanded": lambda t: t.flatten()[0].expand(t.shape),
    "zero tensor": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
}
BROKEN = {"freed": lambda t: with_storage(t, 0), "shrunk": lambda t: with_storage(t, 0.5)}
# What a hook gives backward in place of a saved tensor.
HOOKS = {name: make for name, make in SAME.items() if name != "inference"} | {
    "rounded": lambda t: t.bfloat16().to(t.dtype),
    "widened": lambda t: t.double() if t.dim() >= 3 and t.is_floating_point() else t,
}
X, F = (3, 4, 5), lbd.functional


def paired(x, logit):
    y, other, token = F.dropout_pair(x, logit)
    return y + F.pair_loss(y.mean((1, 2)).sin(), other.mean((1, 2)).sin(), [token])


def flipped(x, logit):
    outputs = []

    def closure():
        outputs.append(F.dropout(x, logit))
        return outputs[-1].mean((1, 2)).sin()

    return lbd.arm_loss(torch.nn.Identity(), closure, estimator="flip") + outputs[0]


def linear(x, weight, log_sigma2):
    layer = lbd.VariationalLinear(5, 2, bias=False, device="meta")
    return functional_call(layer, {"weight": weight, "log_sigma2": log_sigma2}, x)


# A function, and the shapes of its operands.
OPS = {
    "frozen": (lambda x: lbd.LearnableDropout(0.3, learn=False)(x), [X]),
    "one rate": (F.dropout, [X, (1,)]),
    "rate per feature": (F.dropout, [X, (4, 5)]),
    "channels": (lambda x, logit: F.dropout(x, logit, channels=True), [X, (4,)]),
    "fused": (
        lambda x, logit, b, r: F.dropout(x, logit, bias=b, activation="gelu", residual=r),
        [X, (5,), (5,), X],
    ),
    "ARM": (paired, [X, (5,)]),
    "flip": (flipped, [X, (5,)]),
    "attention": (
        lambda q, k, v, mask, logit: F.scaled_dot_product_attention(
            q, k, v, mask, keep_logit=logit
        ),
        [*[(2, *X)] * 3, (1, 3, 4, 4), ()],
    ),
    "sample": (sample, [X, X]),
    "KL": (lambda *pair: variational_kl([pair], KL_CONSTANTS["2016"])[0], [X, X]),
    "variational linear": (linear, [X, (2, 5), (2, 5)]),
}


def values(shape):
    return 0.5 + torch.rand(shape)


def plain(t, strides=None):
    return torch.empty_strided(t.shape, strides or torch.empty(t.shape).stride()).copy_(t.detach())


def forward(op, operands, hook=None, mode=False):
    operands = [t if t.is_inference() else t.requires_grad_() for t in operands]
    with contextlib.ExitStack() as stack:
        if hook:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, hook))
        if mode:
            stack.enter_context(FlopCounterMode(display=False))
        torch.manual_seed(1)
        return OPS[op][0](*operands)


@pytest.mark.parametrize("op", OPS)
def test_random_odd_operands_gradients_and_hooks(op):
    rng, makers = random.Random(op), SAME | FLAT
    for _ in range(150):
        kinds = [rng.choice([*makers, "plain", "plain"]) for _ in OPS[op][1]]
        gradient = rng.choice([*makers, "sparse", "batched"])
        hook, mode = rng.choice([None, None, None, *HOOKS]), rng.random() < 0.15
        create_graph, case = rng.random() < 0.2, f"{kinds}, {gradient}, {hook}, {mode}"
        if set(kinds) == {"inference"}:
            continue  # There is nothing to differentiate.
        if op == "variational linear" and "inference" in (*kinds, gradient):
            continue  # torch refuses it, as it does for nn.Linear.
        torch.manual_seed(rng.randrange(2**32))
        odd = [makers[kind](values(shape)) for kind, shape in zip(kinds, OPS[op][1], strict=True)]
        y = forward(op, odd, HOOKS.get(hook), mode)
        # The noise follows the order of the first operand in memory.
        order = reordered(odd[0]).stride() if kinds[0] == "reordered" else None
        twins = [plain(odd[0], order), *map(plain, odd[1:])]
        expected = forward(op, twins)
        torch.testing.assert_close(plain(y), expected, msg=lambda m, case=case: f"{case}: {m}")

        wanted = [i for i, t in enumerate(odd) if t.requires_grad]
        upstream = makers.get(gradient, torch.clone)(values(y.shape))
        want = torch.autograd.grad(expected, [twins[i] for i in wanted], plain(upstream))
        if gradient == "batched":
            upstream = torch.stack([2 * upstream, upstream])
        elif gradient == "sparse" and op not in ("ARM", "flip", "KL"):  # These end in torch's ops.
            upstream = upstream.to_sparse()
        options = {"is_grads_batched": gradient == "batched", "create_graph": create_graph}
        got = torch.autograd.grad(y, [odd[i] for i in wanted], upstream, **options)
        for a, b in zip(got, want, strict=True):
            a = plain(a[1] if gradient == "batched" else a.to_dense())
            error = (0.05 if hook == "rounded" else 2e-5) * (b.abs().max().item() + 0.5)
            assert (a - b).abs().max() <= error, case


@pytest.mark.parametrize("mode", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.parametrize("op", OPS)
def test_storage_that_is_gone_gets_an_error(op, broken, mode):
    shapes, error = OPS[op][1], pytest.raises(RuntimeError, match="freed or shrunk")
    for i in range(len(shapes)):
        with error:
            operands = [*map(values, shapes)]
            forward(op, [*operands[:i], BROKEN[broken](operands[i]), *operands[i + 1 :]], mode=mode)
    if op in ("ARM", "flip"):  # Their backward starts in torch's own ops, which crash.
        return
    y = forward(op, [*map(values, shapes)], mode=mode)
    with error:
        y.backward(BROKEN[broken](values(y.shape)))
    if op != "frozen":  # It saves nothing.
        with error:
            forward(op, [*map(values, shapes)], BROKEN[broken], mode).sum().backward()


@pytest.mark.parametrize("op", ["one rate", "channels", "fused", "sample"])
def test_a_saved_tensor_of_another_shape_gets_an_error(op):
    y = forward(op, [*map(values, OPS[op][1])], lambda t: t[:2])
    with pytest.raises(RuntimeError, match=r"to have shape \(3, 4, 5\), but it has \(2, 4, 5\)"):
        y.sum().backward()


def test_logits_that_change_before_backward_get_an_error():
    layer, x = lbd.LearnableDropout(0.3), torch.randn(4, 6, requires_grad=True)
    y = layer(x)
    layer.p = 0.5
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        y.sum().backward()
    y = layer(x)
    layer.keep_logit.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"keep_logit to have shape \(1,\)"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="should hold 1 logits"):
        layer(x)


def test_a_gradient_penalty_on_an_l1_loss():
    """The second derivative of abs() is a zero tensor, which has no memory."""
    layer, x = lbd.LearnableDropout(0.3), torch.randn(8, 64, requires_grad=True)
    y = layer(x)
    (slope,) = torch.autograd.grad(y.abs().sum(), x, create_graph=True)
    slope.square().sum().backward()
    torch.testing.assert_close(slope, (y / x).detach() * x.sign())
    assert not x.grad.any()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("learn", [False, True])
def test_a_hook_that_rounds_all_that_is_saved_cannot_change_the_mask(learn, compiled):
    torch.compiler.reset()
    layer, x = lbd.LearnableDropout(0.3037, learn=learn), torch.ones(50_000, requires_grad=True)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    hooks = lambda t: (t.dtype, t.bfloat16()), lambda packed: packed[1].to(packed[0])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = call(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
