"""What earlier releases wrote still opens.

The .pt files in tests/data were written by earlier commits: never regenerate one.
"""

import pickle
from pathlib import Path

import pytest
import timm
import torch

import lbd
from tests.stored_models import Mixed, Net, Sequences

DATA = Path(__file__).parents[1] / "data"


def test_nothing_else_is_public():
    public = {name for name in vars(lbd) if not name.startswith("_")}
    assert public - {"sklearn"} == set(lbd.__all__)


LAYERS = {
    "shared rate": (lambda: lbd.LearnableDropout(0.1), (2, 3)),
    "per feature": (lambda: lbd.LearnableDropout(0.1, num_features=3), (2, 3)),
    "frozen": (lambda: lbd.LearnableDropout(0.1, learn=False), (2, 3)),
    "dropout1d": (lambda: lbd.LearnableDropout1d(0.1, num_features=3), (2, 3, 2)),
    "dropout2d": (lambda: lbd.LearnableDropout2d(0.1), (2, 3, 2, 2)),
    "dropout3d": (lambda: lbd.LearnableDropout3d(0.1, num_features=3), (2, 3, 1, 2, 2)),
    "linear": (lambda: lbd.VariationalLinear(3, 4), (2, 3)),
    "groups": (lambda: lbd.VariationalLinear(3, 4, bias=False, group_sparsity=True), (2, 3)),
    "conv1d": (lambda: lbd.VariationalConv1d(3, 2, 2), (2, 3, 3)),
    "conv2d": (lambda: lbd.VariationalConv2d(3, 2, 2), (2, 3, 2, 2)),
}


def behaviour(model, x):
    rates = lbd.integrations.drop_rates(model)
    return {"output": model.eval()(x), "kl": lbd.kl_divergence(model), "rates": rates}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stored_checkpoint_of_each_layer_opens(name):
    stored, layer = torch.load(DATA / "layers.pt")[name], LAYERS[name][0]()
    layer.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(behaviour(layer, stored["input"]), stored["behaviour"])


def test_a_stored_conversion_opens():
    stored, model = torch.load(DATA / "layers.pt")["converted"], Net()
    model.load_state_dict(stored["state_dict"], strict=False)
    lbd.load_conversion(model, DATA / "conversion-format-1.pt")
    torch.testing.assert_close(dict(model.state_dict()), stored["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(behaviour(model, stored["input"]), stored["behaviour"])
    assert (model.fixed.p, model.fixed.keep_logit, model.linear.threshold) == (0.4, None, 1)
    assert (model.conv.inserted_dropout.dim, model.dropout_call_0.batch_dim) == (1, None)


@pytest.fixture
def pickled():
    return torch.load(DATA / "pickled-format-1.pt", weights_only=False)


@pytest.mark.parametrize("name", ["converted", "encoder", "layers", "tuned"])
def test_a_whole_pickled_model_opens_and_draws_the_same_noise(pickled, name):
    stored = pickled[name]
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(dict(model.state_dict()), stored["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(behaviour(model, x), stored["behaviour"])
    torch.manual_seed(1)
    torch.testing.assert_close(model.train()(x), stored["noisy"])


@pytest.mark.parametrize("name", ["converted", "encoder"])
def test_a_pickled_conversion_reverts(pickled, name):
    model = pickled[name]["model"]
    lbd.revert(model)
    assert not [m for m in model.modules() if type(m).__module__.startswith("lbd")]


def test_a_new_tuner_takes_over_the_rates_that_a_pickled_model_left_frozen(pickled):
    model = pickled["tuned"]["model"]
    before = model[1].drop_prob
    held_out = [(torch.randn(30, 4),)]
    lbd.RateTuner(model, lambda batch: model(batch[0]).sum(1), held_out, score="average").step()
    assert model[1].drop_prob != before


def test_a_pickled_prediction_and_estimator_open(pickled):
    prediction, fitted = pickled["prediction"], pickled["estimator"]
    torch.testing.assert_close(prediction["result"].probs, prediction["probs"])
    torch.testing.assert_close(fitted["estimator"].predict_proba(fitted["input"]), fitted["probs"])


@pytest.mark.parametrize("way", ["convert", "load_conversion"])
def test_a_stored_run_resumes_with_its_optimisers_state(way, tmp_path):
    stored, model = torch.load(DATA / "run-format-1.pt"), Sequences()
    if way == "convert":
        assert "rnn.recurrent_call_0" in lbd.convert(model, "learnable").converted
    else:
        (tmp_path / "lbd.pt").write_bytes(stored["conversion"])
        lbd.load_conversion(model, tmp_path / "lbd.pt")
    optimizer = torch.optim.Adam(lbd.param_groups(model))
    model.load_state_dict(stored["state_dict"])
    optimizer.load_state_dict(stored["optimizer"])
    assert list(model.state_dict()) == list(stored["state_dict"])
    assert [name for name, _ in model.named_parameters()] == stored["parameters"]
    torch.testing.assert_close(behaviour(model, stored["input"]), stored["behaviour"])
    model.train()(stored["input"]).sum().backward()
    optimizer.step()
    assert {state["step"].item() for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("way", ["convert", "load_conversion", "pickle"])
@pytest.mark.parametrize("learn", [None, "all"])
def test_a_run_of_format_2_resumes_with_its_optimisers_state(way, learn, tmp_path):
    stored = torch.load(DATA / "run-format-2.pt")[learn or "default"]
    model, x = Mixed(timm.layers.DropPath(0.25)), stored["input"]
    if way == "convert":
        lbd.convert(model, "learnable", learn=learn, insert={"head": 0.1})
    elif way == "load_conversion":
        (tmp_path / "lbd.pt").write_bytes(stored["conversion"])
        lbd.load_conversion(model, tmp_path / "lbd.pt")
    if way == "pickle":
        model = pickle.loads(pickle.dumps(pickle.loads(stored["pickle"])))
    else:
        model.load_state_dict(stored["state_dict"])
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(stored["optimizer"])
    assert [name for name, _ in model.named_parameters()] == stored["parameters"]
    torch.testing.assert_close(behaviour(model, x), stored["behaviour"])
    model.train()(x).sum().backward()
    torch.testing.assert_close(dict(model.state_dict()), dict(stored["state_dict"]))
    optimizer.step()
    assert {state["step"].item() for state in optimizer.state.values()} == {3}
    lbd.revert(model)
    assert b"lbd" not in pickle.dumps(model)
