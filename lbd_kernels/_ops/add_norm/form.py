"""What the kernels are specialised on: everything about a call but its values and addresses."""

from typing import NamedTuple

import torch
from torch import Tensor

# On a GPU a thread holds 8 columns of a row, and more than 512 such threads would spill. On a CPU
# the loops over a row should find it in the cache.
WIDEST_ON_GPU, WIDEST_ON_CPU = 2**12, 2**14

# Whether it is LayerNorm and not RMSNorm, its eps, its weight, and its bias, called the shift.
# A named tuple would take longer to build than a call that torch wins can spare.
Norm = tuple[bool, float, Tensor | None, Tensor | None]


class Form(NamedTuple):
    rows: int
    width: int
    device: torch.device
    dtype: torch.dtype  # Of x.
    sum_dtype: torch.dtype  # Of the sum and the residual.
    output_dtype: torch.dtype
    bias_dtype: torch.dtype
    norm_dtype: torch.dtype  # Of the weight and the shift.
    frozen: bool = False  # The logit comes as a float.
    centred: bool = True
    eps: float = 1e-5
    bias: bool = False
    residual: bool = True
    weight: bool = True
    shift: bool = True
    # The other tensors lie as [outer, rows / outer, width]. x has the first two the other way round
    # in memory, as the output of a batch-first nn.MultiheadAttention has.
    outer: int = 1


class Wanted(NamedTuple):
    """The gradients that a backward kernel computes."""

    x: bool
    logit: bool
    bias: bool
    residual: bool
    weight: bool
    shift: bool


def all_of(form: Form) -> Wanted:
    return Wanted(True, not form.frozen, form.bias, form.residual, form.weight, form.shift)
