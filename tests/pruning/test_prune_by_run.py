"""prune with example inputs: what it follows, and what it refuses."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from tests import models
from tests.pruning.architectures import logits
from tests.pruning.helpers import Net, conv, kill, linear, trained_norm
from tests.pruning.test_prune import pair


def pruned(model, *shape):
    """Also check it on other inputs, of another batch size and a far larger scale."""
    small, report = lbd.prune(model, example_inputs=torch.randn(2, *shape))
    x = 10 * torch.randn(7, *shape)
    torch.testing.assert_close(small(x), model.eval()(x), rtol=1e-4, atol=1e-4)
    return small, report


def test_a_residual_channel_goes_only_if_all_that_write_it_are_dead():
    def forward(m, x):
        h = m.norm(m.a(x)).relu()
        h = h + m.b(h.tanh())
        return m.c(h.mean((2, 3)))

    a, b = kill(conv(2, 4, 3), [0, 1]), kill(conv(4, 4, 1), [0, 2])
    model = Net(forward, a=a, norm=trained_norm(nn.BatchNorm2d, 4), b=b, c=linear(4, 2, False))
    small, report = pruned(model, 2, 5, 5)
    assert report.layers["a"].removed_outputs == report.layers["b"].removed_outputs == (0,)
    assert (small.norm.num_features, report.layers["a"].stuck_outputs) == (3, (1,))
    assert "lbd.Sparsifier" in report.layers["a"].reason


def test_a_unit_that_only_the_examples_leave_at_zero_stays():
    model = nn.Sequential(linear(3, 4), nn.ReLU(), linear(4, 2))
    model[0].bias.data[0] = -8
    assert pruned(model, 3)[0][0].out_features == 4


@pytest.mark.parametrize(("padding", "bias", "left"), [(0, 1, 3), (1, 1, 4), (1, -1, 3)])
def test_a_constant_channel_stays_before_padding_unless_it_is_zero(padding, bias, left):
    for pad in (False, True):
        last = conv(4, 2, 3, padding=padding * (not pad))
        between = nn.ZeroPad2d(1) if padding and pad else nn.Identity()
        model = nn.Sequential(kill(conv(2, 4, 1), [0]), nn.ReLU(), between, last)
        model[0].bias.data[0] = bias
        assert pruned(model, 2, 5, 5)[0][0].out_channels == left


def test_a_gated_unit_goes_if_either_half_is_zero():
    def forward(m, x):
        gate, value = m.a(x).chunk(2, -1)
        return m.b(F.silu(gate) * value)

    model = Net(forward, a=kill(linear(3, 8, False), [0, 5]), b=linear(4, 2))
    assert pruned(model, 3)[1].layers["a"].removed_outputs == (0, 1, 4, 5)


def test_a_head_with_constant_values_goes_into_the_bias():
    def forward(m, x):
        q, k, v = m.a(x).unflatten(-1, (3, m.n_head, 2)).permute(2, 0, 3, 1, 4)
        return m.b(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    model = Net(forward, a=kill(linear(5, 18), [0, 1, 14, 15, 16]), b=linear(6, 5))
    model.n_head = 3
    small, report = pruned(model, 4, 5)
    assert (small.n_head, report.layers["a"].removed_outputs) == (2, (2, 3, 8, 9, 14, 15))


def test_a_block_whose_width_is_in_the_code_spoils_only_itself():
    fixed = Net(lambda m, x: m.b(m.a(x).view(-1, 4)), **pair())
    model = nn.Sequential(fixed, nn.Linear(2, 3), *pair().values())
    _, report = pruned(model, 3)
    assert "Have it use -1 in a reshape" in report.layers["0.a"].reason
    assert report.layers["2"].removed_outputs == (0, 2)


def test_the_advice_works():
    lbd.convert(model := models.bert(), "variational", include="**.intermediate")
    assert "train with lbd.Sparsifier" in str(lbd.prune(model)[1])
    kill(model.bert.encoder.layer[0].intermediate.dense, [0])
    assert "pass example_inputs" in str(lbd.prune(model)[1])
    report = lbd.prune(model, example_inputs=models.text())[1]
    assert report.parameters_after < report.parameters_before
    assert "equal_widths=True" in str(report)


def test_a_file_of_format_2_opens():
    path = Path(__file__).parents[1] / "data" / "pruned-format-2.pt.gz"
    loaded = lbd.load_pruned(models.gpt2(), path)
    assert [block.attn.num_heads for block in loaded.transformer.h] == [1, 2]
    found = logits(loaded, torch.arange(5)[None])[0, -1, :2]
    assert found.tolist() == pytest.approx([0.023506, 0.072473], abs=1e-5)


def test_errors():
    model = Net(lambda m, x: m.b(m.a(x)), **pair())
    with pytest.raises(ValueError, match="failed on example_inputs"):
        lbd.prune(model, example_inputs=torch.ones(9))
    with pytest.raises(ValueError, match="for a Hugging Face model"):
        lbd.prune(model, example_inputs=torch.ones(3), equal_widths=True)
    model.function = lambda m, x: m.b(m.a(x)).argmax()
    with pytest.raises(ValueError, match="no finite floating-point tensor"):
        lbd.prune(model, example_inputs=torch.ones(3))
    model.function = lambda m, x: F.linear(x, m.a.weight)
    with pytest.raises(ValueError, match="without calling the layer"):
        lbd.prune(model, example_inputs=torch.ones(3))
