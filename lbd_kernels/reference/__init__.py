"""The executable specification: pure PyTorch that every kernel is held against."""

from lbd_kernels.reference.bernoulli import dropout_backward, dropout_forward, keep_prob
from lbd_kernels.reference.philox import philox4x32, uniforms

__all__ = ["dropout_backward", "dropout_forward", "keep_prob", "philox4x32", "uniforms"]
