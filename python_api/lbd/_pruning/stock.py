"""A copy of a model in which every lbd layer has become its stock counterpart."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lbd._common.modules import name_in
from lbd._conversion import edits, revert
from lbd._conversion.recipes.torch_nn import HOOKS, stock_dropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import TransposedVariationalLinear, VariationalLayer, in_format_of

_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def _parameter(source: Tensor, value: Tensor) -> nn.Parameter:
    return nn.Parameter(in_format_of(source, value.detach().clone()), source.requires_grad)


def _thresholded(layer: VariationalLayer, threshold: float | None) -> nn.Module:
    stock: nn.Module
    if isinstance(layer, nn.Linear):  # On the meta device, building draws no random numbers.
        stock = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    elif isinstance(layer, TransposedVariationalLinear):
        assert layer._stock_class is not None
        with torch.device("meta"):
            stock = layer._stock_class(layer.nf, layer.nx)
    else:
        names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
        options = {name: getattr(layer, name) for name in names.split()}
        kind = nn.Conv1d if isinstance(layer, nn.Conv1d) else nn.Conv2d
        stock = kind(**options, bias=False, device="meta")
    weight, bias = layer.weight, layer.bias
    stock.weight = _parameter(weight, weight.detach().masked_fill(layer._pruned(threshold), 0))
    if bias is not None:
        stock.bias = _parameter(bias, bias)
    return stock


def _check_replaceable(model: nn.Module, layer: nn.Module) -> None:
    edits.refuse_operands(model, layer)
    if "forward" in vars(layer) or not type(layer).forward.__module__.startswith("lbd."):
        raise TypeError(
            f"{name_in(model, layer)} has a forward of its own, which no stock layer can stand in "
            "for. Move that code to a module that holds the lbd layer."
        )
    if isinstance(layer, VariationalLayer) and not (
        "weight" in layer._parameters or parametrize.is_parametrized(layer, "weight")
    ):
        raise TypeError(
            f"A hook computes the weight of {name_in(model, layer)}. Remove it first, as "
            "torch.nn.utils.remove_spectral_norm does, or use torch.nn.utils.parametrizations."
        )


def require_stock(caller: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller} needs a module, but got {type(model).__name__}. "
            "Note that prune returns a pair: small, report = lbd.prune(model)."
        )
    for module in model.modules():
        if isinstance(module, VariationalLayer | BernoulliDropout):
            raise ValueError(
                f"{caller} needs a pruned model, but this one holds {name_in(model, module)}. "
                "Pass the model that lbd.prune returned."
            )


def stock_copy(model: nn.Module, threshold: float | None = None) -> nn.Module:
    """Return the copy, in ``eval()``, where it gives the same outputs as the model."""
    replacements: dict[int, object] = {}
    for layer in model.modules():
        if not isinstance(layer, VariationalLayer | BernoulliDropout):
            continue
        _check_replaceable(model, layer)
        if isinstance(layer, VariationalLayer):
            # In training mode, reading a spectral_norm weight would update its buffers.
            frozen = copy.deepcopy(layer).eval() if parametrize.is_parametrized(layer) else layer
            with torch.enable_grad():  # So that a parametrised weight shows requires_grad.
                stock = _thresholded(frozen, threshold)
        else:
            stock = stock_dropout(layer)
        for name in _HOOKS:
            hooks = getattr(layer, name).items()
            getattr(stock, name).update((k, v) for k, v in hooks if v not in HOOKS)
        replacements[id(layer)] = stock
    # As deepcopy's memo, these replace every reference to a layer, aliases included.
    small = copy.deepcopy(model, replacements).eval()
    revert.remove(small)
    return small
