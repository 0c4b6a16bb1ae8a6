"""Training inside other tools.

``lbd.integrations.huggingface`` has a ``Trainer`` and a callback for any other, and needs
transformers. The rest needs only torch.
"""

from lbd.integrations._fsdp import keep_float32
from lbd.integrations._lightning import LightningMixin
from lbd.integrations._steps import clip_grad_norm_, drop_rates, sequence_losses

__all__ = ["LightningMixin", "clip_grad_norm_", "drop_rates", "keep_float32", "sequence_losses"]


def __getattr__(name: str) -> object:
    if name == "huggingface":  # Slow to import, and not always installed.
        return __import__("lbd.integrations.huggingface").integrations.huggingface
    raise AttributeError(f"module 'lbd.integrations' has no attribute {name!r}")
