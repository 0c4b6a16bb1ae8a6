"""What matters on a GPU, shown with stand-ins: no waits, no stray copies, and cuDNN's own ways."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lbd
from lbd._common import readback
from lbd._layers.rates import collapse_checks
from lbd._objective import pairing


@pytest.fixture
def copies(monkeypatch):
    """Copies to the host arrive only once `arrived` is set."""
    state = SimpleNamespace(arrived=False)
    event = SimpleNamespace(query=lambda: state.arrived)
    monkeypatch.setattr(readback, "_start_copy", lambda tensor: (tensor.clone(), event))
    yield state
    collapse_checks.pending.clear()
    pairing._checks.pending.clear()


def test_eval_does_not_wait_to_see_whether_a_rate_has_collapsed(copies):
    drop = lbd.LearnableDropout(0.2)
    drop.keep_logit.data.fill_(9)
    drop.eval()(torch.ones(3))  # A warning here would be an error.
    copies.arrived = True
    with pytest.warns(UserWarning, match="collapsed to 0.00012"):
        drop(torch.ones(3))


def test_only_a_models_first_step_waits_for_the_checks_on_the_device(copies):
    logit, x = torch.zeros(4, requires_grad=True), torch.ones(3, 4)

    def step(model, *shifts):
        shifts = iter(shifts)
        lbd.arm_loss(model, lambda: lbd.functional.dropout(x, logit + next(shifts)).sum())

    refused, model = pytest.raises(RuntimeError, match="different logits"), nn.Identity()
    with refused:
        step(model, 0, 1)
    for shifts in ((0, 0), (0, 1), (0, 0)):
        step(model, *shifts)
    copies.arrived = True
    with refused:
        step(model, 0, 0)
    step(model, 0, 0)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op.overloadpacket.__name__, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize(
    "kind", [lbd.LearnableDropout, lbd.baselines.ConcreteDropout, lbd.baselines.GaussianDropout]
)
def test_a_layer_keeps_to_its_device(kind, learn, monkeypatch):
    """Copying a number from the host waits for a GPU."""
    layer, x = kind(0.2, learn=learn).to("meta" if learn else "cpu"), torch.ones(3, device="meta")
    for name in ("tensor", "as_tensor"):
        monkeypatch.delattr(torch, name)
    with Ops() as ops:
        assert layer(x).is_meta
    assert ops.seen
    assert not [t for _, args in ops.seen for t in args if torch.is_tensor(t) and t.is_cpu]


def test_a_frozen_layers_drop_prob_follows_the_model_to_its_device():
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        layer = lbd.LearnableDropout(0.2, learn=False)
        layer._apply(lambda t: torch.empty(t.shape, device="cuda:1"))
        assert layer.drop_prob.device == torch.device("cuda:1")
    assert not layer.state_dict()


def test_a_rate_has_no_buffer_for_ddp_to_send():
    model = nn.Sequential(lbd.LearnableDropout(0.2, prior=0.5))
    model(torch.ones(2, 7))
    assert not list(model.buffers())
    assert list(model.state_dict()) == ["0.keep_logit", "0.prior_logit", "0.feature_count"]
    assert model.state_dict()["0.feature_count"] == 7


def test_a_replica_tells_its_layer_how_wide_the_input_was():
    layer = lbd.LearnableDropout(0.2)
    replica = layer._replicate_for_data_parallel()
    replica.keep_logit = layer.keep_logit
    replica(torch.ones(2, 7))
    assert layer.feature_count == 7


def test_a_dry_run_on_copies_of_the_state_leaves_the_kl_right():
    drop, x = lbd.LearnableDropout(0.2, prior=0.5), torch.randn(4, 16)
    torch.func.functional_call(drop, {k: v.clone() for k, v in drop.state_dict().items()}, x)
    drop(x)
    assert lbd.kl_divergence(drop).item() == pytest.approx(16 * 0.192745, rel=1e-4)


class Recurrent(nn.RNN):
    """As cuDNN's, it has a noise of its own, which it seeds anew when torch's has been set."""

    stale = True

    def forward(self, x):
        if Recurrent.stale:
            Recurrent.noise = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
            Recurrent.stale = False
        Recurrent.masks.append(torch.rand(x.shape, generator=Recurrent.noise))
        return x * Recurrent.masks[-1]


@pytest.mark.parametrize("estimator", ["arm", "flip"])
def test_both_passes_see_the_same_dropout_in_a_cudnn_rnn(estimator, monkeypatch):
    set_state, seen = torch.set_rng_state, []
    monkeypatch.setattr(
        torch, "set_rng_state", lambda state: (set_state(state), setattr(Recurrent, "stale", True))
    )
    model = nn.Sequential(Recurrent(1, 1), lbd.LearnableDropout())
    Recurrent.masks = []
    lbd.arm_loss(model, lambda: model(torch.ones(3, 5)).sum(1))  # A first step runs experiments.
    for _ in range(3):
        Recurrent.masks = []
        lbd.arm_loss(model, lambda: model(torch.ones(3, 5)).sum(1), estimator=estimator)
        assert all(torch.equal(mask, Recurrent.masks[0]) for mask in Recurrent.masks[1:])
        seen.append(Recurrent.masks[1])
        model(torch.ones(3, 5))
    assert len(torch.stack(seen).unique(dim=0)) == 3


def test_the_tuner_turns_cudnn_off_under_the_newer_tf32_settings():
    """Those settings cannot be undone, so it has a process of its own."""
    code = """
import torch, lbd
torch.backends.cudnn.conv.fp32_precision = "ieee"
rnn, drop, seen = torch.nn.GRU(2, 2), lbd.LearnableDropout(), []
def nll(batch):
    seen.append(torch.backends.cudnn.enabled)
    return drop(rnn(batch[0])[0]).sum(1)
lbd.RateTuner(torch.nn.ModuleList([rnn, drop]), nll, [(torch.ones(9, 2),)], score="average").step()
print(set(seen), torch.backends.cudnn.enabled)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{False} True\n"


def test_under_autocast_a_variational_layer_takes_no_power():
    """A GPU's autocast promotes powers to float32, and then the product casts them back."""
    with torch.autocast("cpu"), Ops() as ops:
        lbd.VariationalLinear(4, 3)(torch.ones(2, 4, dtype=torch.bfloat16))
    assert {"mul", "pow"} & {name for name, _ in ops.seen} == {"mul"}
