"""Checking the bias, activation, residual and norm around a mask."""

from typing import Any

import torch
from torch import Tensor, nn

from lbd_kernels import Fused, Norm, check_input

NORMS = nn.LayerNorm, nn.RMSNorm
# RMSNorm's default. torch takes it from the dtype of its arithmetic, and not that of its input.
_RMS_EPS = torch.finfo(torch.float32).eps


def check_activation(activation: object) -> None:
    if activation not in (None, "relu", "gelu"):
        raise ValueError(
            f'activation must be "relu", "gelu" or None, but got {activation!r}. '
            "Apply any other before the dropout."
        )


def _check_operand(name: str, operand: object, x: Tensor) -> None:
    if not isinstance(operand, Tensor) or not operand.is_floating_point():
        kind = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
        raise TypeError(
            f"{name} must be a floating-point tensor, but got {kind}. Pass one, or None."
        )
    check_input(operand)
    if operand.device != x.device:
        raise ValueError(
            f"The input is on {x.device} but its {name} is on {operand.device}. "
            "Move them to one device with .to(device)."
        )


def gather(
    x: Tensor, activation: str | None, bias: Tensor | None, dim: int, residual: Tensor | None
) -> Fused:
    """Check what goes around the mask of ``x``. The bias lies along ``dim``, which is negative.

    ``x`` itself has passed ``check_input``.
    """
    if bias is not None:
        _check_operand("bias", bias, x)
        if bias.dim() != 1 or x.dim() < -dim or bias.shape[0] != x.shape[dim]:
            raise ValueError(
                f"bias needs one value for each index of dimension {dim} of the input "
                f"{tuple(x.shape)}, but has shape {tuple(bias.shape)}. Add any other beforehand."
            )
    if residual is not None:
        _check_operand("residual", residual, x)
        if residual.shape != x.shape:
            raise ValueError(
                f"residual must have the input's shape, {tuple(x.shape)}, but has "
                f"{tuple(residual.shape)}. Expand it, or add it afterwards."
            )
    return Fused(activation, bias, x.dim() + dim, residual)


def check_norm(norm: object, x: object) -> None:
    if not isinstance(norm, NORMS):
        raise TypeError(
            f"norm must be an nn.LayerNorm or an nn.RMSNorm, but got {type(norm).__name__}. "
            "Apply any other to the layer's output."
        )
    if type(norm) in NORMS and type(x) is Tensor and not x.is_nested:  # A subclass may transpose.
        sizes = tuple(norm.normalized_shape)
        if x.shape[-len(sizes) :] != sizes:
            raise ValueError(
                f"norm has normalized_shape={sizes}, but the input has shape {tuple(x.shape)}. "
                "Build the norm with the input's last sizes."
            )


def read_norm(norm: Any) -> Norm:
    """Its class is one of ``NORMS`` itself. Their attributes are slower to read than the table."""
    table, eps = norm._parameters, norm.eps
    weight = table["weight"] if "weight" in table else norm.weight  # noqa: SIM401
    if type(norm) is nn.RMSNorm:
        return False, _RMS_EPS if eps is None else eps, weight, None
    return True, eps, weight, table["bias"] if "bias" in table else norm.bias  # noqa: SIM401
