"""The summed KL of variational weights by each route, with its autograd.

Forward writes both gradients in the sweep that sums the KL, and backward only scales them. They
stay in float32 until then: unscaled, they can overflow float16.

A GPU takes all of a model's weights as one batch, whose gradients lie in two pools. The launches
then do not grow with the number of layers. A CPU takes each weight alone: autograd can add to such
a gradient in place, and the allocator reuses its memory.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lbd_kernels import reference
from lbd_kernels._ops.variational.form import KL_CONSTANTS, Constants, KlForm
from lbd_kernels._ops.variational.kernels import KL
from lbd_kernels._runtime import choice, gate, keys, race
from lbd_kernels._runtime.gate import admit
from lbd_kernels._runtime.layout import make_layout
from lbd_kernels._runtime.race import TORCH, Contest, Step, short_name, size_class
from lbd_kernels._runtime.routes import DIRECT, REGISTERED, dispatcher, route
from lbd_kernels._runtime.torch_private import bare_apply, graph_is_kept

_Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # A weight's shape, and its dense strides.


def _geometry(weight: Tensor) -> _Geometry:
    layout = make_layout(weight.shape, weight.stride())
    return layout.shape, layout.strides


def _offsets(geometries: Sequence[_Geometry]) -> list[int]:
    """Return where each gradient starts in a pool, on a multiple of 16 bytes, and the last ends."""
    sizes = [(torch.Size(shape).numel() + 3) // 4 * 4 for shape, _ in geometries]
    return [*itertools.accumulate(sizes, initial=0)]


def _new_pool(like: Tensor, geometries: Sequence[_Geometry]) -> Tensor:
    if len(geometries) == 1:
        return like.new_empty_strided(*geometries[0])
    return like.new_empty(_offsets(geometries)[-1])


def _parts(pool: Tensor, geometries: Sequence[_Geometry]) -> list[Tensor]:
    if len(geometries) == 1:
        return [pool]
    places = zip(geometries, _offsets(geometries), strict=False)
    return [pool.as_strided(*geometry, offset) for geometry, offset in places]


@functools.lru_cache(maxsize=4096)
def _slots(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[gate.Slot, gate.Slot]:
    dense, wide = make_layout(shape, strides).strides, torch.promote_types(dtype, torch.float32)
    weight = gate.Slot("a variational layer's weight", shape, dense, dtype, device)
    return weight, gate.Slot("log_sigma2", shape, dense, wide, device)


def _launch(
    weights: Sequence[Tensor], log_sigma2s: Sequence[Tensor], constants: Constants, gradients: bool
) -> tuple[list[Tensor], list[_Geometry]]:
    """Return the KL, followed with ``gradients`` by their two pools, and the pools' contents."""
    dtype, device = weights[0].dtype, weights[0].device
    slots = [_slots(weight.shape, weight.stride(), dtype, device) for weight in weights]
    weights = [admit(t, slot) for t, (slot, _) in zip(weights, slots, strict=True)]
    log_sigma2s = [admit(t, slot) for t, (_, slot) in zip(log_sigma2s, slots, strict=True)]
    geometries = [(slot.shape, slot.strides) for slot, _ in slots]
    kl = log_sigma2s[0].new_empty(())
    pools = [_new_pool(kl, geometries) for _ in range(2 * gradients)]
    outputs: Any = [_parts(pool, geometries) for pool in pools] or [None, None]
    form = KlForm(tuple([weight.numel() for weight in weights]), device, dtype)
    kernel = choice.bind(choice.chosen, KL, form, gradients)
    kernel(weights, log_sigma2s, constants, kl, *outputs)
    return [kl, *pools], geometries


@torch.library.custom_op("lbd::variational_kl", mutates_args=())
def _kl_op(
    weights: list[Tensor], log_sigma2s: list[Tensor], constants: list[float], gradients: bool
) -> list[Tensor]:
    k1, k2, k3 = constants
    return _launch(weights, log_sigma2s, (k1, k2, k3), gradients)[0]


@_kl_op.register_fake
def _fake_kl(weights: list[Tensor], log_sigma2s: Any, constants: Any, gradients: bool) -> Any:
    kl = weights[0].new_empty((), dtype=torch.promote_types(weights[0].dtype, torch.float32))
    return [kl, *[_new_pool(kl, [*map(_geometry, weights)]) for _ in range(2 * gradients)]]


class _Kl(Function):
    """The tensors are the weights, and then as many ``log_sigma2``."""

    @staticmethod
    def forward(ctx: Any, constants: Constants, way: str, *tensors: Tensor) -> Tensor:
        weights, log_sigma2s = _halves(tensors)
        if way == DIRECT:
            (kl, *pools), ctx.geometries = _launch(weights, log_sigma2s, constants, True)
        else:
            kl, *pools = _kl_op(weights, log_sigma2s, constants, True)
            ctx.geometries = [_geometry(weight) for weight in weights]
        ctx.constants, ctx.way = constants, way
        ctx.save_for_backward(*pools, *map(gate.savable, tensors))
        return kl

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, geometries = ctx.saved_tensors, ctx.geometries
        pools, tensors = saved[:2], saved[2:]
        gate.require_memory(grad, "the KL's gradient")
        if torch.is_grad_enabled():  # create_graph
            grad = gate.savable(grad)
            for tensor in tensors:
                gate.require_memory(tensor, "a variational layer's parameter")
            pairs = zip(*_halves(tensors), strict=True)
            found = [reference.kl_backward(*pair, constants=ctx.constants) for pair in pairs]
            return None, None, *[pair[i] * grad for i in (0, 1) for pair in found]
        for pool in pools:
            gate.require_memory(pool, "the KL's saved gradient")
        # In place where nothing else holds the pools, or will read them again.
        ours = ctx.way == route((grad, *pools)) == DIRECT and gate.has_memory(grad, 0)
        scale: Any = Tensor.mul_ if ours and not graph_is_kept() else Tensor.mul
        by_weight, by_log_sigma2 = scale(pools[0], grad).to(tensors[0].dtype), scale(pools[1], grad)
        return None, None, *_parts(by_weight, geometries), *_parts(by_log_sigma2, geometries)


_apply = bare_apply(_Kl)


def _halves(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(tensors[: len(tensors) // 2]), list(tensors[len(tensors) // 2 :])


def _trains(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _direct(constants: Constants, tensors: Any) -> Tensor:
    if _trains(tensors):
        return _apply(constants, DIRECT, *tensors)
    return _launch(*_halves(tensors), constants, False)[0][0]


def _registered(constants: Constants, tensors: Any) -> Tensor:
    if _trains(tensors):
        return _Kl.apply(constants, REGISTERED, *tensors)
    return _kl_op(*_halves(tensors), constants, False)[0]


def _composed(constants: Constants, tensors: Any) -> Tensor:
    pairs = zip(*_halves(tensors), strict=True)
    return torch.stack([reference.kl_forward(*p, constants=constants).sum() for p in pairs]).sum()


# The compiler's own code would take launches for each layer.
_dispatch = dispatcher(
    ["a variational layer's parameter"], _direct, _registered, _composed, fuses=False
)


@dataclass(frozen=True)
class KlContest(Contest):
    layers: int
    numel: int

    def __str__(self) -> str:
        sizes = f"from {self.numel:,} weights, in layers from {self.layers}"
        return f"KL, {short_name(self.dtype)}, {sizes}"

    def entrants(self) -> dict[str, Step]:
        dtypes = [self.dtype] * self.layers + [torch.float32] * self.layers
        leaves = [self.ones(self.numel // self.layers, dtype=dtype) for dtype in dtypes]
        constants = KL_CONSTANTS["2016"]
        return {
            TORCH: lambda: torch.autograd.grad(_composed(constants, leaves), leaves),
            "lbd": lambda: torch.autograd.grad(_dispatch(leaves, constants), leaves),
        }


def _batch_kl(weights: list[Tensor], log_sigma2s: list[Tensor], constants: Constants) -> Tensor:
    first, tensors = weights[0], (*weights, *log_sigma2s)
    if not (torch.compiler.is_dynamo_compiling() or choice.chosen) and race.can_enter(first):
        sizes = size_class(len(weights), 4), size_class(sum(map(Tensor.numel, weights)), 2**24)
        if race.torch_wins(KlContest(first.device, first.dtype, *sizes)):
            return _composed(constants, tensors)
    return _dispatch(tensors, constants)


def variational_kl(pairs: Sequence[tuple[Tensor, Tensor]], constants: Constants) -> list[Tensor]:
    """Take weights with their ``log_sigma2``. Return scalars that add up to the KL of them all."""
    batches: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    totals = []
    for i, (weight, log_sigma2) in enumerate(pairs):
        device = weight.device
        if weight.shape != log_sigma2.shape or device != log_sigma2.device:
            a, b = ((tuple(x.shape), x.device) for x in (weight, log_sigma2))
            raise ValueError(
                f"The weight is {a} but log_sigma2 is {b}. "
                "Give log_sigma2 the shape and the device of the weight."
            )
        if not weight.numel():  # An empty shard still needs a gradient.
            totals.append(weight.sum() + log_sigma2.sum())
            continue
        batch = batches.setdefault((device, weight.dtype) if keys.is_gpu(device) else i, ([], []))
        # The compiler cannot pass one tensor twice to an autograd function.
        if torch.compiler.is_dynamo_compiling():
            weight, log_sigma2 = weight.view_as(weight), log_sigma2.view_as(log_sigma2)
        batch[0].append(weight)
        batch[1].append(log_sigma2)
    return totals + [_batch_kl(*batch, constants) for batch in batches.values()]
