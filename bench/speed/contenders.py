"""The ways of training with dropout that the step benchmarks compare."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lbd
from bench.models import dropouts
from bench.models.base import MakeDropout, Net, Spot
from bench.speed.eager import EagerDropout, eager_arm_loss
from bench.speed.results import STOCK
from bench.speed.workloads import Workload

Objective = Callable[[Net, Tensor, Tensor], Tensor]
_KL_WEIGHT = 1e-5


def plain(model: Net, x: Tensor, y: Tensor) -> Tensor:
    return model.losses(model.prefix(x), y).mean()


def two_passes(model: Net, x: Tensor, y: Tensor, **setting: Any) -> Tensor:
    features = model.prefix(x)
    return lbd.arm_loss(model, lambda: model.losses(features, y), **setting)


def _prefix_inside(model: Net, x: Tensor, y: Tensor) -> Tensor:
    return lbd.arm_loss(model, lambda: model.losses(model.prefix(x), y))


def _eager_arm(model: Net, x: Tensor, y: Tensor) -> Tensor:
    layers = [module for module in model.modules() if isinstance(module, EagerDropout)]
    return eager_arm_loss(layers, partial(model.losses, model.prefix(x), y))


def _eager(spot: Spot) -> nn.Module:
    shape = (spot.features or 1,) + (1, 1) * spot.channels
    return EagerDropout(spot.p, shape, spot.channels)


def _compiled(spot: Spot) -> Any:
    return torch.compile(dropouts.stock_layer(spot), dynamic=False)


class _Packaged(nn.Module):
    """The ``concretedropout`` package's mask, which has one rate, without its regulariser."""

    def __init__(self, spot: Spot) -> None:
        from concretedropout import pytorch as package

        super().__init__()
        kind = package.ConcreteDropout2D if spot.channels else package.ConcreteLinearDropout
        self.layer = kind(init_min=spot.p, init_max=spot.p)

    def forward(self, x: Tensor) -> Tensor:
        self.layer.p = self.layer.p_logit.sigmoid()
        with x.device:
            # It works in place, which the backward of a ReLU or a softmax before it forbids.
            return self.layer.spatial_concrete_dropout(x.clone())


class Contender(NamedTuple):
    dropout: MakeDropout
    objective: Objective = plain
    kl: bool = False


def unbiased(**setting: Any) -> Contender:
    return Contender(dropouts.learned, partial(two_passes, **setting), kl=True)


FLIP, BETWEEN = "lbd flip", "lbd flip, a step without a second pass"
CONTENDERS = {
    STOCK: Contender(dropouts.stock),
    "no dropout": Contender(dropouts.none),
    "lbd frozen": Contender(dropouts.frozen),
    "lbd one pass": Contender(dropouts.learned, kl=True),
    "lbd one pass, neighbours fused": Contender(dropouts.fused, kl=True),
    "lbd ARM": unbiased(),
    "lbd ARM, prefix in the closure": Contender(dropouts.learned, _prefix_inside, kl=True),
    FLIP: unbiased(estimator="flip"),
    BETWEEN: unbiased(estimator="flip", every=2, step=1),
    "Concrete": Contender(dropouts.concrete, kl=True),
    "Gaussian": Contender(dropouts.gaussian, kl=True),
    "concretedropout": Contender(dropouts.where_learned(_Packaged)),
    "eager ARM": Contender(dropouts.where_learned(_eager), _eager_arm),
    "compiled dropout": Contender(dropouts.where_learned(_compiled)),
}


def available(names: Iterable[str]) -> dict[str, Contender]:
    absent = "" if importlib.util.find_spec("concretedropout") else "concretedropout"
    return {name: CONTENDERS[name] for name in names if name != absent}


def _step(
    model: Net, contender: Contender, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor
) -> None:
    loss = contender.objective(model, x, y)
    if contender.kl:
        loss = torch.add(loss, lbd.kl_divergence(model), alpha=_KL_WEIGHT)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def steps(
    workload: Workload, contenders: Mapping[str, Contender], device: torch.device
) -> dict[str, Callable[[], None]]:
    """Return a training step for each contender. They share a batch, weights and Adam's moments,
    so that none is luckier than another in where those lie in memory.
    """
    x, y = (tensor.to(device) for tensor in workload.draw(workload.batch))
    stock = workload.build(dropouts.stock).to(device)
    moments = torch.optim.Adam(stock.parameters()).state
    calls: dict[str, Callable[[], None]] = {}
    for name, contender in contenders.items():
        model = workload.build(contender.dropout).to(device)
        model.load_state_dict(stock.state_dict(keep_vars=True), strict=False, assign=True)
        # The tiny learning rate keeps the net from fitting its one batch, and so from reaching
        # denormal gradients, which are slow.
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-7, fused=True)
        optimizer.state = moments
        calls[name] = partial(_step, model, contender, optimizer, x, y)
    return calls
