"""The executable specification: pure PyTorch that every kernel is held against."""

from lbd_kernels.reference.add_norm import add_norm_backward, add_norm_forward
from lbd_kernels.reference.attention import (
    attention_backward,
    attention_forward,
    attention_uniforms,
)
from lbd_kernels.reference.bernoulli import dropout_backward, dropout_forward, keep_prob
from lbd_kernels.reference.lora import lora_backward, lora_forward
from lbd_kernels.reference.philox import normals, philox4x32, uniforms
from lbd_kernels.reference.variational import (
    kl_backward,
    kl_forward,
    sample_backward,
    sample_forward,
)

__all__ = [
    "add_norm_backward",
    "add_norm_forward",
    "attention_backward",
    "attention_forward",
    "attention_uniforms",
    "dropout_backward",
    "dropout_forward",
    "keep_prob",
    "kl_backward",
    "kl_forward",
    "lora_backward",
    "lora_forward",
    "normals",
    "philox4x32",
    "sample_backward",
    "sample_forward",
    "uniforms",
]
