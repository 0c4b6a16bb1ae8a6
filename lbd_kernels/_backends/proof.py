"""Holds a backend against the reference, on this machine. It leaves torch's RNG alone."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels import _layout
from lbd_kernels._backends import Backend
from lbd_kernels._backends import proof_variational as _check_variational
from lbd_kernels._backends.proof_variational import VariationalCase
from lbd_kernels._backends.reference import ReferenceBackend
from lbd_kernels._dropout.options import Evidence, Fused

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    logit_shape: tuple[int, ...]
    channels: bool = False
    order: tuple[int, ...] | None = None  # The dimensions in memory, outermost first.


# Between them these launch every kernel.
QUICK_CASES = (
    Case("one rate", (37, 211), (1,)),
    Case("a rate per feature", (48, 160), (160,)),
    Case("channel masks", (3, 21, 7, 9), (21, 1, 1), channels=True),
    VariationalCase("sampling and the KL", 2501),
)
CASES = (
    *QUICK_CASES,
    Case("short rows", (1999, 10), (10,)),
    Case("wide rows", (5, 3, 4099), (4099,)),
    Case("a rate per channel", (4, 13, 23, 17), (13, 1, 1)),
    Case("channels-last", (4, 13, 23, 17), (13, 1, 1), order=(0, 2, 3, 1)),
    Case("channel masks, one rate", (4, 9, 31, 33), (1,), channels=True),
    Case("channel masks, channels-last", (4, 40, 13, 11), (40, 1, 1), True, (0, 2, 3, 1)),
    VariationalCase("sampling and the KL, in several blocks", 40000),
)


_SUMS = ("ARM", "DisARM", "flip", "one-pass", "bias gradient")


def _run(
    backend: Backend, x: Tensor, grad_y: Tensor, logit: Tensor, gap: Tensor, layout: _layout.Layout
) -> dict[str, Tensor]:
    """Run each branch of both operations, into outputs full of NaN."""
    out: dict[str, Tensor] = {}

    def blank(name: str, like: Tensor = x) -> Tensor:
        return out.setdefault(name, torch.full_like(like, torch.nan))

    key = torch.tensor(-0x3A5F_1D2C_4B6E_7988, device=x.device)
    rows = torch.arange(layout.examples, device=x.device)
    row_length = layout.channels or layout.example_stride
    flips = torch.where(rows % 3 == 1, -1, rows * row_length + rows % row_length)
    bias = torch.linspace(-0.5, 0.5, x.shape[1], dtype=logit.dtype, device=x.device)
    forward = functools.partial(backend.dropout_forward, x, logit, key, layout)
    backward = functools.partial(backend.dropout_backward, grad_y, x, logit, key, layout)

    forward(blank("output"), blank("antithetic output"))
    backend.dropout_forward(x, 0.7, key, layout._replace(features=1), blank("frozen output"), None)
    backward(Evidence("arm", gap), blank("input gradient"), blank("ARM", logit))
    backward(Evidence("one-pass"), None, blank("one-pass", logit))
    forward(blank("fused output"), None, flips, Fused("gelu", bias, 1, grad_y))
    backward(
        Evidence("flip", gap, flips, gap.abs()),
        blank("fused gradient"),
        blank("flip", logit),
        blank("bias gradient", bias),
        Fused("gelu", bias, 1, None),
    )
    backward(
        Evidence("disarm", gap), None, blank("DisARM", logit), None, Fused("relu", None, 0, None)
    )
    return out


def compare(backend: Backend, device: torch.device, dtype: torch.dtype, case: Case) -> str | None:
    """Return how the backend differs from the float64 reference, or None if it agrees.

    Masks must agree exactly. Only arithmetic gets a tolerance.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:  # Sizes in [1, 2), so that a zero means dropped.
        value = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
        return value + torch.where(value < 0, -1, 1)

    order = case.order or tuple(range(len(case.shape)))
    back = [order.index(d) for d in range(len(order))]
    x, grad_y = (draw(*[case.shape[d] for d in order]).permute(back).to(dtype) for _ in range(2))
    layout = _layout.make_plan(case.shape, x.stride(), case.logit_shape, case.channels).layout
    x, grad_y = _layout.conform(x, layout), _layout.conform(grad_y, layout)
    logit, gap = draw(layout.features), draw(layout.examples)

    expected = _run(ReferenceBackend(), x.double(), grad_y.double(), logit, gap, layout)
    actual = _run(
        backend, x.to(device), grad_y.to(device), logit.to(device), gap.to(device), layout
    )
    for name, want in expected.items():
        got = actual[name].cpu().double()
        if name in _SUMS:
            # Rounding error in a float32 sum follows the size of its terms, not of their total.
            allowed = 1e-5 * want.abs() + 2e-5 * (layout.numel / len(want)) ** 0.5
        elif name.startswith("fused"):  # Terms cancel, and GELU's error is absolute.
            allowed = 1.01 * torch.finfo(dtype).eps * want.abs() + 1e-5
        elif not torch.equal(got == 0, want == 0):
            return f"{case.name}: the mask of the {name} differs"
        else:
            allowed = 1.01 * torch.finfo(dtype).eps * want.abs()
        if not ((got - want).abs() <= allowed).all():
            return f"{case.name}: {name} is off by {(got - want).abs().max():.3g}"
    return None


def first_fault(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    cases: tuple[Case | VariationalCase, ...],
) -> str | None:
    """Return the first case's disagreement or error, or None if all pass."""
    for case in cases:
        try:
            if isinstance(case, Case):
                fault = compare(backend, device, dtype, case)
            else:
                fault = _check_variational.compare(backend, device, dtype, case)
            if fault:
                return fault
        except torch.OutOfMemoryError:
            raise  # That is no verdict on the kernels.
        except Exception as error:  # Compilers and drivers fail in many ways.
            return f"{case.name}: {type(error).__name__}: {error}"
    return None
