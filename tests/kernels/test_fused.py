"""A fused bias, activation and residual give what the stock operators around the layer give."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from tests.kernels.parity import nonzero

# Shape, the bias's dimension, order in memory, channel masks.
CASES = {
    "rows": ((9, 72), 1, None, False),
    "odd rows": ((3, 5, 37), 2, (1, 0, 2), False),
    "images": ((2, 5, 7, 7), 1, None, False),
    "one feature": ((4, 1, 9), 1, None, False),
    "channel masks": ((3, 5, 1100), 1, None, True),
    "channel masks, channels-last": ((2, 21, 9), 1, (0, 2, 1), True),
}
PARTS = ["bias", "relu", "gelu", "residual", "bias relu", "bias gelu residual"]


def layer_for(shape, dim, channels, **options):
    if channels:
        return lbd.LearnableDropout1d(0.3, **options)
    return lbd.LearnableDropout(0.3, dim=dim, **options)


def around(layer, x, dim, activation, bias=None, residual=None):
    if bias is not None:
        x = x + bias.view([-1] + [1] * (x.dim() - 1 - dim))
    y = layer(getattr(F, activation)(x) if activation else x)
    return y if residual is None else y + residual


def assert_fused_parity(x, dim, channels, parts, estimator=None, wide=False, **options):
    activation = next((name for name in ("relu", "gelu") if name in parts), None)
    fused, plain = (
        layer_for(x.shape, dim, channels, activation=a, device=x.device, **options)
        for a in (activation, None)
    )
    output = torch.float32 if wide else x.dtype
    given = {
        "bias": torch.randn(x.shape[dim], device=x.device),
        "residual": nonzero(x.shape, output, device=x.device),
    }
    given = {name: t.requires_grad_() for name, t in given.items() if name in parts}
    upstream = nonzero(x.shape, output, device=x.device)
    x.requires_grad_()

    def run(layer, forward):
        torch.manual_seed(1)
        outputs = []

        def closure():
            y = forward()
            outputs.extend([y] * torch.is_grad_enabled())
            return (y * upstream).flatten(1).sum(1)

        if estimator:
            loss = lbd.arm_loss(layer, lambda: closure().div(30).sin(), estimator=estimator)
        else:
            loss = closure().sum()
        return *outputs, *torch.autograd.grad(loss, [x, *given.values(), *layer.parameters()])

    actual = run(fused, lambda: fused(x, **given))
    rounded = output if estimator else torch.float32  # A gap shows the outputs' rounding.
    expected = run(plain, lambda: around(plain, x.float(), dim, activation, **given).to(rounded))
    assert actual[0].dtype == output
    for a, b in zip(actual, expected, strict=True):
        if a.shape == x.shape:
            rtol = 1.01 * torch.finfo(a.dtype).eps
            torch.testing.assert_close(a.float(), b.float(), rtol=rtol, atol=2e-5)
        else:
            torch.testing.assert_close(a, b, rtol=2e-3, atol=2e-5 * (x.numel() / len(a)) ** 0.5)


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("case", CASES)
def test_against_the_stock_operators(device, case, parts):
    shape, dim, order, channels = CASES[case]
    x = nonzero(shape, order=order, device=device).normal_()
    assert_fused_parity(x, dim, channels, parts, num_features=shape[dim] if "b" in parts else None)


@pytest.mark.parametrize("parts", ["bias", "residual", "bias gelu residual"])
@pytest.mark.parametrize("case", ["odd rows", "channel masks"])
def test_frozen_rates(device, case, parts):
    shape, dim, order, channels = CASES[case]
    assert_fused_parity(
        nonzero(shape, order=order, device=device), dim, channels, parts, learn=False
    )


@pytest.mark.parametrize("estimator", ["arm", "disarm", "flip"])
@pytest.mark.parametrize("case", ["odd rows", "channel masks, channels-last"])
def test_both_passes_are_fused(device, case, estimator):
    shape, dim, order, channels = CASES[case]
    x = nonzero(shape, order=order, device=device)
    assert_fused_parity(x, dim, channels, "bias gelu residual", estimator)


@pytest.mark.parametrize("wide", [False, True], ids=["narrow residual", "float32 residual"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", ["rows", "channel masks"])
def test_16_bit_inputs(device, case, narrow, wide):
    shape, dim, _, channels = CASES[case]
    x = nonzero(shape, narrow, device=device)
    assert_fused_parity(x, dim, channels, "bias gelu residual", wide=wide)


def test_random_shapes_across_chunks_and_blocks(quick_device):
    rng = random.Random(0)
    for _ in range(30):
        while not 1 < torch.Size(shape := rng.choices([1, 3, 49, 513, 4099], k=3)).numel() < 3e5:
            pass
        channels = rng.random() < 0.4
        x = nonzero(tuple(shape), order=rng.sample(range(3), 3), device=quick_device)
        dim = 1 if channels else rng.randrange(3)
        features = rng.choice([None, shape[dim]])
        assert_fused_parity(x, dim, channels, "bias gelu residual", num_features=features)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activations_over_their_whole_range(device, activation):
    special = torch.tensor([0, -0.0, 1e-30, 1e30, -1e30, torch.nan], device=device)
    x = torch.cat([torch.linspace(-14, 14, 2001, device=device), special]).requires_grad_()
    logit, results = torch.tensor(20.0, device=device), []
    for fused in (True, False):
        torch.manual_seed(1)
        h = x if fused else getattr(F, activation)(x.double()).float()
        y = lbd.functional.dropout(h, logit, activation=activation if fused else None)
        results.append((y, torch.autograd.grad(y.sum(), x)))
    # The reference uses torch's float32 GELU, whose error depends on the processor.
    atol = 2e-6 if lbd.backend(device) == "reference" else 5e-7
    torch.testing.assert_close(*results, rtol=3e-7, atol=atol, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_dead_relu_stops_an_infinite_gradient(device):
    x = torch.full((20,), -1.0, device=device, requires_grad=True)
    lbd.LearnableDropout(0.5, learn=False, activation="relu")(x).sqrt().sum().backward()
    assert x.grad.eq(0).all()


@pytest.mark.parametrize(
    ("activation", "learn"), [*itertools.product(["relu", "gelu", None], [0, 1])]
)
def test_second_derivatives(activation, learn):
    layer = lbd.LearnableDropout(0.3, dim=1, learn=learn, activation=activation)
    operands = [torch.randn(s, dtype=torch.float64) for s in ((2, 3, 2), (3,), (2, 3, 2))]

    def forward(x, bias, residual):
        torch.manual_seed(1)
        return layer(x, bias=bias, residual=residual).sin()

    with lbd.use_backend("reference"):
        assert torch.autograd.gradcheck(forward, [t.requires_grad_() for t in operands])
        assert torch.autograd.gradgradcheck(forward, operands)
        inputs = [*operands, *layer.parameters()]
        both = [
            torch.autograd.grad(forward(*operands).sum(), inputs, create_graph=c) for c in (0, 1)
        ]
    torch.testing.assert_close(*both)


def test_the_function_takes_what_the_layers_take():
    x, bias, logit = torch.randn(2, 3, 4), torch.randn(3), torch.tensor(0.7).logit()
    for layer, options in (
        (lbd.LearnableDropout(0.3, dim=1, activation="gelu"), {"bias": bias[:, None]}),
        (lbd.LearnableDropout1d(0.3, activation="gelu"), {"bias": bias, "channels": True}),
    ):
        for training in (True, False):
            torch.manual_seed(1)
            y = lbd.functional.dropout(
                x, logit, activation="gelu", residual=x, training=training, **options
            )
            torch.manual_seed(1)
            assert torch.equal(y, layer.train(training)(x, bias=bias, residual=x))


def test_without_a_mask_the_fused_steps_remain():
    x, bias, residual = torch.randn(3, 4), torch.randn(3), torch.randn(3, 4)
    active = F.gelu(x + bias[:, None])
    for layer, expected in (
        (lbd.LearnableDropout1d(0.5, activation="gelu").eval(), active + residual),
        (lbd.LearnableDropout1d(0, learn=False, activation="gelu"), active + residual),
        (lbd.LearnableDropout1d(1, learn=False, activation="gelu"), residual),
    ):
        assert torch.equal(layer(x, bias=bias, residual=residual), expected)
    y = lbd.LearnableDropout1d(0.5, activation="gelu")(x, bias=bias, residual=residual) - residual
    torch.testing.assert_close(y, 2 * active * (y.abs().sum(1, keepdim=True) > 1e-5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, '"relu", "gelu" or None'),
        ({"activation": nn.ReLU()}, ValueError, "before the dropout"),
        ({"bias": torch.ones(3)}, ValueError, r"dimension -1 of the input \(3, 4\)"),
        ({"bias": torch.ones(3, 4)}, ValueError, "Add any other beforehand"),
        ({"bias": torch.ones(4, 1, 1)}, ValueError, "Add any other beforehand"),
        ({"bias": 1.0}, TypeError, "bias must be a floating-point tensor"),
        ({"residual": torch.ones(4)}, ValueError, "Expand it"),
        ({"residual": torch.ones(3, 4).long()}, TypeError, "got torch.int64"),
        ({"residual": torch.ones(3, 4, device="meta")}, ValueError, "one device"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_bad_fused_operands(options, error, message, training):
    with pytest.raises(error, match=message):
        lbd.functional.dropout(torch.ones(3, 4), torch.zeros(1), training=training, **options)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = lbd.VariationalLinear(4, 4, init_log_sigma2=-40)
        self.drop = lbd.LearnableDropout(0.5, activation="gelu")

    def forward(self, x):
        return self.drop(F.linear(x, self.linear.weight), bias=self.linear.bias, residual=x)


def test_shared_masks_leave_the_residual_alone():
    model, x = Residual(), torch.randn(5, 4)
    samples = lbd.mc_predict(model, x, samples=20, share_masks=True).samples
    masks = (samples - x) / F.gelu(model.linear(x))
    torch.testing.assert_close(masks, masks[:, :1].round().expand_as(masks), atol=1e-3, rtol=0)
    assert set(masks.round().flatten().tolist()) == {0, 2}


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_stock_layers_take_over_an_activation(activation, tmp_path):
    layers = lbd.VariationalLinear(4, 6), lbd.LearnableDropout(0.25, activation=activation)
    model, x = nn.Sequential(*layers, nn.Linear(6, 2)).eval(), torch.randn(3, 4)
    expected, fresh = model(x), copy.deepcopy(model)
    assert torch.equal(torch.fx.symbolic_trace(model[1:])(model[0](x)), expected)
    small, _ = lbd.prune(model)
    lbd.save_pruned(small, tmp_path / "small")
    lbd.save_conversion(model, tmp_path / "rates")
    lbd.load_conversion(fresh, tmp_path / "rates")
    assert "Dropout(p=0.25" in lbd.revert(model).converted["1"]
    for stock in (small, model, lbd.load_pruned(fresh, tmp_path / "small")):
        assert all(type(m).__module__.startswith("torch.") for m in stock.modules())
        assert torch.equal(stock(x), expected)
    assert vars(model[1]).keys() == vars(nn.Sequential()).keys()


def test_no_stock_layer_takes_over_a_residual():
    model, x = Residual().eval(), torch.randn(3, 4)
    expected = model(x)
    for tool in (lbd.revert, lbd.prune):
        with pytest.raises(TypeError, match="'drop' is called with a bias or a residual"):
            tool(model)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), expected)


def test_an_input_that_is_its_own_residual_compiles_whole():
    layer, x = lbd.LearnableDropout(0.3, learn=False), torch.randn(4, 5, requires_grad=True)
    y = torch.compile(lambda x: layer(x, residual=x), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
