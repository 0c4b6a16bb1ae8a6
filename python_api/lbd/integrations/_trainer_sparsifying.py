"""Running a ``Sparsifier`` inside the Hugging Face trainer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lbd._common.files import read_at_most, write_whole
from lbd._sparsifying.sparsifier import Sparsifier

_FILE = "lbd_sparsifier.json"


class Sparsifying(TrainerCallback):
    sparsifier: Sparsifier

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self.resume_from: str | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        options = {"total_steps": state.max_steps, **self._options}
        self.sparsifier = Sparsifier(self._trainer.model, **options)
        folder, self.resume_from = self.resume_from, None
        if folder is not None:
            try:
                with Path(folder, _FILE).open("rb") as file:
                    saved = json.loads(read_at_most(file, 2**28))
            except (OSError, ValueError, RecursionError) as error:
                raise ValueError(
                    f"Cannot read the Sparsifier's {_FILE} in {folder}. Resume from a checkpoint "
                    "that was saved with keep and without save_only_model."
                ) from error
            self.sparsifier.load_state_dict(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.sparsifier.at_size:
            # This model is still too large, so it must not count as the best, or cause an early
            # stop.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self.sparsifier.step()

    def save(self, folder: str) -> None:
        write_whole(Path(folder, _FILE), json.dumps(self.sparsifier.state_dict()).encode())
