"""Holds a backend against the reference, on this machine. It leaves torch's RNG alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels import _check_variational, _layout
from lbd_kernels._backends import Backend
from lbd_kernels._backends.eager import ReferenceBackend
from lbd_kernels._check_variational import VariationalCase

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


def _run(
    backend: Backend, x: Tensor, grad_y: Tensor, logit: Tensor, gap: Tensor, layout: _layout.Layout
) -> dict[str, Tensor]:
    """Run every variant of both operations into outputs full of NaN."""
    key = torch.tensor(-0x3A5F_1D2C_4B6E_7988, device=x.device)
    names = ("output", "antithetic output", "frozen output", "input gradient")
    out = {name: torch.full_like(x, torch.nan) for name in names}
    out |= {name: torch.full_like(logit, torch.nan) for name in ("ARM", "one-pass")}
    backend.dropout_forward(x, logit, key, layout, out["output"], out["antithetic output"])
    backend.dropout_forward(x, 0.7, key, layout._replace(features=1), out["frozen output"], None)
    backend.dropout_backward(grad_y, x, logit, key, layout, gap, out["input gradient"], out["ARM"])
    backend.dropout_backward(grad_y, x, logit, key, layout, None, None, out["one-pass"])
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
        if name in ("ARM", "one-pass"):
            # Rounding error in a float32 sum follows the size of its terms, not of their total.
            allowed = 1e-5 * want.abs() + 2e-5 * (layout.numel / layout.features) ** 0.5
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
