"""Real architectures convert, train, give uncertainty, save, reload and revert."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import lbd
from lbd.integrations import drop_rates
from tests import models
from tests.conversion.helpers import structure

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.fixture(params=models.CASES)
def case(request):
    return models.CASES[request.param]


def evaluate(case, model, inputs):
    with torch.no_grad():
        return case.logits(model.eval(), inputs)


def sampled(case, model, inputs):
    torch.manual_seed(1)
    return case.logits(model.train(), inputs)


def reloaded(case, model, folder):
    lbd.save_conversion(model, folder / "lbd.pt")
    if isinstance(model, hf.PreTrainedModel):
        model.save_pretrained(folder)
        fresh = type(model).from_pretrained(folder)
    else:
        fresh = case.build()
        fresh.load_state_dict(model.state_dict(), strict=False)
    lbd.load_conversion(fresh, folder / "lbd.pt")
    return fresh


@pytest.mark.parametrize("how", ["learnable", "per feature", "frozen", "variational"])
def test_a_models_whole_life(case, how, tmp_path):
    model, inputs = case.build(), case.inputs()
    expected = evaluate(case, model, inputs)
    plain, parameters = copy.deepcopy(model), dict(model.named_parameters(remove_duplicate=False))
    to, options = how, {} if how == "variational" else case.options
    if how == "per feature":
        to, options = "learnable", options | {"per_feature": True, "example_inputs": inputs}

    report = lbd.convert(model, to, **options)
    assert how == "variational" or len(report.converted) >= case.sites, report
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(evaluate(case, model, inputs), expected)
    now = dict(model.named_parameters(remove_duplicate=False))
    assert all(now[name] is parameter for name, parameter in parameters.items())
    before = structure(model)
    again = lbd.convert(model, to, **options)
    assert (again.converted.keys(), again.skipped) == (report.converted.keys(), report.skipped)
    assert structure(model) == before
    model.load_state_dict(plain.state_dict())

    groups = lbd.param_groups(model.train(), rate_lr=0.05)
    rates, optimizer = groups[1]["params"], torch.optim.AdamW(groups, lr=1e-3)
    starts = [rate.detach().clone() for rate in rates]
    for _ in range(2):
        optimizer.zero_grad()
        if to == "learnable":
            lbd.arm_loss(model, lambda: case.losses(model, inputs)).backward()
        else:
            case.losses(model, inputs).mean().backward()
        assert all(rate.grad is not None for rate in rates)  # As DDP demands, and without the KL.
        if rates:
            (lbd.kl_divergence(model) / 1000).backward()
        optimizer.step()
    assert not any(map(torch.equal, rates, starts))

    assert lbd.mc_predict(model, samples=3, **inputs).variance.flatten(1).amax(1).gt(0).all()

    for twin in (reloaded(case, model, tmp_path), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(sampled(case, twin, inputs), sampled(case, copy.deepcopy(model), inputs))

    trained = evaluate(case, model, inputs)
    lbd.revert(model)
    torch.testing.assert_close(evaluate(case, model, inputs), trained)
    assert structure(model) == structure(plain)
    assert list(model.state_dict()) == list(plain.state_dict())


def test_a_layer_that_only_holds_attentions_rate_stays_stock_unless_it_is_seen_to_be_called():
    owner, inputs = "bert.encoder.layer.0.attention.self", models.text()
    for example in (None, inputs):
        report = lbd.convert(model := models.bert(), "learnable", example_inputs=example)
        assert "learn=False" in report.converted[f"{owner}.attention_call_0"]
        assert not report.skipped
        assert type(model.get_submodule(owner).dropout) is torch.nn.Dropout

    model = models.gpt2(reorder_and_upcast_attn=True, attn_implementation="eager")
    report = lbd.convert(model, "learnable", example_inputs=inputs, per_feature=True)
    assert "one rate" in report.converted["transformer.h.0.attn.attn_dropout"]
    assert type(model.transformer.h[0].attn.attn_dropout.p) is float


def test_projections_that_are_never_called_are_reported():
    report = lbd.convert(models.transformer(True), "variational")
    assert "does not call it" in report.skipped["encoder.layers.0.self_attn.out_proj"]


def test_sites_at_zero_need_a_rate():
    with pytest.raises(ValueError, match=r"10 skipped.*rate is 0\. Pass p"):
        lbd.convert(models.timm_vit(), "learnable")
    with pytest.raises(ValueError, match=r"insert=.*\n.*rate is 0.*under an if"):
        lbd.convert(models.resnet(0.0), "learnable", p=0.1)


def test_dropout_inserted_in_a_resnet():
    model, case = models.resnet(0.0), models.CASES["timm resnet"]
    inputs = case.inputs()
    insert = {"layer*": torch.nn.Dropout2d(0.1), "global_pool": 0.2}
    options = {"batch_dim": {"layer1": None, "layer2": None, "layer3": None}}
    lbd.convert(
        model, "learnable", insert=insert, per_feature=True, example_inputs=inputs, **options
    )
    assert model.layer4[0].inserted_dropout.keep_logit.shape == (16,)
    lbd.arm_loss(model, lambda: case.losses(model, inputs)).backward()  # BatchNorm is no bother.
    assert len(drop_rates(model)) == 5


def test_features_are_found_on_either_side_of_a_convnext_block():
    model, inputs = models.convnext(), {"x": torch.randn(2, 3, 64, 64)}
    insert = {"stages.0.blocks.0": 0.1}
    lbd.convert(model, "learnable", p=0.1, insert=insert, per_feature=True, example_inputs=inputs)
    block = model.stages[0].blocks[0]
    assert (block.mlp.drop2.dim, block.mlp.drop2.num_features) == (-1, 8)
    assert (block.inserted_dropout.dim, block.inserted_dropout.num_features) == (1, 8)


def test_a_dropout_that_nothing_refers_to_does_not_learn():
    model = hf.AlbertModel(hf.AlbertConfig(**models.ENCODER, **models.WORDS, embedding_size=8))
    report = lbd.convert(model, "learnable", p=0.1)
    name = "encoder.albert_layer_groups.0.albert_layers.0.dropout"
    assert "refers to it" in (report.skipped | report.converted)[name]
    assert name not in drop_rates(model)
    model(**models.text())
    assert lbd.kl_divergence(model).abs() < 1e-4


def test_a_tied_head_stays_stock_and_gpt2_prunes_along_its_outputs():
    model, case = models.gpt2(), models.CASES["gpt2"]
    inputs = case.inputs()
    report = lbd.convert(model, "variational", layer_options={"group_sparsity": True})
    assert "tied to 'transformer.wte'" in report.skipped["lm_head"]
    layer = model.transformer.h[0].mlp.c_fc
    assert layer.log_alpha.shape == (1, 64)
    twin = lbd.VariationalLinear(16, 64, group_sparsity=True)
    twin.load_state_dict({key: x.t() for key, x in layer.state_dict().items()})
    torch.testing.assert_close(lbd.kl_divergence(layer), lbd.kl_divergence(twin))

    layer.log_sigma2.data[:, :5] = 10
    small, _ = lbd.prune(model)
    assert type(small.transformer.h[0].mlp.c_fc) is hf.pytorch_utils.Conv1D
    assert not small.transformer.h[0].mlp.c_fc.weight[:, :5].any()
    torch.testing.assert_close(evaluate(case, small, inputs), evaluate(case, model, inputs))


def test_the_encoders_fast_path_does_not_skip_the_threshold():
    model, case = models.transformer(True), models.CASES["batch-first transformer"]
    inputs = case.inputs()
    lbd.convert(model, "variational")
    model.encoder.layers[0].linear1.log_sigma2.data.fill_(10)
    torch.testing.assert_close(evaluate(case, model, inputs), case.logits(model, inputs))


def test_a_layer_that_a_step_skips_still_has_a_kl():
    model, inputs = models.bart(encoder_layerdrop=1.0), models.two_texts()
    report = lbd.convert(model, "learnable", example_inputs=inputs)
    assert "model.encoder.layers.0.dropout_call_0" in report.converted
    model(**inputs)
    assert lbd.kl_divergence(model).abs() < 1e-4


@pytest.mark.parametrize("name", ["bert", "bart"])
@pytest.mark.slow
def test_a_compiled_model_and_a_checkpointed_one_get_the_same_gradients(name):
    case = models.CASES[name]
    model, inputs = case.build(), case.inputs()
    lbd.convert(model, "learnable")

    def gradients(net):
        torch.manual_seed(1)
        loss = lbd.arm_loss(model, lambda: case.losses(net, inputs | {"use_cache": False}))
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled), expected)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
