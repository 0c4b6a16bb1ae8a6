"""What variational dropout declares to ``lbd check``, the audit and the GPU command."""

import torch

from lbd_kernels._ops.variational.audit import audits
from lbd_kernels._ops.variational.form import KlForm, SampleForm
from lbd_kernels._ops.variational.kernels import KL, SAMPLE
from lbd_kernels._ops.variational.kl import KlContest
from lbd_kernels._ops.variational.sampling import SampleContest
from lbd_kernels._runtime.ops import Op
from lbd_kernels._runtime.proof import Trial
from lbd_kernels._runtime.race import Contest


def _trials_on(size: int, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    variance = torch.float32 if dtype == torch.float16 else dtype  # As the layers pair them.
    sampling, kl = SampleForm(size, device, dtype, variance), KlForm((size, 7, 1031), device, dtype)
    return [
        *(Trial(SAMPLE, sampling, backward) for backward in (False, True)),
        Trial(KL, kl, True),
        Trial(KL, kl._replace(sizes=(size,)), False),
    ]


def _trials(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Trial]]:
    return {f"{size} weights": _trials_on(size, device, dtype) for size in (2501, 40000)}


def _contests(device: torch.device) -> list[Contest]:
    wide = torch.float32
    return [SampleContest(device, wide, wide, 2**20), KlContest(device, wide, 4, 2**22)]


OP = Op(_trials, audits, _contests)
