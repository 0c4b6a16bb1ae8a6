"""Training one task's model to one size, in one way."""

import copy
import io
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lbd
from bench.compress.peers import Peer
from bench.compress.tasks import Task
from bench.grid.data import Data, Examples
from bench.papers.training import Training
from bench.speed import memory
from lbd._sparsifying.schedule import Schedule

DENSE, OURS = "Dense", "Sparsifier"


class Way(NamedTuple):
    method: str  # DENSE, OURS or a peer's name.
    keep: float = 1.0


def _convert(model: nn.Module, task: Task) -> list[str]:
    options = {"group_sparsity": task.groups}
    return list(
        lbd.convert(model, "variational", include=task.include, layer_options=options).converted
    )


def prepare(task: Task, data: Data, way: Way) -> tuple[Training, list[str]]:
    """Return the training, and the names of the layers whose weights are counted."""
    model, (x, y), schedule = task.net(data, task.smoke).train(), data.train, task.schedule
    names = _convert(model if way.method == OURS else copy.deepcopy(model), task)
    if way.method == DENSE:
        schedule = replace(schedule, lr=task.dense_lr or schedule.lr)
    cutter: Any = None

    def loss(indices: Tensor, step: int) -> Tensor:
        fit = F.cross_entropy(model(x[indices]), y[indices])
        return fit if cutter is None else fit + cutter.penalty()

    training = Training(model, loss, len(y), schedule)
    if way.method == OURS:
        cutter = lbd.Sparsifier(model, keep=way.keep, total_steps=training.total)
    elif way.method != DENSE:
        layers = [*map(model.get_submodule, names)]
        cutter = Peer(way.method, model, layers, x[:2], Schedule(way.keep, training.total))
        training.optimizer.register_step_pre_hook(lambda *_: cutter.before_update())
    if cutter is not None:
        training.optimizer.register_step_post_hook(lambda *_: cutter.step())
    return training, names


@torch.no_grad()
def accuracy(model: nn.Module, examples: Examples) -> float:
    guesses = torch.cat([model.eval()(x).argmax(1) for x in examples[0].split(100)])
    return (guesses == examples[1]).double().mean().item()


def run(task: Task, data: Data, way: Way, seed: int, file: Path) -> dict[str, Any]:
    """Every score is that of the small model, read back from ``file``."""
    memory.keep_freed_memory()
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # Adam's moments for dead weights decay into subnormal numbers.
    training, names = prepare(task, data, way)
    training.run()
    model = training.model
    weights = sum(model.get_parameter(f"{name}.weight").numel() for name in names)
    if way.method != DENSE:
        if way.method != OURS:  # Convert it so that prune can narrow it. Only zeros are pruned.
            options = {"threshold": math.inf}
            lbd.convert(model, "variational", include=task.include, layer_options=options)
        model, _ = lbd.prune(model, example_inputs=data.train[0][:4])
    lbd.save_pruned(model, file)
    model = lbd.load_pruned(task.net(data, task.smoke), file)
    torch.save(model.state_dict(), plain := io.BytesIO())
    kept = sum(int(model.get_parameter(f"{name}.weight").count_nonzero()) for name in names)
    return {
        "accuracy": accuracy(model, data.test),
        "kept": kept / weights,
        "parameters": sum(p.numel() for p in model.parameters()),
        "torch_bytes": plain.tell(),
        "compact_bytes": file.stat().st_size,
    }
