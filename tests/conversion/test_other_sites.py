"""Attention, stochastic depth, recurrent layers, lists of rates and LoRA."""

import copy
import pickle

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import lbd
from lbd._layers import host_rates
from lbd._layers.attention import AttentionDropout
from lbd._speed.compare import _saved_bytes
from lbd.integrations import drop_rates
from tests.conversion.helpers import without_blocks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Handwritten(nn.Module):
    def __init__(self, rate=0.2):
        super().__init__()
        self.rate, self.qkv = rate, nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        p = self.rate if self.training else 0
        return F.scaled_dot_product_attention(q, k, v, None, p, True).transpose(1, 2).flatten(2)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates, self.linears = [0.2, 0.0, 0.4], nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for i, linear in enumerate(self.linears[:-1]):
            x = F.dropout(linear(x), p=self.rates[i], training=self.training)
        return F.dropout(self.linears[-1](x), self.rates[-1], self.training)


class Wrapper(nn.Module):
    """Every model takes (batch, 6, 8) and returns a tensor."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        inner, call = self.inner, self.call
        if call == "embeds":
            extra = {"decoder_inputs_embeds": x} if inner.config.is_encoder_decoder else {}
            return inner(inputs_embeds=x, **extra).last_hidden_state
        if call == "images":
            return inner(F.pad(x, (0, 0, 1, 1))[:, None].expand(-1, 3, -1, -1))
        if call == "packed":
            packed = nn.utils.rnn.pack_padded_sequence(
                x, [6] + [4] * (len(x) - 1), batch_first=True
            )
            return nn.utils.rnn.pad_packed_sequence(inner(packed)[0], batch_first=True)[0]
        if call == "sequence first":
            return inner(x.transpose(0, 1))[0].transpose(0, 1)
        return (
            inner(*[x] * call)[0]
            if isinstance(inner, nn.RNNBase | nn.MultiheadAttention)
            else inner(*[x] * call)
        )


def hugging_face(kind, implementation="sdpa", **config):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = hf.AutoConfig.for_model(kind, **sizes, **config)
    return Wrapper(hf.AutoModel.from_config(config, attn_implementation=implementation), "embeds")


def vit(**rates):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
    return Wrapper(timm.models.VisionTransformer(**sizes, num_classes=3, **rates), "images")


LLAMA = {"intermediate_size": 8, "num_key_value_heads": 1}
# How to build each, the kind of site that it is here for, and how many of those it has.
MODELS = {
    "hand-written": (Handwritten, "attention", 1),
    "bert": (lambda: hugging_face("bert", intermediate_size=8), "attention", 1),
    "bert, eager": (lambda: hugging_face("bert", "eager", intermediate_size=8), "attention", 1),
    "gpt2": (lambda: hugging_face("gpt2"), "attention", 1),
    "t5": (lambda: hugging_face("t5", d_ff=8, d_kv=4, num_decoder_layers=1), "attention", 3),
    "llama": (lambda: hugging_face("llama", attention_dropout=0.2, **LLAMA), "attention", 1),
    "multi-head": (
        lambda: Wrapper(nn.MultiheadAttention(8, 2, 0.2, batch_first=True), 3),
        "attention",
        1,
    ),
    "transformer": (
        lambda: Wrapper(nn.Transformer(8, 2, 1, 1, 8, batch_first=True), 2),
        "attention",
        3,
    ),
    "timm attention": (lambda: vit(attn_drop_rate=0.2), "attention", 2),
    "timm drop path": (lambda: vit(drop_path_rate=0.3), "drop_path", 2),
    "torchvision": (
        lambda: nn.Sequential(nn.Linear(8, 8), torchvision.ops.StochasticDepth(0.3, "row")),
        "drop_path",
        1,
    ),
    "swin's drop path": (
        lambda: nn.Sequential(nn.Linear(8, 8), hf.models.swin.modeling_swin.SwinDropPath(0.3)),
        "drop_path",
        1,
    ),
    "lstm": (
        lambda: Wrapper(nn.LSTM(8, 5, 3, batch_first=True, dropout=0.3, bidirectional=True), 1),
        "recurrent",
        1,
    ),
    "gru, packed": (lambda: Wrapper(nn.GRU(8, 5, 2, dropout=0.3), "packed"), "recurrent", 1),
    "rnn": (
        lambda: Wrapper(nn.RNN(8, 5, 2, "relu", bias=False, dropout=0.3), "sequence first"),
        "recurrent",
        1,
    ),
    "list of rates": (Graph, "dropout", 2),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(3, 6, 8)


def built(name, to="learnable", **options):
    build, family, _ = MODELS[name]
    model = build()
    lbd.convert(model, to, **({"learn": family} if to == "learnable" else {}), **options)
    return model


def logits(model):
    return [p for name, p in model.named_parameters() if name.endswith("keep_logit")]


@each_model
@pytest.mark.filterwarnings("ignore:convert found no rate to learn")
def test_without_learn_these_sites_add_nothing_to_a_checkpoint(name):
    for to in ("frozen", "learnable"):
        model = MODELS[name][0]()
        keys, report = set(model.state_dict()), lbd.convert(model, to, p=0.45)
        new = [n for n, what in report.converted.items() if "_call_" in n or "DropPath" in what]
        new = [n for n in new if "dropout_call" not in n or name == "list of rates"]
        assert len(new) == MODELS[name][2]
        assert not [key for key in model.state_dict().keys() - keys if key.startswith(tuple(new))]
        assert all(model.get_submodule(n).p < 0.45 for n in new)
        assert lbd.convert(model, to).converted.keys() == report.converted.keys()


@each_model
@pytest.mark.parametrize("observed", [False, True], ids=["from the code", "from an example"])
def test_a_whole_life(name, x, observed, tmp_path):
    stock = MODELS[name][0]()
    model, fresh = copy.deepcopy(stock), copy.deepcopy(stock)
    lbd.convert(model, "learnable", learn=MODELS[name][1], example_inputs=x if observed else None)
    assert len(logits(model)) == MODELS[name][2]
    assert torch.equal(model.eval()(x), stock.eval()(x))

    optimizer = torch.optim.Adam(lbd.param_groups(model.train(), rate_lr=0.1))
    before = drop_rates(model)
    (model(x).sin().mean() + lbd.kl_divergence(model) / 1e3).backward()
    assert all(logit.grad != 0 for logit in logits(model))
    optimizer.step()
    assert all(rate != before[site] for site, rate in drop_rates(model).items())

    lbd.save_conversion(model, tmp_path / "lbd.pt")
    lbd.load_conversion(fresh, tmp_path / "lbd.pt")
    assert drop_rates(fresh) == drop_rates(model)
    fresh.load_state_dict(model.state_dict())
    outputs = []
    for twin in (model, fresh.train(), pickle.loads(pickle.dumps(model))):
        torch.manual_seed(1)
        outputs.append(twin(x))
    assert all(torch.equal(output, outputs[0]) for output in outputs)

    expected = model.eval()(x)
    lbd.revert(model)
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]
    assert torch.equal(model(x), expected)


@each_model
def test_the_noise_has_the_stock_models_moments(name, x):
    stock = MODELS[name][0]().train()
    model = copy.deepcopy(stock)
    lbd.convert(model, "frozen")
    with torch.no_grad():
        ours, theirs = (m(x[:1].expand(3000, -1, -1))[1:] for m in (model, stock))
    spread = theirs.std(0)
    assert spread.max() > 0
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 0.13 * spread + 1e-5).all()
    assert (ours.var(0).sum() / theirs.var(0).sum()).item() == pytest.approx(1, abs=0.1)


@each_model
def test_prediction_and_the_tuner_reach_them(name, x):
    model = built(name)
    for path, module in model.named_modules():
        frozen = isinstance(module, nn.Dropout) and getattr(module, "keep_logit", None) is None
        if frozen and not path.endswith(("self.dropout", "attn_dropout", "attn_drop")):
            module.p = 0.0  # The others hold attention's rate.
    twins = x[:1].expand(40, -1, -1)
    samples = lbd.mc_predict(model, twins, samples=2).samples[:, 1:]
    assert samples.std(1).max() > 1e-4
    if "packed" not in name:
        samples = lbd.mc_predict(model, twins, samples=12, share_masks=True).samples
        assert samples.std(1).max() < 1e-5 < samples.std(0).max()
    before = drop_rates(model)

    def nll(batch):
        return model(batch[0]).flatten(1).sin().sum(1)

    lbd.RateTuner(model, nll, [(x,)], score="average", total_steps=4, examples=3).step()
    assert all(rate != before[site] for site, rate in drop_rates(model).items())


@pytest.mark.parametrize("name", ["bert", "multi-head", "timm drop path", "gru, packed", "lstm"])
@pytest.mark.parametrize("estimator", ["arm", "flip"])
def test_inside_arm_loss_the_weights_and_attention_get_their_plain_gradients(name, x, estimator):
    model = nn.Sequential(lbd.LearnableDropout(0.1), built(name))
    attention = [m.keep_logit for m in model.modules() if isinstance(m, AttentionDropout)]
    leaves = [p for n, p in model.named_parameters() if "keep_logit" not in n]
    leaves += [logit for logit in attention if logit is not None]

    def gradients(objective):
        torch.manual_seed(1)
        loss = objective(lambda: checkpoint(model, x, use_reentrant=False).flatten(1).sin().sum(1))
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    expected = gradients(lambda closure: closure().mean())
    actual = gradients(lambda closure: lbd.arm_loss(model, closure, estimator=estimator))
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["hand-written", "bert", "transformer", "timm drop path", "list of rates"]
)
def test_compiling_a_whole_graph(name, x):
    model, results = built(name), []
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(call(x).sin().sum(), logits(model)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["hand-written", "bert", "gpt2", "llama", "transformer", "timm attention"]
)
def test_only_the_converted_model_leaves_torchs_attention(name, x):
    def operators(model):
        with torch.profiler.profile() as profiler:
            model.train()(x)
        return {event.name for event in profiler.events()}

    stock, model = MODELS[name][0](), built(name, "frozen")
    assert "aten::scaled_dot_product_attention" not in operators(model)
    assert "aten::scaled_dot_product_attention" in operators(stock)


def test_a_recurrent_layers_own_state_goes_in_and_comes_out(x):
    stock = nn.LSTM(8, 5, 3, batch_first=True, dropout=1e-9, bidirectional=True)
    model, state = copy.deepcopy(stock), tuple(torch.randn(2, 6, 3, 5))
    lbd.convert(model, "frozen")
    torch.testing.assert_close(model(x, state), stock(x, state), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model(x[0]), stock(x[0]), rtol=1e-3, atol=1e-4)


def test_a_drop_paths_unbiased_gradient():
    layer, x = lbd.LearnableDropPath(0.3), torch.ones(200_000, 2)
    lbd.arm_loss(layer, lambda: layer(x, residual=x).sum(1).sin()).backward()
    logit = layer.keep_logit.detach().requires_grad_()
    keep = logit.sigmoid()
    exact = keep * (2 + 2 / keep).sin() + (1 - keep) * torch.tensor(2.0).sin()
    torch.testing.assert_close(
        layer.keep_logit.grad, *torch.autograd.grad(exact, logit), rtol=0.03, atol=0
    )
    assert lbd.revert(nn.Sequential(lbd.LearnableDropPath())).converted == {"0": "Identity()"}


class AlwaysOn(Handwritten):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)


def test_what_is_skipped_and_refused(x):
    for model, reason in (
        (AlwaysOn(0.0), "might drop in eval"),
        (Handwritten(0.0), 'Pass p and learn="attention"'),
        (nn.Sequential(timm.layers.DropPath(0.2, scale_by_keep=False)), "does not scale"),
        (nn.Sequential(torchvision.ops.StochasticDepth(0.2, "batch")), "each example on its own"),
    ):
        with pytest.raises(ValueError, match=reason):
            lbd.convert(model, "frozen")
    unfused = vit(attn_drop_rate=0.2, pos_drop_rate=0.1)
    for block in unfused.inner.blocks:
        block.attn.fused_attn = False
    report = lbd.convert(unfused, "learnable", learn="all")
    assert "take another branch" in report.converted["inner.blocks.0.attn.attention_call_0"]
    assert list(drop_rates(unfused)) == ["inner.pos_drop"]
    model = Handwritten()
    for to, learn, message in (
        ("learnable", "attn", "'attention', 'drop_path'"),
        ("learnable", "recurrent", r"Pass learn=\['attention'\]"),
        ("frozen", "all", "learn does not apply"),
    ):
        with pytest.raises(ValueError, match=message):
            lbd.convert(model, to, learn=learn)
    assert type(model) is Handwritten
    with pytest.warns(UserWarning, match=r"no rate to learn.*learn=\['attention'\]"):
        lbd.convert(model, "learnable")
    lbd.convert(off := Handwritten(0.0), "learnable", learn=["all"], p=0.3)
    assert drop_rates(off) == {"attention_call_0": pytest.approx(0.3)}


def test_an_implementation_that_hides_its_dropout_cannot_learn(x):
    hf.AttentionInterface.register("opaque", lambda m, q, k, v, *_, **__: (v.transpose(1, 2), None))
    model = hugging_face("gpt2", "opaque")
    lbd.convert(model, "learnable", learn="attention")
    with pytest.raises(RuntimeError, match='attn_implementation="sdpa"'):
        model.train()(x)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gpus_rates_reach_the_host_in_one_read_for_each_step(monkeypatch, fused):
    reads, read = [], host_rates._read
    monkeypatch.setattr(host_rates, "_read", lambda logits: reads.append(1) or read(logits))
    logits = [nn.Parameter(torch.tensor([float(i)])) for i in range(4)]
    optimizer = torch.optim.Adam(logits, 0.1, fused=fused)

    def site(logit, total):
        rate, watched = host_rates.rate_on_host(logit)
        assert rate == pytest.approx(torch.sigmoid(-logit).item())
        return (total + watched).square()

    for step in range(3):
        total, reads[:] = torch.ones(1), []
        for logit in logits:
            total = checkpoint(site, logit, total, use_reentrant=False)
        total.backward()
        optimizer.step()
        assert len(reads) == (1 if step else 4)


def lora(rate=0.2):
    config = peft.LoraConfig(
        r=2, lora_dropout=rate, target_modules="all-linear", init_lora_weights=False
    )
    model = hugging_face("llama", **LLAMA)
    model.inner = peft.get_peft_model(model.inner, config)
    return model.train()


@pytest.mark.parametrize("to", ["frozen", "learnable"])
def test_loras_dropout_saves_no_copy_and_changes_no_gradient(to, x):
    model = lora()
    lbd.convert(model, to)
    plain = copy.deepcopy(marked := without_blocks(model))
    for module in plain.modules():
        if isinstance(module, nn.Linear):
            module.__class__ = nn.Linear
    none, ours, by_peft, copies = (
        _saved_bytes(net, lambda net: net(x)) for net in (lora(0.0), model, marked, plain)
    )
    assert none == ours == by_peft < copies

    def gradients(net, narrow):
        def closure():
            return net(x).sin().sum((1, 2))

        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=narrow):
            loss = lbd.arm_loss(net, closure) if to == "learnable" else closure().mean()
        return torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad])

    for narrow in (False, True):
        torch.testing.assert_close(gradients(marked, narrow), gradients(plain, narrow))
    torch.testing.assert_close(
        gradients(model, False), gradients(plain, False), rtol=1e-3, atol=1e-4
    )
    lbd.revert(model)
    assert [*map(type, model.modules())] == [*map(type, lora().modules())]
