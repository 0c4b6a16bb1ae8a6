"""Holds one kernel of a backend against the float64 reference. It leaves torch's RNG alone.

Masks must agree exactly. Only arithmetic gets a tolerance.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lbd_kernels._runtime.backend import Backend, Entry

KEY = -0x3A5F_1D2C_4B6E_7988


class Trial(NamedTuple):
    """The arguments of ``Backend.bind``."""

    entry: Entry
    form: Any
    variant: Any


class Output(NamedTuple):
    """A tensor for the kernel to fill, and the error that it is allowed."""

    name: str
    like: Tensor
    relative: float = 0.0  # Allowed on top of one rounding.
    absolute: float = 0.0  # If 0, its zeros must be the reference's.
    # If not 0, only the error's norm is checked: it may be this share of the result's norm.
    overall: float = 0.0


class Values:
    """Operands for a trial, on the CPU."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def nonzero(self, *shape: int) -> Tensor:  # Sizes in [1, 2), so that a zero means dropped.
        value = 2 * self.uniform(*shape) - 1
        return value + torch.where(value < 0, -1, 1)


def operands(trial: Trial) -> list[Any]:
    return trial.entry.operands(Values(), trial.form, trial.variant)


def run(
    backend: Backend, trial: Trial, given: Sequence[Any], place: Callable[[Tensor], Tensor]
) -> list[tuple[Output, Tensor]]:
    """Run a kernel on ``place`` of each operand, into outputs that hold no valid value."""
    outputs = []

    def placed(operand: Any) -> Any:
        if isinstance(operand, Output):
            blank = torch.nan if operand.like.is_floating_point() else -2
            outputs.append((operand, place(torch.full_like(operand.like, blank))))
            return outputs[-1][1]
        if isinstance(operand, list):
            return [*map(placed, operand)]
        return place(operand) if isinstance(operand, Tensor) else operand

    kernel = backend.bind(*trial)
    # Run twice: a kernel's first launch uses other code than later ones.
    if trial.form.device.type == "cuda":
        trial.entry.call(kernel, *map(placed, given))
        outputs.clear()
    trial.entry.call(kernel, *map(placed, given))
    return outputs


def _difference(backend: Backend, trial: Trial) -> str | None:
    given, form = operands(trial), trial.form
    wide = {name: torch.float64 for name in form._fields if name.endswith("dtype")}
    exact = trial._replace(form=form._replace(device=torch.device("cpu"), **wide))
    expected = run(Backend(), exact, given, lambda t: t.double() if t.is_floating_point() else t)
    actual = run(backend, trial, given, lambda t: t.to(form.device))
    for (output, want), (_, result) in zip(expected, actual, strict=True):
        got = result.cpu().double()
        if output.overall:
            if not (got - want).norm() <= output.overall * want.norm():
                return f"the {output.name} is off by {(got - want).norm() / want.norm():.2%}"
            continue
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
        raise  # Running out of memory does not show that the kernel is wrong.
    except Exception as error:  # Compilers and drivers fail in many ways.
        return f"{type(error).__name__}: {error}"
