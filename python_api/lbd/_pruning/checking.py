"""Whether another model gives a model's outputs, element by element."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lbd._common.modules import NARROW
from lbd._pruning.running import Example, rounding

_MARGIN = 8  # An element may differ by this many times the largest rounding error seen in it.
_ENOUGH = 4  # The fewest elements along a dimension from which to estimate that error.


def _gap(a: Tensor, b: Tensor) -> Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    alike = (a == b) | (a.isnan() & b.isnan())
    return (a.to(wide) - b.to(wide)).abs().masked_fill(alike, 0).nan_to_num(torch.inf, torch.inf)


class Expected:
    """A model's outputs on one example, and how far rounding may move each element of them.

    That is measured, by runs with a little noise in every layer. So a huge element, such as a
    masked logit, does not excuse an error in the others.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.example, self.run = example, example.run(model)
        jitter = torch.Generator().manual_seed(0)
        noise = [torch.zeros(x.shape, device=x.device) for x in self.run.outputs]
        for _ in range(2):
            moved = example.run(model, jitter=jitter).outputs
            for i, (a, b) in enumerate(zip(moved, self.run.outputs, strict=False)):
                if a.shape == b.shape:
                    noise[i] = noise[i].maximum(_gap(a, b).nan_to_num(0, 0))
        # Take the largest error along each dimension. An element's estimate is the smallest of
        # those from its row, its column and so on.
        self._noise = [
            [x.amax(d, keepdim=True) for d in range(x.dim()) if x.shape[d] >= _ENOUGH and x.numel()]
            or [x.max() if x.numel() else x]
            for x in noise
        ]

    def has_outputs(self, outputs: list[Tensor]) -> bool:
        if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in self.run.outputs]:
            return False
        for a, b, noise in zip(outputs, self.run.outputs, self._noise, strict=True):
            allowed = _MARGIN * functools.reduce(torch.minimum, noise)
            if b.is_floating_point():
                allowed = allowed + 4 * rounding(b.dtype, b.device) * b.nan_to_num(0, 0, 0).abs()
            if (_gap(a, b) > allowed).any():
                return False
        return True

    def is_met_by(self, model: nn.Module) -> bool:
        """The Python numbers must be the same too: a width may be a scale, which outputs hide."""
        try:
            run = self.example.run(model)
        except Exception:  # The model's own code may raise anything at a new width.
            return False
        return run.numbers == self.run.numbers and self.has_outputs(run.outputs)


@contextmanager
def in_float32(model: nn.Module, expected: list[Expected]) -> Iterator[list[Expected]]:
    """Widen a 16-bit model for a while, if it runs so. Its rounding would hide a wrong cut."""

    def widened(x: Tensor) -> Tensor:
        return x.float() if x.dtype in NARROW else x

    def tensors() -> list[tuple[str, Tensor]]:
        return [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]

    dtypes = {name: x.dtype for name, x in tensors()}
    dtypes = {n.removesuffix("weight") + "bias": own for n, own in dtypes.items()} | dtypes
    wide = [own.example.map(widened) for own in expected if {*NARROW} & {*dtypes.values()}]
    for _, x in tensors():
        x.data = widened(x.data)
    if runs := wide and all(example.suits(model) for example in wide):
        yield [Expected(model, example) for example in wide]
    for name, x in tensors():  # A cut may have added a bias.
        x.data = x.data.to(dtypes[name])
    if not runs:
        yield expected
