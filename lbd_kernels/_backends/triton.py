"""The Triton kernels as a backend: tile sizes and launches. Importing this needs Triton."""

import functools
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from lbd_kernels import reference
from lbd_kernels._layout import Layout
from lbd_kernels._options import ACTIVATIONS, ESTIMATORS, Evidence, Fused
from lbd_kernels._triton import channels, elements, formulas, variational

# 1,024 elements are 8 for each thread of the default four warps: one Philox call, and one 128-bit
# access in a 16-bit dtype. These sizes come from that count, not from timings.
_TILE = 1024
_FEWEST_PROGRAMS = 512
# Named because Triton's default is changing. No mask or output depends on it.
_OPTIONS = {"enable_fp_fusion": True}
_UNFUSED = Fused(None, None, 0, None)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _steps(available: int, tiles: int) -> int:
    """How many tiles a program walks: more amortise its set-up, fewer fill the GPU."""
    for steps in (16, 4):
        if available >= steps and tiles >= steps * _FEWEST_PROGRAMS:
            return steps
    return 1


def _index_type(largest: int) -> Any:
    return tl.int32 if largest < 2**31 else tl.int64


@functools.lru_cache(maxsize=4096)
def _element_tiling(
    layout: Layout, biases: int = 1, bias_stride: int = 1
) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the arguments that describe their tiles."""
    logits = layout.features * layout.inner if layout.features > 1 else 1
    period = math.lcm(logits, biases * bias_stride, 8)
    width = period * max(min(4 * _TILE // period, _cdiv(layout.numel, period)), 1)
    rows, tiles = _cdiv(layout.numel, width), _cdiv(width, _TILE)
    steps = _steps(rows, rows * tiles)
    bands = _cdiv(rows, steps)
    return bands * tiles, {
        "numel": layout.numel,
        "features": layout.features,
        "inner": layout.inner,
        "groups": width // 8,
        "examples": layout.examples,
        "example_stride": layout.example_stride,
        "biases": biases,
        "bias_stride": bias_stride,
        "WHOLE_GROUPS": layout.example_stride % 8 == 0,
        "ROWS": steps,
        "GROUPS": _TILE // 8,
        "INDEX": _index_type(bands * steps * width + _TILE),
    }


@functools.lru_cache(maxsize=4096)
def _channel_tiling(layout: Layout) -> tuple[int, dict[str, Any]]:
    """As :func:`_element_tiling`. The layout's channels are innermost or outermost."""
    area = layout.example_stride // layout.channels
    last = layout.inner == 1
    innermost = min(max(_power_of_two(layout.channels if last else area), 16), _TILE // 4)
    tile_channels = innermost if last else _TILE // innermost
    tile_area = _TILE // tile_channels
    tiles = layout.examples * _cdiv(layout.channels, tile_channels)
    steps = _steps(_cdiv(area, tile_area), tiles * _cdiv(area, tile_area))
    slabs = _cdiv(area, tile_area * steps)
    overshoot = tile_channels * area + tile_area * steps * (layout.channels + 1)
    return tiles * slabs, {
        "features": layout.features,
        "channels": layout.channels,
        "area": area,
        "slabs": slabs,
        "LAST": last,
        "CHANNELS": tile_channels,
        "AREA": tile_area,
        "STEPS": steps,
        "INDEX": _index_type(layout.numel + overshoot),
    }


@functools.lru_cache(maxsize=256)
def _fixed_keep(keep_logit: float) -> float:
    return reference.keep_prob(torch.tensor(keep_logit, dtype=torch.float32, device="cpu")).item()


def _rates(keep_logit: Tensor | float) -> dict[str, Any]:
    if not isinstance(keep_logit, Tensor):
        return {"rates": _fixed_keep(keep_logit), "RATES": formulas.GIVEN.value}
    features = keep_logit.numel()
    if features == 1:
        return {"rates": keep_logit, "RATES": formulas.ONE_LOGIT.value}
    keep = keep_logit.new_empty(features)
    formulas.keep_prob_kernel[(_cdiv(features, 128),)](
        keep_logit, keep, features, BLOCK=128, **_OPTIONS
    )
    return {"rates": keep, "RATES": formulas.TABLE.value}


def _total(partial: Tensor | None, inner: int, out: Tensor | None) -> None:
    if partial is not None and out is not None:
        torch.sum(partial.view(-1, out.numel(), inner), dim=(0, 2), out=out.view(-1))


def _sample(x: Tensor, variance: Tensor, key: Tensor, out: Tensor, backward: bool) -> None:
    numel = x.numel()
    with torch.cuda.device_of(x):
        variational.sample_kernel[(_cdiv(numel, _TILE),)](
            x,
            variance,
            out,
            key,
            numel,
            BACKWARD=backward,
            GROUPS=_TILE // 8,
            INDEX=_index_type(numel + _TILE),
            **_OPTIONS,
        )


class TritonBackend:
    def dropout_forward(
        self,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        y: Tensor | None,
        antithetic: Tensor | None,
        flips: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        fused = fused or _UNFUSED
        if layout.channels:
            kernel, (programs, tiling) = channels.channel_forward_kernel, _channel_tiling(layout)
        else:
            kernel = elements.element_forward_kernel
            programs, tiling = _element_tiling(layout, *fused.bias_axis(layout))
        tensors = x, y, antithetic, flips, fused.residual, fused.bias
        options = {"key": key, "ACTIVATION": ACTIVATIONS[fused.activation], **tiling, **_OPTIONS}
        with torch.cuda.device_of(x):  # Triton launches on the current device.
            kernel[(programs,)](*tensors, **_rates(keep_logit), **options)

    def dropout_backward(
        self,
        grad_y: Tensor,
        x: Tensor,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        evidence: Evidence,
        grad_x: Tensor | None,
        grad_logit: Tensor | None,
        grad_bias: Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        fused = fused or _UNFUSED
        if layout.channels:
            kernel, (programs, tiling) = channels.channel_backward_kernel, _channel_tiling(layout)
            tiling = {**tiling, "examples": layout.examples}
            size = columns = tiling["slabs"] * layout.examples * layout.channels
            inner = bias_stride = 1
        else:
            kernel = elements.element_backward_kernel
            programs, tiling = _element_tiling(layout, *fused.bias_axis(layout))
            bands = programs // _cdiv(tiling["groups"], tiling["GROUPS"])
            columns, bias_stride = bands * tiling["groups"] * 8, tiling["bias_stride"]
            size, inner = (columns, layout.inner) if layout.features > 1 else (programs, 1)

        partial = None if grad_logit is None else grad_logit.new_empty(size)
        bias_partial = None if grad_bias is None else grad_bias.new_empty(columns)
        with torch.cuda.device_of(x):
            kernel[(programs,)](
                *(grad_y, x, *evidence[1:], grad_x, partial, bias_partial, fused.bias),
                key=key,
                ESTIMATOR=ESTIMATORS[evidence.estimator],
                ACTIVATION=ACTIVATIONS[fused.activation],
                **_rates(keep_logit),
                **tiling,
                **_OPTIONS,
            )
        _total(partial, inner, grad_logit)
        _total(bias_partial, bias_stride, grad_bias)

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        _sample(mean, variance, key, y, backward=False)

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        _sample(grad_y, variance, key, grad_variance, backward=True)

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        numel = weight.numel()
        partial = kl.new_empty(_cdiv(numel, _TILE))
        with torch.cuda.device_of(weight):
            variational.kl_kernel[(len(partial),)](
                weight,
                log_sigma2,
                grad_weight,
                grad_log_sigma2,
                partial,
                numel,
                *constants,
                BLOCK=_TILE,
                INDEX=_index_type(numel + _TILE),
                **_OPTIONS,
            )
        torch.sum(partial, dim=0, out=kl)
