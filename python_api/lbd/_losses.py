"""Checking that losses can be credited to the examples whose masks caused them."""

from collections.abc import Iterable

from torch import Tensor


def check_losses(caller: str, losses: object, batches: Iterable[int]) -> Tensor:
    """Return ``losses`` if it is a scalar, or has one value for each example of every mask.

    ``batches`` has the size of dimension 0 at each dropout; 1 is a mask that all examples share.
    """
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        kind = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(
            f"{caller} needs the losses as a floating-point tensor, but got {kind}. "
            "Return the loss tensor itself, without .item() and without other outputs."
        )
    if losses.dim() == 0:
        return losses
    for batch in batches:
        if losses.dim() > 1 or batch not in (1, losses.shape[0]):
            raise ValueError(
                f"{caller} needs a scalar loss or one loss per example, shape ({batch},), but got "
                f'{tuple(losses.shape)}. Pass reduction="none" to the loss function and sum over '
                "any other dimensions. If dimension 0 of a dropout's input is not the batch, "
                "return the mean loss instead."
            )
    return losses
