"""The C++ kernels as a backend. Importing this fails if they were not built."""

import ctypes
import os
import struct
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import _lbd_cpu as native
from lbd_kernels._attention.form import AttentionForm
from lbd_kernels._backends import Kernel, stamp
from lbd_kernels._dropout.form import ACTIVATIONS, ESTIMATORS, Form, Wanted
from lbd_kernels._noise import Key
from lbd_kernels._torch import EXTENSION_FILE
from lbd_kernels._variational.form import Constants, KlForm, SampleForm

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3}
_ATTENTION = struct.Struct(
    "=8qd" + "Q4q" * 5 + "Q" + "Q4q" * 5 + "Qqd"
)  # See csrc/cpu/attention.h.


def _find_parallel_for() -> int:
    """Return the address of torch's parallel loop, part of its stable C interface since 2.10.

    Calling it, rather than linking OpenMP, puts the kernels on torch's own threads whichever
    compiler built them.
    """
    library = EXTENSION_FILE  # A look-up here also searches the libraries that it links.
    if sys.platform == "win32":
        library = str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll")
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise ImportError(f"torch {torch.__version__} has no torch_parallel_for") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_PARALLEL_FOR = _find_parallel_for()


def is_stale() -> bool:
    """Return whether this is a checkout, and the binary was built from other sources."""
    return stamp.of_sources() not in (None, native.SOURCES)


def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor runs, fastest first."""
    return list(native.instruction_sets())


def _heads(tensor: Tensor | None) -> tuple[int, ...]:
    """A dimension of size 1 gets a stride of 0, so that it broadcasts."""
    if tensor is None:
        return 0, 0, 0, 0, 0
    (batch, heads, rows, _), (a, b, c, _) = tensor.shape, tensor.stride()
    strides = a * (batch > 1), b * (heads > 1), c * (rows > 1)
    return tensor.data_ptr(), _DTYPES[tensor.dtype], *strides


class CpuBackend:
    """Each kernel is a function of the extension, with its leading arguments already set."""

    def __init__(self, instruction_set: str | None = None) -> None:
        # Follow torch if it has been told to use an older one.
        cap = {"avx2": "avx2", "default": "portable"}.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
        own = instruction_sets()
        self.instruction_set = instruction_set or (cap if cap in own else None) or own[0]
        self._executor = native.instruction_sets()[self.instruction_set], _PARALLEL_FOR

    def _bind(self, function: Any, form: Form, *options: int) -> Any:
        dtypes = _DTYPES[form.dtype], _DTYPES[form.output_dtype]
        fusion = ACTIVATIONS[form.activation], *form.bias_axis
        return partial(function, *self._executor, *form.layout[:6], *dtypes, *fusion, *options)

    def dropout_forward(self, form: Form, masks: str) -> Kernel:
        sweep, frozen = self._bind(native.dropout_forward, form), form.frozen

        def kernel(
            key: Key,
            logit: Any,
            x: Tensor,
            y: Any,
            other: Any,
            bias: Any,
            residual: Any,
            flips: Any,
        ) -> None:
            sweep(
                key,
                logit if frozen else logit.data_ptr(),
                x.data_ptr(),
                0 if y is None else y.data_ptr(),
                0 if other is None else other.data_ptr(),
                0 if flips is None else flips.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0 if residual is None else residual.data_ptr(),
            )

        return kernel

    def dropout_backward(self, form: Form, wanted: Wanted) -> Kernel:
        sweep = self._bind(native.dropout_backward, form, ESTIMATORS[wanted.estimator])
        frozen = form.frozen

        def kernel(
            key: Key,
            logit: Any,
            grad_y: Tensor,
            x: Tensor,
            bias: Tensor | None,
            gap: Tensor | None,
            flips: Tensor | None,
            weight: Tensor | None,
            grad_x: Tensor | None,
            grad_logit: Tensor | None,
            grad_bias: Tensor | None,
        ) -> None:
            sweep(
                key,
                logit if frozen else logit.data_ptr(),
                grad_y.data_ptr(),
                x.data_ptr(),
                0 if grad_x is None else grad_x.data_ptr(),
                0 if gap is None else gap.data_ptr(),
                0 if flips is None else flips.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0 if grad_logit is None else grad_logit.data_ptr(),
                0 if grad_bias is None else grad_bias.data_ptr(),
            )

        return kernel

    def pick_flips(self, form: Form, variant: None) -> Kernel:
        pick = self._bind(native.pick_flips, form)
        return lambda *tensors: pick(*[0 if t is None else t.data_ptr() for t in tensors])

    def sample(self, form: SampleForm, backward: bool) -> Kernel:
        function = native.sample_backward if backward else native.sample_forward
        dtypes = _DTYPES[form.dtype], _DTYPES[form.variance_dtype]
        sweep = partial(function, *self._executor, form.numel, *dtypes)
        return lambda key, x, v, out: sweep(key, x.data_ptr(), v.data_ptr(), out.data_ptr())

    def variational_kl(self, form: KlForm, gradients: bool) -> Kernel:
        sweep, dtype = partial(native.variational_kl, *self._executor), _DTYPES[form.dtype]

        def kernel(
            weights: Any, log_sigma2s: Any, constants: Constants, kl: Tensor, *rest: Any
        ) -> None:
            for i, size in enumerate(form.sizes):
                inputs = weights[i].data_ptr(), log_sigma2s[i].data_ptr()
                outputs = (rest[0][i].data_ptr(), rest[1][i].data_ptr()) if gradients else (0, 0)
                sweep(size, dtype, *constants, *inputs, *outputs, kl.data_ptr(), i > 0)

        return kernel

    def attention(self, form: AttentionForm, backward: bool) -> Kernel:
        function = native.attention_backward if backward else native.attention_forward
        sweep = partial(function, *self._executor)

        def kernel(key: int, logit: float, *tensors: Any) -> None:
            query, keys, values, _, _, softmax = tensors[:6]
            batch, heads, queries, width = query.shape
            sizes = batch, heads, queries, keys.shape[2], width, values.shape[3]
            fields = [*sizes, heads // keys.shape[1], form.causal, form.scale]
            for tensor in tensors[:5]:
                fields += _heads(tensor)
            fields.append(softmax.data_ptr())
            for tensor in tensors[6:11] or (None,) * 5:
                fields += _heads(tensor)
            sweep(_ATTENTION.pack(*fields, tensors[11].data_ptr() if backward else 0, key, logit))

        return kernel
