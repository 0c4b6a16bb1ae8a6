"""``sparsity`` and ``prune``."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._layers.variational import VariationalLayer, check_threshold, variational_layers
from lbd._pruning import surgery
from lbd._pruning.links import Link, find_links
from lbd._pruning.operations import LAYERS
from lbd._pruning.report import LayerReport, PruneReport
from lbd._pruning.stock import stock_copy
from lbd._pruning.tracing import Untraceable, traces


def _check(
    caller: str, model: nn.Module, threshold: float | None
) -> tuple[list[VariationalLayer], float | None]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a module, but got {type(model).__name__}. Pass the model.")
    layers = variational_layers(model)
    if not layers:
        raise ValueError(
            f"{caller} found no variational layer in this {type(model).__name__}. "
            "Pass the model that was trained, with lbd.VariationalLinear in place of nn.Linear."
        )
    if any(layer.log_sigma2.is_meta for layer in layers):
        raise ValueError(f"{caller} needs the weights' values. Move the model off the meta device.")
    return layers, None if threshold is None else check_threshold(threshold)


def sparsity(model: nn.Module, *, threshold: float | None = None) -> float:
    """Return the share of the variational layers' weights that are pruned.

    Args:
        model: A module with at least one variational layer. Other layers are not counted, nor
            are biases.
        threshold: Weights with ``log_alpha`` above this are pruned. By default each layer's own.

    Example:
        >>> import lbd
        >>> layer = lbd.VariationalLinear(4, 1)
        >>> layer.weight.data = torch.tensor([[1.0, 0.0, 0.01, 1e-5]])
        >>> sparsity(layer), sparsity(layer, threshold=-3)
        (0.5, 0.75)
    """
    layers, threshold = _check("sparsity", model, threshold)
    masks = [layer._pruned(threshold).expand_as(layer.log_sigma2) for layer in layers]
    return sum(int(mask.sum()) for mask in masks) / max(sum(mask.numel() for mask in masks), 1)


def prune(model: nn.Module, *, threshold: float | None = None) -> tuple[nn.Module, PruneReport]:
    """Return a smaller copy of the model, in stock layers, and a report. The model is unchanged.

    The copy is in ``eval()``, and gives the outputs that the model gives there, up to rounding.
    Pruned weights are zeros. A neuron or channel is removed if nothing reads it, or if it is
    constant and its readers can take it into their biases. That needs a ``torch.fx`` trace to show
    that only activations, pooling, BatchNorm, dropout and flattening lie between the layers.
    Learnable dropout becomes stock dropout at its mean rate.

    Only ``forward`` is traced, and it is taken to get batches: other methods may not fit the new
    widths.

    Args:
        model: A module with at least one variational layer.
        threshold: Weights with ``log_alpha`` above this are pruned. By default each layer's own.

    Returns:
        The copy, and a printable report. That has ``parameters_before``, ``parameters_after``, and
        ``layers``, which maps names to records of ``shape_before``, ``shape_after``,
        ``nonzero_weights``, ``removed_outputs``, ``stuck_outputs`` (dead but kept), the ``reason``
        that no more could go, and the number of ``unused_inputs``.

    Example:
        >>> import lbd
        >>> model = nn.Sequential(lbd.VariationalLinear(2, 3), nn.ReLU(), nn.Linear(3, 1))
        >>> model[0].weight.data = torch.tensor([[1.0, 1.0], [0.0, 0.0], [1e-5, 1.0]])
        >>> small, report = prune(model)
        >>> small[0]
        Linear(in_features=2, out_features=2, bias=True)
        >>> report.layers["0"].removed_outputs
        (1,)
    """
    _, threshold = _check("prune", model, threshold)
    with torch.inference_mode(False):  # So that the copy can be trained.
        small = stock_copy(model, threshold)
        shapes = {name: tuple(layer.weight.shape) for name, layer in _layers(small).items()}
        parameters = sum(p.numel() for p in small.parameters())
        links, survivors = _narrow(small)
        if survivors is None:
            small, survivors = stock_copy(model, threshold), {}
    reports = {
        name: _report(layer, shapes[name], survivors.get(name), links[name])
        for name, layer in _layers(small).items()
    }
    return small, PruneReport(reports, parameters, sum(p.numel() for p in small.parameters()))


def _layers(model: nn.Module) -> dict[str, Any]:
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if type(m) in LAYERS}
    return {name: layer for name, layer in layers.items() if layer.weight.numel()}


def _narrow(model: nn.Module) -> tuple[dict[str, Link | str], dict[str, Tensor] | None]:
    """Remove what can go. Returns each layer's link or lack of one, and its surviving outputs.

    The survivors are None if the model is spoilt, and has to be copied again.
    """
    layers = _layers(model)
    if "" in layers:
        return {"": "its outputs are the model's"}, {}
    try:
        before = traces(model)
    except Untraceable as reason:
        return dict.fromkeys(layers, f"{reason}. Prune its submodules one by one"), {}
    links = find_links(model, before)
    usable = {name: link for name, link in links.items() if isinstance(link, Link)}
    survivors = {name: torch.arange(len(link.layer.weight)) for name, link in usable.items()}
    changed = True
    while changed:  # A removal can leave units before it unread, and units after it constant.
        changed = False
        for name, link in usable.items():
            stays = surgery.remove_units(link).cpu()
            survivors[name] = survivors[name][stays]
            changed |= not stays.all()

    # A trace holds layer.out_features, and the like, only as a number. If it changed, it was read.
    try:
        if [str(t.graph) for t in traces(model)] == [str(t.graph) for t in before]:
            return links, survivors
    except Untraceable:
        pass
    return dict.fromkeys(layers, "the model's forward reads the width of a layer"), None


def _report(
    layer: Any, shape: tuple[int, ...], survivors: Tensor | None, link: Link | str
) -> LayerReport:
    survivors = torch.arange(shape[0]) if survivors is None else survivors
    stuck = survivors[surgery.silent_units(layer).cpu()].tolist()
    reason = link if isinstance(link, str) else None
    if stuck and reason is None:
        reason = "a layer needs one output"
        if len(survivors) > 1:
            reason = "its constant outputs do not reach the next layer as constants"
    by_group = (layer.weight != 0).unflatten(0, (getattr(layer, "groups", 1), -1))
    used = by_group.reshape(*by_group.shape[:3], -1).any(3).any(1)
    return LayerReport(
        shape_before=shape,
        shape_after=tuple(layer.weight.shape),
        nonzero_weights=int(layer.weight.count_nonzero()),
        removed_outputs=tuple(sorted(set(range(shape[0])) - set(survivors.tolist()))),
        stuck_outputs=tuple(stuck),
        reason=reason,
        unused_inputs=int((~used).sum()),
    )
