"""The two variational kernels: what each takes, and the operands of its trial.

Tensors that go together are dense, and share a shape and strides. ``log_sigma2`` and the results of
the KL are float32, unless the weights are float64.
"""

from typing import Any

from lbd_kernels._ops.variational.form import KL_CONSTANTS, KlForm, SampleForm
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.proof import KEY, Output, Values


def _sample(values: Values, form: SampleForm, backward: bool) -> list[Any]:
    x = (4 * values.uniform(form.numel) - 2).to(form.dtype)
    variance = (0.5 + values.uniform(form.numel)).to(form.variance_dtype)
    variance[2::5] = 0
    name, like = ("variance gradient", variance) if backward else ("sample", x)
    return [KEY, x, variance, Output(name, like, 2e-5, 2e-5)]


def _variational_kl(values: Values, form: KlForm, gradients: bool) -> list[Any]:
    weights = [(4 * values.uniform(size) - 2).to(form.dtype) for size in form.sizes]
    log_sigma2s = [16 * values.uniform(size) - 10 for size in form.sizes]
    weights[0][1::7] = 0
    outputs = [
        [Output(f"KL's {name} gradient", like, 2e-5, 1e-7) for like in log_sigma2s]
        if gradients
        else None
        for name in ("weight", "log_sigma2")
    ]
    kl = Output("KL", log_sigma2s[0][0], 2e-5, 1e-7)
    return [weights, log_sigma2s, KL_CONSTANTS["2016"], kl, *outputs]


def _few_weights(form: KlForm) -> KlForm:
    return form._replace(sizes=(2501, 9000, 7)[: 1 if len(form.sizes) == 1 else 3])


# (key, x, variance, out). x is the mean or, if the variant is true, the sample's gradient.
SAMPLE = Entry("variational", "sample", lambda form: form._replace(numel=2501), _sample)
# (weights, log_sigma2s, constants, kl, grad_weights, grad_log_sigma2s), in lists. The variant says
# whether there are gradients.
KL = Entry("variational", "variational_kl", _few_weights, _variational_kl)
