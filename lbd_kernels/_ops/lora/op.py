"""What LoRA declares to ``lbd check``, the audit and the GPU command."""

import torch

from lbd_kernels._ops.lora.contest import LoraContest
from lbd_kernels._ops.lora.form import Form, Wanted
from lbd_kernels._ops.lora.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.ops import Op, Product, hollow
from lbd_kernels._runtime.proof import KEY, Trial

_WIDE, _NARROW = torch.float32, torch.bfloat16
# Instructions for each element: about as many as a dropout sweep takes. A thread that ran Philox
# for each element, and not once for 8, would take over 60.
_BUDGETS = {"down": 20, "across": 20, "up": 24}


def _trials(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Trial]]:
    autocast = Form(70, 136, 72, 8, device, dtype, _WIDE, dtype, frozen=True)
    odd = Form(37, 75, 43, 67, device, dtype, dtype, dtype, bias=True)
    wide = Form(520, 24, 16, 1, device, dtype, _WIDE, _WIDE)
    return {
        "under autocast": [
            Trial(FORWARD, autocast, True),
            Trial(BACKWARD, autocast, Wanted(True, False)),
        ],
        "odd sizes": [Trial(FORWARD, odd, True), Trial(BACKWARD, odd, Wanted(True, True))],
        "a float32 adapter": [
            Trial(FORWARD, wide, False),
            Trial(BACKWARD, wide, Wanted(False, True)),
        ],
    }


def _audit(
    sizes: tuple[int, int, int, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype] = (_NARROW, _WIDE, _NARROW),
    learned: bool = False,
    always: bool = False,
) -> dict[str, Product]:
    form = Form(*sizes, torch.device("meta"), *dtypes, not learned, learned)
    (rows, inputs, outputs, rank), logit = sizes, hollow(1) if learned else None
    x, y = hollow(rows, inputs, dtype=form.dtype), hollow(rows, outputs, dtype=form.dtype)
    a, b = (hollow(*shape, dtype=form.adapter_dtype) for shape in ((rank, inputs), (outputs, rank)))
    low = hollow(rows, rank, dtype=form.product_dtype)

    shared = KEY, logit if learned else 2.0, 2.0, x, a, b

    def forward(backend: Backend) -> None:
        backend.bind(FORWARD, form, True)(*shared, y[0] if form.bias else None, low, y)

    def backward(backend: Backend) -> None:
        backend.bind(BACKWARD, form, Wanted(True, learned))(*shared, low, y, x, a, b, logit)

    budgets = _BUDGETS if always else {}
    return {call.__name__: Product(call, budgets, always) for call in (forward, backward)}


def _audits() -> dict[str, Product]:
    """Under autocast with a frozen rate, unless they say otherwise. A learned rate has a bias."""
    usual = 8192, 4096, 11008
    cases = {
        "rank 16": _audit((*usual, 16), always=True),
        "rank 8, learned rate": _audit((*usual, 8), learned=True),
        "rank 64, float16": _audit((*usual, 64), (torch.float16,) * 3),
        "rank 128": _audit((*usual, 128)),
        "rank 256, learned rate": _audit((*usual, 256), learned=True),
        "rank 16, float32 products": _audit((*usual, 16), (_NARROW, _WIDE, _WIDE)),
        "rank 64, float32, learned rate": _audit((*usual, 64), (_WIDE,) * 3, learned=True),
        "rank 3, odd sizes, learned rate": _audit((8191, 4099, 1001, 3), learned=True),
        "rank 16, over 2^31 elements": _audit((2**19 + 16, 4096, 4096, 16)),
    }
    return {f"{name}, {way}": case for name, own in cases.items() for way, case in own.items()}


def _contests(device: torch.device) -> list[LoraContest]:
    return [LoraContest(device, _NARROW, 8192, 4096, 4096, 16, _WIDE, _NARROW)]


OP = Op(_trials, _audits, _contests)
