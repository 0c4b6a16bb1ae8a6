"""Each of torch's training tools gives the gradients of a plain step."""

import copy
import io

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import lbd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(3, 3, 1), nn.Linear(4, 4)
        self.channels, self.elements, self.late = (
            nn.Dropout1d(0.2),
            nn.Dropout(0.3),
            nn.Dropout(0.2),
        )
        self.frozen = lbd.LearnableDropout(0.1, learn=False, activation="relu")
        self.fused = lbd.LearnableDropout(0.2, activation="gelu")

    def forward(self, x):
        h = self.channels(self.conv(x)).tanh().transpose(0, 1)
        h = self.linear(self.elements(h)).transpose(0, 1)
        h = self.late(F.dropout(self.frozen(h), 0.1, self.training))
        return self.fused(h, bias=self.linear.bias, residual=x).contiguous()


def build(blocks=2):
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    lbd.convert(model, "learnable", batch_dim={"*.elements": 1, "*.late": None})
    lbd.convert(model, "variational", include=nn.Linear, layer_options={"init_log_sigma2": -5})
    return model


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(5, 3, 4)


@pytest.fixture(params=["arm", "flip", "one pass"])
def objective(request):
    def compute(model, forward, x):
        def losses():
            return forward(x).float().sin().sum((1, 2))

        if request.param == "one pass":
            loss = losses().mean()
        else:
            loss = lbd.arm_loss(model, losses, estimator=request.param)
        return loss + lbd.kl_divergence(model) / 100

    return compute


def gradients(objective, model, forward, x):
    torch.manual_seed(1)
    return torch.autograd.grad(objective(model, forward, x), list(model.parameters()))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize(("narrow", "error"), [(torch.bfloat16, 0.05), (torch.float16, 0.006)])
def test_autocast_and_grad_scaler(objective, x, narrow, error, request):
    model = build()
    expected = gradients(objective, model, model, x)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.GradScaler("cpu", 256)
    torch.manual_seed(1)
    with torch.autocast("cpu", narrow):
        loss = objective(model, model, x)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    pairs = list(zip(model.named_parameters(), expected, strict=True))
    for kind in ("keep_logit", "log_sigma2", "weight"):
        a, b = map(flat, zip(*((p.grad, g) for (name, p), g in pairs if kind in name), strict=True))
        # Flip multiplies the losses' rounding by the number of entries.
        allowed = 0.2 if kind == "keep_logit" and "flip" in request.node.name else error
        assert 0 < (a - b).norm() < allowed * b.norm()


def test_an_overflow_skips_the_rates_step_too(objective, x):
    model = build()
    before = copy.deepcopy(list(model.parameters()))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.GradScaler("cpu", 2.0**40)
    with torch.autocast("cpu", torch.float16):
        loss = objective(model, model, x)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert all(map(torch.equal, model.parameters(), before))
    assert scaler.get_scale() == 2.0**39


def test_accumulation(objective, x):
    model, batches = build(), (x, x[:2] * 2, -x)
    expected = sum(flat(gradients(objective, model, model, batch)) for batch in batches) / 3
    for batch in batches:
        torch.manual_seed(1)
        (objective(model, model, batch) / 3).backward()
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), expected)


def checkpointed(model, reentrant=False):
    def forward(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return forward


def test_checkpointing(objective, x):
    model = build()
    expected = gradients(objective, model, model, x)
    for forward in (checkpointed(model), torch.compile(checkpointed(model), backend="aot_eager")):
        torch.testing.assert_close(gradients(objective, model, forward, x), expected)


def test_reentrant_checkpointing_works_in_one_pass_and_is_refused_by_arm(x):
    model, results = build(), []
    x.requires_grad_()
    for forward in (model, checkpointed(model, reentrant=True)):
        torch.manual_seed(1)
        model.zero_grad()
        forward(x).sin().sum().backward()
        results.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*results)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        lbd.arm_loss(model, lambda: forward(x).sum())


@pytest.mark.slow
def test_inductor_with_a_whole_graph(objective, x):
    model = build(1)
    expected = gradients(objective, model, model, x)
    model(x)
    with torch._inductor.config.patch(fallback_random=True):
        actual = gradients(objective, model, torch.compile(model, fullgraph=True), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_inductors_own_random_numbers_pair_up_and_survive_recomputation(x):
    model = nn.ModuleList(lbd.LearnableDropout(0.5) for _ in range(3))
    seen = []

    @torch.compile(fullgraph=True)
    def masks(x):
        return torch.stack([layer(x) for layer in model], 1), F.dropout(x)

    def objective(model, forward, x):
        return lbd.arm_loss(
            model, lambda: seen.append(forward(x)) or seen[-1][0].sum((1, 2, 3)).sin()
        )

    for layer in model:
        layer(x)
    expected = gradients(objective, model, masks, x)
    (antithetic, noise), *_, (ordinary, same_noise) = seen  # Between them, the first step checks.
    assert torch.equal(antithetic + ordinary, 2 * x[:, None].expand_as(ordinary))
    assert torch.equal(noise, same_noise)
    actual = gradients(objective, model, lambda x: checkpoint(masks, x, use_reentrant=False), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_blocks_and_batch_sizes_share_their_graphs(objective, x):
    model, counter = build(9), CompileCounterWithBackend("aot_eager")
    twin = copy.deepcopy(model)
    model(x)
    for block in model:
        block.compile(backend=counter, fullgraph=True, dynamic=True)
    for batch in (x, torch.randn(7, 3, 4)):
        batch.requires_grad_()
        torch.testing.assert_close(
            gradients(objective, model, model, batch), gradients(objective, twin, twin, batch)
        )
    assert counter.frame_count <= 4  # For each pass, whether the input needs a gradient.


@pytest.mark.parametrize("estimator", ["disarm", "flip"])
@pytest.mark.slow
def test_steps_with_and_without_a_second_pass_share_a_graph(x, estimator):
    model, counter = build(1), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    model(x)
    for step in range(3):

        def objective(model, forward, x, step=step):
            options = {"estimator": estimator, "every": 2, "step": step}
            return lbd.arm_loss(model, lambda: forward(x).sin().sum((1, 2)), **options)

        expected = gradients(objective, model, model, x)
        for forward in (compiled, checkpointed(model)):
            torch.testing.assert_close(gradients(objective, model, forward, x), expected)
    assert counter.frame_count == 2


def test_a_compiled_backward_without_its_gap_gives_the_one_pass_gradient(x):
    model, outputs = build(1), []
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.manual_seed(1)
    lbd.arm_loss(model, lambda: outputs.append(compiled(x)) or outputs[-1].sum())
    actual = torch.autograd.grad(outputs[-1].sum(), list(model.parameters()))
    torch.testing.assert_close(actual, gradients(lambda *_: model(x).sum(), model, model, x))


def test_compiled_passes_that_draw_differently_are_refused(x):
    layer = lbd.LearnableDropout()
    compiled, draws = torch.compile(layer, backend="eager", fullgraph=True), iter([1, 2])
    with pytest.raises(RuntimeError, match="different random numbers"):
        lbd.arm_loss(layer, lambda: compiled(x + torch.rand(next(draws)).sum()).sum())


@pytest.fixture
def pruned():
    model = build().eval()
    lbd.convert(model, "learnable", insert={nn.Conv1d: 0.1})
    lbd.convert(model, "variational")
    for layer in (model[0].linear, model[1].conv):
        layer.log_sigma2.data[0] = 10
    return model


def test_torch_export_uses_standard_ops(pruned, x):
    program = torch.export.export(pruned, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert {n.target.namespace for n in program.graph.nodes if n.op == "call_function"} == {"aten"}
    torch.testing.assert_close(program.module()(x[:3]), pruned(x[:3]))


@pytest.mark.slow
def test_onnx_uses_standard_ops(pruned, x):
    proto = torch.onnx.export(pruned, (x,), dynamo=True, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), pruned(x))


def test_resuming_is_bit_identical(objective):
    def start(seed):
        torch.manual_seed(seed)
        model = build()
        return model, torch.optim.AdamW(lbd.param_groups(model, rate_lr=0.05))

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            objective(model, model, torch.randn(4, 3, 4)).backward()
            optimizer.step()
        return copy.deepcopy([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()])

    run = start(0)
    torch.save(train(*run), file := io.BytesIO())
    expected = train(*run)
    model, optimizer = start(1)
    weights, moments, rng = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    torch.set_rng_state(rng)
    torch.testing.assert_close(train(model, optimizer)[0], expected[0], rtol=0, atol=0)
