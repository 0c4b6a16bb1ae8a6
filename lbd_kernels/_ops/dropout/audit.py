"""The calls whose machine code is audited."""

import torch

from lbd_kernels._ops.dropout.form import BOTH, FLIPPED, ORDINARY, Wanted, make_form
from lbd_kernels._ops.dropout.kernels import BACKWARD, FORWARD
from lbd_kernels._runtime.backend import Backend
from lbd_kernels._runtime.ops import Sweep, hollow
from lbd_kernels._runtime.proof import KEY

_WIDE, _NARROW = torch.float32, torch.bfloat16
_META = torch.device("meta")
_TOKENS, _ODD, _HUGE = (8192, 4096), (8191, 4099), (2**19 + 16, 4096)
_BERT = (32, 128, 768)
_IMAGES, _ODD_IMAGES, _SMALL_IMAGES = (256, 72, 56, 56), (256, 75, 56, 56), (2048, 512, 7, 7)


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
) -> Sweep:
    """Forward without an estimator. A residual comes with a bias."""
    x = hollow(*shape, dtype=dtype)
    if channels == "last":
        x = x.contiguous(memory_format=torch.channels_last)
    y, examples, dim = x.to(residual or dtype), len(x), 1 if channels else x.dim() - 1
    logit_shape = (shape[dim],) + (1,) * (x.dim() - 1 - dim) if rates == "each" else ()
    fused = activation, dim if residual else None, residual
    given = None if rates == "frozen" else logit_shape
    form = make_form(shape, x.stride(), dtype, _META, given, bool(channels), 0, *fused)
    logit, bias = hollow(form.layout.features), hollow(shape[dim]) if residual else None
    entries = hollow(examples, dtype=torch.int64) if flips or estimator == "flip" else None
    aligned = not channels or (shape[1] if channels == "last" else form.layout.inner) % 8 == 0

    def forward(backend: Backend) -> None:
        kernel = backend.bind(FORWARD, form, BOTH if pair else FLIPPED if flips else ORDINARY)
        others = y if pair else None, bias, y if residual else None, entries
        kernel(KEY, 2.0 if form.frozen else logit, x, y, *others)

    def backward(backend: Backend) -> None:
        gap = None if estimator == "one-pass" else hollow(examples)
        wanted = Wanted(True, True, bias is not None, str(estimator), gap is not None)
        second = gap, entries, None if entries is None else gap
        backend.bind(BACKWARD, form, wanted)(KEY, logit, y, x, bias, *second, x, logit, bias)

    if estimator:
        return Sweep(backward, x.numel(), x.itemsize + y.itemsize, x.itemsize, aligned)
    read = x.itemsize + y.itemsize * bool(residual)
    return Sweep(forward, x.numel(), read, y.itemsize * (1 + pair), aligned, budget)


def audits() -> dict[str, Sweep]:
    """In bfloat16 with one learned rate, unless they say otherwise."""
    return {
        "32 x 128 x 768, forward, frozen": _dropout(None, _BERT, rates="frozen", budget=25),
        "32 x 128 x 768, forward": _dropout(None, _BERT, budget=25),
        "32 x 128 x 768, forward, rate per feature": _dropout(None, _BERT, rates="each"),
        "32 x 128 x 768, one pass": _dropout("one-pass", _BERT),
        "32 x 128 x 768, ARM, rate per feature": _dropout("arm", _BERT, rates="each"),
        "32 x 128 x 768, one pass, bias": _dropout("one-pass", _BERT, residual=_NARROW),
        "32 x 256 x 14 x 14, channels": _dropout("arm", (32, 256, 14, 14), channels="first"),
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
    }
