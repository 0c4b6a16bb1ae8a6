"""Running a ``RateTuner``, or a ``RateSchedule``, inside the Hugging Face trainer."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from lbd._common.files import read_at_most, write_whole
from lbd._formats.upgrades import tuner_score
from lbd._tuning.schedule import RateSchedule
from lbd._tuning.tuner import MASKS, RateTuner
from lbd.integrations._example_losses import training_nlls

_FILE = "lbd_tuner.json"


def _read(folder: str) -> tuple[dict[str, Any], tuple[Tensor, int] | None]:
    """Return the tuner's state, and that of a regression's noise."""
    try:
        with Path(folder, _FILE).open("rb") as file:
            saved = dict(json.loads(read_at_most(file, 2**26)))
        if (noise := saved.pop("noise", None)) is None:
            return saved, None
        variance, seen = torch.tensor(noise["variance"]), int(noise["seen"])
        if not (variance > 0).all() or not variance.isfinite().all() or seen < 1:
            raise ValueError(f"The noise is {noise}.")
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(
            f"Cannot read the tuner's {_FILE} in {folder}. Resume from a checkpoint that "
            "was saved with held_out and without save_only_model, or start a new run from "
            "this one's weights."
        ) from error
    return saved, (variance, seen)


class Replay(TrainerCallback):
    """The trainer's own count of steps is all the state that it needs."""

    resume_from: str | None = None
    tuner: RateTuner | None = None

    def __init__(self, trainer: Any, path: str | os.PathLike[str]) -> None:
        self._trainer, self._path = trainer, path

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule = RateSchedule(self._trainer.model, self._path, total_steps=state.max_steps)
        self._schedule._go_to(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule.step()

    def save(self, folder: str) -> None:
        pass


class Tuning(TrainerCallback):
    def __init__(self, trainer: Any, held_out: Any, options: Mapping[str, Any]) -> None:
        if isinstance(held_out, DataLoader | Mapping) or (
            hasattr(held_out, "__len__") and not len(held_out)
        ):
            raise ValueError(
                "held_out must be one dataset with some examples, as train_dataset is, but got "
                f"{held_out!r:.80}. Pass a part of the data that is not trained on."
            )
        self._trainer, self._held_out, self._options = trainer, held_out, options
        self.resume_from: str | None = None
        self.tuner: RateTuner | None = None
        self._losses: list[Tensor] = []  # For each batch of this step: a sum, and a count.
        self._reads_outputs = True

    def _nll(self, inputs: Any) -> Tensor:
        trainer = self._trainer
        with trainer.compute_loss_context_manager():
            return trainer.held_out_nll(trainer.model, trainer._on_device(inputs))

    def before_forward(self, inputs: Any, usual_nll: bool) -> None:
        """Arrange to measure the plain NLL. The trainer's loss may be smoothed or scaled."""
        if self.tuner is None or self.tuner.score != "eval":
            self._reads_outputs = False
            return
        self._reads_outputs = usual_nll and not self._trainer.args.use_liger_kernel  # No logits.
        if not self._reads_outputs and self.tuner._is_due():
            noise = self._trainer._noise
            known = noise.variance, noise.seen
            self._losses.append(self.tuner._passes.noisy(inputs))
            noise.variance, noise.seen = known

    @torch.no_grad()
    def after_forward(self, inputs: Any, outputs: Any) -> None:
        if self._reads_outputs:
            trainer = self._trainer
            self._losses.append(training_nlls(trainer.model, outputs, inputs, trainer._noise))

    def _score(self, saved: Mapping[str, Any] | None) -> str:
        """Return a resumed run's own score, or "average" if options for that are given."""
        if saved is not None:
            return tuner_score(saved)
        averages = "masks" in self._options or self._options.get("examples") is not None
        return "average" if averages else "eval"

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, size = self._trainer, args.per_device_train_batch_size
        folder, self.resume_from = self.resume_from, None
        saved, noise = (None, None) if folder is None else _read(folder)
        options = {"total_steps": state.max_steps, "score": self._score(saved), **self._options}
        if options["score"] == "average" and options.get("examples", 1) is not None:
            size = max(size // max(options.get("masks", MASKS), 1), 1)  # Each is repeated.
        loader = DataLoader(
            self._held_out,
            size,
            shuffle=not isinstance(self._held_out, IterableDataset),
            collate_fn=trainer._held_out_collator(),
        )
        self.tuner, self._losses = RateTuner(trainer.model, self._nll, loader, **options), []
        if saved is not None:
            self.tuner.load_state_dict(saved)
        if noise is not None:
            trainer._noise.variance, trainer._noise.seen = noise

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.tuner is not None
        losses, self._losses = self._losses, []
        total, count = torch.stack(losses).sum(0) if losses else (torch.nan, 1)
        self.tuner.step(total / count)

    def save(self, folder: str) -> None:
        assert self.tuner is not None
        state, noise = self.tuner.state_dict(), self._trainer._noise
        if noise.variance is not None:
            state["noise"] = {"variance": noise.variance.tolist(), "seen": noise.seen}
        write_whole(Path(folder, _FILE), json.dumps(state).encode())
