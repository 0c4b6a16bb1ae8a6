"""convert and revert on small models, each with one awkward habit."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import lbd
from tests.conversion.helpers import X, mlp, picture


def test_identity_hooks_flags_and_options_survive():
    shared, calls = nn.Dropout(0.25, inplace=True), []
    model = nn.Sequential(nn.Linear(5, 5), shared, nn.Sequential(nn.Linear(5, 5), shared))
    handle = shared.register_forward_hook(lambda *_: calls.append(1))
    model[2][0].eval()
    before = picture(model)
    report = lbd.convert(model, "learnable", include="2.1", layer_options={"prior": 0.5})
    assert report.converted == {"1": "LearnableDropout(p=0.25, prior=0.5)"}
    assert model[1] is model[2][1] is shared
    assert isinstance(shared, nn.Dropout)
    assert shared.inplace
    model(torch.randn(3, 5)).sum().backward()
    assert (len(calls), shared.keep_logit.grad.shape) == (2, (1,))
    lbd.revert(model)
    assert (picture(model), shared.p) == (before, 0.25)
    handle.remove()
    assert not shared._forward_hooks
    assert lbd.revert(model).converted == {}


@pytest.mark.parametrize(
    ("layer", "to", "expected"),
    [
        (nn.Dropout1d, "learnable", lbd.LearnableDropout1d),
        (nn.Dropout2d, "frozen", lbd.LearnableDropout2d),
        (nn.Dropout3d, "learnable", lbd.LearnableDropout3d),
        (lambda: nn.Conv1d(2, 4, 3, groups=2), "variational", lbd.VariationalConv1d),
        (lambda: nn.Conv2d(2, 4, 3, bias=False), "variational", lbd.VariationalConv2d),
    ],
)
def test_the_model_may_be_one_layer(layer, to, expected):
    model = layer()
    before = picture(model)
    lbd.convert(model, to)
    assert type(model) is expected
    lbd.revert(model)
    assert picture(model) == before


def test_new_parameters_follow_the_device_and_not_the_dtype():
    model = nn.ModuleList([mlp().bfloat16(), mlp().to("meta")])
    with torch.inference_mode():
        lbd.convert(model, "learnable")
        lbd.convert(model, "variational")
    for part, device in zip(model, ("cpu", "meta"), strict=True):
        for rate in lbd.param_groups(part)[1]["params"]:
            assert (rate.device.type, rate.dtype, rate.is_inference()) == (
                device,
                torch.float32,
                False,
            )
    lbd.revert(model)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "a"}, "a.2 a.4"),
        ({"include": ["*.2", "b.0.4"]}, "a.2 b.0.4"),
        ({"include": "**.2"}, "a.2 b.0.2"),
        ({"exclude": nn.ModuleList}, "a.2 a.4"),
        ({"include": "b", "exclude": "**.4"}, "b.0.2"),
        ({"insert": {nn.ReLU: 0.1}, "exclude": ["a", nn.Dropout]}, "b.0.1.inserted_dropout"),
        ({"insert": {"a": 0.1}, "include": "**.inserted_dropout"}, "a.5.inserted_dropout"),
    ],
)
def test_selecting(options, expected):
    model = nn.ModuleDict({"a": mlp(), "b": nn.ModuleList([mlp()])})
    report = lbd.convert(model, "learnable", **options)
    assert list(report.converted) == list(lbd.integrations.drop_rates(model)) == expected.split()
    assert all(name in str(report) for name in ("a.2", "a.4", "b.0.2", "b.0.4"))


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("learned", {}, '"learnable", "frozen" or "variational"'),
        ("learnable", {"include": "nope"}, "'nope', which matches no module"),
        ("learnable", {"exclude": "*"}, r"(?s)found nothing.*exclude names it"),
        ("learnable", {"exclude": [3]}, "by name or by class"),
        ("learnable", {"p": 1}, "strictly between"),
        ("learnable", {"insert": ["0"]}, "must be a dict"),
        ("learnable", {"layer_options": ["prior"]}, "must be a dict"),
        ("learnable", {"insert": {"0": 2.0}}, "strictly between"),
        ("learnable", {"insert": {"0": nn.ReLU()}}, "stock dropout"),
        ("learnable", {"per_feature": True}, "example_inputs"),
        ("learnable", {"feature_dim": 1}, "per_feature=True"),
        ("learnable", {"batch_dim": "first"}, "must be an integer"),
        ("learnable", {"example_inputs": X.T, "insert": {"0": 0.1}}, "failed on example_inputs"),
        ("learnable", {"insert": {"0": 0.1}, "layer_options": {"prior": 2}}, "prior must be"),
        ("learnable", {"layer_options": {"threshold": 3}}, "it takes prior"),
        (
            "learnable",
            {"per_feature": True, "example_inputs": X, "feature_dim": {"4": 2}},
            "feature_dim is 2 for '4'",
        ),
        ("frozen", {"per_feature": True}, "does not apply"),
        ("variational", {"p": 0.1}, "does not apply"),
        ("variational", {"layer_options": {"init_log_sigma2": 99}}, "between -80 and 80"),
    ],
)
def test_a_failure_changes_nothing(to, options, message):
    model = mlp()
    before = picture(model)
    with pytest.raises((ValueError, TypeError), match=message):
        lbd.convert(model, to, **options)
    assert picture(model) == before


def test_example_inputs_leave_no_trace_and_give_widths():
    shared = nn.Dropout(0.1, inplace=True)
    model = nn.Sequential(
        nn.Dropout(0.1, inplace=True),
        nn.Conv2d(2, 4, 1),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Dropout(0.1),
        nn.Dropout2d(0.1),
        nn.Flatten(),
        shared,
        nn.Linear(16, 3),
        nn.BatchNorm1d(3),
        shared,
    )
    x, rng, before = torch.ones(1, 2, 4, 4), torch.get_rng_state(), picture(model)
    report = lbd.convert(model, "learnable", per_feature=True, example_inputs=x)
    assert (x == 1).all()
    assert torch.equal(torch.get_rng_state(), rng)
    assert [(model[i].num_features, int(model[i].feature_count)) for i in (0, 4, 5, 7)] == [
        *[(None, 4), (4, 4), (4, 4), (None, 16)]
    ]
    assert model[4].dim == 1
    assert "pass feature_dim" in report.converted["0"]
    assert "several widths" in report.converted["7"]
    lbd.revert(model)
    assert picture(model) == before
    lbd.convert(
        model, "learnable", per_feature=True, example_inputs=(x,), feature_dim={"0": 1, "4": None}
    )
    assert (model[0].num_features, model[4].num_features) == (2, None)


def test_example_inputs_do_not_initialise_a_lazy_layer():
    model = nn.Sequential(nn.LazyLinear(2), nn.Dropout())
    with pytest.raises(RuntimeError, match="lazy LazyLinear '0'"):
        lbd.convert(model, "learnable", example_inputs=X)
    assert model[0].has_uninitialized_params()


def test_what_is_skipped_and_why():
    class Own(nn.Dropout):
        pass

    class Number(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop_rate = 0.5

        def forward(self, x):
            return torch.dropout(x, self.drop_rate, self.training)

    model = nn.Sequential(
        *(Own(), nn.AlphaDropout(), nn.Dropout(1), lbd.LearnableDropout(learn=False), nn.Dropout()),
        *(parametrizations.weight_norm(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2))),
        *(nn.Conv3d(1, 1, 1), nn.LazyLinear(2), nn.Linear(2, 2), Number()),
    )
    report = lbd.convert(model, "learnable")
    assert "frozen, because its rate is 1" in report.converted["2"]
    reasons = report.skipped | lbd.convert(model, "variational").skipped
    words = "Own AlphaDropout revert torch.dropout number parametrised hook Conv3d Lazy"
    for word, reason in zip(words.split(), reasons.values(), strict=True):
        assert word in reason


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("to", ["learnable", "variational"])
def test_torchscript_is_reported(to):
    with pytest.raises(ValueError, match="it is TorchScript"):
        lbd.convert(torch.jit.script(mlp()), to)


def test_a_dropout_that_is_reached_indirectly_is_not_taken_for_unused():
    class ByName(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop0 = nn.Dropout()

        def forward(self, x):
            return getattr(self, f"drop{len(x) * 0}")(x)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.by_name, self.own = nn.Linear(2, 2), ByName(), nn.Dropout()
            self.inner.drop, self.inner.own = nn.Dropout(), nn.Dropout()

        def forward(self, x):
            return self.own([self.inner][len(x) * 0].drop(self.by_name(x)))

    report = lbd.convert(model := Outer(), "learnable")
    assert list(lbd.integrations.drop_rates(model)) == ["inner.drop", "by_name.drop0", "own"]
    assert "frozen, because no module above it refers to it" in report.converted["inner.own"]


def test_inserted_dropout_runs_once_after_its_module_and_keeps_the_keys():
    model = nn.ModuleDict({"body": mlp()[:2], "rnn": nn.GRU(8, 4), "list": nn.ModuleList([mlp()])})
    keys, x = list(model.state_dict()), torch.randn(400, 3, 5)
    expected = model.body(x)
    insert = {"body": 0.5, "rnn": 0.5, "list": 0.5}
    for _ in range(2):
        report = lbd.convert(model, "frozen", insert=insert)
    assert "never called" in report.skipped["list.inserted_dropout"]
    assert (list(model.state_dict()), len(model.body)) == (keys, 2)
    assert set((model.body(x) / expected)[expected > 0].tolist()) == {0, 2}
    outputs, last = model.rnn(expected)
    assert ((outputs == 0).float().mean().round(decimals=1), last.all()) == (0.5, True)
    assert model.rnn.inserted_dropout.batch_dim == 1
    assert torch.equal(model.eval().body(x), expected)


def tiny_weights():
    model = mlp()
    model[0].weight.data[:, 0] = torch.tensor([0, 1e-3, 1e-4, 1e-5, 1e-8, 1e-15, -1e-6, 0])
    model[0].weight.data[-1] = torch.tensor([0, 0, 0, 0, 1e-6])
    return model.eval()


@pytest.mark.parametrize("options", [{}, {"threshold": -2}, {"group_sparsity": True}], ids=str)
def test_no_weight_is_pruned_by_converting_or_by_loading_a_plain_checkpoint(options):
    plain, x = tiny_weights(), torch.eye(5)
    converted, loaded, late = copy.deepcopy(plain), mlp().eval(), mlp().eval().to("meta")
    for model in (converted, loaded, late):
        lbd.convert(model, "variational", layer_options=options)
    loaded.load_state_dict(plain.state_dict())
    late.load_state_dict(plain.state_dict(), assign=True)
    for model in (converted, loaded, late):
        assert torch.equal(model[0](x * 1e15), plain[0](x * 1e15))
        assert model[0].log_sigma2.max() == -10
        assert math.isfinite(lbd.kl_divergence(model).item())


def test_only_a_wholly_plain_layer_is_forgiven_its_missing_keys():
    model, by_hand = mlp(), mlp()
    lbd.convert(model, "learnable")
    by_hand[2] = lbd.LearnableDropout(0.2)
    partial = model.state_dict()
    del partial["2.prior_logit"]
    for target, state in ((model, partial), (by_hand, mlp().state_dict())):
        with pytest.raises(RuntimeError, match=r"Missing key.*2\.prior_logit"):
            target.load_state_dict(state)


def test_tied_layers_share_their_noise_or_stay_stock():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    assert (
        "tied to '1'" in lbd.convert(copy.deepcopy(model), "variational", exclude="1").skipped["0"]
    )
    lbd.convert(model, "variational")
    assert model[0].log_sigma2 is model[1].log_sigma2
    model[0].log_sigma2.data[0] = 10
    model[1].threshold = math.inf
    before = picture(model)
    with pytest.raises(ValueError, match="Untie"):
        lbd.revert(model)
    assert picture(model) == before
    model[1].threshold = 5
    lbd.revert(model)
    assert model[0].weight is model[1].weight
    assert model[0].weight.any(1).tolist() == [False, True, True, True]


def test_revert_takes_the_learned_rate_and_refuses_subclasses():
    class Own(lbd.LearnableDropout):
        pass

    model = nn.Sequential(lbd.LearnableDropout(0.1, num_features=2), Own())
    model[0].keep_logit.data = torch.logit(torch.tensor([0.8, 0.6]))
    with pytest.raises(TypeError, match="Own '1' has been subclassed"):
        lbd.revert(model)
    lbd.revert(model[0])
    assert (type(model[0]), model[0].p) == (nn.Dropout, 0.3)
