"""The runs of one task and seed: the searches over fixed rates, and the ways to learn them."""

from pathlib import Path
from typing import Any

import optuna

from bench.grid import trials
from bench.grid.tasks import TASKS, Task
from bench.grid.trials import START, Way
from bench.papers import runs

GRID, OPTUNA, DEFAULT = "Grid of five", "Optuna, five trials", "Default rate"
TUNED, PER_LAYER, AVERAGED = "Tuned", "Tuned per layer", 'Tuned for "average"'
FIXED = "One fixed rate"
RIVALS = {"Paper's regulariser": "ARM", "Concrete": "Concrete"}
_TRIALS = 5
Run = dict[str, Any]


def _optuna(task: Task, seed: int, train: Any) -> list[Run]:
    """It searches the grid's range. By default its first ten trials would all be random."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed))
    spacing: dict[str, Any] = {"log": True} if task.is_regression else {"step": 0.05}
    tried = []
    for _ in range(_TRIALS):
        trial = study.ask()
        p = trial.suggest_float("p", min(task.rates), max(task.rates), **spacing)
        tried.append(train(Way("fixed", round(p, 4))))
        study.tell(trial, tried[-1]["validation_nll"])
    return tried


def _best(tried: list[Run]) -> Run:
    """Each score comes from the run that is best by that same score on validation data."""

    def pick(score: str) -> Run:
        return min(tried, key=lambda run: run[f"validation_{score}"])

    scores = [s for s in ("scaled_nll", "averaged_nll") if all(s in run for run in tried)]
    return pick("nll") | {score: pick(score)[score] for score in scores}


class Trainer:
    """Trains a task's net in any way, or finds that run's result in ``folder``."""

    def __init__(self, name: str, smoke: bool, data: Path, seed: int, folder: Path) -> None:
        self.task = TASKS[name].for_smoke() if smoke else TASKS[name]
        self.data, self.seed, self.folder = self.task.load(data, seed), seed, folder
        self.title = name.replace(",", "").replace(" ", "-")

    def __call__(self, way: Way) -> Run:
        tensors = [tensor for part in self.data[:3] for tensor in part]
        title = f"{self.title}-{way.kind}-{way.p}-{self.seed}"
        arguments = self.task, self.data, way, self.seed
        job = runs.Job(title, trials.run, arguments, (self.task.schedule, way), tensors)
        return runs.result(job, self.folder)

    def fixed(self) -> dict[str, Run]:
        grid = {f"p={p}": self(Way("fixed", p)) for p in self.task.rates}
        return grid | {
            GRID: _best([*grid.values()]),
            OPTUNA: _best(_optuna(self.task, self.seed, self)),
            DEFAULT: self(Way("fixed", self.task.default)),
        }

    def rivals(self) -> dict[str, Run]:
        kinds = RIVALS if self.task.tiny else {}
        return {label: self(Way(kind, self.task.rates[2])) for label, kind in kinds.items()}

    def tuned(self) -> dict[str, Run]:
        ways = {TUNED: Way("tuned", START)}
        if self.task.tiny:
            ways |= {PER_LAYER: Way("per-layer", START), AVERAGED: Way("averaged", START)}
        return {label: self(way) for label, way in ways.items()}


def every_way(
    arguments: tuple[tuple[str, bool, Path, int, Path], dict[str, Run]],
) -> dict[str, Run]:
    """Takes a trainer's arguments, and earlier runs. Of those, only the tuner's are made again."""
    trainer, earlier = Trainer(*arguments[0]), arguments[1]
    return (earlier or trainer.fixed() | trainer.rivals()) | trainer.tuned()
