"""Attention's kernel: what it takes, and the operands of its trial.

Backward reads what its own backend's forward kept, so the two are bound and proved as one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lbd_kernels._ops.attention.form import BY_ROWS, Form
from lbd_kernels._ops.attention.memory import new_gradients, new_outputs
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.proof import KEY, Output, Values


class Kernels(NamedTuple):
    """Both take the noise's key, the logit, and then ``(query, key, value, mask, output, *kept)``.

    Backward also takes the output's gradient, the three of ``new_gradients``, and whether the mask
    trains. It returns shares of the mask's gradient or None, and shares of the logit's. Its output
    is None unless the form has a tiling.
    """

    forward: Callable[[Any, Any, list[Any]], None]
    backward: Callable[[Any, Any, list[Any], Tensor, list[Tensor], bool], tuple[Any, Any]]


# Large enough for every loop of the largest tiles, and ragged.
_BATCH, _HEADS, _QUERIES, _KEYS = 2, 2, 197, 211


def _mask(values: Values, form: Form) -> Tensor | None:
    """The first example hides keys on its right. The second hides some on its left, and a row."""
    if form.mask is None:
        return None
    seen = torch.ones(_BATCH, 1, _QUERIES, _KEYS, dtype=torch.bool, device="cpu")
    seen[0, ..., 150:] = seen[1, ..., :70] = seen[1, :, 140] = False
    if not form.additive:
        return seen
    bias = values.uniform(*seen.shape)
    bias[0] = 0
    return bias.masked_fill(~seen, -torch.inf).to(form.mask)


def _operands(values: Values, form: Form, variant: None) -> list[Any]:
    def rows(heads: int, length: int, width: int) -> Tensor:
        return values.nonzero(_BATCH, length, heads, width).to(form.dtype).transpose(1, 2)

    query, grad = (rows(_HEADS, _QUERIES, width) for width in (form.width, form.value_width))
    heads = 1 if form.grouped else _HEADS
    key, value = (rows(heads, _KEYS, width) for width in (form.width, form.value_width))
    mask, logit = _mask(values, form), 0.7 if form.frozen else values.nonzero(1).abs()
    share = max(2 * torch.finfo(form.dtype).eps, 2e-5)

    def output(name: str, like: Tensor) -> Output:
        return Output(name, like, overall=share)

    _, *like = new_gradients(form, query, key, value)
    rate = Output(
        "rate's gradient", torch.empty((), device="cpu"), share, share * grad.numel() ** 0.5
    )
    results = [
        output("output", grad),
        output("query's gradient", query),
        *map(output, ("key's gradient", "value's gradient"), like),
        rate if form.tiling is None or not form.frozen else None,
    ]
    if mask is not None and form.additive:
        results += (
            output("query's gradient beside the mask's", query),
            output("mask's gradient", mask),
        )
    return [KEY, logit, [query, key, value, mask], grad, results, form]


def _call(
    kernels: Kernels, key: int, logit: Any, operands: Any, grad: Tensor, results: Any, form: Form
) -> None:
    query, keys, _, mask = operands
    output, *gradients, rate = results[:5]
    saved = [*operands, output, *new_outputs(form, query, keys, mask)[1:]]
    kernels.forward(key, logit, saved)
    if form.additive:
        by_mask, _ = kernels.backward(key, logit, saved, grad, [results[5], *gradients[1:]], True)
        results[6].copy_(by_mask.sum_to_size(mask.shape))
    _, by_logit = kernels.backward(key, logit, saved, grad, gradients, False)
    if rate is not None:
        rate.copy_(by_logit.sum())


def _shrink(form: Form) -> Form:
    return form._replace(scale=0.5 * form.width**-0.5, order=BY_ROWS, backend=None)


ATTENTION = Entry("attention", "attention", _shrink, _operands, _call)
