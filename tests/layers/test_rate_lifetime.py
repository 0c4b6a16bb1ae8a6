"""A rate survives being built elsewhere, loaded, cast, switched off and frozen."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.initialization import no_init_weights

import lbd
from tests import models
from tests.conversion.helpers import X, mlp


def rates_are(layer, p):
    torch.testing.assert_close(layer.drop_prob, torch.full_like(layer.drop_prob, p))


def test_leaving_the_meta_device_gives_the_starting_values():
    with torch.device("meta"):
        drop = lbd.LearnableDropout(0.2, num_features=999, prior=0.5)
        linear = lbd.VariationalLinear(40, 30, init_log_sigma2=-7)
    nn.Sequential(drop, linear).to_empty(device="cpu")
    rates_are(drop, 0.2)
    assert (drop.prior_logit == 0).all()
    assert (linear.log_sigma2 == -7).all()


def test_a_plain_checkpoint_can_be_assigned_to_a_model_converted_on_the_meta_device():
    plain = mlp().eval()
    with torch.device("meta"):
        model = mlp()
        lbd.convert(model, "learnable")
        lbd.convert(model, "variational")
    model.load_state_dict(plain.state_dict(), assign=True)
    rates_are(model[4], 0.4)
    torch.testing.assert_close(model.eval()(X), plain(X))
    model.train()(X).sum().backward()


class Headed(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.drop = hf.BertModel(config), lbd.LearnableDropout(0.25, num_features=16)
        self.shared, self.head = lbd.LearnableDropout(0.3), lbd.VariationalLinear(16, 50)
        lbd.convert(self.bert, "variational", include="pooler")
        self.post_init()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_from_pretrained_starts_new_layers_and_keeps_saved_ones(tmp_path, dtype):
    models.bert(hf.BertModel).save_pretrained(tmp_path / "plain")
    model = Headed.from_pretrained(tmp_path / "plain", dtype=dtype)
    rates_are(model.drop, 0.25)
    rates_are(model.shared, 0.3)
    torch.testing.assert_close(model.drop.prior_logit, model.drop.keep_logit)
    assert (model.shared.feature_count, model.drop.feature_count) == (0, 16)
    assert (model.head.log_sigma2 == -10).all()
    assert lbd.sparsity(model.bert) == 0

    for rate in lbd.param_groups(model)[1]["params"]:
        rate.data += torch.randn_like(rate)
    model.train().shared(torch.ones(2, 9))
    model.save_pretrained(tmp_path / "trained")
    again = Headed.from_pretrained(tmp_path / "trained", dtype=dtype)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_initialising_a_larger_model_leaves_learned_rates_alone():
    model = models.bert()
    lbd.convert(model, "learnable", insert={"classifier": 0.1})
    model.classifier.inserted_dropout.keep_logit.data.zero_()
    model.initialize_weights()
    rates_are(model.classifier.inserted_dropout, 0.5)


def test_a_layer_built_while_initialisation_is_off_has_its_rate():
    with no_init_weights():
        rates_are(lbd.LearnableDropout(0.2, num_features=99), 0.2)


@pytest.mark.parametrize("build", [lbd.LearnableDropout, lambda: lbd.VariationalLinear(2, 2)])
def test_an_assigned_16_bit_checkpoint_leaves_the_rates_in_float32(build):
    layer = build()
    state = {k: x.bfloat16() if x.is_floating_point() else x for k, x in layer.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    own = {k: x for k, x in layer.state_dict().items() if "logit" in k or "sigma" in k}
    torch.testing.assert_close(own, {k: state[k].float() for k in own})
    assert all(rate.requires_grad for rate in layer.parameters())


def test_casting_the_model_mends_a_logit_that_was_cast_by_hand():
    drop = lbd.LearnableDropout(0.5)
    drop.keep_logit.data = drop.keep_logit.data.bfloat16()
    with pytest.raises(TypeError, match="rather than each parameter"):
        drop(torch.ones(2, 3))
    assert drop.float().keep_logit.dtype == torch.float32


@pytest.mark.parametrize("saved", [False, True])
def test_switching_off_and_on_keeps_the_learned_rate(saved, tmp_path):
    model = nn.Sequential(lbd.LearnableDropout(0.1))
    model[0].keep_logit.data.zero_()
    model[0].p = model[0].p = 0
    if saved:
        lbd.save_conversion(model, tmp_path / "lbd.pt")
        lbd.load_conversion(model := nn.Sequential(nn.Dropout()), tmp_path / "lbd.pt")
    other = copy.deepcopy(model[0])
    model[0].p, other.p = 0.1, 0.2
    rates_are(model[0], 0.5)
    rates_are(other, 0.2)
    model[0].p = 0.1  # While it is on, this resets it.
    rates_are(model[0], 0.1)


def test_a_site_that_never_runs_adds_nothing_to_the_kl():
    model = nn.ModuleList(lbd.LearnableDropout(0.1, prior=0.5) for _ in range(2))
    with pytest.raises(RuntimeError, match="after a forward pass"):
        lbd.kl_divergence(model)
    model[0](torch.ones(2, 4))
    torch.testing.assert_close(lbd.kl_divergence(model), lbd.kl_divergence(model[0]))
