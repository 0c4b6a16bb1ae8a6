"""Running a ``RateTuner`` inside the Hugging Face trainer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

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
            return trainer.held_out_nll(trainer.model, trainer._prepare_inputs(dict(inputs)))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, size = self._trainer, args.per_device_train_batch_size
        if self._options.get("examples", 1) is not None:  # Repeated, about a training batch.
            size = max(size // max(self._options.get("masks", MASKS), 1), 1)
        loader = DataLoader(
            self._held_out,
            size,
            shuffle=not isinstance(self._held_out, IterableDataset),
            collate_fn=trainer._get_collator_with_removed_columns(
                trainer.data_collator, "held-out"
            ),
        )
        options = {"total_steps": state.max_steps, **self._options}
        self._tuner = RateTuner(trainer.model, self._nll, loader, **options)
        folder, self.resume_from = self.resume_from, None
        if folder is not None:
            try:
                saved = json.loads(Path(folder, _FILE).read_text())
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"Cannot read the tuner's {_FILE} in {folder}. Resume from a checkpoint that "
                    "was saved with held_out and without save_only_model, or start a new run from "
                    "this one's weights."
                ) from error
            self._tuner.load_state_dict(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tuner.step()

    def save(self, folder: str) -> None:
        Path(folder, _FILE).write_text(json.dumps(self._tuner.state_dict()))
