"""The calls whose kernels are audited. Their tensors are large, and hold no memory."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lbd_kernels._backends import Backend
from lbd_kernels._dropout.options import Evidence, Fused
from lbd_kernels._layout import make_plan
from lbd_kernels.reference.variational import KL_CONSTANTS

# Modelled, not timed. An H100's peak is 132 x 128 lanes at 1.98 GHz, over 3.35 TB/s of memory.
PER_BYTE = 10
_WIDE, _NARROW = torch.float32, torch.bfloat16
_TOKENS, _ODD, _HUGE = (8192, 4096), (8191, 4099), (2**19 + 16, 4096)


class Case(NamedTuple):
    call: Callable[[Backend], None]
    numel: int
    read: int  # Bytes for each element.
    written: int
    aligned: bool = True  # Whether 128-bit accesses are possible.
    tighter_budget: int | None = None

    @property
    def budget(self) -> int:
        """Instructions for each element."""
        return self.tighter_budget or PER_BYTE * (self.read + self.written)


def _empty(*shape: int, dtype: torch.dtype = _WIDE) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _dropout(
    estimator: str | None = None,
    shape: tuple[int, ...] = _TOKENS,
    dtype: torch.dtype = _NARROW,
    *,
    rates: str = "one",
    pair: bool = False,
    flips: bool = False,
    activation: str | None = None,
    residual: torch.dtype | None = None,
    channels: str | None = None,
    budget: int | None = None,
) -> Case:
    """Forward without an estimator. A residual comes with a bias."""
    x = _empty(*shape, dtype=dtype)
    if channels == "last":
        x = x.contiguous(memory_format=torch.channels_last)
    y, key, examples = x.to(residual or dtype), _empty(dtype=torch.int64), len(x)
    logit_shape = (shape[1],) + (1,) * (x.dim() - 2) if rates == "each" else ()
    layout = make_plan(shape, x.stride(), logit_shape, bool(channels)).layout
    logit, bias = _empty(layout.features), _empty(shape[1]) if residual else None
    entries = _empty(examples, dtype=torch.int64) if flips or estimator == "flip" else None
    fused = Fused(activation, bias, 1, y if residual else None) if activation or residual else None
    aligned = not channels or (shape[1] if channels == "last" else layout.inner) % 8 == 0

    def forward(backend: Backend) -> None:
        given = 2.0 if rates == "frozen" else logit
        backend.dropout_forward(x, given, key, layout, y, y if pair else None, entries, fused)

    def backward(backend: Backend) -> None:
        gap = None if estimator == "one-pass" else _empty(examples)
        evidence = Evidence(str(estimator), gap, entries, None if entries is None else gap)
        before = fused and fused._replace(residual=None)
        backend.dropout_backward(y, x, logit, key, layout, evidence, x, logit, bias, before)

    if estimator:
        return Case(backward, x.numel(), x.itemsize + y.itemsize, x.itemsize, aligned)
    read = x.itemsize + y.itemsize * bool(residual)
    return Case(forward, x.numel(), read, y.itemsize * (1 + pair), aligned, budget)


def _sampling(backward: bool, numel: int, dtype: torch.dtype, variance: torch.dtype) -> Case:
    x, v, key = _empty(numel, dtype=dtype), _empty(numel, dtype=variance), _empty(dtype=torch.int64)
    out = v if backward else x

    def call(backend: Backend) -> None:
        (backend.sample_backward if backward else backend.sample_forward)(x, v, key, out)

    return Case(call, numel, x.itemsize + v.itemsize, out.itemsize)


def _kl(numel: int, dtype: torch.dtype, gradients: bool = True) -> Case:
    weight, wide = _empty(numel, dtype=dtype), _empty(numel)
    both = (wide, wide) if gradients else (None, None)

    def call(backend: Backend) -> None:
        backend.variational_kl(weight, wide, KL_CONSTANTS["2016"], _empty(), *both)

    return Case(call, numel, weight.itemsize + 4, 8 * gradients)


_IMAGES, _ODD_IMAGES, _SMALL_IMAGES = (256, 72, 56, 56), (256, 75, 56, 56), (2048, 512, 7, 7)
# In bfloat16 with one learned rate, unless they say otherwise.
CASES = {
    "forward, frozen": _dropout(rates="frozen", budget=20),
    "forward": _dropout(budget=20),
    "forward, odd width, rate per feature": _dropout(None, _ODD, rates="each", budget=20),
    "forward, over 2^31 elements": _dropout(None, _HUGE, budget=20),
    "forward, float32": _dropout(dtype=_WIDE),
    "forward, both masks, float16": _dropout(dtype=torch.float16, pair=True),
    "forward, both masks, over 2^31 elements": _dropout(None, _HUGE, pair=True),
    "forward, flipped, odd width": _dropout(None, _ODD, flips=True),
    "forward, ReLU": _dropout(activation="relu"),
    "forward, bias, GELU, residual": _dropout(activation="gelu", residual=_NARROW),
    "forward, bias, float32 residual": _dropout(residual=_WIDE),
    "backward, one pass": _dropout("one-pass"),
    "backward, ARM, rate per feature": _dropout("arm", rates="each"),
    "backward, ARM, odd width": _dropout("arm", _ODD, rates="each"),
    "backward, ARM, width 10": _dropout("arm", (2**22 + 1, 10), rates="each"),
    "backward, ARM, width 3": _dropout("arm", (2**24 + 1, 3)),
    "backward, ARM, over 2^31 elements": _dropout("arm", _HUGE),
    "backward, DisARM, float32": _dropout("disarm", dtype=_WIDE),
    "backward, flip, odd width": _dropout("flip", _ODD),
    "backward, ARM, bias, GELU": _dropout("arm", activation="gelu", residual=_NARROW),
    "channels 56 x 56, forward": _dropout(None, _IMAGES, rates="each", channels="first"),
    "channels 56 x 56, ARM": _dropout("arm", _IMAGES, rates="each", channels="first"),
    "channels-last 72, forward": _dropout(None, _IMAGES, channels="last"),
    "channels-last 72, flip": _dropout("flip", _IMAGES, channels="last"),
    "channels-last 75, forward": _dropout(None, _ODD_IMAGES, channels="last"),
    "channels-last 75, ARM": _dropout("arm", _ODD_IMAGES, channels="last"),
    "channels 7 x 7, forward": _dropout(None, _SMALL_IMAGES, rates="each", channels="first"),
    "channels 7 x 7, ARM": _dropout("arm", _SMALL_IMAGES, rates="each", channels="first"),
    "sampling": _sampling(False, 2**24, _NARROW, _NARROW),
    "sampling, backward, odd size": _sampling(True, 2**24 + 1, _NARROW, _NARROW),
    "sampling, float32": _sampling(False, 2**24, _WIDE, _WIDE),
    "sampling, backward, float16": _sampling(True, 2**24, torch.float16, _WIDE),
    "KL and gradients, float32": _kl(2**24, _WIDE),
    "KL and gradients, odd size": _kl(2**24 + 1, _NARROW),
    "KL alone, float32": _kl(2**24, _WIDE, gradients=False),
}
