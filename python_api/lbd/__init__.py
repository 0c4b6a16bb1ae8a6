"""Dropout that learns its own rates, on fused kernels."""

from lbd import functional
from lbd._arm import arm_loss
from lbd._backend import backend, use_backend
from lbd._kl import kl_divergence
from lbd._layers import (
    LearnableDropout,
    LearnableDropout1d,
    LearnableDropout2d,
    LearnableDropout3d,
)
from lbd._optim import param_groups

__all__ = [
    "LearnableDropout",
    "LearnableDropout1d",
    "LearnableDropout2d",
    "LearnableDropout3d",
    "arm_loss",
    "backend",
    "functional",
    "kl_divergence",
    "param_groups",
    "use_backend",
]
