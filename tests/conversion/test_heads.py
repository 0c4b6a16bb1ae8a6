"""A converted model's attention lies in memory as torch's does, unless the model only merges it."""

import ast

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lbd
from lbd._conversion.heads import only_merges

MERGE = ".transpose(1, 2).reshape(n)"
BODIES = {
    f"return attend(){MERGE}": True,
    "y = attend(); return y.permute(0, 2, 1, 3).contiguous().view(n)": True,
    f"if a:\n  y = attend()\n else:\n  y = b\n y = y{MERGE}\n return y.view(n)": True,
    f"with a:\n  y = attend()\n return y{MERGE}": True,
    "return attend()": False,
    "return attend().transpose(1, 2)": False,
    "return attend().transpose(1, 2).view(n)": False,
    f"y = attend(); return y{MERGE}, y.view(n)": False,
    f"y = z = attend(); return y{MERGE}, z": False,
    f"y = attend(); y += y{MERGE}; return y": False,
    f"y = attend()\n if a:\n  y = y{MERGE}\n return y.view(n)": False,
    f"for a in b:\n  y.view(n)\n  y = attend()\n return y{MERGE}": False,
    f"later = lambda: y.view(n); y = attend(); return y{MERGE}, later()": False,
    "self.y = attend()": False,
}


@pytest.mark.parametrize("body", BODIES)
def test_which_methods_only_merge(body):
    (definition,) = ast.parse(f"def forward():\n {body}").body
    calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call)]
    (call,) = [call for call in calls if ast.unparse(call.func) == "attend"]
    assert only_merges(call, definition) == BODIES[body]


class Viewing(nn.Module):
    p = 0.1

    def forward(self, x):
        x = x.transpose(1, 2)
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=self.p * self.training)
        return y.mul_(2).view(-1, *y.shape[2:])


def test_a_model_may_view_and_edit_the_output():
    model, x = Viewing(), torch.randn(2, 5, 4, 8, requires_grad=True)
    expected = model(x).stride()
    assert len(lbd.convert(model, "frozen").converted) == 1
    (y := model(x)).sum().backward()
    assert y.stride() == expected


def bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8))
    return model, lambda: model(torch.ones(3, 5, dtype=torch.int64)).last_hidden_state


def block():
    model = timm.layers.Attention(16, 2, attn_drop=0.1)
    return model, lambda: model(torch.ones(3, 5, 16))


def multi_head():
    model, x = nn.MultiheadAttention(16, 2, 0.1), torch.ones(5, 3, 16)
    return model, lambda: model(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("build", [bert, block, multi_head])
def test_a_converted_model_merges_its_heads_without_a_copy(build):
    def copies():
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as found:
            run()
        shapes = [sorted(e.input_shapes[0]) for e in found.events() if e.name == "aten::clone"]
        return shapes.count([2, 3, 5, 8])

    model, run = build()
    model.train()
    assert copies() > 0
    lbd.convert(model, "frozen")
    assert copies() == 0
