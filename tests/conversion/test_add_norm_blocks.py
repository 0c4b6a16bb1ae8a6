"""convert's blocks for dropout, a residual and a norm: where they act, and where they decline."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lbd
from lbd._conversion.blocks import BLOCK
from lbd._conversion.recipes import add_norm
from tests.conversion import zoo


class Output(nn.Module):
    """BERT's form, under other names."""

    def __init__(self, norm=nn.LayerNorm, inplace=False):
        super().__init__()
        self.out, self.drop, self.ln = nn.Linear(8, 8), nn.Dropout(0.3, inplace), norm(8)

    def forward(self, h, skip):
        """A docstring."""
        h = self.drop(self.out(h))
        return self.ln(skip + h)


class Scaled(Output):
    def forward(self, h, skip):
        return self.ln(2 * skip + self.drop(self.out(h)))


class Noting(Output):
    def forward(self, h, skip):
        h = self.last = self.drop(self.out(h))
        return self.ln(skip + h)


class Extended(Output):
    def forward(self, h, skip):
        return -super().forward(h, skip)


def converted(model, to="learnable"):
    lbd.convert(model, to)
    return model.train()


def fused_nodes(y):
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(type(node).__name__ == "_AddNormBackward" for node in seen)


def compare(model, run=None):
    """Hold a model against its copy without blocks, and count the kernels that it fused."""
    plain, found, x = copy.deepcopy(model), [], torch.randn(2, 3, 8)
    for module in plain.modules():
        vars(module).pop(BLOCK, None)
    for own in (model, plain):
        torch.manual_seed(1)
        y = own(x, x.cos()) if run is None else run(own)
        leaves = [p for p in own.parameters() if p.requires_grad]
        weights = torch.randn(y.shape)
        found.append([y, *torch.autograd.grad(y, leaves, weights, materialize_grads=True)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert fused_nodes(found[1][0]) == 0
    return fused_nodes(found[0][0])


@pytest.mark.parametrize("name", ["bert", "roberta", "electra", "deberta-v2"])
@pytest.mark.parametrize("to", ["frozen", "learnable"])
def test_the_bert_family(name, to):
    model, inputs = zoo.build(name)
    notes = lbd.convert(model, to).converted.values()
    count = compare(model.train(), lambda model: zoo.output_of(model(**inputs)))
    assert count == 2 * model.config.num_hidden_layers
    assert count == sum(note.endswith("with the residual and the norm") for note in notes)


@pytest.mark.parametrize(
    ("model", "count"),
    [(Output(), 1), (Output(nn.RMSNorm), 1), (Scaled(), 0), (Noting(), 0), (Extended(), 0)],
)
def test_a_block_is_found_by_what_forward_does(model, count):
    assert compare(converted(model)) == count


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_layers(batch_first, norm_first):
    model = converted(nn.Transformer(8, 2, 1, 1, 8, batch_first=batch_first, norm_first=norm_first))
    source, target = (torch.randn(2, n, 8).transpose(0, 1 - batch_first) for n in (4, 3))
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    masks = {
        "src_mask": torch.eye(4).bool().flip(0),
        "tgt_mask": torch.ones(3, 3).triu(1).bool(),
        "memory_mask": torch.eye(3, 4).bool(),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
        "tgt_key_padding_mask": padding[:, :3],
    }
    assert compare(model, lambda model: model(source, target, **masks)) == 5 * (not norm_first)


def negate(module):
    return module.register_forward_hook(lambda module, args, y: -y)


CHANGES = {
    "a hook on the dropout": lambda model: negate(model.drop),
    "a hook on the norm": lambda model: negate(model.ln),
    "a hook before the norm": lambda model: model.ln.register_forward_pre_hook(lambda m, x: -x[0]),
    "a backward hook": lambda model: model.ln.register_full_backward_hook(lambda m, g, _: (-g[0],)),
    "a hook on the product": lambda model: negate(model.out),
    "another forward": lambda model: setattr(model.ln, "forward", torch.sin),
    "another norm": lambda model: setattr(model, "ln", nn.Tanh()),
    "another dropout": lambda model: setattr(model, "drop", nn.Dropout(0.3)),
    "off": lambda model: setattr(model.drop, "p", 0),
    "the dropout in eval": lambda model: model.drop.eval(),
    "only the dropout in training": lambda model: model.eval().drop.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_declines(change):
    CHANGES[change](model := converted(Output()))
    assert compare(model) == 0


def test_a_global_hook_sees_every_module():
    model, seen, x = converted(Output()), [], torch.ones(2, 8)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.append(module)):
        model(x, x)
    assert seen == [*model.modules()]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "_ff_block", torch.sin),
        lambda layer: setattr(layer, "norm_first", True),
        lambda layer: layer.self_attn.register_forward_hook(lambda *_: None),
        lambda layer: negate(layer.norm2),
        lambda layer: negate(layer.linear2),
    ],
)
def test_torchs_layer_declines(change):
    change(layer := converted(nn.TransformerEncoderLayer(8, 2, 8)))
    x = torch.randn(3, 2, 8)
    assert compare(layer, lambda layer: layer(x)) == 0


@pytest.mark.parametrize(("to", "count"), [("frozen", 1), ("learnable", 0)])
def test_the_caller_may_edit_the_inputs_and_the_output(to, count):
    def run(model):
        h, skip = torch.randn(2, 8, requires_grad=True).clone(), torch.randn(2, 8)
        y = model(h, skip)
        h.zero_(), skip.zero_()
        return y.mul_(2)

    model = converted(Output(), to)
    model.out = nn.Identity()  # So that the dropout's input is the caller's.
    assert compare(model, run) == count


def test_checkpointing_with_and_without_arm():
    x = torch.randn(4, 8)

    def losses(model):
        return checkpoint(model, x, x, use_reentrant=False).sin().sum(1)

    model = converted(Output())
    assert compare(model, losses) == 1
    assert compare(model, lambda model: lbd.arm_loss(model, lambda: losses(model))) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_and_traced_models_run_their_own_code():
    model, x = converted(Output()), torch.randn(4, 8)
    options = {"backend": "aot_eager", "fullgraph": True}
    assert compare(model, lambda model: torch.compile(model, **options)(x, x)) == 0
    assert compare(model, lambda model: torch.fx.symbolic_trace(model)(x, x)) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_stock_layer_can_still_be_scripted():
    stock, x = nn.TransformerEncoderLayer(8, 2, 8).eval(), torch.randn(3, 2, 8)
    converted(copy.deepcopy(stock))  # That edits the method, which the two share.
    torch.testing.assert_close(torch.jit.script(stock)(x), stock(x))


def test_a_block_that_fails_its_trial_stays_stock(monkeypatch):
    class Fresh(Output):
        pass

    right = add_norm._add_norm
    monkeypatch.setattr(add_norm, "_add_norm", lambda *given: 1.01 * right(*given))
    report = lbd.convert(model := Fresh(), "frozen")
    assert report.converted["drop"].endswith("gave another result in a trial")
    assert compare(model) == 0


def test_blocks_travel_with_the_model_and_leave_with_the_layers(tmp_path):
    model, fresh, x = converted(Output()), Output(), torch.ones(2, 8)
    lbd.save_conversion(model, tmp_path / "lbd.pt")
    lbd.load_conversion(fresh, tmp_path / "lbd.pt")
    assert [compare(own) for own in (model, fresh, pickle.loads(pickle.dumps(model)))] == [1] * 3
    lbd.convert(model, "variational")
    small, _ = lbd.prune(model, example_inputs=(x, x))
    lbd.revert(model)
    assert b"lbd" not in pickle.dumps([small, model])
