"""What the tests of conversion share."""

import copy

import torch
from torch import nn

from lbd._conversion.blocks import BLOCK

X = torch.ones(3, 5)


def mlp():
    return nn.Sequential(
        nn.Linear(5, 8),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(8, 6),
        nn.Dropout(0.4),
        nn.Linear(6, 2),
    )


def picture(model):
    """All that a failed or undone conversion must leave alone."""
    modules = [
        (
            name,
            id(m),
            type(m),
            m.training,
            sorted(vars(m)),
            [*m._forward_hooks, *m._forward_pre_hooks],
        )
        for name, m in model.named_modules(remove_duplicate=False)
    ]
    return modules, {name: x.tolist() for name, x in model.state_dict().items()}


def structure(model):
    return [
        (name, type(m), sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]


def without_blocks(model):
    """Return a copy that has the same layers, and runs each module's own forward."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        vars(module).pop(BLOCK, None)
    return twin
