"""What attention declares to ``lbd check``, the audit and the GPU command."""

from dataclasses import replace

import torch

from lbd_kernels._ops.attention.audit import audits
from lbd_kernels._ops.attention.contest import AttentionContest
from lbd_kernels._ops.attention.form import BY_ROWS, TILINGS, Form
from lbd_kernels._ops.attention.kernels import ATTENTION
from lbd_kernels._runtime.ops import Op
from lbd_kernels._runtime.proof import Trial


def _trials(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Trial]]:
    triton = backend == "triton"
    first, second = TILINGS if triton else (None, None)
    plain = Form(device, dtype, 64, 64, False, None, True, False, 1.0, BY_ROWS, first, None)
    forms = {
        "no mask": plain,
        "causal and padded, grouped, a learned rate": plain._replace(
            grouped=True, mask=torch.bool, frozen=not triton, causal=True, tiling=second
        ),
        "a bias, widths 80 and 24": plain._replace(width=80, value_width=24, mask=dtype),
    }
    return {name: [Trial(ATTENTION, ATTENTION.shrink(form), None)] for name, form in forms.items()}


def _contests(device: torch.device) -> list[AttentionContest]:
    """BERT's with and without padding, with a learned rate, GPT-2's and a Llama's."""
    bert = AttentionContest(
        device, torch.bfloat16, 64, 64, False, None, False, False, False, 256, 512, 512
    )
    gpt = replace(bert, causal=True, heads=128, queries=1024, keys=1024)
    return [
        bert,
        replace(bert, mask=torch.bool),
        replace(bert, mask=torch.bool, learned=True),
        gpt,
        replace(gpt, width=128, value_width=128, heads=64, queries=2048, keys=2048),
    ]


OP = Op(_trials, audits, _contests)
