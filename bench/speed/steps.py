"""Whole training steps, Adam included."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench import report
from bench.speed import results, timing
from bench.speed.eager import EagerDropout, eager_arm_loss

P = 0.1
CLASSES = 10
MakeDropout = Callable[[], nn.Module]


class Net(NamedTuple):
    stem: nn.Module  # Work before the first dropout, which ARM does not repeat.
    head: nn.Module
    input_shape: tuple[int, ...]


def _mlp(inputs: int, width: int, batch: int, dropout: MakeDropout) -> Net:
    head = [dropout(), nn.Linear(width, width), nn.ReLU(), dropout(), nn.Linear(width, CLASSES)]
    return Net(
        nn.Sequential(nn.Linear(inputs, width), nn.ReLU()), nn.Sequential(*head), (batch, inputs)
    )


def _cnn(dropout: MakeDropout) -> Net:
    head = nn.Sequential()
    for inputs, outputs in ((32, 64), (64, 128)):
        head.extend([dropout(), nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU()])
    head.extend([dropout(), nn.Flatten(), nn.Linear(128 * 8 * 8, CLASSES)])
    return Net(nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU()), head, (32, 3, 32, 32))


def _encoder(dropout: MakeDropout) -> Net:
    head = nn.Sequential(dropout())
    for _ in range(2):
        # Attention's own dropout is not a module, and is off for every contender.
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
        for name in ("dropout", "dropout1", "dropout2"):
            setattr(layer, name, dropout())
        head.append(layer)
    head.extend([nn.Flatten(), nn.Linear(64 * 256, CLASSES)])
    return Net(nn.Linear(32, 256), head, (16, 64, 32))


NETS: dict[str, Callable[[MakeDropout], Net]] = {
    "MLP 784-640-640-10, batch 256": partial(_mlp, 784, 640, 256),
    "small MLP 13-50-50-10, batch 32": partial(_mlp, 13, 50, 32),
    "CNN, 3 layers, batch 32 at 32 x 32": _cnn,
    "encoder, 2 layers of 256, 16 x 64 tokens": _encoder,
}


def _step(
    build: Callable[[MakeDropout], Net], dropout: MakeDropout, device: torch.device, arm: bool
) -> Callable[[], None]:
    torch.manual_seed(0)
    stem, head, shape = build(dropout)
    model = nn.Sequential(stem, head).to(device)
    eager = [module for module in model.modules() if isinstance(module, EagerDropout)]
    # The tiny learning rate keeps the net from fitting its one batch, and so from reaching
    # denormal gradients, which are slow.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-7, fused=True)
    x, y = torch.randn(shape, device=device), torch.randint(CLASSES, shape[:1], device=device)

    def losses(h: Tensor) -> Tensor:
        return F.cross_entropy(head(h), y, reduction="none")

    def step() -> None:
        h = stem(x)
        if not arm:
            loss = F.cross_entropy(head(h), y)
        elif eager:
            loss = eager_arm_loss(eager, partial(losses, h))
        else:
            loss = lbd.arm_loss(model, partial(losses, h))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _compiled_dropout() -> nn.Module:
    layer = nn.Dropout(P)
    return torch.compile(layer, dynamic=False)  # type: ignore[return-value]


def run(arguments: Namespace) -> None:
    device = timing.pick_device(arguments)
    smoke = arguments.preset == "smoke"
    names = report.select(NETS, arguments.only or (["small"] if smoke else None))
    report.make_folder(arguments.out)
    settings: dict[str, tuple[MakeDropout, bool]] = {
        results.STOCK: (partial(nn.Dropout, P), False),
        "lbd frozen": (partial(lbd.LearnableDropout, P, learn=False), False),
        "lbd one pass": (partial(lbd.LearnableDropout, P), False),
        "lbd ARM": (partial(lbd.LearnableDropout, P), True),
        "eager ARM": (partial(EagerDropout, P), True),
        "no dropout": (nn.Identity, False),
    }
    if not smoke:
        settings["compiled dropout"] = (_compiled_dropout, False)
    rows = []
    for threads, name in timing.settings(names, device, arguments.threads):
        steps: timing.Contenders = {
            who: _step(NETS[name], make, device, arm) for who, (make, arm) in settings.items()
        }
        rows.append(results.Row(name, threads, timing.measure(steps, device, arguments.preset)))
    results.write(arguments, "steps", "Whole training steps", device, rows)
