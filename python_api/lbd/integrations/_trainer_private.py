"""Every private method of transformers' ``Trainer`` that lbd uses. Importing this checks them."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

try:
    import transformers
except ImportError as error:
    raise ImportError(
        "lbd.integrations.huggingface needs transformers and accelerate. Install them with pip."
    ) from error

# Each with the number of arguments that lbd reads or passes.
METHODS = {
    "_clip_grad_norm": 1,
    "_load_best_model": 0,
    "_load_from_checkpoint": 1,
    "_load_optimizer_and_scheduler": 1,
    "_prepare_inputs": 1,
    "_save": 1,
    "_save_optimizer_and_scheduler": 1,
}


def missing_methods(cls: type) -> list[str]:
    """Return those that are gone, take other arguments, or are no longer called."""
    functions = [inspect.unwrap(f) for _, f in inspect.getmembers(cls, inspect.isfunction)]
    called = {name for function in functions for name in function.__code__.co_names}

    def fits(name: str, count: int) -> bool:
        try:
            inspect.signature(getattr(cls, name)).bind(*[None] * (count + 1))
        except (AttributeError, TypeError):
            return False
        return name in called

    return [name for name, count in METHODS.items() if not fits(name, count)]


if _missing := missing_methods(transformers.Trainer):
    raise ImportError(
        f"The Trainer of transformers {transformers.__version__} has changed "
        f"{', '.join(_missing)}, which lbd needs to clip, save and restore the rates. Upgrade "
        "lbd-kernels, or install the version that lbd-kernels[huggingface] asks for."
    )


class HookedTrainer(transformers.Trainer):
    """Turns those methods into hooks of lbd's own naming."""

    _clip_apart: Callable[[], Any]
    _after_saving_model: Callable[[str], None]
    _after_loading_model: Callable[[str | None], None]
    _after_saving_optimizer: Callable[[str], None]
    _after_loading_optimizer: Callable[[str | None], None]

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self._clip_apart()

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            self._after_saving_model(output_dir or self.args.output_dir or ".")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._after_saving_optimizer(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._after_loading_optimizer(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._after_loading_model(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._after_loading_model(self.state.best_model_checkpoint)


def on_device(trainer: Any, batch: Any) -> Any:
    """Return a copy of the batch, since ``compute_loss`` may take the labels out of it."""
    return trainer._prepare_inputs(copy.copy(batch))


def after(trainer: Any, name: str, hook: Callable[..., None]) -> None:
    """Call ``hook`` after each call of one trainer's method, with the same arguments."""
    method = getattr(trainer, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        hook(*args, **kwargs)
        return result

    setattr(trainer, name, hooked)


def after_loading_optimizer(trainer: Any, hook: Callable[[str | None], None]) -> None:
    """No callback is told which checkpoint a run resumes from."""
    after(trainer, "_load_optimizer_and_scheduler", hook)


def _copied(value: Any) -> Any:
    own = copy.copy(value)
    if isinstance(own, dict):
        own.update({key: _copied(x) for key, x in value.items() if isinstance(x, dict | list)})
    return own


@contextmanager
def left_unchanged(trainer: Any) -> Iterator[None]:
    """Undo what the block does to the trainer, such as adding to the metrics of its next log."""
    own, before = vars(trainer), dict(vars(trainer))
    tallies = {k: x for k, x in own.items() if isinstance(x, dict | list) and "dataset" not in k}
    own.update(_copied(tallies))
    try:
        yield
    finally:
        own.update(before)
        for name in own.keys() - before.keys():
            del own[name]


class _Caught(Exception):
    pass


def prepared(trainer: Any, dataset: Any) -> Any:
    """Return a dataset as the trainer's ``evaluate`` would load it. TRL's tokenizes it, say."""
    is_own = dataset is trainer.train_dataset or dataset is trainer.eval_dataset
    if is_own or not hasattr(dataset, "column_names"):
        return dataset
    if isinstance(dataset, dict):  # Its parts are evaluated one by one.
        return {key: _as_evaluated(trainer, type(dataset)({key: x})) for key, x in dataset.items()}
    return _as_evaluated(trainer, dataset)


def _as_evaluated(trainer: Any, dataset: Any) -> Any:
    def catch(found: Any) -> None:
        raise _Caught(found)

    with left_unchanged(trainer):
        trainer.get_eval_dataloader = catch
        try:
            trainer.evaluate(dataset)
        except _Caught as caught:
            return caught.args[0]
    return dataset
