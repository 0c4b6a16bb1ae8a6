"""Holds one kernel of a backend against the float64 reference. It leaves torch's RNG alone.

Masks must agree exactly. Only arithmetic gets a tolerance.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lbd_kernels._backends import Backend
from lbd_kernels._backends.reference import ReferenceBackend
from lbd_kernels._dropout.form import ANTITHETIC, BOTH, FLIPPED, PICK_LEVELS, Form, Wanted
from lbd_kernels._layout import Layout, make_layout
from lbd_kernels._variational.form import KL_CONSTANTS, KlForm, SampleForm

_KEY = -0x3A5F_1D2C_4B6E_7988


class Trial(NamedTuple):
    """The name of a method of ``Backend``, and its arguments."""

    op: str
    form: Any
    variant: Any


class _Output(NamedTuple):
    """A tensor for the kernel to fill, and the error that it is allowed."""

    name: str
    like: Tensor
    relative: float = 0.0  # Beyond one rounding.
    absolute: float = 0.0  # If 0, its zeros must be the reference's.


def small_layout(shape: tuple[int, ...], each: bool, channels: bool, last: bool) -> Layout:
    """Dimension 1 holds the features. With ``each`` they have their own rates."""
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return make_layout(
        shape, strides, (shape[1],) + (1,) * (len(shape) - 2) if each else (), channels
    )


def trial_for(op: str, form: Any, variant: Any) -> Trial:
    """Return a small call that takes the same branches of the same kernel."""
    if isinstance(form, SampleForm):
        return Trial(op, form._replace(numel=2501), variant)
    if isinstance(form, KlForm):
        return Trial(
            op, form._replace(sizes=(2501, 9000, 7)[: 1 if len(form.sizes) == 1 else 3]), variant
        )
    each, channels = form.layout.features > 1, bool(form.layout.channels)
    shape = (3, 21, 7, 9) if channels else (48, 160) if each else (37, 211)
    layout = small_layout(shape, each, channels, channels and form.layout.inner == 1)
    return Trial(
        op, form._replace(layout=layout, bias_dim=None if form.bias_dim is None else 1), variant
    )


class _Values:
    """Operands for a trial, on the CPU."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def nonzero(self, *shape: int) -> Tensor:  # Sizes in [1, 2), so that a zero means dropped.
        value = 2 * self.uniform(*shape) - 1
        return value + torch.where(value < 0, -1, 1)

    def swept(self, layout: Layout, dtype: torch.dtype) -> Tensor:
        return self.nonzero(layout.numel).to(dtype).as_strided(layout.shape, layout.strides)

    def logit(self, form: Form) -> Tensor | float:
        return 0.7 if form.frozen else self.nonzero(form.layout.features)

    def bias(self, form: Form) -> Tensor | None:
        return None if form.bias_dim is None else self.uniform(form.bias_axis[0]) - 0.5


def _flips(layout: Layout) -> Tensor:
    rows, length = torch.arange(layout.examples, device="cpu"), layout.row_length
    return torch.where(rows % 3 == 1, -1, rows * length + rows % length)


def _absolute_error(form: Form) -> float:
    """Fused terms cancel, and GELU's error is absolute."""
    return 1e-5 * (form.activation is not None or form.bias_dim is not None or form.residual)


def _dropout_forward(values: _Values, form: Form, masks: str) -> list[Any]:
    layout, error = form.layout, _absolute_error(form)
    x, like = values.swept(layout, form.dtype), values.swept(layout, form.output_dtype)
    y = None if masks == ANTITHETIC else _Output("output", like, 0, error)
    other = _Output("antithetic output", like, 0, error) if masks in (ANTITHETIC, BOTH) else None
    residual, flips = like if form.residual else None, _flips(layout) if masks == FLIPPED else None
    return [_KEY, values.logit(form), x, y, other, values.bias(form), residual, flips]


def _dropout_backward(values: _Values, form: Form, wanted: Wanted) -> list[Any]:
    layout, logit, bias = form.layout, values.logit(form), values.bias(form)
    x, grad_y = values.swept(layout, form.dtype), values.swept(layout, form.output_dtype)
    gap = values.nonzero(layout.examples) if wanted.paired else None
    flipped = (
        (_flips(layout), gap.abs())
        if gap is not None and wanted.estimator == "flip"
        else (None, None)
    )

    def total(name: str, like: Any) -> _Output:
        # Rounding error in a float32 sum follows the size of its terms, not of their total.
        return _Output(name, like, 1e-5, 2e-5 * (layout.numel / len(like)) ** 0.5)

    grad_x = _Output("input gradient", x, 0, _absolute_error(form)) if wanted.x else None
    grad_logit = total(f"{wanted.estimator} gradient", logit) if wanted.logit else None
    grad_bias = total("bias gradient", bias) if wanted.bias else None
    return [_KEY, logit, grad_y, x, bias, gap, *flipped, grad_x, grad_logit, grad_bias]


def _pick_flips(values: _Values, form: Form, variant: None) -> list[Any]:
    layout = form.layout
    limits = torch.tensor([layout.row_length, PICK_LEVELS, 1000], device="cpu")
    draws = (values.uniform(layout.examples, 3) * limits).long()
    draws[1::3, 0] = -1
    outputs = (
        _Output("flipped entry", draws[:, 0]),
        _Output("flip's weight", draws[:, 0].float(), 1e-4),
    )
    return [values.swept(layout, form.dtype), values.bias(form), draws, *outputs]


def _sample(values: _Values, form: SampleForm, backward: bool) -> list[Any]:
    x = (4 * values.uniform(form.numel) - 2).to(form.dtype)
    variance = (0.5 + values.uniform(form.numel)).to(form.variance_dtype)
    variance[2::5] = 0
    name, like = ("variance gradient", variance) if backward else ("sample", x)
    return [_KEY, x, variance, _Output(name, like, 2e-5, 2e-5)]


def _variational_kl(values: _Values, form: KlForm, gradients: bool) -> list[Any]:
    weights = [(4 * values.uniform(size) - 2).to(form.dtype) for size in form.sizes]
    log_sigma2s = [16 * values.uniform(size) - 10 for size in form.sizes]
    weights[0][1::7] = 0
    outputs = [
        [_Output(f"KL's {name} gradient", like, 2e-5, 1e-7) for like in log_sigma2s]
        if gradients
        else None
        for name in ("weight", "log_sigma2")
    ]
    kl = _Output("KL", log_sigma2s[0][0], 2e-5, 1e-7)
    return [weights, log_sigma2s, KL_CONSTANTS["2016"], kl, *outputs]


_OPERANDS: dict[str, Callable[..., list[Any]]] = {
    "dropout_forward": _dropout_forward,
    "dropout_backward": _dropout_backward,
    "pick_flips": _pick_flips,
    "sample": _sample,
    "variational_kl": _variational_kl,
}


def operands(trial: Trial) -> list[Any]:
    return _OPERANDS[trial.op](_Values(), trial.form, trial.variant)


def run(
    backend: Backend, trial: Trial, given: Sequence[Any], place: Callable[[Tensor], Tensor]
) -> list[tuple[_Output, Tensor]]:
    """Run a kernel on ``place`` of each operand, into outputs that hold no valid value."""
    outputs = []

    def placed(operand: Any) -> Any:
        if isinstance(operand, _Output):
            blank = torch.nan if operand.like.is_floating_point() else -2
            outputs.append((operand, place(torch.full_like(operand.like, blank))))
            return outputs[-1][1]
        if isinstance(operand, list):
            return [*map(placed, operand)]
        return place(operand) if isinstance(operand, Tensor) else operand

    kernel = getattr(backend, trial.op)(trial.form, trial.variant)
    # Run twice: a kernel's first launch uses other code than later ones.
    if trial.form.device.type == "cuda":
        kernel(*map(placed, given))
        outputs.clear()
    kernel(*map(placed, given))
    return outputs


def _difference(backend: Backend, trial: Trial) -> str | None:
    given, form = operands(trial), trial.form
    wide = {name: torch.float64 for name in form._fields if name.endswith("dtype")}
    exact = trial._replace(form=form._replace(device=torch.device("cpu"), **wide))
    expected = run(
        ReferenceBackend(), exact, given, lambda t: t.double() if t.is_floating_point() else t
    )
    actual = run(backend, trial, given, lambda t: t.to(form.device))
    for (output, want), (_, result) in zip(expected, actual, strict=True):
        got = result.cpu().double()
        if not output.absolute and not torch.equal(got == 0, want == 0):
            return f"the mask of the {output.name} differs"
        rounding = 1.01 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0
        error = (got - want).abs()
        if not (error <= max(rounding, output.relative) * want.abs() + output.absolute).all():
            return f"the {output.name} is off by {error.max():.3g}"
    return None


def fault(backend: Backend, trial: Trial) -> str | None:
    """Return how a kernel differs from the reference or fails to run, or None if it agrees."""
    try:
        return _difference(backend, trial)
    except torch.OutOfMemoryError:
        raise  # That does not show the kernel to be wrong.
    except Exception as error:  # Compilers and drivers fail in many ways.
        return f"{type(error).__name__}: {error}"
