"""Adding ARM and the penalties to whatever loss a Hugging Face trainer computes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common import replay
from lbd._common.modes import eagerly
from lbd._common.modules import all_modules
from lbd._common.sharding import world_size
from lbd._objective.arm import arm_loss
from lbd._objective.batch_dims import ExamplesInteract
from lbd._tuning import ranks
from lbd.integrations._example_losses import own_loss, reading_of
from lbd.integrations._trainer_private import left_unchanged

_COUNT = "num_items_in_batch"


class Objective:
    """Stands in for ``compute_loss`` during training, so that a subclass may override that.

    It tries that function on the first batch, to see how its loss is scaled and made up.
    """

    def __init__(self, trainer: Any, compute: Callable[..., Any]) -> None:
        self._trainer, self._compute, self._busy = trainer, compute, False
        self._per_example: bool | None = None if trainer.per_example else False
        self._shares: dict[int, float] = {}  # For each number of batches in a step.

    def __call__(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.update(zip([_COUNT], args, strict=False))
        if self._busy or not (model.training and torch.is_grad_enabled()):
            return self._compute(model, inputs, return_outputs=return_outputs, **kwargs)
        self._busy = True
        try:
            # First, so that what the model stores comes from the real pass.
            share = self._share(inputs, kwargs) if self._trainer._has_penalty() else 0.0
            run = self._by_arm if self._trainer._uses_arm() else self._run
            loss, outputs = run(model, inputs, return_outputs, kwargs)
        finally:
            self._busy = False
        if share:
            loss = loss + share * self._trainer._penalty()
        return (loss, outputs) if return_outputs else loss

    def _run(self, model: nn.Module, inputs: Any, outputs: bool, kwargs: Any) -> tuple[Tensor, Any]:
        result = self._compute(model, copy.copy(inputs), return_outputs=outputs, **kwargs)
        return result if isinstance(result, tuple) else (result, None)

    def _try(self, inputs: Any, kwargs: Any, alone: bool = False) -> tuple[Tensor, Any]:
        """Compute the loss without a trace, and if ``alone``, as for a step of this one batch."""
        trainer = self._trainer
        modules = all_modules(trainer.model)
        replay.refuse_lazy("lbd's Trainer", trainer.model, modules)
        with left_unchanged(trainer), replay.traceless(modules), eagerly():
            if alone:
                trainer.args, kwargs = copy.copy(trainer.args), kwargs | {_COUNT: None}
                trainer.args.gradient_accumulation_steps = 1
                trainer.current_gradient_accumulation_steps = 1
            return self._run(trainer.model, inputs, alone, kwargs)

    def _on_all_ranks(self, holds: bool) -> bool:
        return ranks.means([not holds], self._trainer.args.device) == [0]

    def _share(self, inputs: Any, kwargs: Any) -> float:
        """Return a batch's loss as a multiple of its mean loss. The penalties get that factor too.

        A loss that is divided by the whole step's count of labels is one batch's part of a mean.
        Many models take that count and ignore it, and then a step's losses are summed.
        """
        batches, count = self._trainer.current_gradient_accumulation_steps, kwargs.get(_COUNT)
        if batches == 1 and world_size() == 1:
            return 1.0
        if batches not in self._shares:
            loss = self._try(inputs, kwargs)[0].item()
            if not self._on_all_ranks(0 < abs(loss) < torch.inf):
                # This loss is 0 or not finite, so guess now and measure on the next batch.
                return 1.0 if count is None else 1 / batches
            doubled = loss if count is None else self._try(inputs, kwargs | {_COUNT: 2 * count})[0]
            if self._on_all_ranks(abs(float(doubled) / loss - 1) > 0.25):
                self._shares[batches] = 1 / batches
            else:
                self._shares[batches] = loss / self._try(inputs, kwargs, alone=True)[0].item()
        return self._shares[batches]

    def _can_share_out(self, inputs: Any, kwargs: Any) -> bool:
        trainer = self._trainer
        loss, outputs = self._try(inputs, kwargs, alone=True)
        reading = reading_of(loss, outputs, inputs, trainer.args.label_smoothing_factor)
        is_own = trainer._overrides("example_losses")
        # An override may build on the usual one, and weight the examples, say.
        trainer._reading = reading or reading_of(own_loss(outputs), outputs, inputs)
        return self._on_all_ranks(is_own or reading is not None)

    def _by_arm(self, model: nn.Module, inputs: Any, outputs: bool, kwargs: Any) -> tuple[Any, Any]:
        if self._per_example is None:
            self._per_example = self._can_share_out(inputs, kwargs)
        try:
            return self._both_passes(model, inputs, outputs, kwargs)
        except ExamplesInteract as error:
            # The other ranks may have passed the check, so this one cannot change course alone.
            if world_size() > 1:
                raise ValueError(
                    "The examples' losses depend on each other's masks. Pass per_example=False."
                ) from error
        self._per_example = False
        return self._both_passes(model, inputs, outputs, kwargs)

    def _both_passes(
        self, model: nn.Module, inputs: Any, wants_outputs: bool, kwargs: Any
    ) -> tuple[Tensor, Any]:
        trainer, ordinary, factors = self._trainer, list[tuple[Tensor, Any]](), list[Tensor]()
        step = trainer.state.global_step
        per_example = bool(self._per_example) and step % trainer.every == 0

        def closure() -> Tensor:
            loss, outputs = self._run(model, inputs, per_example or wants_outputs, kwargs)
            if torch.is_grad_enabled():
                ordinary.append((loss, outputs))
            if not per_example:
                return loss
            with torch.no_grad():
                shares = trainer.example_losses(outputs, inputs).float()
                if not factors:
                    factors.append((loss / shares.sum()).nan_to_num(0, 0, 0))
                shares = factors[0] * shares
                # Every mask is credited with the part of the loss that the shares leave out. So
                # wrong shares add no bias.
                rest = loss - shares.sum()
                rest *= rest.abs() > 16 * torch.finfo(loss.dtype).eps * loss.abs()
            # The value is for the second pass. The gradient is that of the trainer's own loss.
            return len(shares) * (shares + rest) + (loss - loss.detach())

        options = {"estimator": trainer.estimator, "every": trainer.every, "step": step}
        result = arm_loss(model, closure, **options)
        loss, outputs = ordinary[0]
        return result + (loss - result).detach(), outputs
