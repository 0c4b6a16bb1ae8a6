"""Exempting the rates from FSDP2's mixed precision.

Its policy covers a whole group of parameters. A group for each dropout would cost three small
collectives a step, and could not part ``log_sigma2`` from its weight. So this overrides two methods
of FSDP2's private record of a parameter. Should they stop working, the layers raise.
"""

import functools
from typing import Any

from torch import nn

from lbd._objective.optim import param_groups
from lbd_kernels import torch_private


@functools.cache
def _uncast(base: type) -> type:
    class Uncast(base):
        def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
            super().init_dtype_attrs(*args, **kwargs)
            self._group_dtype, self.param_dtype = self.param_dtype, None  # type: ignore[has-type]

        def init_unsharded_param(self) -> None:
            super().init_unsharded_param()
            # A group's gradients are reduced together, and must have one dtype.
            if self._group_dtype not in (None, self._unsharded_param.grad_dtype):
                self._unsharded_param.grad_dtype = self._group_dtype

    return Uncast


def _records(model: nn.Module) -> list[Any]:
    records = []
    for module in model.modules():
        if torch_private.is_fsdp_module(module):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            records += [record for group in filter(None, groups) for record in group.fsdp_params]
    return records


def keep_float32(model: nn.Module) -> None:
    """Keep the rates in float32 under FSDP2, whatever its ``MixedPrecisionPolicy`` casts.

    Call it after the last ``fully_shard``, and before the first forward pass.
    """
    records = _records(model)
    if not records:
        raise ValueError(
            f"keep_float32 found no sharded parameter in this {type(model).__name__}. "
            "Call it after fully_shard. Without FSDP2 the rates stay in float32 by themselves."
        )
    rates = set(param_groups(model)[1]["params"])
    new = [
        record
        for record in records
        if getattr(record._module_info.module, record._module_info.param_name) in rates
        and type(record).__name__ != "Uncast"
    ]
    if any(hasattr(record, "orig_dtype") for record in new):
        raise RuntimeError(
            "keep_float32 was called after the model had run. Call it straight after fully_shard."
        )
    for record in new:
        record.__class__ = _uncast(record.__class__)
