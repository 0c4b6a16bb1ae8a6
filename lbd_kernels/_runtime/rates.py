"""What autograd needs for a rate, in any op that has one."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from lbd_kernels._runtime import gate
from lbd_kernels._runtime.torch_private import functorch_transforms, version_of
from lbd_kernels.reference import bernoulli


def as_bytes(key: Tensor, keep_logit: Tensor) -> Tensor:
    """Return both in a form that no saved-tensor hook rounds."""
    parts = key.reshape(1), keep_logit.detach().clone(memory_format=torch.contiguous_format)
    return torch.cat([part.view(torch.uint8) for part in parts])


def from_bytes(noise: Tensor, logit: gate.Slot) -> tuple[Tensor, Tensor]:
    """Undo :func:`as_bytes`, without waiting for the device."""
    size = 8 + logit.nbytes
    noise = gate.admit(noise, gate.Slot("a saved key", (size,), (1,), torch.uint8, logit.device))
    if noise.storage_offset() % 8:
        noise = noise.clone()
    return noise[:8].view(torch.int64)[0], noise[8:].view(logit.dtype)


def require_unchanged(logit: Any, version: int | None) -> None:
    if version is not None and version_of(logit) != version:
        raise RuntimeError(
            "keep_logit has been modified by an inplace operation since the forward pass, so "
            "backward cannot draw the same mask. Call backward() before the optimiser's step."
        )


def _refuse_second_derivative(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "The gradient of a dropout's logits cannot itself be differentiated. "
        "Detach it, or leave the rates out of the second-order term."
    )


class _Final(Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda value, *sources: value.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(_refuse_second_derivative)


def final(gradient: Any, *sources: Any) -> Tensor:
    """Wrap a logit's gradient for ``create_graph``, so that differentiating it raises."""
    return _Final.apply(gradient, *sources)


class _One(Function):
    """Ones, which may not be differentiated."""

    generate_vmap_rule = True
    forward = staticmethod(lambda logit: torch.ones_like(logit))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(_refuse_second_derivative)


class _Zero(Function):
    """Zeros, whose first derivative is one, and whose second is an error."""

    generate_vmap_rule = True
    forward = staticmethod(lambda logit: torch.zeros_like(logit))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * _One.apply(*ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0] * _One.apply(*ctx.saved_tensors)


def _zero(logits: Tensor) -> Tensor:
    """As :class:`_Zero`, which ``functionalize`` cannot run and the compiler does not need."""
    if not is_dynamo_compiling():
        transforms = functorch_transforms()
        derivatives = transforms.count("Grad") + transforms.count("Jvp")
        if "Functionalize" not in transforms or derivatives > 1:
            return _Zero.apply(logits)
    return logits - logits.detach()


def with_estimator(m: Tensor, k: Tensor, logits: Tensor, estimator: str) -> Tensor:
    """Add to a mask a term of zero, whose derivative by the logits is the estimator's."""
    return m + bernoulli.g_factor(estimator, m, k) * _zero(logits.clamp(-1e30, 1e30))
