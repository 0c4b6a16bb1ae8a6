"""convert changes nothing but the dropout, in every architecture that can be built tiny."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import lbd
from lbd._speed.compare import _saved_bytes
from lbd.integrations import drop_rates
from tests.conversion import zoo
from tests.conversion.helpers import structure

QUICK = """bert bart falcon bloom gpt2 llama t5 deberta-v2 swin wav2vec2 whisper timm/resnet18
    timm/vit_tiny_patch16_224""".split()  # noqa: SIM905
RATES = {
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
    **dict.fromkeys([torch.lstm, torch.gru], (5, "dropout")),
    **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout], (1, "p")),
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:convert found no rate")


class StockDropout(TorchFunctionMode):
    """Notes the modules in which torch's own dropout runs, or a drop path draws its mask."""

    def __init__(self, model):
        super().__init__()
        self.found, self.running = set(), []
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda m, _, name=name: self.enter(name, m))
            module.register_forward_hook(lambda *_: self.running.pop() and None)

    def enter(self, name, module):
        self.running.append(name)
        if "DropPath" in type(module).__name__ and vars(module).get("drop_prob"):
            self.found.add(name)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, (position, name) = kwargs or {}, RATES.get(function, (99, ""))
        rate = args[position] if len(args) > position else kwargs.get(name)
        if rate and kwargs.get("training", True):
            self.found.add(self.running[-1])
        return function(*args, **kwargs)


def run(model, inputs):
    torch.manual_seed(0)
    np.random.seed(0)
    return zoo.output_of(model(**copy.deepcopy(inputs)))


def stock_dropout_in(model, inputs):
    with StockDropout(model := copy.deepcopy(model).train()) as watch, torch.no_grad():
        run(model, inputs)
    return watch.found


def kept_with_and_without_checkpointing(model, inputs):
    model = copy.deepcopy(model).train()
    whole = _saved_bytes(model, lambda model: run(model, inputs))
    model.gradient_checkpointing_enable()
    return _saved_bytes(model, lambda model: run(model, inputs)), whole


def check(name, folder):
    """Return whether any stock dropout is left."""
    stock, inputs = zoo.build(name)
    model, fresh, unconverted = (copy.deepcopy(stock) for _ in range(3))
    expected = run(unconverted, inputs)
    run(unconverted.train(), inputs)  # A run gives some models attributes, or other modules.
    try:
        report = lbd.convert(model, "learnable", learn="all")
    except ValueError as error:
        if "found no rate to learn" in str(error):
            report = lbd.convert(model, "frozen")
        else:
            assert "found nothing" in str(error)  # noqa: PT017
            left = stock_dropout_in(stock, inputs)
            assert not left or "skipped" in str(error)  # noqa: PT017
            return bool(left)
    left = stock_dropout_in(model, inputs)
    reported = {*report.skipped, *(site.rpartition(".")[0] for site in report.skipped)}
    assert left <= reported

    if getattr(stock, "supports_gradient_checkpointing", False):
        try:
            before, whole = kept_with_and_without_checkpointing(stock, inputs)
        except Exception:  # A few stock models fail with it.
            before = whole = 0
        if before < whole:
            ours, our_whole = kept_with_and_without_checkpointing(model, inputs)
            assert ours < our_whole
            assert ours < 1.5 * before or name == "vits"  # Its output has a random length.

    assert torch.equal(run(model, inputs), expected)
    run(model.train(), inputs).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)

    for rate in lbd.param_groups(model)[1]["params"]:
        rate.data += torch.rand_like(rate)
    lbd.save_conversion(model, folder / "lbd.pt")
    lbd.load_conversion(fresh, folder / "lbd.pt")
    assert drop_rates(fresh) == drop_rates(model)
    fresh.load_state_dict(model.state_dict())
    run(fresh, inputs)
    if name != "reformer":  # It seeds itself from the operating system.
        assert torch.equal(run(fresh.train(), inputs), run(model, inputs))

    lbd.revert(model)
    model.load_state_dict(stock.state_dict())
    assert structure(model) == structure(unconverted)
    assert torch.equal(run(model.eval(), inputs), expected)
    return bool(left)


@pytest.mark.parametrize("name", QUICK)
def test_a_well_known_architecture(name, tmp_path):
    assert not check(name, tmp_path)


@pytest.mark.slow
def test_every_architecture(tmp_path):
    names, failures, left = [*zoo.TRANSFORMERS, *zoo.TIMM], {}, []
    for name in names:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", "lbd")
                left += [name] * check(name, tmp_path)
        except Exception as error:
            failures[name] = f"{error!r:.300}"
    print(f"Of {len(names)} architectures, these keep stock dropout: {left}")
    assert failures == {}
    assert len(left) <= 0.03 * len(names)
