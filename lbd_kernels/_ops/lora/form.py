"""What a LoRA kernel is specialised on: everything about a call but its values and addresses."""

from typing import NamedTuple

import torch

from lbd_kernels._ops.dropout.form import Form as DropoutForm
from lbd_kernels._runtime.layout import make_layout
from lbd_kernels._runtime.tiling import cdiv

# On a GPU, a program walks down this many rows, and takes this much of the rank at a time.
BAND, MOST_DEPTH = 512, 64


class Form(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    rank: int
    device: torch.device
    dtype: torch.dtype  # Of x, the bias, the output and their gradients.
    adapter_dtype: torch.dtype  # Of a, b and their gradients.
    product_dtype: torch.dtype  # Of the factors in the adapter's products. Autocast narrows it.
    frozen: bool = False  # The logit comes as a float.
    bias: bool = False

    @property
    def summed_rows(self) -> int:
        """The rows that give one share of a weight's gradient. Its size follows the rank."""
        return BAND * cdiv(self.rank, MOST_DEPTH)

    def dropout(self) -> DropoutForm:
        """Return the form of the dropout that turns ``x`` into a factor."""
        layout = make_layout((self.rows, self.inputs), (self.inputs, 1))
        return DropoutForm(layout, self.device, self.dtype, self.product_dtype, self.frozen)


class Wanted(NamedTuple):
    """What a backward kernel computes, besides the gradients of ``a`` and ``b``."""

    x: bool
    logit: bool
