"""The Triton kernels as a backend: tile sizes and launches. Importing this needs Triton."""

import functools
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from lbd_kernels._backends import tiling
from lbd_kernels._backends.tiling import GROUP, THREADS, TILE, UNFUSED, add_up, cdiv, partial_sums
from lbd_kernels._backends.triton import channels, elements, formulas, variational
from lbd_kernels._dropout.options import ACTIVATIONS, ESTIMATORS, Evidence, Fused
from lbd_kernels._layout import Layout


def _index_type(largest: int) -> Any:
    return tl.int32 if largest < 2**31 else tl.int64


@functools.lru_cache(maxsize=4096)
def _element_tiling(
    layout: Layout, biases: int = 1, bias_stride: int = 1
) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the arguments that describe their tiles."""
    groups, steps, bands = tiling.fold(layout, biases, bias_stride)
    stride = layout.example_stride
    return bands * cdiv(groups, THREADS), {
        "numel": layout.numel,
        "features": layout.features,
        "inner": layout.inner,
        "groups": groups,
        "examples": layout.examples,
        "example_stride": stride,
        "biases": biases,
        "bias_stride": bias_stride,
        "SPAN": 1 if stride % GROUP == 0 else 2 if stride > GROUP else GROUP,
        "RAGGED": layout.numel % GROUP != 0,
        "ROWS": steps,
        "GROUPS": THREADS,
        "INDEX": _index_type((bands * steps + 1) * groups * GROUP + TILE),
    }


@functools.lru_cache(maxsize=4096)
def _channel_tiling(layout: Layout) -> tuple[int, dict[str, Any]]:
    """As :func:`_element_tiling`. The layout's channels are innermost or outermost."""
    area = layout.example_stride // layout.channels
    last = layout.inner == 1
    row = layout.channels if last else area
    innermost = min(max(tiling.power_of_two(row), 16), TILE // 4)
    if not last and row % GROUP and row < 64:  # Short runs need fewer shuffles for their sums.
        innermost = 16
    tile_channels = innermost if last else TILE // innermost
    tile_area = TILE // tile_channels
    tiles = layout.examples * cdiv(layout.channels, tile_channels)
    steps = tiling.steps_for(cdiv(area, tile_area), tiles * cdiv(area, tile_area))
    slabs = cdiv(area, tile_area * steps)
    overshoot = tile_channels * area + tile_area * steps * (layout.channels + 1)
    return tiles * slabs, {
        "entries": layout.examples * layout.channels,
        "channels": layout.channels,
        "area": area,
        "slabs": slabs,
        "LAST": last,
        "UNIT": math.gcd(row, GROUP),
        "CHANNELS": tile_channels,
        "AREA": tile_area,
        "STEPS": steps,
        "INDEX": _index_type(layout.numel + overshoot),
    }


def _flat_tiling(numel: int) -> dict[str, Any]:
    return {"numel": numel, "RAGGED": numel % 16 != 0, "INDEX": _index_type(numel + TILE)}


class TritonBackend:
    def __init__(self, warp: int = 64 if torch.version.hip else 32) -> None:
        # Fusion is named because Triton's default is changing. No mask or output depends on it.
        self._options = {"num_warps": THREADS // warp, "enable_fp_fusion": True}

    def _launch(
        self, kernel: Any, programs: int, first: Tensor, /, *rest: Any, **named: Any
    ) -> None:
        with torch.cuda.device_of(first):  # Triton takes the current device, and its stream.
            kernel[(programs,)](first, *rest, **named, **self._options)

    def _rates(self, keep_logit: Tensor | float) -> dict[str, Any]:
        if not isinstance(keep_logit, Tensor):
            return {"rates": tiling.frozen_keep(keep_logit), "RATES": formulas.GIVEN.value}
        features = keep_logit.numel()
        if features == 1:
            return {"rates": keep_logit, "RATES": formulas.ONE_LOGIT.value}
        keep, programs = keep_logit.new_empty(2 * features), cdiv(features, THREADS)
        self._launch(formulas.keep_prob_kernel, programs, keep_logit, keep, features, THREADS)
        return {"rates": keep, "RATES": formulas.TABLE.value}

    def _entry_table(
        self,
        keep_logit: Tensor | float,
        key: Tensor,
        layout: Layout,
        estimator: int | None,
        *operands: Tensor | None,
    ) -> Tensor:
        entries = layout.examples * layout.channels
        table = key.new_empty(2 * entries, dtype=torch.float32)
        rates = {"rates": keep_logit, "RATES": formulas.LOGITS.value}
        self._launch(
            channels.entry_kernel,
            cdiv(entries, THREADS),
            table,
            *operands,
            **(rates if isinstance(keep_logit, Tensor) else self._rates(keep_logit)),
            key=key,
            entries=entries,
            features=layout.features,
            channels=layout.channels,
            ESTIMATOR=estimator,
            BLOCK=THREADS,
        )
        return table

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
        fused = fused or UNFUSED
        tensors, activation = (x, y, antithetic, fused.residual, fused.bias), fused.activation
        if layout.channels:
            kernel, (programs, tiles) = channels.channel_forward_kernel, _channel_tiling(layout)
            noise: dict[str, Any] = {
                "table": self._entry_table(keep_logit, key, layout, None, None, flips, None, None)
            }
        else:
            kernel = elements.element_forward_kernel
            programs, tiles = _element_tiling(layout, *fused.bias_axis(layout))
            noise = {"flips": flips, "key": key, **self._rates(keep_logit)}
        self._launch(
            kernel, programs, *tensors, ACTIVATION=ACTIVATIONS[activation], **noise, **tiles
        )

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
        fused = fused or UNFUSED
        estimator, found = ESTIMATORS[evidence.estimator], evidence[1:]
        if layout.channels:
            kernel, (programs, tiles) = channels.channel_backward_kernel, _channel_tiling(layout)
            columns, inner, bias_stride = tiles["slabs"] * tiles["entries"], 1, 1
            partial = partial_sums(grad_logit, tiles["entries"] + columns)
            noise: dict[str, Any] = {
                "table": self._entry_table(keep_logit, key, layout, estimator, *found, partial)
            }
        else:
            kernel = elements.element_backward_kernel
            programs, tiles = _element_tiling(layout, *fused.bias_axis(layout))
            bands = programs // cdiv(tiles["groups"], THREADS)
            columns, bias_stride = bands * tiles["groups"] * GROUP, tiles["bias_stride"]
            size, inner = (columns, layout.inner) if layout.features > 1 else (programs, 1)
            partial = partial_sums(grad_logit, size)
            noise = dict(zip(("gaps", "flips", "weights"), found, strict=True))
            noise |= {"key": key, "ESTIMATOR": estimator, **self._rates(keep_logit)}

        bias_partial, activation = partial_sums(grad_bias, columns), ACTIVATIONS[fused.activation]
        tensors = grad_y, x, grad_x, partial, bias_partial, fused.bias
        self._launch(kernel, programs, *tensors, ACTIVATION=activation, **noise, **tiles)
        add_up(partial, inner, grad_logit)
        add_up(bias_partial, bias_stride, grad_bias)

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        self._sample(mean, variance, key, y, backward=False)

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        self._sample(grad_y, variance, key, grad_variance, backward=True)

    def _sample(
        self, x: Tensor, variance: Tensor, key: Tensor, out: Tensor, backward: bool
    ) -> None:
        programs = cdiv(x.numel(), TILE)
        options = {"BACKWARD": backward, "GROUPS": THREADS, **_flat_tiling(x.numel())}
        self._launch(variational.sample_kernel, programs, x, variance, out, key, **options)

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        programs = cdiv(weight.numel(), TILE)
        partial = partial_sums(kl, programs)
        operands = log_sigma2, grad_weight, grad_log_sigma2, partial, *constants
        options = {"BLOCK": TILE, **_flat_tiling(weight.numel())}
        self._launch(variational.kl_kernel, programs, weight, *operands, **options)
        add_up(partial, 1, kl)
