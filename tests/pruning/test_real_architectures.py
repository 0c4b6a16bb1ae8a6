"""From a size to a small model that reloads, on real architectures."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

import lbd
from tests.pruning.architectures import ARCHITECTURES, MORE, logits


def build(name):
    torch.manual_seed(0)
    model = ARCHITECTURES[name][0]()
    for parameter in model.parameters():  # No bias or norm is left at a value that hides a slip.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def sparsified(name, keep=0.6, **options):
    model, inputs = build(name).train(), ARCHITECTURES[name][1]
    lbd.convert(model, "variational", layer_options={"group_sparsity": True})
    optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.05), lr=1e-3)
    sparsifier = lbd.Sparsifier(model, keep=keep, total_steps=4, **options)
    for _ in range(4):
        optimizer.zero_grad()
        (logits(model, inputs()).sin().mean() + sparsifier.penalty()).backward()
        optimizer.step()
        sparsifier.step()
    return model.eval(), inputs


def kill_every_other_unit(model, example):
    """Through the Sparsifier's own means, but from every block, whatever the block is worth."""
    lbd.convert(model, "variational", layer_options={"group_sparsity": True})
    groups = lbd.Sparsifier(model, keep=1, total_steps=1, example_inputs=example)._groups
    families = groups.units.families()
    halves = [own[torch.isin(own, groups.candidates)][::2] for own in families]
    with torch.no_grad():
        groups.set_gone(groups.gone.index_fill(0, torch.cat(halves), True))
        groups.hold()
    return model.eval()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in MORE)) for name in ARCHITECTURES],
)
def test_it_narrows_with_equal_outputs_and_reloads(name, tmp_path):
    _, inputs, narrowing = ARCHITECTURES[name]
    model = kill_every_other_unit(build(name), inputs())
    before = copy.deepcopy(model.state_dict())
    small, report = lbd.prune(model, example_inputs=inputs())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for end in narrowing:
        own = [layer for path, layer in report.layers.items() if path.endswith(end)]
        assert own, list(report.layers)
        assert all(layer.removed_outputs for layer in own), str(report)
    inner = [own for own in report.layers.values() if "model's outputs" not in (own.reason or "")]
    assert not any(layer.stuck_outputs for layer in inner), str(report)
    others = inputs(unseen=True)
    expected = logits(model, others)
    torch.testing.assert_close(logits(small, others), expected, rtol=1e-4, atol=1e-4)
    lbd.save_pruned(small, tmp_path / "small.pt.gz")
    loaded = lbd.load_pruned(build(name), tmp_path / "small.pt.gz")
    assert repr(loaded) == repr(small)
    assert torch.equal(logits(loaded, others), logits(small, others))


@pytest.mark.parametrize(
    "name", ["BERT", "GPT-2", "Llama", "Phi-3", "ResNet", "MobileNetV2", "DenseNet"]
)
def test_the_size_is_the_one_that_was_asked_for(name):
    model, inputs = sparsified(name)
    small, report = lbd.prune(model, example_inputs=inputs())
    converted = {n: m for n, m in model.named_modules() if hasattr(m, "log_sigma2")}
    kept = sum(small.get_submodule(n).weight.numel() for n in converted)
    assert kept / sum(m.weight.numel() for m in converted.values()) == pytest.approx(0.6, rel=0.05)
    assert not any(m._forward_pre_hooks for m in model.modules())
    assert report.parameters_after < report.parameters_before


@pytest.mark.parametrize("name", ["BERT", "DistilBERT", "GPT-2", "Llama", "T5", "ViT"])
def test_with_equal_widths_plain_from_pretrained_opens_it(name, tmp_path):
    inputs = ARCHITECTURES[name][1]
    model = kill_every_other_unit(build(name), inputs())
    config = model.config.to_dict()
    small, report = lbd.prune(model, example_inputs=inputs(), equal_widths=True)
    small.save_pretrained(tmp_path)
    loaded, others = type(small).from_pretrained(tmp_path), inputs()
    torch.testing.assert_close(logits(loaded, others), logits(model, others), rtol=1e-4, atol=1e-4)
    assert loaded.num_parameters() == report.parameters_after < report.parameters_before
    assert model.config.to_dict() == config
    if name == "Llama":  # Its config has a width for the heads, so their number can change.
        assert (loaded.config.num_attention_heads, loaded.config.num_key_value_heads) == (4, 2)
    if name == "BERT":
        assert "the config cannot describe that" in str(report)


def test_the_sparsifier_can_keep_blocks_equally_wide():
    model, inputs = sparsified("Llama", 0.75, equal_widths=True)
    free, equal = (lbd.prune(model, example_inputs=inputs(), equal_widths=x)[1] for x in (0, 1))
    assert equal.parameters_after < 1.05 * free.parameters_after


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return logits(self.model, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BERT", "MobileNetV2"])
def test_exported_files_are_smaller(name, tmp_path):
    x = ARCHITECTURES[name][1]()
    x = x["input_ids"] if isinstance(x, dict) else x
    dense = Logits(build(name)).eval()
    small, report = lbd.prune(kill_every_other_unit(copy.deepcopy(dense), x), example_inputs=x)
    sizes = []
    for model in (dense, small):
        program = torch.export.export(model, (x,))
        torch.export.save(program, tmp_path / "model.pt2")
        torch.onnx.export(program, f=tmp_path / "model.onnx", external_data=False, verbose=False)
        sizes.append([(tmp_path / f"model.{end}").stat().st_size for end in ("pt2", "onnx")])
    saved = 4 * (report.parameters_before - report.parameters_after)
    assert all(before - after > 0.8 * saved for before, after in zip(*sizes, strict=True))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), small(x), rtol=1e-3, atol=1e-4)
