"""Small models with dead units, and the check that pruning them changes no output."""

import copy

import torch
from torch import nn

import lbd
from lbd._pruning.functions import tensors_in


def linear(*arguments, **options):
    return lbd.VariationalLinear(*arguments, init_log_sigma2=-30, **options)


def conv(*arguments, **options):
    return lbd.VariationalConv2d(*arguments, init_log_sigma2=-30, **options)


def kill(layer, outputs=(), inputs=()):
    """Give rows and columns a variance that prunes them. Their means stay as large as any."""
    layer.log_sigma2.data[list(outputs)] = 10
    layer.log_sigma2.data[:, list(inputs)] = 10
    return layer


def trained_norm(kind, width, **options):
    norm = kind(width, **options)
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return norm


class Net(nn.Module):
    """`function(self, x)` as a forward."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def checked_prune(model, *inputs, **tolerances):
    """Prune, and check the outputs, the layers' types, and that the original is untouched."""
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    small, report = lbd.prune(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), rng)
    assert not {p.data_ptr() for p in model.parameters()} & {
        p.data_ptr() for p in small.parameters()
    }
    assert not any(type(m).__module__.startswith("lbd") or m.training for m in small.modules())
    found, expected = ([*tensors_in(own.eval()(*inputs), True)] for own in (small, model))
    torch.testing.assert_close(found, expected, **tolerances)
    return small, report
