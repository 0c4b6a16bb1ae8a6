"""Attention's Triton kernels: their grids and arguments.

Forward surveys the mask if there is one, draws the dropout's mask, and runs its loop. Backward runs
two loops. No kernel is specialised on a length, so a new one compiles nothing.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lbd_kernels._ops.attention.form import (
    BLOCK,
    MOST_HEADS,
    MOST_WIDTH,
    Form,
    cell_shift,
    mask_bytes,
    padded,
    saves_mask,
)
from lbd_kernels._ops.attention.kernels import Kernels
from lbd_kernels._ops.attention.triton import bits, cells, loops, parts
from lbd_kernels._ops.attention.triton.tiles import tiles_for, uses_assembly
from lbd_kernels._runtime.keys import Key
from lbd_kernels._runtime.tiling import cdiv, frozen_keep
from lbd_kernels._runtime.triton.backend import TritonBackend
from lbd_kernels._runtime.triton.launcher import Launcher
from lbd_kernels._runtime.workspace import workspace

SCRATCH_BYTES = 2**28  # A mask that is not saved is drawn for this much at a time, or for one head.


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    """As ``parts.head_of`` reads them. A dimension of size 1 gets 0, so that it broadcasts."""
    if tensor is None:
        return 0, 0, 0, 0
    steps = zip(tensor.stride()[:3], tensor.shape, strict=False)
    strides = [stride * (size > 1) * parts.STRIDE_FACTOR for stride, size in steps]
    span = (tensor.shape[2] + BLOCK) * tensor.stride(2) + tensor.shape[-1]
    return *strides, padded(span + BLOCK)


def _is_aligned(tensor: Tensor, unit: int) -> bool:
    (batch, heads, rows, width), (a, b, c, _) = tensor.shape, tensor.stride()
    steps = a * (batch > 1) | b * (heads > 1) | c * (rows > 1) | width
    return not (steps % unit or tensor.data_ptr() % 16)


def _aligned(tensor: Tensor, unit: int) -> Tensor:
    """Return the tensor, or a copy whose rows are padded to a multiple of the unit."""
    if _is_aligned(tensor, unit):
        return tensor
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:3])]
    *sizes, width = distinct.shape
    copy = tensor.new_empty(*sizes, cdiv(width, unit) * unit)[..., :width].copy_(distinct)
    return copy.expand(tensor.shape)


def _words(saved: Tensor) -> Tensor:
    return (saved.clone() if saved.data_ptr() % 16 else saved).view(torch.int32)


class _Attention:
    def __init__(self, backend: TritonBackend, form: Form) -> None:
        self.backend, self.form, self.space = backend, form, workspace(form.device)
        self.tiles, self.unit = tiles_for(form), math.gcd(form.width, form.value_width, 8)
        self.boundaries = None if form.frozen else self.space.boundaries
        self.constants = {
            "scale": float(form.scale),
            "WIDTH": form.width,
            "VALUE_WIDTH": form.value_width,
            "UNIT": self.unit,
            "CAUSAL": form.causal,
            "ADDITIVE": int(form.additive),
            "ASSEMBLY": uses_assembly(form),
        }
        self._launchers: dict[Any, Any] = {}

    def _inputs(self, saved: list[Any]) -> tuple[list[Any], Tensor, int]:
        """Return the tensors that every loop takes first, the mask's bits, and a launch's heads."""
        query, key, value = (_aligned(tensor, self.unit) for tensor in saved[:3])
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        mask, survey, step = saved[3], None, batch * heads
        if mask is not None:
            mask, survey = _aligned(mask, cells.MASK_UNIT), _words(saved[6])
        if saves_mask(step, queries, keys):
            words = _words(saved[-1])
        else:
            size = mask_bytes(queries, keys)
            step = max(min(step, SCRATCH_BYTES // size, MOST_HEADS), 1)
            words = query.new_empty(step * size // 4, dtype=torch.int32)
        return [query, key, value, mask, survey, saved[5], words], words, step

    def _bound(self, build: Any, step: int, *tensors: Any) -> Any:
        """Return ``build(step, *tensors)``, which depends only on their shapes and strides."""
        geometry = [t if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
        found = self._launchers.get(name := (build.__name__, step, *geometry))
        if found is None:
            if len(self._launchers) > 1024:
                self._launchers.clear()
            found = self._launchers[name] = build(step, *tensors)
        return found

    def _chunks(self, step: int, query: Tensor, key: Tensor, survey: Any) -> list[tuple[Any, ...]]:
        """For each launch's heads, return a draw of their mask, their number, and the sizes."""
        (batch, heads, queries, _), (_, shared, keys, _) = query.shape, key.shape
        chunks = []
        for first in range(0, batch * heads, step):
            count = min(step, batch * heads - first)
            sizes = {"first_head": first, "heads": heads, "group": heads // shared}
            sizes |= _lengths(queries, keys)
            draw = self.backend.launch(
                bits.draw_kernel,
                (cdiv(keys, BLOCK), cdiv(queries, BLOCK), count),
                self.form.device,
                boundaries=self.boundaries,
                survey_strides=_strides(survey),
                CAUSAL=self.form.causal,
                **sizes,
            )
            chunks.append((draw, count, sizes))
        return chunks

    def _loop(self, which: int, length: int, count: int, sizes: Any, *strided: Any) -> Launcher:
        kernel = (loops.forward_kernel, loops.queries_kernel, loops.keys_kernel)[which]
        rows, *columns, threads, stages, passes, streams = self.tiles[which]
        # Given a part that is wider than the tile is tall, each warp would work out all the scores.
        widest = MOST_WIDTH if streams else rows
        return self.backend.launch(
            kernel,
            (cdiv(length, rows), count, 1),
            self.form.device,
            threads,
            stages,
            boundaries=self.boundaries,
            strides=tuple(map(_strides, strided)),
            **sizes,
            **self.constants,
            PARTS=parts.parts_of(self.form.width, widest),
            VALUE_PARTS=parts.parts_of(self.form.value_width, widest),
            STREAM=streams,
            ROWS=rows,
            COLUMNS=tuple(columns),
            **({"PASSES": passes} if kernel is loops.keys_kernel else {}),
        )

    def _bind_forward(self, step: int, *strided: Any) -> tuple[Launcher | None, list[Any]]:
        query, key, _, mask, survey, _ = strided
        queries, scan = query.shape[2], None
        if mask is not None:
            examples, heads, _ = survey.shape
            scan = self.backend.launch(
                cells.survey_kernel,
                examples * heads * cdiv(queries, 1 << cell_shift(queries)),
                self.form.device,
                mask_strides=_strides(mask),
                survey_strides=_strides(survey),
                heads=heads,
                **_lengths(queries, key.shape[2]),
                ADDITIVE=self.form.additive,
                CAUSAL=self.form.causal,
            )
        return scan, [
            (draw, self._loop(0, _rows(queries), count, sizes, *strided))
            for draw, count, sizes in self._chunks(step, query, key, survey)
        ]

    def _bind_backward(self, step: int, *strided: Any) -> list[tuple[Launcher, ...]]:
        *first, output, by_query, by_mask, by_key, by_value = strided
        query, key, survey = first[0], first[1], first[4]
        return [
            (
                draw,
                self._loop(1, _rows(query.shape[2]), *rest, *first, output, by_query, by_mask),
                self._loop(2, key.shape[2], *rest, *first, by_key, by_value),
            )
            for draw, *rest in self._chunks(step, query, key, survey)
        ]

    def _noise(self, key: Key, logit: Any) -> tuple[Any, ...]:
        number, on_device = (key, self.space.zero_key) if type(key) is int else (0, key)
        return number, on_device, frozen_keep(logit) if self.form.frozen else logit

    def forward(self, key: Key, logit: Any, saved: list[Any]) -> None:
        (inputs, words, step), output, noise = (
            self._inputs(saved),
            saved[4],
            self._noise(key, logit),
        )
        scan, chunks = self._bound(self._bind_forward, step, *inputs[:5], output)
        if scan is not None:
            scan(inputs[3:5])
        for draw, loop in chunks:
            draw((words, inputs[4]), *noise)
            loop((*inputs, output), noise[2])

    def backward(
        self,
        key: Key,
        logit: Any,
        saved: list[Any],
        grad: Tensor,
        out: list[Tensor],
        mask_trains: bool,
    ) -> tuple[Any, Any]:
        (inputs, words, step), noise = self._inputs(saved), self._noise(key, logit)
        grad, output = _aligned(grad, self.unit), _aligned(saved[4], self.unit)
        (batch, heads, queries, _), keys = grad.shape, inputs[1].shape[2]
        centres, by_mask, by_logit = (
            saved[5].new_empty(batch * heads * padded(queries) * 2),
            None,
            None,
        )
        if mask_trains:  # As in torch's kernel, each head has its own, to be added up.
            columns = cdiv(keys, cells.MASK_UNIT) * cells.MASK_UNIT
            by_mask = inputs[3].new_zeros(batch, heads, queries, columns)
        if not self.form.frozen:
            by_logit = centres.new_empty(batch * heads * cdiv(_rows(queries), self.tiles[1].rows))
        strided = *inputs[:5], grad, output, out[0], by_mask, *out[1:]
        redraws = not saves_mask(batch * heads, queries, keys)
        for draw, by_queries, by_keys in self._bound(self._bind_backward, step, *strided):
            if redraws:
                draw((words, inputs[4]), *noise)
            by_queries((*inputs, grad, centres, output, out[0], by_mask, by_logit), noise[2])
            by_keys((*inputs, grad, centres, *out[1:]), noise[2])
        return None if by_mask is None else by_mask[..., :keys], by_logit


def _lengths(queries: int, keys: int) -> dict[str, int]:
    shifts = {"query_shift": cell_shift(queries), "key_shift": cell_shift(keys)}
    return {"queries": queries, "keys": keys, **shifts}


def _rows(queries: int) -> int:
    """The keys' loop reads each query's numbers in whole tiles, so spare rows need them too."""
    return cdiv(queries, 64) * 64


def attention(backend: TritonBackend, form: Form, variant: None) -> Kernels:
    bound = _Attention(backend, form)
    return Kernels(bound.forward, bound.backward)
