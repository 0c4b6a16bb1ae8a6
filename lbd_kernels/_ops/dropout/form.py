"""What a dropout kernel is specialised on: everything about a call but its values and addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels._runtime.layout import Layout, make_layout

# Numbered as in csrc/common/options.h.
ESTIMATORS = {"one-pass": 0, "arm": 1, "disarm": 2, "flip": 3}
ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2}

# The masks that a forward kernel applies. FLIPPED is the ordinary one with some entries inverted.
ORDINARY, ANTITHETIC, BOTH, FLIPPED = "ordinary", "antithetic", "both", "flipped"

# As in csrc/common/picking.h.
PICK_LEVELS, PICK_WINDOW, PICK_FLOOR = 2**24, 32, 0.1

# Of x, the logits and the bias.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Fused(NamedTuple):
    """The output is ``activation(x + bias) * m + residual``."""

    activation: str | None
    bias: Tensor | None  # One value for each index of bias_dim.
    bias_dim: int
    residual: Tensor | None


class Form(NamedTuple):
    layout: Layout
    device: torch.device
    dtype: torch.dtype  # Of x and its gradient.
    output_dtype: torch.dtype  # Of the outputs, their gradient and the residual.
    frozen: bool = False  # The logit comes as a float.
    activation: str | None = None
    bias_dim: int | None = None  # None without a bias.
    residual: bool = False

    @property
    def wide_dtype(self) -> torch.dtype:
        """The dtype of the logits, the bias and the gap."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def bias_axis(self) -> tuple[int, int]:
        """Return ``(count, stride)``: element ``p`` takes ``bias[p // stride % count]``."""
        if self.bias_dim is None or self.layout.shape[self.bias_dim] == 1:
            return 1, 1
        return self.layout.shape[self.bias_dim], self.layout.strides[self.bias_dim]

    def mask_only(self) -> "Form":
        """Return the form that puts the output's gradient under the same mask."""
        return Form(self.layout, self.device, self.output_dtype, self.output_dtype, self.frozen)


class Wanted(NamedTuple):
    """What a backward kernel computes."""

    x: bool
    logit: bool
    bias: bool
    estimator: str
    paired: bool  # There is a SecondPass. If not, the estimator gives the part that needs none.


class SecondPass(NamedTuple):
    """What an estimator's second pass found for each example."""

    gap: Tensor
    flips: Tensor | None = None  # The flipped entry's position in the noise, or -1.
    weight: Tensor | None = None  # One over that entry's chance of being flipped.


def make_form(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    logit_shape: Sequence[int] | None,
    channels: bool = False,
    batch_dim: int = 0,
    activation: str | None = None,
    bias_dim: int | None = None,
    residual_dtype: torch.dtype | None = None,
) -> Form:
    """Describe a call on a tensor. ``logit_shape`` is None for a frozen rate."""
    frozen, residual = logit_shape is None, residual_dtype is not None
    layout = make_layout(shape, strides, logit_shape or (), channels, batch_dim)
    output_dtype = dtype if residual_dtype is None else torch.promote_types(dtype, residual_dtype)
    dtype = output_dtype if output_dtype == torch.float64 else dtype
    return Form(layout, device, dtype, output_dtype, frozen, activation, bias_dim, residual)
