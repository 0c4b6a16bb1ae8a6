"""Checking the bias, activation and residual around a mask."""

from torch import Tensor

from lbd_kernels import Fused, check_input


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
