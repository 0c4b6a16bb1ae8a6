"""What a LoRA kernel is specialised on: everything about a call but its values and addresses."""

from typing import NamedTuple

import torch

from lbd_kernels._ops.dropout.form import Form as DropoutForm
from lbd_kernels._runtime.layout import make_layout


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

    def dropout(self) -> DropoutForm:
        """Return the form of the dropout that turns ``x`` into a factor."""
        layout = make_layout((self.rows, self.inputs), (self.inputs, 1))
        return DropoutForm(layout, self.device, self.dtype, self.product_dtype, self.frozen)


class Wanted(NamedTuple):
    """What a backward kernel computes, besides the gradients of ``a`` and ``b``."""

    x: bool
    logit: bool
