"""What a backend is: stateless functions that fill outputs which the caller allocated.

The ops above them guarantee their arguments. All tensors are on one device and none is empty.
``key`` is one int64.

For dropout, ``x`` and ``grad_x`` share a dtype. So do the outputs, the residual and ``grad_y``: it
is that of ``x``, or float32. All have the layout's strides. The other tensors are contiguous:
``keep_logit`` and ``grad_logit`` have ``layout.features`` elements, and ``flips`` and those of the
evidence have ``layout.examples``. Flips are int64, each -1 or an entry of its own example. The rest
are float32, unless ``x`` is float64. A frozen rate passes its logit as a float, which is first
rounded to float32.

For sampling and the KL, the tensors of a call are dense and share a shape and strides, apart from
the scalar ``kl``. The variance and its gradient have a dtype of their own. ``log_sigma2`` and all
three results of the KL are float32, unless ``weight`` is float64.
"""

from typing import Protocol

from torch import Tensor

from lbd_kernels._dropout.options import Evidence, Fused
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
        flips: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        """Write ``x`` under the mask to ``y``, and under the antithetic mask to ``antithetic``.

        The entries in ``flips`` are inverted in ``y``.
        """

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        evidence: Evidence,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        """Write each gradient that is not None."""

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        """Write a Gaussian sample, whose normals follow the order in memory."""

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        """Redraw the normals, and write the variance's gradient."""

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        """Write the weights' summed KL, and both of its gradients or neither."""
