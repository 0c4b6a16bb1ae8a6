"""revert and save_pretrained write the rates where a model's code and config look for them."""

import copy
import inspect
import math

import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import lbd
from lbd.integrations import drop_rates
from tests import models


def reloaded_rates(model, folder):
    model.save_pretrained(folder)
    again = type(model).from_pretrained(folder)
    lbd.convert(again, "learnable", learn="all")
    return drop_rates(again)


@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "t5", "bart", "vit", "swin"])
def test_a_published_model_has_its_rates(name, tmp_path):
    model = models.CASES[name].build()
    lbd.convert(model, "learnable", learn=["dropout", "attention"], p=0.3)
    learned = drop_rates(model)
    report = lbd.revert(model)
    placeless = {note.split()[-2].rstrip(",") for note in report.notes if note.startswith("No ")}
    found = reloaded_rates(model, tmp_path)
    assert len(placeless) < len(learned) / 3
    for site in learned.keys() - placeless:
        assert found[site] == pytest.approx(0.3), site


def test_sites_that_share_a_field_get_their_mean_and_the_report_says_so():
    model = models.bert()
    lbd.convert(model, "learnable")
    model.bert.embeddings.dropout.p = 0.6
    report = lbd.revert(model)
    assert "Set config.hidden_dropout_prob to 0.2, for 5 sites from 0.1 to 0.6." in str(report)
    config = model.config
    assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (0.2, 0.1)
    assert config.classifier_dropout == 0.1  # At None it would have followed the hidden rate.


def test_rates_that_did_not_move_leave_the_config_as_it_was():
    model = models.bert()
    before = copy.deepcopy(model.config.to_dict())
    lbd.convert(model, "learnable", learn="all")
    assert lbd.revert(model).notes == ()
    assert model.config.to_dict() == before


def test_a_drop_path_that_grows_with_depth_keeps_its_slope():
    config = hf.ConvNextConfig(num_stages=1, depths=[3], hidden_sizes=[4], drop_path_rate=0.2)
    model = hf.ConvNextModel(config)
    lbd.convert(model, "learnable", learn="drop_path")
    for name, rate in drop_rates(model).items():
        model.get_submodule(name).p = 2 * rate
    lbd.revert(model)
    assert config.drop_path_rate == pytest.approx(0.4)


def test_a_rate_with_no_field_is_reported():
    model = models.bert()
    lbd.convert(model, "learnable", insert={"bert.pooler": 0.25})
    expected = "No config has a field for the rate of bert.pooler.inserted_dropout, 0.25."
    assert lbd.revert(model).notes == (expected,)


def test_a_model_that_its_config_cannot_build_gets_a_warning():
    class Odd(hf.BertModel):
        def __init__(self, config, extra):
            super().__init__(config)

    model = Odd(models.bert().config, 1)
    lbd.convert(model, "learnable", p=0.3)
    with pytest.warns(UserWarning, match="could not write the rates into the config"):
        lbd.revert(model)
    assert model.embeddings.dropout.p == 0.3


class Calls(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.rate, self.rates = 0.1, rates
        self.rnn, self.attention = nn.GRU(2, 2, 2, dropout=0.1), nn.MultiheadAttention(2, 1, 0.1)

    def forward(self, x):
        x = F.dropout(F.dropout(x, self.rate, self.training), self.rates[1], self.training)
        return F.dropout(self.attention(x, x, self.rnn(x)[0])[0], 0.2, self.training)


def test_calls_read_their_learned_rates_afterwards():
    model = Calls(given := [0.0, 0.1])
    lbd.convert(model, "learnable", learn="all", p=0.3)
    report = lbd.revert(model)
    assert (model.rate, model.rates, given) == (0.3, [0.3, 0.3], [0.0, 0.1])
    assert (model.rnn.dropout, model.attention.dropout) == (0.3, 0.3)
    assert "The model has no attribute for the rate of dropout_call_" in report.notes[-1]
    model(torch.ones(3, 1, 2))


def with_rates(model, rate):
    for name in drop_rates(model):
        model.get_submodule(name).keep_logit.data.fill_(math.log(1 / rate - 1))
    return drop_rates(model)


@pytest.mark.parametrize("name", ["bert", "gpt2", "bart"])
def test_save_pretrained_keeps_the_rates_without_revert(name, tmp_path):
    case = models.CASES[name]
    lbd.convert(model := case.build(), "learnable", learn="all", p=0.2)
    learned, config = with_rates(model, 0.4), model.config.to_dict()
    model.save_pretrained(tmp_path)
    assert {
        k: v for k, v in model.config.to_dict().items() if "drop" in k
    }.items() <= config.items()

    lbd.convert(stock := type(model).from_pretrained(tmp_path), "learnable", learn="all")
    assert drop_rates(stock) == pytest.approx(learned)
    lbd.load_conversion(again := type(model).from_pretrained(tmp_path), tmp_path / "lbd.pt")
    for twin in (stock, again):
        lbd.load_conversion(twin, tmp_path / "lbd.pt")
        case.logits(twin.train(), case.inputs())
        assert drop_rates(twin) == learned


def test_a_site_that_was_left_out_keeps_its_own_rate_through_a_save(tmp_path):
    lbd.convert(model := models.bert(), "learnable", exclude="bert.embeddings")
    with_rates(model, 0.4)
    model.save_pretrained(tmp_path)
    lbd.load_conversion(again := type(model).from_pretrained(tmp_path), tmp_path / "lbd.pt")
    assert (again.config.hidden_dropout_prob, again.bert.embeddings.dropout.p) == (0.4, 0.1)


@pytest.mark.parametrize("reverts", [False, True])
@pytest.mark.parametrize(("to", "expected"), [("frozen", 0.1), ("learnable", 0.4)])
def test_a_rate_that_was_switched_off_for_the_run_is_not_published_as_0(
    to, expected, reverts, tmp_path
):
    lbd.convert(model := models.bert(), to)
    with_rates(model, 0.4)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if reverts:
        lbd.revert(model)
    model.save_pretrained(tmp_path)
    config = hf.AutoConfig.from_pretrained(tmp_path)
    assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (expected, 0.1)


class Odd(hf.PreTrainedModel):
    """One field also sets a dropout that is on in eval(). Another adds a layer unless it is 0."""

    config_class = hf.BertConfig

    def __init__(self, config):
        super().__init__(config)
        first, second = config.hidden_dropout_prob, config.attention_probs_dropout_prob
        self.rate, self.first, self.second = first, nn.Dropout(first), nn.Dropout(second)
        self.head = nn.Sequential(*[nn.Dropout(second)] * (second > 0), nn.Linear(2, 2))

    def forward(self, x):
        return self.head(self.second(self.first(F.dropout(x, self.rate))))


@pytest.mark.parametrize("second", [0.0, 0.1])
def test_no_rate_is_published_that_would_change_the_loaded_model(second):
    config = hf.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=second)
    lbd.convert(model := Odd(config), "learnable", p=0.3)
    assert "No config has a field for the rate of first, 0.3." in lbd.revert(model).notes
    assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (0, second and 0.3)


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 8}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes, layers_per_block=1).eval()
    return model, (torch.randn(2, 4, 4, 4), 1, torch.randn(2, 3, 8))


@pytest.mark.parametrize("reverts", [False, True])
def test_a_diffusers_model_keeps_its_rate(reverts, tmp_path):
    model, inputs = unet()
    signature = inspect.signature(model.save_pretrained)
    lbd.convert(model, "learnable", p=0.1)
    assert inspect.signature(model.save_pretrained) == signature  # Its pipelines read that.
    learned = with_rates(model, 0.4)
    if reverts:
        lbd.revert(model)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert (again.config.dropout, again.down_blocks[0].resnets[0].dropout.p) == (0.4, 0.4)
    if not reverts:
        lbd.load_conversion(again, tmp_path / "lbd.pt")
        assert (drop_rates(again), model.config.dropout) == (learned, 0)
    assert torch.equal(again(*inputs).sample, model(*inputs).sample)


@pytest.mark.parametrize("reverts", [False, True])
def test_a_diffusers_adapter_loads_into_a_model_that_stays_deterministic(reverts, tmp_path):
    model, inputs = unet()
    again = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    lbd.convert(model, "learnable", adapters=True)
    learned, expected = with_rates(model, 0.4), model(*inputs).sample
    if reverts:
        assert "No config has a field" in lbd.revert(model).notes[0]
    model.save_lora_adapter(tmp_path)
    assert all(".lora_dropout" not in k for k in load_file(*tmp_path.glob("*.safetensors")))
    again.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    if not reverts:
        lbd.load_conversion(again, tmp_path / "lbd.pt")
        assert [*drop_rates(again).values()] == [*learned.values()]
    assert torch.equal(again(*inputs).sample, expected)


@pytest.mark.parametrize("order", [["default"], ["other"], ["default", "other"], [None]])
def test_each_adapter_that_is_saved_keeps_its_rate(order, tmp_path):
    def base():
        return nn.Sequential(nn.Linear(4, 8))

    def config():
        return peft.LoraConfig(target_modules=["0"], lora_dropout=0.1)

    model, rates = peft.get_peft_model(base(), config()), {"default": 0.3, "other": 0.4}
    model.add_adapter("other", config())
    lbd.convert(model, "learnable", adapters=True)
    for name, rate in rates.items():
        model.base_model.model[0].lora_dropout[name].p = rate
    for name in order:
        model.save_pretrained(tmp_path, selected_adapters=name and [name])
    for name in rates if order == [None] else order:
        folder = tmp_path / name.replace("default", "")
        loaded = peft.PeftModel.from_pretrained(base(), folder)
        assert loaded.peft_config["default"].lora_dropout == rates[name]
        lbd.load_conversion(loaded, folder / "lbd.pt")
        assert [*drop_rates(loaded).values()] == pytest.approx([rates[name]])
    assert model.peft_config["default"].lora_dropout == 0.1
