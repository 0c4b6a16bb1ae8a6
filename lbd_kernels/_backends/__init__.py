"""What a backend is: two stateless functions that fill outputs which the caller allocated.

:mod:`lbd_kernels._ops` guarantees their arguments. All tensors are on one device and none is
empty. ``x``, ``grad_y`` and the outputs shaped like them share a dtype and the layout's strides.
``keep_logit`` and ``grad_logit`` are contiguous, with ``layout.features`` elements, and so is
``gap``, with ``layout.examples``; all three are float32 unless ``x`` is float64. ``key`` is one
int64. A frozen rate passes its logit as a float, which is first rounded to float32.
"""

from typing import Protocol

from torch import Tensor

from lbd_kernels._layout import Layout


class Backend(Protocol):
    def dropout_forward(
        self,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        y: Tensor | None,
        antithetic: Tensor | None,
    ) -> None:
        """Write ``x`` under the mask to ``y``, and under the antithetic mask to ``antithetic``."""

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor,
        key: Tensor,
        layout: Layout,
        gap: Tensor | None,
        grad_x: Tensor | None,
        grad_logit: Tensor,
    ) -> None:
        """Write both gradients: by ARM if there is a ``gap``, otherwise in one pass."""
