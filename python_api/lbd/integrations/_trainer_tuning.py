"""Running a ``RateTuner``, or a ``RateSchedule``, inside any Hugging Face trainer."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback

from lbd._common.files import read_at_most, write_whole
from lbd._formats.upgrades import tuner_score
from lbd._tuning.rates import TunedRates
from lbd._tuning.schedule import RateSchedule
from lbd._tuning.tuner import MASKS, RateTuner
from lbd.integrations import _trainer_private as private
from lbd.integrations._example_losses import GaussianNoise, prediction_nlls
from lbd.integrations._fsdp import keep_float32
from lbd.integrations._steps import rate_logs

_FILE = "lbd_tuner.json"


def refuse_unsupported(trainer: Any) -> None:
    old_fsdp = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if trainer.is_deepspeed_enabled or old_fsdp or trainer.args.n_gpu > 1:
        raise ValueError(
            "lbd does not train under DeepSpeed or FSDP1, nor on several GPUs in one process. "
            "Start one process for each GPU with torchrun, or show this one a single GPU."
        )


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
            f"Cannot read the tuner's {_FILE} in {folder}. Resume from a checkpoint that was saved "
            "with held_out, or start a new run from this one's weights."
        ) from error
    return saved, (variance, seen)


def _parts(data: Any, name: str) -> dict[Any, Any]:
    """Some trainers take a dict of datasets, each with a loss of its own."""
    parts = dict(data) if isinstance(data, Mapping) else {None: data}
    for part in parts.values() or [None]:
        if isinstance(part, Iterator):
            raise ValueError(
                f"{name} can be read only once, and the tuner would use up its examples. Give "
                f"RateTunerCallback a dataset that can be read again as {name}."
            )
        empty = isinstance(part, Sized) and not len(part)
        if empty or part is None or isinstance(part, DataLoader | str):
            raise ValueError(
                f"{name} must be a dataset with some examples, as the trainer's train_dataset "
                f"usually is, but got {data!r:.80}."
            )
    return parts


def _with_only(columns: list[str], dataset: Any) -> Any:
    own = getattr(dataset, "column_names", None)
    return dataset.select_columns([name for name in own if name in columns]) if own else dataset


class _InTurns:
    """A batch of each dataset in turn. All are whole, since a loss may depend on their size."""

    def __init__(self, datasets: list[Any], size: int, like: Any) -> None:
        """``like`` is the trainer's own loader, which shows the collator and the columns."""
        if isinstance(columns := getattr(like.dataset, "column_names", None), list):
            datasets = [_with_only(columns, dataset) for dataset in datasets]
        collate = like.collate_fn
        self._loaders = [
            DataLoader(
                d, size, not isinstance(d, IterableDataset), collate_fn=collate, drop_last=True
            )
            for d in datasets
        ]

    def __iter__(self) -> Iterator[Any]:
        return (batch for turn in zip(*self._loaders, strict=False) for batch in turn)


class Replay(TrainerCallback):
    """The trainer's own count of steps is all the state that it needs."""

    def __init__(self, trainer: Any, path: str | os.PathLike[str]) -> None:
        self._trainer, self._path = trainer, path

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule = RateSchedule(self._trainer.model, self._path, total_steps=state.max_steps)
        self._schedule._go_to(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule.step()


class RateTunerCallback(TrainerCallback):
    """Tunes the drop rates in any ``transformers.Trainer``. Pass it to its ``add_callback``.

    It scores held-out and training batches with that trainer's own collator and ``compute_loss``.
    It logs the rates, and keeps the tuner in checkpoints.

    Args:
        trainer: One whose model has been converted to ``"learnable"``.
        held_out: A dataset that is not trained on, as you would give it to ``trainer.evaluate``.
        train: A dataset of training examples, if not the trainer's ``train_dataset``.
        nll: Takes the model and a batch, and returns the losses in place of ``compute_loss``.
        options: Keywords for the :class:`lbd.RateTuner`. ``score="average"`` needs each label's
            likelihood, which is taken from the model's logits if that gives the model's own loss.
    """

    tuner: RateTuner | None = None
    """The tuner of the latest run, for its report and its schedule."""

    def __init__(
        self,
        trainer: Any,
        held_out: Any,
        *,
        train: Any = None,
        nll: Callable[[nn.Module, Any], Tensor] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"RateTunerCallback needs a transformers.Trainer, not a {type(trainer).__name__}. "
                "Call trainer.add_callback(RateTunerCallback(trainer, held_out))."
            )
        refuse_unsupported(trainer)
        if any(
            isinstance(c, RateTunerCallback | Replay) for c in trainer.callback_handler.callbacks
        ):
            raise ValueError("This trainer already sets the rates. Give it only one held-out set.")
        _parts(held_out, "held_out")
        self._trainer, self._held_out, self._train = trainer, held_out, train
        self._own_nll, self._options = nll, options
        self._noise, self._running = GaussianNoise(), False
        self._resume_from: str | None = None
        # Frozen from now on, they stay out of the optimiser in every run, as resuming needs.
        TunedRates(trainer.model).take_over()
        private.after(trainer, "save_model", self._save)
        private.after_loading_optimizer(trainer, self._note_checkpoint)
        log = trainer.log
        trainer.log = lambda logs, *args, **kwargs: log(self._with_rates(logs), *args, **kwargs)

    def _with_rates(self, logs: dict[str, float]) -> dict[str, float]:
        return logs | rate_logs(self._trainer.model) if "loss" in logs else logs

    def _note_checkpoint(self, folder: str | None) -> None:
        self._resume_from = folder

    def _nll(self, score: str, batch: Any) -> Tensor:
        trainer, model = self._trainer, self._trainer.model
        with private.left_unchanged(trainer), trainer.compute_loss_context_manager():
            inputs = private.on_device(trainer, batch)
            if self._own_nll is not None:
                losses = self._own_nll(model, inputs)
            elif score == "eval":
                losses = trainer.compute_loss(model, inputs)
            else:
                losses = prediction_nlls(model(**inputs), inputs, self._noise)
        if not isinstance(losses, Tensor) or losses.dim():
            return losses
        if score == "average":
            raise ValueError(
                'score="average" needs the likelihood of each label, and this '
                f"{type(model).__name__}'s loss is none of the usual means over them. Tune for "
                '"eval", or give RateTunerCallback an nll, or override held_out_nll.'
            )
        return losses[None]

    def _score(self, saved: Mapping[str, Any] | None) -> str:
        """Return a resumed run's own score, or "average" if options for that are given."""
        if saved is not None:
            return tuner_score(saved)
        averages = "masks" in self._options or self._options.get("examples") is not None
        return "average" if averages else "eval"

    def _build(self, loader: Any, options: dict[str, Any]) -> RateTuner:
        trainer, score = self._trainer, options["score"]
        size = trainer.args.per_device_train_batch_size
        held_out, train = _parts(private.prepared(trainer, self._held_out), "held_out"), {}
        if score == "eval":
            given = next(
                x for x in (self._train, trainer.train_dataset, loader.dataset) if x is not None
            )
            train = _parts(private.prepared(trainer, given), "train")
            if held_out.keys() - train.keys():
                raise ValueError(
                    f"held_out has the parts {[*held_out]}, but the training data has {[*train]}. "
                    "Pass one dataset, or a dict with the training data's keys."
                )
        elif options.get("examples", 1) is not None:
            # Each example is repeated for every mask.
            size = max(size // max(options.get("masks", MASKS), 1), 1)
        datasets = [*held_out.values(), *(train[key] for key in held_out if train)]
        size = min([size, *(len(data) for data in datasets if isinstance(data, Sized))])
        if train:
            options |= {
                "train": _InTurns(datasets[len(held_out) :], size, loader),
                "examples": None,
            }
        batches = _InTurns(datasets[: len(held_out)], size, loader)
        return RateTuner(trainer.model, lambda batch: self._nll(score, batch), batches, **options)

    def _load(self, saved: Mapping[str, Any], noise: tuple[Tensor, int] | None) -> None:
        assert self.tuner is not None
        self.tuner.load_state_dict(saved)
        self.tuner._restore_rates()  # Some trainers' checkpoints give back only the weights.
        self._noise.variance, self._noise.seen = noise or (None, 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer.is_fsdp_enabled:
            keep_float32(self._trainer.model)
        folder, self._resume_from = self._resume_from, None
        saved, noise = (None, None) if folder is None else _read(folder)
        options = {"total_steps": state.max_steps, "score": self._score(saved), **self._options}
        self.tuner, self._running = self._build(kwargs["train_dataloader"], options), True
        if saved is not None:
            self._load(saved, noise)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.tuner is not None
        self.tuner.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """With the best checkpoint's weights go its rates, and a report of the run up to there."""
        self._running, best = False, state.best_model_checkpoint
        if args.load_best_model_at_end and best is not None and Path(best, _FILE).is_file():
            self._load(*_read(best))

    def _save(self, folder: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.tuner is None or not (self._running and folder and self._trainer.args.should_save):
            return
        state, noise = self.tuner.state_dict(), self._noise
        if noise.variance is not None:
            state["noise"] = {"variance": noise.variance.tolist(), "seen": noise.seen}
        os.makedirs(folder, exist_ok=True)  # A sharded model may be saved later.
        write_whole(Path(folder, _FILE), json.dumps(state).encode())
