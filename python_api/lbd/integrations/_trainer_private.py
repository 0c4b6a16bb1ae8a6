"""Every private method of transformers' ``Trainer`` that lbd uses. Importing this checks them."""

import inspect
from collections.abc import Callable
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
    "_get_collator_with_removed_columns": 2,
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

    def _on_device(self, inputs: Any) -> dict[str, Any]:
        return self._prepare_inputs(dict(inputs))

    def _held_out_collator(self) -> Any:
        return self._get_collator_with_removed_columns(self.data_collator, "held-out")
