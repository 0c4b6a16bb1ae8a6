"""Running a ``RateTuner`` inside the Hugging Face trainer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from lbd._common.files import read_at_most, write_whole
from lbd._tuning.tuner import MASKS, RateTuner

_FILE = "lbd_tuner.json"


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

    def _nll(self, inputs: Any) -> Tensor:
        trainer = self._trainer
        with trainer.compute_loss_context_manager():
            return trainer.held_out_nll(trainer.model, trainer._on_device(inputs))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, size = self._trainer, args.per_device_train_batch_size
        if self._options.get("examples", 1) is not None:  # Repeated, about a training batch.
            size = max(size // max(self._options.get("masks", MASKS), 1), 1)
        loader = DataLoader(
            self._held_out,
            size,
            shuffle=not isinstance(self._held_out, IterableDataset),
            collate_fn=trainer._held_out_collator(),
        )
        options = {"total_steps": state.max_steps, **self._options}
        self._tuner = RateTuner(trainer.model, self._nll, loader, **options)
        folder, self.resume_from = self.resume_from, None
        if folder is not None:
            try:
                with Path(folder, _FILE).open("rb") as file:
                    saved = dict(json.loads(read_at_most(file, 2**26)))
                noise = saved.pop("noise", None)
                if noise is not None:
                    variance, seen = torch.tensor(noise["variance"]), int(noise["seen"])
                    if not (variance > 0).all() or not variance.isfinite().all() or seen < 1:
                        raise ValueError(f"The noise is {noise}.")
            except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
                raise ValueError(
                    f"Cannot read the tuner's {_FILE} in {folder}. Resume from a checkpoint that "
                    "was saved with held_out and without save_only_model, or start a new run from "
                    "this one's weights."
                ) from error
            self._tuner.load_state_dict(saved)
            if noise is not None:
                trainer._noise.variance, trainer._noise.seen = variance, seen

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tuner.step()

    def save(self, folder: str) -> None:
        state, noise = self._tuner.state_dict(), self._trainer._noise
        if noise.variance is not None:
            state["noise"] = {"variance": noise.variance.tolist(), "seen": noise.seen}
        write_whole(Path(folder, _FILE), json.dumps(state).encode())
