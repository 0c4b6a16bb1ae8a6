"""A frozen rate in torch's own operations, and the race that says where a GPU takes those."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lbd_kernels._ops.dropout.form import Fused
from lbd_kernels._ops.dropout.prepare import prepare
from lbd_kernels._runtime import choice, race
from lbd_kernels._runtime.choice import left_to_torch
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name, size_class
from lbd_kernels._runtime.routes import is_accelerated


def without_noise(x: Tensor, fused: Fused, mask: Tensor | int | None = None) -> Tensor:
    """Apply the bias, activation and residual with stock operators, around a given mask or none."""
    activation, bias, bias_dim, residual = fused
    if bias is not None:
        x = x + bias.to(x.dtype).view([-1] + [1] * (x.dim() - 1 - bias_dim))
    if activation is not None:
        x = F.relu(x) if activation == "relu" else F.gelu(x)
    if mask is not None:
        x = x * mask
    return x if residual is None else x + residual


def stock_dropout(x: Tensor, p: float, channels: bool, fused: Fused | None) -> Tensor:
    if fused is not None:
        x = without_noise(x, Fused(fused.activation, fused.bias, fused.bias_dim, None))
    y = torch.feature_dropout(x, p, True) if channels else F.dropout(x, p)
    return y if fused is None or fused.residual is None else y + fused.residual


@dataclass(frozen=True)
class DropoutContest(Contest):
    numel: int
    area: int = 0  # The elements of a channel, or 0 for element masks.
    channels_last: bool = False
    activation: str | None = None
    bias: bool = False
    residual: torch.dtype | None = None

    def __str__(self) -> str:
        parts = [
            f"dropout, {short_name(self.dtype)}, from {self.numel:,} elements",
            self.area and f"channels from {self.area:,}",
            self.channels_last and "channels-last",
            self.bias and "bias",
            self.activation,
            self.residual and f"{short_name(self.residual)} residual",
        ]
        return ", ".join(map(str, filter(None, parts)))

    def entrants(self) -> dict[str, Step]:
        entries, channels = self.numel // (self.area or 1), bool(self.area)
        width = min(entries, 64 if channels else 1024)
        shape = entries // width, width, self.area or 1
        x = self.ones(*shape)
        if self.channels_last:
            x = x.detach().mT.contiguous().mT.requires_grad_()
        bias = self.ones(width) if self.bias else None
        residual = self.ones(*shape, dtype=self.residual) if self.residual else None
        leaves = [t for t in (x, bias, residual) if t is not None]
        fused = Fused(self.activation, bias, 1, residual) if leaves[1:] or self.activation else None
        upstream = torch.ones_like(x, dtype=torch.promote_types(x.dtype, self.residual or x.dtype))

        def ours() -> Tensor:
            return prepare(x, math.log(9), None, channels, fused).masked()

        return {
            TORCH: lambda: torch.autograd.grad(
                stock_dropout(x, 0.1, channels, fused), leaves, upstream
            ),
            "lbd": lambda: torch.autograd.grad(ours(), leaves, upstream),
        }


_contest = functools.cache(DropoutContest)


def torch_drops(x: Tensor, channels: bool, fused: Fused | None) -> bool:
    """Whether a frozen rate is to take :func:`stock_dropout`, and not the kernels."""
    if not is_accelerated(x):
        return False
    if is_dynamo_compiling():  # The compiler fuses torch's own dropout with its neighbours.
        return True
    if choice.chosen:
        return False
    if not race.can_enter(x):
        return True
    numel = x.numel()
    kind: tuple[object, ...] = ()
    if channels:
        area = size_class(numel // (x.shape[0] * x.shape[1]), 2**16)
        kind = area, area > 1 and x.shape[1] > 1 and x.stride(1) == 1
    if fused is not None:
        residual = None if fused.residual is None else fused.residual.dtype
        kind = *(kind or (0, False)), fused.activation, fused.bias is not None, residual
    lost = race.torch_wins(_contest(x.device, x.dtype, size_class(numel, 2**27), *kind))
    if lost and not kind:
        race.leave_to_torch((x.shape, x.dtype, x.device, False))
    return lost


def is_left_to_torch(x: Tensor, examples: bool) -> bool:
    """A quick "yes" from an earlier call with nothing fused, for elements or whole examples."""
    return (
        not is_dynamo_compiling()
        and len(left_to_torch) > 0
        and type(x) is Tensor
        and not x.is_nested
        and (x.shape, x.dtype, x.device, examples) in left_to_torch
    )


def torch_drops_examples(x: Tensor) -> bool:
    """As :func:`torch_drops`, for a mask entry for each example and nothing fused."""
    lost = is_accelerated(x) and torch_drops(x.detach().unsqueeze(1), True, None)
    if lost and not is_dynamo_compiling() and race.can_enter(x):
        race.leave_to_torch((x.shape, x.dtype, x.device, True))
    return lost
