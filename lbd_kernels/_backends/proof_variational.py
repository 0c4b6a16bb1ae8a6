"""Holds a backend's sampling and KL against the reference. It leaves torch's RNG alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels._backends import Backend
from lbd_kernels._backends.reference import ReferenceBackend
from lbd_kernels.reference.variational import KL_CONSTANTS


class VariationalCase(NamedTuple):
    name: str
    numel: int


def run(backend: Backend, x: Tensor, variance: Tensor, log_sigma2: Tensor) -> dict[str, Tensor]:
    """Run every variant of the operations into outputs full of NaN."""
    key, constants = torch.tensor(-0x3A5F_1D2C_4B6E_7988, device=x.device), KL_CONSTANTS["2016"]
    out = {
        "sample": x,
        "variance gradient": variance,
        "KL": log_sigma2[0],
        "KL's weight gradient": log_sigma2,
        "KL's log_sigma2 gradient": log_sigma2,
        "KL alone": log_sigma2[0],
    }
    out = {name: torch.full_like(like, torch.nan) for name, like in out.items()}
    y, grad_variance, kl, grad_weight, grad_log_sigma2, alone = out.values()
    backend.sample_forward(x, variance, key, y)
    backend.sample_backward(x, variance, key, grad_variance)
    backend.variational_kl(x, log_sigma2, constants, kl, grad_weight, grad_log_sigma2)
    backend.variational_kl(x, log_sigma2, constants, alone, None, None)
    return out


def compare(
    backend: Backend, device: torch.device, dtype: torch.dtype, case: VariationalCase
) -> str | None:
    """Return how the backend differs from the float64 reference, or None if it agrees."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(3, case.numel, generator=generator, dtype=torch.float32, device="cpu")
    x, variance, log_sigma2 = (4 * draws[0] - 2).to(dtype), 0.5 + draws[1], 16 * draws[2] - 10
    x[1::7], variance[2::5] = 0, 0
    if dtype == torch.bfloat16:  # As the layers pair the dtypes.
        variance = variance.to(dtype)

    expected = run(ReferenceBackend(), x.double(), variance.double(), log_sigma2.double())
    actual = run(backend, x.to(device), variance.to(device), log_sigma2.to(device))
    for name, want in expected.items():
        got = actual[name].cpu()
        relative = max(1.01 * torch.finfo(got.dtype).eps, 2e-5)
        error = (got.double() - want).abs()
        if not (error <= relative * want.abs() + (1e-7 if "KL" in name else 2e-5)).all():
            return f"{case.name}: {name} is off by {error.max():.3g}"
    return None
