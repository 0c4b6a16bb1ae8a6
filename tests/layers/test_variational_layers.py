import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

import lbd
from lbd_kernels import reference

# Ours, the stock layer, their arguments and an input's shape.
LAYERS = {
    "linear": (lbd.VariationalLinear, nn.Linear, {}, (6, 4), (2, 3, 6)),
    "no bias": (lbd.VariationalLinear, nn.Linear, {"bias": False}, (6, 4), (6,)),
    "conv1d": (
        lbd.VariationalConv1d,
        nn.Conv1d,
        {"stride": 2, "padding": 2, "dilation": 2, "groups": 2},
        (4, 6, 3),
        (2, 4, 7),
    ),
    "conv2d": (
        lbd.VariationalConv2d,
        nn.Conv2d,
        {"padding": "same", "padding_mode": "reflect"},
        (2, 3, (3, 2)),
        (1, 2, 4, 3),
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
either_kind = pytest.mark.parametrize("group_sparsity", [False, True])


def build(name, **options):
    ours, stock, keywords, arguments, shape = LAYERS[name]
    layer, plain = ours(*arguments, **keywords, **options), stock(*arguments, **keywords)
    nn.init.uniform_(layer.log_sigma2, -5, -1)
    plain.load_state_dict(layer.state_dict(), strict=False)
    return layer, plain, torch.randn(shape)


@each_layer
def test_the_stock_arguments_are_taken_in_their_order(name):
    ours, stock = (inspect.signature(kind).parameters.values() for kind in LAYERS[name][:2])
    positional = [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in stock]
    layer, plain, _ = build(name)
    assert isinstance(layer, type(plain))
    assert set(layer.state_dict()) == {*plain.state_dict(), "log_sigma2"}


@each_layer
def test_outputs_have_the_moments_of_noisy_weights(name):
    layer, plain, x = build(name)
    # The Jacobian of the stock layer says how each weight reaches each output.
    jacobian = torch.autograd.functional.jacobian(
        lambda w: torch.func.functional_call(plain, {"weight": w}, x), plain.weight
    )
    variance = (jacobian.square() * layer.log_sigma2.exp()).flatten(x.dim()).sum(-1)
    n = 3000
    with torch.no_grad():
        z = (torch.stack([layer(x) for _ in range(n)]) - plain(x)) / variance.sqrt()
    assert z.mean(0).abs().max() < 4.5 / math.sqrt(n)
    assert (z.var(0) - 1).abs().max() < 4.5 * math.sqrt(2 / n)


@each_layer
def test_a_groups_noise_is_that_of_weights_with_one_variance(name):
    (layer, _, x), (each, _, _) = build(name, group_sparsity=True), build(name)
    each.load_state_dict(layer.state_dict())
    within = tuple(range(1, layer.weight.dim()))
    each.log_sigma2.data.copy_(layer.log_sigma2.mean(within, keepdim=True))
    outputs = [(torch.manual_seed(0), own(x))[1] for own in (layer, each)]
    torch.testing.assert_close(*outputs)


@each_layer
@either_kind
@pytest.mark.slow
def test_gradcheck(name, group_sparsity):
    layer, _, x = build(name, group_sparsity=group_sparsity)
    layer.double()

    def objective(x, *parameters):  # gradcheck perturbs the parameters in place.
        torch.manual_seed(1)
        return layer(x), lbd.kl_divergence(layer)

    inputs = x.double().requires_grad_(), *layer.parameters()
    with lbd.use_backend("reference"):
        assert torch.autograd.gradcheck(objective, inputs)
        assert torch.autograd.gradgradcheck(objective, inputs, fast_mode=True)


@each_layer
def test_every_backend_gives_the_references_gradients(device, name, monkeypatch):
    layer, _, x = build(name)
    layer, x = layer.to(device), x.to(device).requires_grad_()

    def gradients():
        torch.manual_seed(1)
        loss = layer(x).relu_().square().sum() + lbd.kl_divergence(layer)
        return loss, torch.autograd.grad(loss, [x, *layer.parameters()])

    actual = gradients()
    monkeypatch.undo()
    with lbd.use_backend("reference"):
        torch.testing.assert_close(actual, gradients(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "conv2d"])
@either_kind
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", ["zero input", "zero weights", "large input", "tiny input"])
def test_values_and_gradients_stay_finite(name, group_sparsity, dtype, autocast, case):
    layer, _, x = build(name, group_sparsity=group_sparsity)
    layer.log_sigma2.data.view(-1)[::2] = -40
    large = 2e3 if dtype == torch.float16 else 1e15
    x = x * {"zero input": 0, "large input": large, "tiny input": 1e-22}.get(case, 1)
    if case == "zero weights":
        nn.init.zeros_(layer.weight)
    if not autocast:
        layer, x = layer.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast and dtype != torch.float32):
        y, kl = layer(x.requires_grad_()), lbd.kl_divergence(layer)
    gradients = torch.autograd.grad(y.float().mean() + kl / 1000, [x, *layer.parameters()])
    assert (y.dtype, kl.dtype) == (dtype, torch.float32)
    assert all(value.isfinite().all() for value in (y, kl, layer.log_alpha, *gradients))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("size", "log_sigma2"), [(1e4, -30.0), (1e-3, 0.0)])
def test_float16_keeps_a_variance_that_it_could_not_hold(autocast, size, log_sigma2):
    dtype = None if autocast else torch.float16
    layer = lbd.VariationalLinear(1, 1, False, dtype=dtype, init_log_sigma2=log_sigma2)
    nn.init.zeros_(layer.weight)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        y = layer(torch.full((20000, 1), size, dtype=dtype))
    assert y.float().std().item() == pytest.approx(size * math.exp(log_sigma2 / 2), rel=0.03)


@pytest.mark.parametrize("log_alpha", [-60.0, -20.0, 12.0, 30.0, 50.0])
def test_no_clamp_kills_a_gradient(log_alpha):
    layer = lbd.VariationalLinear(1, 1, bias=False, init_log_sigma2=log_alpha)
    nn.init.ones_(layer.weight)
    for loss in (layer(torch.ones(1)).sum(), lbd.kl_divergence(layer)):
        assert all(g != 0 for g in torch.autograd.grad(loss, list(layer.parameters())))


@each_layer
def test_eval_zeroes_the_weights_above_a_threshold_that_can_change(name):
    layer, plain, x = build(name)
    log_alpha = layer.log_sigma2 - layer.weight.square().log()
    torch.testing.assert_close(layer.log_alpha, log_alpha)
    assert layer.eval().threshold == 5
    for threshold in (math.inf, 5, 0, -1, -math.inf):
        layer.threshold = threshold
        plain.weight.data = layer.weight * (log_alpha <= threshold)
        assert torch.equal(layer(x), plain(x))
        assert lbd.sparsity(layer) == pytest.approx((log_alpha > threshold).float().mean().item())


def test_prune_in_training_zeroes_the_means_and_keeps_the_noise():
    layer, _, x = build("linear", threshold=0, prune_in_training=True)
    twin, pruned = copy.deepcopy(layer), layer.log_alpha > 0
    twin.prune_in_training, twin.weight.data[pruned] = False, 0
    outputs = [(torch.manual_seed(1), module(x))[1] for module in (layer, twin)]
    assert torch.equal(*outputs)
    outputs[0].square().sum().backward()
    assert torch.equal(layer.weight.grad == 0, pruned)
    assert pruned.any()


def test_kl_divergence_sums_every_kind_of_layer_and_counts_a_tie_once():
    (a, _, _), (b, _, _), (tied, _, _) = build("linear"), build("conv2d"), build("linear")
    tied.weight, tied.log_sigma2 = a.weight, a.log_sigma2
    drop = lbd.LearnableDropout(0.1, num_features=3, prior=0.5)
    model = nn.ModuleList([a, b, drop, tied, a])
    for name, (k1, k2, k3) in {
        "2016": (0.64, 1.95, 1.5),
        "2017": (0.63576, 1.8732, 1.48695),
    }.items():
        log_alpha = torch.cat([a.log_alpha.flatten(), b.log_alpha.flatten()])
        each = k1 - k1 * torch.sigmoid(k2 + k3 * log_alpha) + torch.log1p(1 / log_alpha.exp()) / 2
        actual = lbd.kl_divergence(model, approximation=name)
        torch.testing.assert_close(actual, each.sum() + lbd.kl_divergence(drop))
    assert lbd.kl_divergence(model) == lbd.kl_divergence(model, approximation="2016")
    with pytest.raises(ValueError, match='Pass "2016" or "2017"'):
        lbd.kl_divergence(model, approximation=2017)


@each_layer
def test_a_groups_kl_is_that_from_its_best_gaussian_prior(name):
    layer, _, _ = build(name, group_sparsity=True)
    weight, sigma2 = layer.weight.flatten(1), layer.log_sigma2.exp().flatten(1)
    prior = Normal(0, (weight.square() + sigma2).mean(1, keepdim=True).sqrt())
    exact = torch.distributions.kl_divergence(Normal(weight, sigma2.sqrt()), prior).sum()
    torch.testing.assert_close(lbd.kl_divergence(layer), exact)
    log_alpha = (sigma2.sum(1) / weight.square().sum(1)).log()
    torch.testing.assert_close(layer.log_alpha.flatten(), log_alpha)


@either_kind
@pytest.mark.slow
def test_training_prunes_what_does_not_matter(group_sparsity):
    x = torch.randn(1000, 10)
    y = (x[:, 0] - x[:, 1]).abs() + 0.1 * torch.randn(1000)
    first = lbd.VariationalLinear(10, 40, group_sparsity=group_sparsity)
    model = nn.Sequential(first, nn.ReLU(), lbd.VariationalLinear(40, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.1), lr=0.01, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
    for _ in range(1500):
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) / 0.02 + lbd.kl_divergence(model) / len(x)).backward()
        optimizer.step()
        schedule.step()
    small, _ = lbd.prune(model, threshold=3)
    assert small[0].out_features <= 16
    assert F.mse_loss(small(x), y) < 0.012
    assert bool(small[0].weight.all()) == group_sparsity


def test_log_sigma2_and_its_gradient_stay_wide_when_the_model_is_cast():
    layer, _, x = build("conv2d")
    layer(x).sum().backward()
    before = layer.log_sigma2.clone(), layer.log_sigma2.grad.clone()
    layer.to(torch.bfloat16, memory_format=torch.channels_last).half()
    assert (layer.weight.dtype, layer.bias.grad.dtype) == (torch.float16, torch.float16)
    torch.testing.assert_close((layer.log_sigma2, layer.log_sigma2.grad), before, rtol=0, atol=0)
    assert layer.log_sigma2.stride() == layer.weight.stride()
    assert layer.double().log_sigma2.dtype == torch.float64


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("channels", "kernel"), [(1, 3), (3, 1), (3, 3), (1, 1)])
def test_outputs_lie_in_memory_as_the_stock_layers_do(training, memory_format, channels, kernel):
    layers = lbd.VariationalConv2d(channels, 4, kernel), nn.Conv2d(channels, 4, kernel)
    x = torch.randn(2, channels, 5, 5)
    ours, stock = (layer.to(memory_format=memory_format).train(training)(x) for layer in layers)
    assert ours.stride() == stock.stride()


def test_param_groups_keep_weight_decay_off_log_sigma2():
    layer, _, _ = build("linear")
    weights, rates = lbd.param_groups(layer, rate_lr=0.1)
    assert weights == {"params": [layer.weight, layer.bias]}
    assert rates == {"params": [layer.log_sigma2], "weight_decay": 0.0, "lr": 0.1}


def test_building_on_meta_resetting_and_pickling():
    layer = lbd.VariationalConv1d(2, 3, 1, device="meta", init_log_sigma2=-7, threshold=3)
    assert layer.half()(torch.empty(5, 2, 4, device="meta").half()).shape == (5, 3, 4)
    layer.to_empty(device="cpu").reset_parameters()
    again = pickle.loads(pickle.dumps(layer))
    assert torch.equal(again.log_sigma2, torch.full((3, 2, 1), -7.0))
    assert repr(again).endswith("stride=(1,), threshold=3.0)")


def _gradients(model, x, call):
    torch.manual_seed(1)
    return torch.autograd.grad(call(x), [x, *model.parameters()])


def test_checkpointing_and_compiling_give_the_same_gradients():
    model = nn.Sequential(
        lbd.VariationalConv2d(2, 3, 2, prune_in_training=True),
        nn.Flatten(),
        lbd.VariationalLinear(12, 2, group_sparsity=True),
    )

    def loss(x):
        return model(x).square().sum() + lbd.kl_divergence(model)

    x = torch.randn(4, 2, 3, 3, requires_grad=True)
    expected = _gradients(model, x, loss)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for call in (compiled, lambda x: checkpoint(loss, x, use_reentrant=False)):
        torch.testing.assert_close(_gradients(model, x, call), expected)


@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 3, 6), (0, 6), (2, 0, 6)], ids=str)
def test_the_fused_linear_node_equals_the_composed_one(shape, monkeypatch):
    layer = lbd.VariationalLinear(6, 6, init_log_sigma2=-2)
    x = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).requires_grad_()

    def penalty(x):  # Second order, through a layer that is used twice.
        y = layer(layer(x).tanh())
        first = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], create_graph=True)
        return y.sum() + sum(g.square().sum() for g in first)

    nodes, results = [], []
    for _ in range(2):
        nodes.append(type(layer(x).grad_fn).__name__)
        results.append(_gradients(layer, x, penalty))
        monkeypatch.setattr("lbd._layers.variational.variational_linear", lambda *tensors: None)
    assert nodes == ["_LinearBackward", "_SampleBackward"]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_sparse_input_gives_what_its_dense_form_gives():
    layer, x = lbd.VariationalLinear(6, 4, init_log_sigma2=-2), torch.randn(5, 6).relu()
    outputs = [(torch.manual_seed(1), layer(form))[1] for form in (x, x.to_sparse())]
    torch.testing.assert_close(*outputs)


def test_an_eval_model_exports_with_standard_ops():
    layer, _, x = build("conv2d", threshold=0)
    exported = torch.export.export(layer.eval(), (x,))
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert all(str(target).startswith("aten.") for target in calls)
    assert torch.equal(exported.module()(x), layer(x))


def test_both_of_arms_passes_see_the_same_weight_noise():
    layer, outputs = lbd.VariationalLinear(3, 4, init_log_sigma2=0), []
    layer.register_forward_hook(lambda *call: outputs.append(call[2]))
    model, x = nn.Sequential(layer, lbd.LearnableDropout(0.5)), torch.randn(5, 3)
    lbd.arm_loss(model, lambda: model(x).square().sum(1)).backward()
    assert torch.equal(outputs[0], outputs[-1])
    assert all(p.grad.any() for p in model.parameters())


def test_a_nan_shows_in_eval_too():
    layer, _, x = build("linear")
    layer.weight.data[0, 0] = math.nan
    assert layer.eval()(x)[..., 0].isnan().all()
    assert reference.kl_forward(layer.weight, layer.log_sigma2)[0, 0].isnan()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": math.nan}, ValueError, "threshold is NaN"),
        ({"threshold": "5"}, TypeError, "threshold must be one number"),
        ({"init_log_sigma2": -math.inf}, ValueError, "between -80 and 80"),
        ({"dtype": torch.complex64}, TypeError, "needs real weights"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        lbd.VariationalLinear(2, 2, **options)
