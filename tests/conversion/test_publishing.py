"""revert writes the rates where the model's own code, and its config, look for them."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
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
