"""What the variational kernels are specialised on."""

from typing import NamedTuple

import torch

from lbd_kernels.reference.variational import KL_CONSTANTS as KL_CONSTANTS

Constants = tuple[float, float, float]
KL_TENSORS = 32  # In one launch, as in csrc/cuda/variational.cu.


class SampleForm(NamedTuple):
    numel: int
    device: torch.device
    dtype: torch.dtype  # Of the mean, the sample and its gradient.
    variance_dtype: torch.dtype


class KlForm(NamedTuple):
    sizes: tuple[int, ...]  # The elements of each weight.
    device: torch.device
    dtype: torch.dtype  # Of the weights.
