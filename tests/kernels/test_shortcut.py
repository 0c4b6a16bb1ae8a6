"""The shortcut for plain calls gives what the general route gives, or leaves the call to it."""

import pytest
import torch

import lbd
from lbd._layers.bernoulli import BernoulliDropout
from lbd_kernels._dropout import shortcut as _shortcut

LAYERS = {
    "frozen": {"learn": False, "num_features": 5, "dim": 1},
    "one rate": {},
    "a rate per feature": {"num_features": 5, "dim": 1},
}


def took_it(y):
    return type(y.grad_fn) is _shortcut._Dropout._backward_cls


def both_routes(layer, x, upstream, **options):
    layer(x)  # The first call notes the width.
    results = []
    for forward in (layer, lambda x: BernoulliDropout.forward(layer, x)):
        torch.manual_seed(1)
        y = forward(x)
        inputs = [t for t in (x, *layer.parameters()) if t.requires_grad]
        results.append((y, *torch.autograd.grad(y, inputs, upstream, **options)))
    assert [took_it(result[0]) for result in results] == [True, False]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_on_every_instruction_set(cpu_device, dtype, kind):
    layer = lbd.LearnableDropout(0.3, **LAYERS[kind])
    x, upstream = (torch.randn(3, 7, 5, dtype=dtype).mT for _ in range(2))
    both_routes(layer, x.requires_grad_(), upstream)


@pytest.mark.parametrize("kind", LAYERS)
def test_backward_leaves_what_is_unusual_to_the_general_route(kind):
    layer, x = lbd.LearnableDropout(0.3, **LAYERS[kind]), torch.randn(3, 5, 7, requires_grad=True)
    upstream = torch.randn(3, 5, 7)
    both_routes(layer, x, torch.ones(()).expand_as(x))
    both_routes(layer, x, upstream, create_graph=True)
    for pack in (lambda t: t.bfloat16(), lambda t: t.mT.contiguous().mT):
        hooks = lambda t, pack=pack: pack(t) if t.dim() == 3 else t, lambda t: t
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            both_routes(layer, x, upstream)
    if kind != "frozen":
        both_routes(layer, x.detach(), upstream)
        both_routes(layer.requires_grad_(False), x, upstream)


def test_it_follows_changes_to_the_layer_and_the_backend():
    layer, x = lbd.LearnableDropout(0.3), torch.randn(4, 6, requires_grad=True)
    assert [took_it(layer(x)) for _ in range(2)] == [False, True]
    with lbd.use_backend("reference"):
        assert not took_it(layer(x))
    assert not took_it(layer(x[:, ::2]))
    layer(x.repeat(1, 2))
    assert layer.feature_count == 12
    y = layer(x)
    layer.keep_logit.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="Expected 1 logits"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="Expected 1 logits"):
        layer(x)
