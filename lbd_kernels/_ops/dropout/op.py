"""What dropout declares to ``lbd check``, the audit and the GPU command."""

import torch

from lbd_kernels._ops.dropout.audit import audits
from lbd_kernels._ops.dropout.form import BOTH, FLIPPED, ORDINARY, Form, Wanted
from lbd_kernels._ops.dropout.kernels import BACKWARD, FORWARD, PICK, small_layout
from lbd_kernels._ops.dropout.stock import DropoutContest
from lbd_kernels._runtime.layout import Layout
from lbd_kernels._runtime.ops import Op
from lbd_kernels._runtime.proof import Trial

# The arguments of small_layout: a shape, a rate for each feature, channel masks, channels-last.
LAYOUTS = {
    "one rate": ((37, 211), False, False, False),
    "a rate per feature": ((48, 160), True, False, False),
    "channel masks": ((3, 21, 7, 9), True, True, False),
    "channel masks, channels-last": ((4, 40, 13, 11), True, True, True),
    "short rows": ((1999, 10), True, False, False),
    "wide rows": ((15, 4099), True, False, False),
    "a rate per channel": ((4, 13, 23, 17), True, False, False),
    "channels-last": ((4, 13, 23, 17), True, False, True),
    "channel masks, one rate": ((4, 9, 31, 33), False, True, False),
}


def _trials_on(layout: Layout, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    """Between them these take each branch of the three dropout kernels."""
    plain = Form(layout, device, dtype, dtype)
    shared = small_layout(layout.shape, False, bool(layout.channels), layout.order[-1] == 1)
    fused = plain._replace(activation="gelu", bias_dim=1)
    return [
        Trial(FORWARD, plain, BOTH),
        Trial(FORWARD, plain._replace(layout=shared, frozen=True), ORDINARY),
        Trial(FORWARD, fused._replace(residual=True), FLIPPED),
        Trial(BACKWARD, plain, Wanted(True, True, False, "arm", True)),
        Trial(BACKWARD, plain, Wanted(False, True, False, "one-pass", False)),
        Trial(BACKWARD, fused, Wanted(True, True, True, "flip", True)),
        Trial(
            BACKWARD,
            plain._replace(activation="relu"),
            Wanted(False, True, False, "disarm", True),
        ),
        Trial(PICK, fused._replace(activation="relu"), None),
    ]


def _trials(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Trial]]:
    return {name: _trials_on(small_layout(*own), device, dtype) for name, own in LAYOUTS.items()}


def _contests(device: torch.device) -> list[DropoutContest]:
    return [DropoutContest(device, torch.bfloat16, numel) for numel in (2**21, 2**27)]


OP = Op(_trials, audits, _contests)
