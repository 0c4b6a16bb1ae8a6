"""What an attention kernel is specialised on. It reads shapes and strides from its tensors."""

from typing import NamedTuple

import torch


class AttentionForm(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # Of the query, the key, the value and the output.
    causal: bool
    scale: float
