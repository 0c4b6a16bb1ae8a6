"""The variants of the dropout kernels: what is fused around a mask, and how its logits learn."""

from typing import NamedTuple

from torch import Tensor

from lbd_kernels._layout import Layout

# Numbered as in csrc/common/options.h.
ESTIMATORS = {"one-pass": 0, "arm": 1, "disarm": 2, "flip": 3}
ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2}


class Fused(NamedTuple):
    """The output is ``activation(x + bias) * m + residual``."""

    activation: str | None
    bias: Tensor | None  # One value for each index of bias_dim.
    bias_dim: int
    residual: Tensor | None

    def bias_axis(self, layout: Layout) -> tuple[int, int]:
        """Return ``(count, stride)``: element ``p`` takes ``bias[p // stride % count]``."""
        count = 1 if self.bias is None else self.bias.numel()
        return count, layout.strides[self.bias_dim] if count > 1 else 1


class Evidence(NamedTuple):
    """An estimator, and what its second pass found for each example, if there was one."""

    estimator: str
    gap: Tensor | None = None
    flips: Tensor | None = None  # The flipped entry's position in the noise, or -1.
    weight: Tensor | None = None  # One over that entry's chance of being flipped.


WITHOUT_GAP = {estimator: Evidence(estimator) for estimator in ESTIMATORS}
