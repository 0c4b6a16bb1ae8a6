"""Training a LeNet on MNIST: dense, or with variational dropout and then pruned."""

import functools
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench.lenets import NETS
from bench.papers.mnist import Split


@dataclass(frozen=True)
class Recipe:
    net: str
    method: str  # "dense", "weights" or "groups"
    epochs: int
    seed: int
    batch: int = 200
    dense_lr: float = 0.001
    lr: float = 0.004
    rate_lr: float = 0.02
    warm_up: float = 0.15  # The share of the steps over which the KL's weight rises to 1.

    def build(self) -> nn.Module:
        if self.method == "dense":
            return NETS[self.net](nn.Linear, nn.Conv2d)

        def layer(kind: Any, inputs: int, outputs: int, *kernel: int) -> nn.Module:
            # The last layer has no groups, so that no class is removed.
            if self.method == "groups" and outputs != 10:
                return kind(inputs, outputs, *kernel, group_sparsity=True)
            return kind(inputs, outputs, *kernel, threshold=3, prune_in_training=True)

        kinds = lbd.VariationalLinear, lbd.VariationalConv2d
        return NETS[self.net](*(functools.partial(layer, kind) for kind in kinds))


def _train(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    dense = recipe.method == "dense"
    groups = lbd.param_groups(model, rate_lr=recipe.rate_lr)
    optimizer = torch.optim.Adam(groups, lr=recipe.dense_lr if dense else recipe.lr, fused=True)
    steps = recipe.epochs * math.ceil(len(x) / recipe.batch)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(recipe.epochs):
        for batch in torch.randperm(len(x)).split(recipe.batch):
            loss = F.cross_entropy(model(x[batch]), y[batch])
            if not dense:
                weight = min(1, schedule.last_epoch / (recipe.warm_up * steps))
                loss = loss + weight * lbd.kl_divergence(model) / len(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def _predict(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in x.split(500)])


def _torch_bytes(model: nn.Module) -> int:
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return file.tell()


def train_and_score(data: Split, recipe: Recipe, file: Path) -> dict[str, Any]:
    """Return the figures of the final model. A pruned one is also saved to ``file``."""
    torch.manual_seed(recipe.seed)
    torch.set_flush_denormal(True)  # Adam's moments for dead weights decay into subnormal numbers.
    x, test_x = (torch.tensor(pixels) / 255 for pixels in (data.train_x, data.test_x))
    x, test_x = x - x.mean(0), test_x - x.mean(0)
    model = recipe.build()
    _train(model, x, torch.tensor(data.train_y), recipe)

    logits = _predict(model, test_x)
    result = {"weights_before": _count(model, torch.numel)}
    if recipe.method != "dense":
        model, _ = lbd.prune(model)
        lbd.save_pruned(model, file)
        model = lbd.load_pruned(recipe.build(), file)
        logits, before = _predict(model, test_x), logits
        torch.testing.assert_close(logits, before, rtol=1e-3, atol=1e-3)
    return result | {
        "error": (logits.argmax(1) != torch.tensor(data.test_y)).double().mean().item(),
        "weights": _count(model, torch.count_nonzero),
        "widths": [len(weight) for weight in _weights(model)],
        "torch_bytes": _torch_bytes(model),
        "compact_bytes": None if recipe.method == "dense" else file.stat().st_size,
    }


def _weights(model: nn.Module) -> list[Tensor]:
    return [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def _count(model: nn.Module, count: Any) -> int:
    return sum(int(count(weight)) for weight in _weights(model))
