"""Learned rates as numbers, for torch's attention on a GPU, which takes its rate from the host.

It runs a learned rate only where lbd's kernels cannot. Reading one waits for the device. So a read
fetches all that are known there, and they last until a logit is written to or gets a gradient: a
fused optimiser leaves no other sign of its step.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lbd_kernels import is_capturing, torch_private

# Maps each logit to its rate, and to a stamp that shows whether the logit has changed since.
_copies = WeakIdKeyDictionary()
_backward_passes = 0


def _note_backward(gradient: Tensor) -> None:
    global _backward_passes
    _backward_passes += 1


def _stamp(keep_logit: Tensor) -> tuple[int, int, int]:
    return torch_private.version_of(keep_logit), keep_logit.data_ptr(), _backward_passes


def _read(logits: list[Tensor]) -> list[float]:
    return torch.cat([logit.detach().float() for logit in logits]).neg().sigmoid().tolist()


def rate_on_host(keep_logit: Tensor) -> tuple[float, Tensor]:
    """Return the drop rate, and the tensor through which its gradient must go."""
    if is_capturing():
        raise RuntimeError(
            "A CUDA graph would fix the learned rate of torch's attention for ever. "
            'Leave "attention" out of convert\'s learn, or run attention outside the graph.'
        )
    if type(keep_logit) is not nn.Parameter:
        return _read([keep_logit])[0], keep_logit
    stamp = _copies.get(keep_logit, (0.0, ()))[1]
    relevant = 2 if torch_private.in_backward() else 3  # Checkpointing repeats a forward there.
    if stamp[:relevant] != _stamp(keep_logit)[:relevant]:
        _copies[keep_logit] = None
        # Sharding frees a parameter's storage between its uses.
        logits = [t for t in _copies if t.device == keep_logit.device and t.data_ptr()]
        for logit, rate in zip(logits, _read(logits), strict=True):
            _copies[logit] = rate, _stamp(logit)
    watched = keep_logit.view_as(keep_logit)
    if watched.requires_grad:
        watched.register_hook(_note_backward)
    return _copies[keep_logit][0], watched
