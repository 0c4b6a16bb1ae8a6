"""Checking what a caller gives as losses."""

from torch import Tensor


def check_type(caller: str, losses: object) -> Tensor:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        kind = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(
            f"{caller} needs the losses as a floating-point tensor, but got {kind}. "
            "Return the loss tensor itself, without .item() and without other outputs."
        )
    return losses


def misfit(caller: str, losses: Tensor, examples: int, hint: str) -> ValueError:
    """Return the error for losses that do not fit. ``hint`` follows if the mask may be at fault."""
    return ValueError(
        f"{caller} needs a scalar loss or one loss per example, shape "
        f"({len(losses) if examples == 1 else examples},), but got {tuple(losses.shape)}. Pass "
        'reduction="none" to the loss function and sum over any other dimensions.'
        + (f" {hint}" if losses.dim() == 1 else "")
    )
