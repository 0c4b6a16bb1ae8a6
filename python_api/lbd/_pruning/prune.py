"""``sparsity`` and ``prune``."""

from typing import Any

import torch
from torch import nn

from lbd._common.libraries import is_pretrained, size_caches_lazily
from lbd._common.modules import name_in
from lbd._layers.variational import VariationalLayer, check_threshold, variational_layers
from lbd._pruning import surgery, variants
from lbd._pruning.branches import attributes_read
from lbd._pruning.checking import Expected, in_float32
from lbd._pruning.guessing import guess
from lbd._pruning.narrowing import Narrower
from lbd._pruning.report import LayerReport, PruneReport
from lbd._pruning.running import Example
from lbd._pruning.stock import stock_copy
from lbd._sparsifying.size import check_size

_NO_RUN = "prune needs example_inputs to narrow this model"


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
    kept = sum(layer._kept(threshold) for layer in layers)
    total = sum(layer.weight.numel() for layer in layers)
    return (total - kept) / max(total, 1)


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
    dropout at its mean rate. Each cut is checked on other values, sizes and options than the
    example's. What cannot be shown to be safe stays, and the report says why.

    Args:
        model: A module with at least one variational layer.
        threshold: Weights with ``log_alpha`` above this are pruned. By default each layer's own.
            Without it, a model that is larger than its :class:`Sparsifier`'s ``keep`` is refused.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. A list of
            tuples or dicts is several examples, such as one for each head. Runs on them show which
            units go together. By default they are guessed from the first layers' shapes, and a
            model that needs other inputs, as Hugging Face's do, keeps its widths.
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
    layers, threshold = _check("prune", model, threshold)
    if threshold is None:
        check_size(layers)
    pretrained = any(map(is_pretrained, model.modules()))
    if equal_widths and (example_inputs is None or not pretrained):
        raise ValueError(
            "equal_widths is for a Hugging Face model, with example_inputs. Pass those, or leave "
            "it out."
        )
    with torch.inference_mode(False):  # So that the copy can be trained.
        small = stock_copy(model, threshold)
        shapes = {name: tuple(m.weight.shape) for name, m in surgery.products(small).items()}
        parameters = sum(p.numel() for p in small.parameters())
        if example_inputs is not None:
            examples = Example.every(example_inputs)
        else:
            dummy = Example.of(getattr(small, "dummy_inputs", ()))
            examples = [dummy] if pretrained and dummy.suits(small) else guess(small)
        expected, narrower = _expected(model, small, examples, threshold), None
        outputs = [x for own in expected for x in own.run.outputs if x.is_floating_point()]
        checkable = any(x.isfinite().any() for x in outputs)
        if not checkable and example_inputs is not None:
            raise ValueError(
                "On example_inputs the model returns no finite floating-point tensor, so a cut "
                "could not be checked. Pass real inputs, to the module that gives the logits."
            )
        if checkable and (example_inputs is not None or not pretrained):
            with in_float32(small, expected) as expected:
                (narrower := Narrower(small, expected, equal_widths)).narrow()
            size_caches_lazily(small)
    reports = {n: _report(m, shapes[n], narrower) for n, m in surgery.products(small).items()}
    after = sum(p.numel() for p in small.parameters())
    advice = _advice(reports, narrower is not None, pretrained and not equal_widths)
    return small, PruneReport(reports, parameters, after, advice)


def _expected(
    model: nn.Module, stock: nn.Module, examples: list[Example], threshold: float | None
) -> list[Expected]:
    """Return the copy's outputs on the examples and their variants, if they are the model's."""
    every = list(examples)
    for example in examples:
        try:
            example.run(model, threshold)
        except Exception as error:
            raise ValueError(
                f"The model failed on example_inputs ({type(error).__name__}: {error}). Pass a "
                "tensor, a tuple of its arguments, or a dict of its keyword arguments."
            ) from error
        every += variants.with_other_tensors(stock, example)
        every += variants.with_other_options(stock, example)
    expected = [Expected(stock, example) for example in every]
    if not all(own.has_outputs(own.example.run(model, threshold).outputs) for own in expected):
        raise ValueError(
            "With stock layers the model gives other outputs: it may read a variational layer's "
            "weight without calling the layer. Leave that layer out of convert, with exclude."
        )
    for module in () if examples else model.modules():
        known = type(module).__module__.startswith(("torch.nn.", "lbd."))
        pruned = (m._kept(threshold) < m.weight.count_nonzero() for m in variational_layers(module))
        if not known and "weight" in attributes_read(module) and any(pruned):
            raise ValueError(
                f"{name_in(model, module)} reads a weight without calling its layer, and so may "
                "miss the threshold. Pass example_inputs, so that prune can check that."
            )
    return expected


def _advice(reports: dict[str, LayerReport], ran: bool, has_config: bool) -> tuple[str, ...]:
    if any(layer.removed_outputs for layer in reports.values()):
        return (
            "from_pretrained will refuse these widths. Use lbd.save_pruned and lbd.load_pruned, or "
            "pass equal_widths=True.",
        )[:has_config]
    if any(layer.stuck_outputs for layer in reports.values()):
        return () if ran else ("To remove the dead outputs, pass example_inputs.",)
    return (
        "No unit is dead, so no layer could narrow. Convert with "
        'layer_options={"group_sparsity": True}, and train with lbd.Sparsifier.',
    )


def _report(layer: Any, shape: tuple[int, ...], narrower: Narrower | None) -> LayerReport:
    weight = surgery.rows_first(layer)
    outputs = shape[0] if weight is layer.weight else shape[1]
    survivors = (narrower.survivors if narrower else {}).get(layer, torch.arange(outputs))
    stuck = survivors[surgery.silent_units(layer).cpu()].tolist()
    reason = narrower.reason(layer) if narrower else _NO_RUN if stuck else None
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
