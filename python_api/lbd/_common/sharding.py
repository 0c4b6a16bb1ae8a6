"""Parameters that FSDP2 has sharded."""

import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lbd_kernels import torch_private


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and seldom needed.
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp(model: nn.Module) -> bool:
    return any(map(torch_private.is_fsdp_module, model.modules()))


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor, with its gradient. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def split_dims(tensor: Any) -> set[int]:
    return {placement.dim for placement in tensor.placements if not placement.is_replicate()}


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """Return this rank's part of a tensor that every rank holds whole."""
    from torch.distributed.tensor import distribute_tensor

    mesh = like.device_mesh
    return distribute_tensor(tensor, mesh, like.placements, src_data_rank=None).to_local()


def sum_over_ranks(terms: Sequence[tuple[Tensor, Any]]) -> list[Tensor]:
    """Add up scalars, each computed from this rank's part of the parameter beside it.

    The values are totals over all ranks, by one reduction for each mesh. The gradients stay
    local, since no other rank holds those parts.
    """
    groups: dict[tuple[Any, tuple[int, ...]], Tensor] = {}
    for term, parameter in terms:
        axes = tuple(i for i, p in enumerate(parameter.placements) if not p.is_replicate())
        key = parameter.device_mesh, axes
        groups[key] = groups[key] + term if key in groups else term
    totals = []
    for (mesh, axes), local in groups.items():
        total = local.detach().to(mesh.device_type, copy=True)
        for axis in axes:
            dist.all_reduce(total, group=mesh.get_group(axis))
        totals.append(total + (local - local.detach()))
    return totals
