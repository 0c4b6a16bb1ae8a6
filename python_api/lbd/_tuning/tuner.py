"""``RateTuner``: moving the rates by the likelihood of held-out data."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.losses import check_type
from lbd._common.modes import eagerly, modes, no_cudnn, no_fast_path
from lbd._common.modules import all_modules, check_number
from lbd._common.sampling import ONLY_IN_TRAINING, eval_flags, is_noisy
from lbd._common.sharding import is_fsdp
from lbd._common.stalls import THAW, warn_if_frozen
from lbd._layers.bernoulli import BernoulliDropout
from lbd._tuning import ranks
from lbd._tuning.batches import Cycle
from lbd._tuning.gradient_block import GradientBlock
from lbd._tuning.rule import Rule

_FORMAT = 1
MASKS = 8
_UPDATES, _LEAST_EVERY = 300, 4


def _check_count(name: str, value: Any, least: int = 1, cure: str = "Leave it out.") -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}. {cure}")
    return int(value)


def _tunable(model: nn.Module) -> list[BernoulliDropout]:
    if is_fsdp(model):
        raise ValueError("RateTuner cannot tune a model that FSDP has sharded. Use DDP.")
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, BernoulliDropout)
        and isinstance(layer.keep_logit, nn.Parameter)
        and layer._rate_moves()
        and layer.p > 0
    ]
    if not layers:
        raise ValueError(
            f"This {type(model).__name__} has no learnable drop rate: it has no lbd dropout, or "
            'each is frozen or off. Call lbd.convert(model, "learnable") first, or build it with '
            f"lbd.LearnableDropout. If get_peft_model has frozen the rates, run: {THAW}"
        )
    warn_if_frozen(model)
    return layers


class RateTuner:
    """Fits a model's drop rates on held-out data while it trains, in place of a grid search.

    Call :meth:`step` after each step of the optimiser. The tuner lowers the held-out negative
    log-likelihood of the prediction averaged over masks, which :func:`mc_predict` gives. The
    training loss then moves only the weights, and needs neither :func:`arm_loss` nor a KL term.
    The tuner changes no weight, weight gradient or BatchNorm statistic.

    It takes over every rate that is learnable when it is built, and keeps them from 0.001 to 0.95.

    Args:
        model: A module with learnable dropout, or its DDP wrapper.
        nll: Takes a batch, runs the model, and returns each example's negative log-likelihood in
            nats, shaped ``(batch,)``. Further dimensions, such as tokens or pixels, are predictions
            of their own. It gets a few examples at a time, repeated along dimension 0, while the
            model is in ``eval()`` but for its noise.
        held_out: Batches that are not trained on: a ``DataLoader``, or a list.
        total_steps: How many times :meth:`step` will be called. After that the rates stay.
        per_layer: Give each layer its own rate, drawn towards the shared one. By default all share
            one, which starts from their mean logit.
        masks: The masks averaged for each example. More can lead to higher rates.
        examples: The held-out examples in an update. With None, it takes one batch, and ``nll``
            gets that unchanged, once for each mask.
        every: Update on one step in this many. By default 4, or more in a long run, which so has
            about 300 updates.
        lr: About the most that a logit moves in an update. It decays to 0 along a cosine.

    Example:
        >>> import lbd
        >>> import torch.nn.functional as F
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.1), nn.Linear(8, 3))
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> *train, held_out = [(torch.randn(32, 4), torch.randint(3, (32,))) for _ in range(9)]
        >>> nll = lambda batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        >>> tuner = RateTuner(model, nll, [held_out], total_steps=len(train))
        >>> for batch in train:
        ...     optimizer.zero_grad()
        ...     nll(batch).mean().backward()
        ...     optimizer.step()
        ...     tuner.step()
    """

    def __init__(
        self,
        model: nn.Module,
        nll: Callable[[Any], Tensor],
        held_out: Iterable[Any],
        *,
        total_steps: int,
        per_layer: bool = False,
        masks: int = MASKS,
        examples: int | None = 24,
        every: int | None = None,
        lr: float = 0.17,
    ) -> None:
        if not isinstance(model, nn.Module) or not callable(nll):
            raise TypeError(
                f"RateTuner needs a module and a function, but got {type(model).__name__} and "
                f"{type(nll).__name__}. Call it as RateTuner(model, nll, held_out, total_steps=n)."
            )
        self._total = _check_count("total_steps", total_steps, 1, "Count the optimiser's steps.")
        self._masks = _check_count(
            "masks", masks, 2, "A single mask's likelihood drives the rates to 0. Leave it out."
        )
        self._examples = None if examples is None else _check_count("examples", examples)
        usual = max(self._total // _UPDATES, _LEAST_EVERY)
        self._every = usual if every is None else _check_count("every", every)
        self._lr = check_number("lr", lr)
        if not 0 < self._lr < math.inf:
            raise ValueError(f"lr must be positive, but got {lr}. Leave it out.")
        self._model, self._nll, self._per_layer = model, nll, per_layer
        self._layers = _tunable(model)
        self._cycle = Cycle(held_out, torch.initial_seed(), whole=examples is None)

        self._logits = list(dict.fromkeys(m.get_parameter("keep_logit") for m in self._layers))
        self._block = GradientBlock(self._logits)  # Only now, so that a refusal changes nothing.
        for layer in self._layers:
            layer._hand_to_tuner()
        self._spells = [layer._times_trained for layer in self._layers]
        self._rule, self._steps, self._warned = Rule.fresh(len(self._logits)), 0, False

    def step(self) -> None:
        """Count an optimiser step, and on some update the rates. Every rank must call it."""
        self._block.undo()
        due = self._steps < self._total and self._steps % self._every == 0
        if due and self._is_training():
            self._update()
        self._steps += 1

    def _is_training(self) -> bool:
        """Whether any layer has been in training mode since the last update. If not, warn."""
        before, self._spells = self._spells, [layer._times_trained for layer in self._layers]
        if before != self._spells or any(layer.training for layer in self._layers):
            return True
        warnings.warn(
            "RateTuner leaves the rates alone, because the model is being trained in eval(), where "
            "dropout does nothing. from_pretrained leaves a model so: call model.train().",
            stacklevel=3,
        )
        return False

    def _update(self) -> None:
        means = torch.stack([logit.detach().mean() for logit in self._logits])
        rows = [means, ranks.mean_over_ranks(self._gradients())]
        logits, gradients = torch.stack(rows).tolist()  # One wait for a GPU.
        if not all(map(math.isfinite, gradients)):
            if not self._warned:
                warnings.warn(
                    f"RateTuner skipped its update at step {self._steps}, and will skip any other "
                    "whose gradient is not finite. Check that nll is finite on held-out data.",
                    stacklevel=3,
                )
            self._warned = True
            return
        progress = self._steps / self._total
        values = self._rule.update(logits, gradients, self._lr, progress, self._per_layer)
        for logit, mean, value in zip(self._logits, logits, values, strict=True):
            if logit.numel() == 1:
                logit.detach().fill_(value)
            else:  # Rates for each feature keep their differences.
                logit.detach().add_(value - mean)

    def _losses(self, batch: Any, rows: int | None = None) -> Tensor:
        losses = check_type("RateTuner", self._nll(batch))
        if not losses.dim() or rows not in (None, len(losses)):
            raise ValueError(
                f"nll must return a loss for each example, shape ({rows or 'batch'},), but gave "
                f'{tuple(losses.shape)}. Pass reduction="none" to the loss function, and compute '
                "it from the batch that nll is given."
            )
        return losses.float()

    def _parts(self) -> Iterator[Tensor]:
        """Yield an update's losses, shaped (masks, examples, ...)."""
        if self._examples is None:
            batch = self._cycle.whole()
            yield torch.stack([self._losses(batch) for _ in range(self._masks)])
        else:
            for batch, count in self._cycle.take(self._examples, self._masks):
                yield self._losses(batch, count * self._masks).unflatten(0, (self._masks, count))

    def _gradient(self, losses: Tensor) -> Tensor:
        # A sum, since the rule is blind to scale, and a mean's gradient could underflow float16.
        objective = -(-losses).logsumexp(0).sum()
        found: Any = [None]
        if objective.requires_grad:
            found = torch.autograd.grad(objective, self._logits, allow_unused=True)
        if all(g is None for g in found):
            raise RuntimeError(
                "nll's result does not depend on the model's drop rates. It must run the model "
                "that RateTuner was given, without eval(), no_grad() or detach(). "
                + ONLY_IN_TRAINING
            )
        pairs = zip(found, self._logits, strict=True)
        return torch.stack([x.new_zeros(()) if g is None else g.sum() for g, x in pairs])

    def _gradients(self) -> Tensor:
        modules = all_modules(self._model)
        with ExitStack() as stack:
            for context in (
                torch.enable_grad(),
                self._block.lifted(),
                modes(eval_flags(modules) | {m: True for m in modules if is_noisy(m)}),
                no_fast_path(modules),
                eagerly(),  # A compiled model would otherwise compile again, for these modes.
                ranks.unsynchronised(modules, self._layers),
            ):
                stack.enter_context(context)
            if any(isinstance(module, nn.RNNBase) for module in modules):
                stack.enter_context(no_cudnn)  # Its recurrent layers have no backward in eval().
            # In an open autocast, casts from before the optimiser's step would be reused.
            torch.clear_autocast_cache()
            return torch.stack([self._gradient(losses) for losses in self._parts()]).sum(0)

    def state_dict(self) -> dict[str, Any]:
        """Return the tuner's progress, in plain numbers. The rates are in the model's own state."""
        state = {"steps": self._steps, "rule": asdict(self._rule), "place": self._cycle.place}
        return {"format": _FORMAT, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a :meth:`state_dict`, in a tuner that was built as that one was."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise ValueError(
                f"This is not a RateTuner's state of format {_FORMAT}. Pass what its state_dict() "
                "returned, and upgrade lbd-kernels if a later version wrote it."
            )
        try:
            steps, saved, place = int(state["steps"]), state["rule"], [*map(int, state["place"])]
            rule = Rule([*saved["means"]], [*saved["squares"]], int(saved["updates"]))
            seed, lap, index, offset = place
            counts, values = [steps, rule.updates, lap, index, offset], rule.means + rule.squares
            if min(counts + rule.squares) < 0 or not all(map(math.isfinite, values)):
                raise ValueError("a number is negative or not finite")
            if max(rule.updates, index / (self._examples or 1)) > steps:
                raise ValueError("it has gone further than its steps allow")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"The RateTuner's state is damaged ({error!r}). Pass all of its state_dict()."
            ) from error
        if not len(rule.means) == len(rule.squares) == len(self._rule.means):
            raise ValueError(
                f"The state is for {len(rule.means) - 1} rates, but this tuner has "
                f"{len(self._logits)}. Build it on the same model as the saved one."
            )
        self._cycle.seek(seed, lap, index, offset)
        self._steps, self._rule = steps, rule
