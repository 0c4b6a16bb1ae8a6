"""What a backend is: for each op, a method that takes a form and a variant, and returns a kernel.

All that depends on shapes is worked out there, once. A kernel only fills outputs that its caller
allocated. Every tensor has passed the gate, is on the form's device and is not empty.

For dropout, the swept tensors have the layout's shape and strides, and the others are contiguous
vectors. Flips are int64, each -1 or an entry of its own example. A frozen rate passes its logit as
a float, which is first rounded to float32. An operand that the form and the variant do not call for
is None.

For sampling and the KL, tensors that go together are dense, and share a shape and strides.
``log_sigma2`` and the results of the KL are float32, unless the weights are float64.

The CPU's backend and the reference also have ``attention``, whose operands are those that
``_attention/launch.py`` allocates. A GPU runs torch's kernel.
"""

from collections.abc import Callable
from typing import Protocol

from lbd_kernels._dropout.form import Form, Wanted
from lbd_kernels._variational.form import KlForm, SampleForm

Kernel = Callable[..., None]


class Backend(Protocol):
    def dropout_forward(self, form: Form, masks: str) -> Kernel:
        """``(key, logit, x, y, antithetic, bias, residual, flips)``"""

    def dropout_backward(self, form: Form, wanted: Wanted) -> Kernel:
        """``(key, logit, grad_y, x, bias, gap, flips, weight, grad_x, grad_logit, grad_bias)``"""

    def pick_flips(self, form: Form, variant: None) -> Kernel:
        """``(x, bias, draws, entries, weights)``, as in ``Call.pick_flips``."""

    def sample(self, form: SampleForm, backward: bool) -> Kernel:
        """``(key, x, variance, out)``: ``x`` is the mean, or the sample's gradient."""

    def variational_kl(self, form: KlForm, gradients: bool) -> Kernel:
        """``(weights, log_sigma2s, constants, kl, grad_weights, grad_log_sigma2s)``, in lists."""
