"""What this op declares to ``lbd check``, the audit and the GPU command."""

import torch

from lbd_kernels._ops.add_norm.audit import audits
from lbd_kernels._ops.add_norm.contest import AddNormContest, contest_of
from lbd_kernels._ops.add_norm.form import Form, Wanted, all_of
from lbd_kernels._ops.add_norm.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime.ops import Op
from lbd_kernels._runtime.proof import Trial

_WIDE = torch.float32


def _trials(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Trial]]:
    """Between them these take each branch of both kernels. Only C++ has blocks of many rows."""
    plain = Form(45 if backend == "cpu" else 3, 776, device, dtype, dtype, dtype, dtype, dtype)
    mixed = plain._replace(sum_dtype=_WIDE, output_dtype=_WIDE, norm_dtype=_WIDE, frozen=True)
    bare = plain._replace(width=37, residual=False, weight=False, shift=False)
    forms = {
        "LayerNorm, bias": plain._replace(bias=True),
        "float32 residual, transposed": mixed._replace(rows=6, width=64, outer=2),
        "RMSNorm, odd width": bare._replace(centred=False),
    }
    trials = {
        name: [Trial(FORWARD, form, None), Trial(BACKWARD, form, all_of(form))]
        for name, form in forms.items()
    }
    only_shift = Wanted(False, False, False, False, False, True)
    return trials | {"only the shift": [Trial(BACKWARD, mixed, only_shift)]}


def _contests(device: torch.device) -> list[AddNormContest]:
    """BERT-base's, under autocast."""
    form = Form(32 * 128, 768, device, torch.bfloat16, _WIDE, _WIDE, torch.bfloat16, _WIDE, True)
    return [contest_of(form)]


OP = Op(_trials, audits, _contests)
