"""Random networks, pruned on one input and compared with the masked originals on others."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lbd
from tests.pruning.helpers import linear, trained_norm

# Each maps (batch, length, width) to the same width.
STEPS = [
    torch.relu,
    torch.tanh,
    F.gelu,
    lambda h: h * h.sigmoid(),
    lambda h: h + 0.5,
    lambda h: h / math.sqrt(h.shape[-1]),
    lambda h: h / h.shape[1],
    lambda h: h + h.sum(1, keepdim=True) / 10,
    lambda h: h - h.mean(1, keepdim=True),
    lambda h: h * h.amax(1, keepdim=True).tanh(),
    lambda h: h.softmax(1),
    lambda h: h.softmax(2),
    lambda h: h.cumsum(1) / 10,
    lambda h: h.flip(2),
    lambda h: h.roll(1, 2),
    lambda h: h.roll(1, 1),
    lambda h: F.avg_pool1d(h.mT, 3, 1, 1).mT,
    lambda h: F.max_pool1d(h.mT, 3, 1, 1).mT,
    lambda h: F.pad(h.mT, (1, -1)).mT,
    lambda h: h.masked_fill(h > 2, -1),
]


class Block(nn.Module):
    def __init__(self, rng, inputs, outputs):
        super().__init__()
        self.kind = rng.choice(["plain", "norm", "conv", "glu", "split", "sum", "cat", "heads"])
        self.hidden, self.steps = 2 * rng.randint(2, 4), rng.choices(STEPS, k=rng.randint(0, 2))
        parts = {"glu": 2, "split": 2, "heads": 3}.get(self.kind, 1)
        self.a = linear(inputs, parts * self.hidden, rng.random() < 0.7)
        self.b = linear(self.hidden * (1 + (self.kind == "cat")), outputs, rng.random() < 0.7)
        if self.kind in ("sum", "cat"):
            self.other = linear(inputs, self.hidden)
        elif self.kind == "norm":
            self.other = trained_norm(nn.BatchNorm1d, self.hidden)
        elif self.kind == "conv":
            groups, mode = rng.choice([1, self.hidden]), rng.choice(["zeros", "replicate"])
            self.other = nn.Conv1d(self.hidden, self.hidden, 3, 1, 1, 1, groups, padding_mode=mode)
        self.residual = inputs == outputs and rng.random() < 0.5
        for layer, dim in (self.a, 0), (self.b, 0), (self.b, 1), (getattr(self, "other", 0), 0):
            if isinstance(layer, lbd.VariationalLinear):
                pairs = range(layer.weight.shape[dim] // 2)
                dead = [2 * i + j for i in pairs if rng.random() < 0.35 for j in (0, 1)]
                layer.log_sigma2.data.index_fill_(dim, torch.tensor(dead, dtype=torch.long), 10)

    def forward(self, x):
        h = self.a(x)
        if self.kind in ("norm", "conv"):
            h = self.other(h.mT).mT
        elif self.kind == "glu":
            h = F.glu(h)
        elif self.kind == "split":
            h = torch.mul(*h.split(self.hidden, -1)).tanh()
        elif self.kind == "sum":
            h = h + self.other(x)
        elif self.kind == "cat":
            h = torch.cat([h, self.other(x)], -1)
        elif self.kind == "heads":
            q, k, v = h.unflatten(-1, (3, -1, 2)).permute(2, 0, 3, 1, 4)
            h = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        for step in self.steps:
            h = step(h)
        return x + self.b(h) if self.residual else self.b(h)


def outputs_removed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths = [4, *rng.choices([4, 6], k=rng.randint(1, 3))]
    model = nn.Sequential(*(Block(rng, *widths[i : i + 2]) for i in range(len(widths) - 1)))
    make = rng.choice([torch.randn, torch.ones, torch.zeros])
    example = make(rng.randint(1, 3), rng.choice([1, 2, 4, 6]), 4, dtype=torch.float64)
    small, report = lbd.prune(model.double().eval(), example_inputs=example)
    for shape, scale in ((1, 1, 4), 1), ((5, 17, 4), 0.1), ((2, 9, 4), 30):
        x = scale * torch.randn(shape, dtype=torch.float64)
        torch.testing.assert_close(small(x), model(x), rtol=1e-7, atol=1e-7, msg=f"seed {seed}")
    assert all(layer.reason for layer in report.layers.values() if layer.stuck_outputs)
    return sum(len(layer.removed_outputs) for layer in report.layers.values())


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 125), marks=pytest.mark.slow)], ids=str
)
def test_a_random_network_is_the_same_on_other_values_and_shapes(seeds):
    narrowed = [outputs_removed(seed) > 0 for seed in seeds]
    assert sum(narrowed) > 0.7 * len(seeds)
