"""The C++ kernels as a backend. Importing this fails if they were not built."""

import ctypes
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lbd_kernels._C as native
from lbd_kernels._dropout.options import ACTIVATIONS, ESTIMATORS, Evidence, Fused
from lbd_kernels._layout import Layout

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ONE_PASS = ESTIMATORS["one-pass"]


def _find_parallel_for() -> int:
    """Return the address of torch's parallel loop, part of its stable C interface since 2.10.

    Calling it, rather than linking OpenMP, puts the kernels on torch's own threads whichever
    compiler built them.
    """
    library = torch._C.__file__  # A look-up here also searches the libraries that it links.
    if sys.platform == "win32":
        library = str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll")
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise ImportError(f"torch {torch.__version__} has no torch_parallel_for") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_PARALLEL_FOR = _find_parallel_for()


def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor runs, fastest first."""
    return list(native.instruction_sets())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _neighbours(fused: Fused, layout: Layout) -> tuple[int, ...]:
    bias, residual = _address(fused.bias), _address(fused.residual)
    return ACTIVATIONS[fused.activation], bias, *fused.bias_axis(layout), residual


class CpuBackend:
    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or instruction_sets()[0]
        self._number = native.instruction_sets()[self.instruction_set]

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
        dtype = _DTYPES[x.dtype]
        native.dropout_forward(
            self._number,
            _PARALLEL_FOR,
            layout,
            dtype,
            dtype if fused is None or fused.residual is None else _DTYPES[fused.residual.dtype],
            key.data_ptr(),
            keep_logit if isinstance(keep_logit, float) else keep_logit.data_ptr(),
            x.data_ptr(),
            0 if y is None else y.data_ptr(),
            0 if antithetic is None else antithetic.data_ptr(),
            0 if flips is None else flips.data_ptr(),
            fused and _neighbours(fused, layout),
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
        estimator, gap, flips, weight = evidence
        native.dropout_backward(
            self._number,
            _PARALLEL_FOR,
            layout,
            _DTYPES[x.dtype],
            _DTYPES[grad_y.dtype],
            key.data_ptr(),
            keep_logit if isinstance(keep_logit, float) else keep_logit.data_ptr(),
            0 if grad_logit is None else grad_logit.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
            grad_y.data_ptr(),
            x.data_ptr(),
            0 if grad_x is None else grad_x.data_ptr(),
            ESTIMATORS[estimator],
            0 if gap is None else gap.data_ptr(),
            0 if flips is None else flips.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            fused and _neighbours(fused, layout),
        )

    def bind(self, layout: Layout, dtype: torch.dtype) -> tuple[Any, Any]:
        """Return the plain forward and the one-pass backward, with most of their arguments set."""
        lead = self._number, _PARALLEL_FOR, layout, _DTYPES[dtype], _DTYPES[dtype]
        sweep, sweep_back = (
            partial(kernel, *lead) for kernel in (native.dropout_forward, native.dropout_backward)
        )

        def forward(key: Tensor, logit_or_address: float, x: Tensor, y: Tensor) -> None:
            sweep(key.data_ptr(), logit_or_address, x.data_ptr(), y.data_ptr(), 0, 0, None)

        def backward(
            key: Tensor, logit: Tensor, grad_logit: Tensor, grad_y: Tensor, x: Tensor, grad_x: Any
        ) -> None:
            sweep_back(
                key.data_ptr(),
                logit.data_ptr(),
                grad_logit.data_ptr(),
                0,
                grad_y.data_ptr(),
                x.data_ptr(),
                0 if grad_x is None else grad_x.data_ptr(),
                _ONE_PASS,
                0,
                0,
                0,
                None,
            )

        return forward, backward

    def sample_forward(self, mean: Tensor, variance: Tensor, key: Tensor, y: Tensor) -> None:
        native.sample_forward(*self._sampling(mean, variance, key, y))

    def sample_backward(
        self, grad_y: Tensor, variance: Tensor, key: Tensor, grad_variance: Tensor
    ) -> None:
        native.sample_backward(*self._sampling(grad_y, variance, key, grad_variance))

    def _sampling(self, x: Tensor, variance: Tensor, key: Tensor, out: Tensor) -> tuple[int, ...]:
        return (
            self._number,
            _PARALLEL_FOR,
            key.data_ptr(),
            x.numel(),
            _DTYPES[x.dtype],
            _DTYPES[variance.dtype],
            x.data_ptr(),
            variance.data_ptr(),
            out.data_ptr(),
        )

    def variational_kl(
        self,
        weight: Tensor,
        log_sigma2: Tensor,
        constants: tuple[float, float, float],
        kl: Tensor,
        grad_weight: Tensor | None,
        grad_log_sigma2: Tensor | None,
    ) -> None:
        native.variational_kl(
            self._number,
            _PARALLEL_FOR,
            weight.numel(),
            _DTYPES[weight.dtype],
            *constants,
            weight.data_ptr(),
            log_sigma2.data_ptr(),
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_log_sigma2 is None else grad_log_sigma2.data_ptr(),
            kl.data_ptr(),
        )
