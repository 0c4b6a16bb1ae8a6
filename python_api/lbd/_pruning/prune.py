"""``sparsity`` and ``prune``."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.libraries import is_pretrained
from lbd._layers.variational import VariationalLayer, check_threshold, variational_layers
from lbd._pruning import surgery
from lbd._pruning.flow import is_product
from lbd._pruning.links import Link, find_links
from lbd._pruning.narrowing import narrow
from lbd._pruning.operations import LAYERS
from lbd._pruning.report import LayerReport, PruneReport
from lbd._pruning.running import Example, agree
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
    masks = [layer._pruned(threshold) | (layer.weight == 0) for layer in layers]
    return sum(int(mask.sum()) for mask in masks) / max(sum(mask.numel() for mask in masks), 1)


def prune(
    model: nn.Module,
    *,
    threshold: float | None = None,
    example_inputs: Any = None,
    equal_widths: bool = False,
) -> tuple[nn.Module, PruneReport]:
    """Return a smaller copy of the model, in stock layers, and a report. The model is unchanged.

    The copy is in ``eval()``, and gives the outputs that the model gives there, up to rounding.
    Pruned weights are zeros. A neuron, channel or attention head is removed if nothing reads it, or
    if it is constant and its readers can take it into their biases. Learnable dropout becomes stock
    dropout at its mean rate. Only ``forward`` is examined: other methods may not fit the result.

    Args:
        model: A module with at least one variational layer.
        threshold: Weights with ``log_alpha`` above this are pruned. By default each layer's own.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. A run on them
            shows which units go together, in transformers and across residual sums too, and every
            cut is checked against the model's outputs on them. They must take the model down each
            branch that will be served. Without them, only layers that a ``torch.fx`` trace shows to
            form a plain chain are narrowed.
        equal_widths: For a Hugging Face model: leave all blocks equally wide, and write that into
            the copy's config, so that plain ``from_pretrained`` opens it.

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
    if equal_widths and (example_inputs is None or not any(map(is_pretrained, model.modules()))):
        raise ValueError(
            "equal_widths is for a Hugging Face model, with example_inputs. Pass those, or leave "
            "it out."
        )
    with torch.inference_mode(False):  # So that the copy can be trained.
        small = stock_copy(model, threshold)
        shapes = {name: tuple(layer.weight.shape) for name, layer in _layers(small).items()}
        parameters = sum(p.numel() for p in small.parameters())
        if example_inputs is not None:
            example = Example.of(example_inputs)
            expected = _outputs(model, small, example, threshold)
            reasons, survivors = _narrow_by_run(small, example, expected, equal_widths)
        else:
            links, found = _narrow(small)
            reasons = {name: link for name, link in links.items() if isinstance(link, str)}
            small, survivors = (
                (stock_copy(model, threshold), {}) if found is None else (small, found)
            )
    reports = {
        name: _report(layer, shapes[name], survivors.get(name), reasons.get(name))
        for name, layer in _layers(small).items()
    }
    after = sum(p.numel() for p in small.parameters())
    advice = _advice(model, reports, example_inputs is not None, equal_widths)
    return small, PruneReport(reports, parameters, after, advice)


def _layers(model: nn.Module) -> dict[str, Any]:
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if is_product(m)}
    return {n: m for n, m in layers.items() if "weight" in m._parameters and m.weight.numel()}


def _outputs(
    model: nn.Module, stock: nn.Module, example: Example, threshold: float | None
) -> list[Tensor]:
    try:
        expected = example.run(model, threshold)
    except Exception as error:
        raise ValueError(
            f"The model failed on example_inputs ({type(error).__name__}: {error}). Pass a tensor, "
            "a tuple of its arguments, or a dict of its keyword arguments."
        ) from error
    if not any(x.is_floating_point() and x.isfinite().any() for x in expected):
        raise ValueError(
            "On example_inputs the model returns no finite floating-point tensor, so a cut could "
            "not be checked. Pass real inputs, to the module that gives the logits."
        )
    if not agree(example.run(stock), expected):
        raise ValueError(
            "With stock layers the model gives other outputs: it may read a variational layer's "
            "weight without calling the layer. Leave that layer out of convert, with exclude."
        )
    return expected


def _narrow_by_run(
    model: nn.Module, example: Example, expected: list[Tensor], equal_widths: bool
) -> tuple[dict[str, str], dict[str, Tensor]]:
    outcome, layers = narrow(model, example, expected, equal_widths), _layers(model).items()
    unseen = {
        name: "example_inputs did not run it" for name, m in layers if m not in outcome.survivors
    }
    reasons = {name: outcome.reasons[m] for name, m in layers if m in outcome.reasons}
    survivors = {name: outcome.survivors[m] for name, m in layers if m in outcome.survivors}
    return reasons | unseen, survivors


def _advice(
    model: nn.Module, reports: dict[str, LayerReport], ran: bool, equal_widths: bool
) -> tuple[str, ...]:
    advice, narrowed = [], any(layer.removed_outputs for layer in reports.values())
    inner = [layer for layer in reports.values() if layer.reason != "its outputs are the model's"]
    if not ran and any(layer.stuck_outputs and layer.reason for layer in inner):
        advice.append("To narrow more than plain chains of layers, pass example_inputs.")
    if not narrowed and not any(layer.stuck_outputs for layer in reports.values()):
        advice.append(
            "No unit is dead, so no layer could narrow. Convert with "
            'layer_options={"group_sparsity": True}, and train with lbd.Sparsifier.'
        )
    if narrowed and not equal_widths and any(map(is_pretrained, model.modules())):
        advice.append(
            "from_pretrained will refuse these widths. Use lbd.save_pruned and lbd.load_pruned, or "
            "pass equal_widths=True."
        )
    return tuple(advice)


def _narrow(model: nn.Module) -> tuple[dict[str, Link | str], dict[str, Tensor] | None]:
    """Remove what can go. Returns each layer's link or lack of one, and its surviving outputs.

    The survivors are None if the model is spoilt, and has to be copied again.
    """
    layers = {name: layer for name, layer in _layers(model).items() if type(layer) in LAYERS}
    if "" in layers:
        return {"": "its outputs are the model's"}, {}
    try:
        before = traces(model)
    except Untraceable as reason:
        return dict.fromkeys(layers, str(reason)), {}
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

    # A trace records attributes such as out_features as plain numbers. If the new trace differs,
    # the model reads one of them.
    try:
        if [str(t.graph) for t in traces(model)] == [str(t.graph) for t in before]:
            return links, survivors
    except Untraceable:
        pass
    return dict.fromkeys(layers, "the model's forward reads the width of a layer"), None


def _report(
    layer: Any, shape: tuple[int, ...], survivors: Tensor | None, reason: str | None
) -> LayerReport:
    weight = surgery.rows_first(layer)
    outputs = shape[0] if weight is layer.weight else shape[1]
    survivors = torch.arange(outputs) if survivors is None else survivors
    stuck = survivors[surgery.silent_units(layer).cpu()].tolist()
    if stuck and reason is None:
        reason = "a layer needs one output"
        if len(survivors) > 1:
            reason = "its constant outputs do not reach the next layer as constants"
    by_group = (weight != 0).unflatten(0, (getattr(layer, "groups", 1), -1))
    used = by_group.reshape(*by_group.shape[:3], -1).any(3).any(1)
    return LayerReport(
        shape_before=shape,
        shape_after=tuple(layer.weight.shape),
        nonzero_weights=int(layer.weight.count_nonzero()),
        removed_outputs=tuple(sorted(set(range(outputs)) - set(survivors.tolist()))),
        stuck_outputs=tuple(stuck),
        reason=reason,
        unused_inputs=int((~used).sum()),
    )
