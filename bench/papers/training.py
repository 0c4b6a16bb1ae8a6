"""The training loop that the experiments share. It resumes exactly, from the end of an epoch."""

import copy
import math
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import lbd
from bench.report import BenchError

_SAVE_SECONDS = 30
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Adam": partial(torch.optim.Adam, fused=True),
    "RMSProp": partial(torch.optim.RMSprop, alpha=0.995, foreach=True),
}


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch: int
    lr: float
    rate_lr: float
    optimizer: str = "Adam"
    cosine: bool = False  # Both rise over the first tenth of the steps, and then fall to zero.
    most_steps: int | None = None


@dataclass
class History:
    """The lists have an entry for each epoch."""

    loss: list[float] = field(default_factory=list)
    rates: list[dict[str, float]] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    seconds: float = 0.0  # In steps alone.


class Training:
    """Minimises ``loss(indices, step)`` over shuffled batches of the indices below ``examples``."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Tensor, int], Tensor],
        examples: int,
        schedule: Schedule,
    ) -> None:
        self.model, self.loss, self.examples, self.schedule = model, loss, examples, schedule
        self.device = next(model.parameters()).device
        self.batch = min(schedule.batch, examples)
        self.total = schedule.epochs * (examples // self.batch)  # A short last batch is left out.
        self.total = min(self.total, schedule.most_steps or self.total)
        groups = lbd.param_groups(model, rate_lr=schedule.rate_lr)
        self.optimizer = _OPTIMIZERS[schedule.optimizer](groups, lr=schedule.lr)
        self.steps, self.history = 0, History()
        self._best: dict[str, Any] | None = None

    def _lr_factor(self) -> float:
        if not self.schedule.cosine:
            return 1.0
        rise = min(10 * (self.steps + 1) / self.total, 1)
        return rise * (1 + math.cos(math.pi * self.steps / self.total)) / 2

    def step(self, indices: Tensor) -> Tensor:
        rates = self.schedule.lr, self.schedule.rate_lr
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = lr * self._lr_factor()
        loss = self.loss(indices, self.steps)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.detach()

    def batches(self) -> tuple[Tensor, ...]:
        """Draw the next epoch's."""
        count = min(self.examples // self.batch, self.total - self.steps)
        return torch.randperm(self.examples).split(self.batch)[:count]

    def _epoch(self, after_step: Callable[[], object] | None, progress: Any) -> None:
        start, losses = time.perf_counter(), []
        self.model.train()
        for indices in self.batches():
            losses.append(self.step(indices))
            if after_step is not None:
                after_step()
            progress.update()
        self.history.loss.append(loss := torch.stack(losses).mean().item())
        self.history.seconds += time.perf_counter() - start
        self.history.rates.append(lbd.integrations.drop_rates(self.model))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if not math.isfinite(loss):
            raise BenchError(
                f"The loss became {loss} by step {self.steps:,}. Lower the recipe's learning rate."
            )

    def run(
        self,
        checkpoint: Path | None = None,
        *,
        validate: Callable[[], float] | None = None,
        after_step: Callable[[], object] | None = None,
    ) -> History:
        """Train to the end. With ``validate``, the model ends as in its highest-scoring epoch."""
        if checkpoint is not None and checkpoint.exists():
            self._load(checkpoint)
        saved, scores = time.monotonic(), self.history.validation
        name = checkpoint.stem.rpartition("-")[0] if checkpoint else None
        line = 1 + sum(multiprocessing.current_process()._identity)
        options: dict[str, Any] = {"delay": 5, "mininterval": 5, "leave": False, "position": line}
        options["disable"] = None  # Quiet unless the output is a terminal.
        with tqdm(None, name, self.total, initial=self.steps, unit="step", **options) as progress:
            while self.steps < self.total:
                self._epoch(after_step, progress)
                if validate is not None:
                    scores.append(validate())
                    if scores[-1] >= max(scores):
                        self._best = copy.deepcopy(self.model.state_dict())
                if checkpoint is not None and time.monotonic() - saved >= _SAVE_SECONDS:
                    self._save(checkpoint)
                    saved = time.monotonic()
        if self._best is not None:
            self.model.load_state_dict(self._best)
        return self.history

    def _generators(self) -> list[Any]:
        return [torch] + [torch.get_device_module(self.device)] * (self.device.type != "cpu")

    def _save(self, file: Path) -> None:
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": [module.get_rng_state() for module in self._generators()],
            "steps": self.steps,
            "history": asdict(self.history),
            "best": self._best,
        }
        torch.save(state, scratch := file.with_suffix(".part"))
        scratch.replace(file)

    def _load(self, file: Path) -> None:
        try:
            state = torch.load(file, map_location="cpu")
        except Exception as error:  # What torch raises depends on where the damage is.
            raise BenchError(f"{file} is damaged. Delete it to start that run again.") from error
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for module, rng in zip(self._generators(), state["random"], strict=False):
            module.set_rng_state(rng)
        self.steps, self._best = state["steps"], state["best"]
        self.history = History(**state["history"])
