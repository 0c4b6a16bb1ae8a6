"""``RateTuner``: moving the rates by the likelihood of held-out data."""

import math
import numbers
import os
import statistics
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import check_count, check_number
from lbd._tuning import pace, progress, ranks, scale, schedule
from lbd._tuning.balance import LR, Balance, Evidence, members_of
from lbd._tuning.batches import Cycle
from lbd._tuning.passes import Passes
from lbd._tuning.progress import Progress
from lbd._tuning.rates import TunedRates, Weights
from lbd._tuning.report import TuningReport, report
from lbd._tuning.rule import Rule
from lbd._tuning.survey import Meter, kind_of

MASKS, EXAMPLES = 8, 24
_HALFWAY = 1000  # With no total_steps, "average" is half done after this many.
# Noise of unit variance that changes the loss by less than this share has no effect.
_UNFELT = 1e-5


def _check_score(score: str, masks: int, examples: int | None, train: object) -> None:
    if score not in ("eval", "average"):
        raise ValueError(f'Unknown score {score!r}. Pass "eval", or "average" for mc_predict.')
    if score == "eval" and (masks != MASKS or examples not in (None, EXAMPLES)):
        raise ValueError(
            'masks and examples are for score="average". With "eval", an update takes one '
            'held-out batch: leave them out, or pass score="average".'
        )
    if score == "average" and train is not None:
        raise ValueError('score="average" reads only held-out data. Leave out train.')


class RateTuner:
    """Fits a model's drop rates on held-out data while it trains, in place of a grid search.

    Call :meth:`step` after each step of the optimiser. The training loss then moves only the
    weights, and needs neither :func:`arm_loss` nor a KL term. The tuner changes no weight,
    weight gradient or BatchNorm statistic. It takes over every rate that is learnable when it is
    built. :meth:`report` says what it found, and :meth:`save_schedule` keeps that for another run.

    Args:
        model: A module with learnable dropout. It may be under DDP or FSDP2.
        nll: Takes a batch, runs the model, and returns each example's loss, shaped ``(batch,)``.
            Further dimensions, such as tokens or pixels, are predictions of their own, among which
            an exact 0 is padding. For ``"average"`` it must be a negative log-likelihood in nats.
        held_out: Batches that are not trained on: a ``DataLoader``, or a list.
        train: Batches of the training set, which ``"eval"`` scores as it does the held-out ones.
            Without them, :meth:`step` needs the training loss.
        total_steps: How many times :meth:`step` will be called, if that is known. The rates then
            stay as the last of those steps had them.
        score: ``"eval"`` tunes for the model as it is served, in ``eval()``. ``"average"`` tunes
            for :func:`mc_predict`.
        per_layer: Give each layer its own rate. By default ``"eval"`` has one for each kind of
            site, and ``"average"`` has one for all.
        masks: For ``"average"``, the masks of each example. More can lead to higher rates.
        examples: For ``"average"``, the examples in an update, which ``nll`` gets repeated along
            dimension 0. With None, ``nll`` gets only whole batches, unchanged, for either score.
        every: Update on one step in this many. By default that follows from the work of an update
            and of a training step, so that ``"eval"`` adds about a tenth.
        lr: How fast the rates move.

    Example:
        >>> import lbd
        >>> import torch.nn.functional as F
        >>> model = nn.Sequential(nn.Linear(4, 8), lbd.LearnableDropout(0.1), nn.Linear(8, 3))
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> *train, held_out = [(torch.randn(32, 4), torch.randint(3, (32,))) for _ in range(21)]
        >>> nll = lambda batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        >>> tuner = RateTuner(model, nll, [held_out], train=train)
        >>> for batch in train:
        ...     optimizer.zero_grad()
        ...     nll(batch).mean().backward()
        ...     optimizer.step()
        ...     tuner.step()
        >>> [row.kind for row in tuner.report().rows]
        ['hidden']
    """

    def __init__(
        self,
        model: nn.Module,
        nll: Callable[[Any], Tensor],
        held_out: Iterable[Any],
        *,
        train: Iterable[Any] | None = None,
        total_steps: int | None = None,
        score: str = "eval",
        per_layer: bool = False,
        masks: int = MASKS,
        examples: int | None = EXAMPLES,
        every: int | None = None,
        lr: float = LR,
    ) -> None:
        if not isinstance(model, nn.Module) or not callable(nll):
            raise TypeError(
                f"RateTuner needs a module and a function, but got {type(model).__name__} and "
                f"{type(nll).__name__}. Call it as RateTuner(model, nll, held_out)."
            )
        if total_steps is not None:
            total_steps = check_count("total_steps", total_steps, 1, "Count the optimiser's steps.")
        self._masks = check_count(
            "masks", masks, 2, "A single mask's likelihood drives the rates to 0. Leave it out."
        )
        self._examples = None if examples is None else check_count("examples", examples)
        self._every = None if every is None else check_count("every", every)
        self._lr = check_number("lr", lr)
        if not 0 < self._lr < math.inf:
            raise ValueError(f"lr must be positive, but got {lr}. Leave it out.")
        _check_score(score, self._masks, self._examples, train)
        self._total, self._per_layer = total_steps, per_layer
        rates = self._rates = TunedRates(model)
        seed = torch.initial_seed()
        cycle = Cycle(held_out, seed, whole=examples is None or score == "eval")
        trained = None if train is None else Cycle(train, seed + 1, whole=True, name="train")
        self._passes = Passes(rates, nll, cycle, trained)
        self._needs_loss = score == "eval" and train is None
        self._weights = Weights(rates)
        rates.take_over()

        rule = Balance() if score == "eval" else Rule.fresh(len(rates.logits))
        self._progress = Progress(score, rule, [kind_of(owners[0]) for owners in rates.owners])
        self._spells = [layer._times_trained for layer in rates.layers]
        self._losses: list[Tensor] = []  # Training losses that are still on a GPU.
        self._meter: Meter | None = None
        self._first: Evidence | None = None  # Kept for the check of the loss's scale.
        self._warned = False

    @property
    def score(self) -> str:
        """What the rates are tuned for: "eval" or "average"."""
        return self._progress.score

    def step(self, loss: Tensor | float | None = None) -> None:
        """Count an optimiser step, and on some update the rates. Every rank must call it.

        Args:
            loss: The step's training loss, for a tuner for ``"eval"`` that has no ``train``. It
                must be the mean of what ``nll`` returns, without penalties or label smoothing.
        """
        own = self._progress
        if self._needs_loss:
            self._check_loss(loss)
        self._rates.block.undo()
        if self._total is None or own.steps < self._total:
            if self._needs_loss:
                self._keep_loss(loss)
            batches = 1.0 if self._meter is None else self._set_pace(self._meter)
            if self._first is not None:
                self._check_scale(self._first, batches)
            # No step would train with what an update after the last one found.
            if self._is_due() and (own.steps + 1 != self._total or not own.steps):
                self._update()
            self._measure_next_step()
        own.steps += 1

    def _is_due(self) -> bool:
        own = self._progress
        return not own.steps % (self._every or own.every or self._usual_every())

    def _check_loss(self, loss: object) -> None:
        if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, numbers.Real)):
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise TypeError(
                f"This tuner needs the mean training loss, but step got {found:.80}. Build it with "
                "train= some training batches, or call tuner.step(loss). For mc_predict, pass "
                'score="average", which needs neither.'
            )

    def _keep_loss(self, loss: Any) -> None:
        if isinstance(loss, Tensor) and not loss.is_cpu:  # Reading it now would wait for the GPU.
            self._losses.append(loss.detach().reshape(()).to(torch.float32, copy=True))
        elif math.isfinite(value := loss.item() if isinstance(loss, Tensor) else float(loss)):
            self._progress.losses.append(value)

    def _fetch_losses(self) -> list[float]:
        if self._losses:
            self._progress.losses += filter(math.isfinite, torch.stack(self._losses).tolist())
            self._losses.clear()
        return self._progress.losses

    def _check_scale(self, first: Evidence, batches_in_a_step: float) -> None:
        self._first, examples = None, self._progress.examples or None
        (second,) = self._over_ranks([statistics.fmean(self._fetch_losses() or [math.nan])])
        scale.check_scale(
            [first.trained, second],
            first.noisy,
            batches_in_a_step,
            lambda: [
                x * ranks.count() for x in self._over_ranks(self._passes.noisy(examples).tolist())
            ],
        )

    def _usual_every(self) -> int:
        return pace.every(self.score, 0, 1, self._total)

    def _over_ranks(self, values: list[float]) -> list[float]:
        return ranks.means(values, self._rates.logits[0].device)

    def _measure_next_step(self) -> None:
        own = self._progress
        if own.first_pass and not own.every and own.steps + 1 != self._total:
            self._meter = Meter(self._rates.layers)
            weakref.finalize(self, self._meter.close)

    def _set_pace(self, training: Meter) -> float:
        """Return how many of the tuner's batches a training step is worth."""
        training.close()
        own, self._meter = self._progress, None
        elements, examples = own.first_pass
        work = pace.step_work(training, self._weights.trained_share())
        ratio, work, whole, tiny = self._over_ranks(
            [pace.size_ratio(elements, training), work, not examples, pace.is_tiny(training)]
        )
        if ratio > 1.5 and not whole:  # Cut the held-out batches down to a training step's size.
            own.examples = max(round(examples / ratio), 1)
            (ratio,) = self._over_ranks([ratio * own.examples / examples])
        # A held-out batch runs without noise and with it, or forward and back to the rates.
        passes = 2 * (ratio or own.score == "eval") + (self._passes.train is not None)
        own.every = pace.every(own.score, passes, work, self._total, tiny > 0)
        return 1 / (ratio or 1)

    def _check_training(self) -> None:
        """Raise unless some layer has been in training mode since the last update."""
        layers = self._rates.layers
        before, self._spells = self._spells, [layer._times_trained for layer in layers]
        if before == self._spells and not any(layer.training for layer in layers):
            raise RuntimeError(
                "RateTuner cannot tune a model that is being trained in eval(), where dropout does "
                "nothing. from_pretrained leaves a model so: call model.train()."
            )

    def _update(self) -> None:
        own = self._progress
        self._check_training()
        self._rates.reshard()
        before = self._rates.read()
        outcome, after = (self._balance if own.score == "eval" else self._descend)(before)
        if not own.history:
            own.record(own.steps, before)
        if outcome == "used":
            self._rates.move(before, after)
            own.record(own.steps + 1, after)
        if outcome == "not finite" and not self._warned:
            self._warned = True
            warnings.warn(
                f"RateTuner skipped its update at step {own.steps}, and will skip any other whose "
                "numbers are not finite. Check that nll and the training loss are.",
                stacklevel=3,
            )
        own.outcomes[outcome] += 1
        self._fetch_losses().clear()

    def _survey(self) -> Any:
        own = self._progress
        return nullcontext() if own.first_pass else self._passes.surveyed(own.kinds)

    def _labels(self) -> list[str]:
        return self._rates.names if self._per_layer else self._progress.kinds

    def _balance(self, logits: list[float]) -> tuple[str, list[float]]:
        own, rule, members = self._progress, self._progress.rule, members_of(self._labels())
        assert isinstance(rule, Balance)
        group = rule.next_group(len(members))
        noisy = range(len(logits)) if group is None else members[group]
        only = None if group is None else [m for i in noisy for m in self._rates.owners[i]]
        with self._survey() as meter:
            sums, examples = self._passes.compare(own.examples or None, only)
        if meter is not None:
            cut = self._examples is not None and self._passes.cycle.can_cut(examples)
            own.first_pass, members = [meter.elements, examples * cut], members_of(self._labels())
        local = [self._weights.changed(), *sums.tolist()]
        if self._needs_loss:
            local += [1, statistics.fmean(self._fetch_losses() or [math.nan])]
        changed, count, *totals, train_count, trained = values = self._over_ranks(local)
        if not (all(map(math.isfinite, values)) and count and train_count):
            return "not finite", logits
        clean, with_noise, felt = (total / count for total in totals)
        evidence = Evidence(
            count * ranks.count(), clean, with_noise, felt, trained / train_count, self._needs_loss
        )
        if self._needs_loss and not own.steps:
            self._first = evidence
        if not changed:
            return "weights still", logits
        odds = statistics.fmean(math.exp(-max(logits[i], -30)) for i in noisy)
        if group is None and felt <= _UNFELT * math.sqrt(odds) * abs(clean):
            return "noise unfelt", logits
        steps = min(self._every or own.every or 1, own.steps + 1), own.steps + 1
        return "used", rule.update(logits, members, evidence, steps, self._lr, self._per_layer)

    def _gradients(self) -> Tensor:
        return self._passes.gradients(self._masks, self._examples)

    def _descend(self, logits: list[float]) -> tuple[str, list[float]]:
        own, rule = self._progress, self._progress.rule
        assert isinstance(rule, Rule)
        with self._survey() as meter:
            local = self._gradients().tolist()
        if meter is not None:
            own.first_pass = [meter.elements, 0]
        changed, *gradients = self._over_ranks([self._weights.changed(), *local])
        if not all(map(math.isfinite, gradients)):
            return "not finite", logits
        if not any(gradients):
            return "noise unfelt" if changed else "weights still", logits
        done = own.steps / (self._total or own.steps + _HALFWAY)
        return "used", rule.update(logits, gradients, self._lr, done, self._per_layer, changed > 0)

    def report(self) -> TuningReport:
        """Return a report to print: where the rates went, and whether the data moved them.

        It has the ``verdict`` in words, ``learned`` as a flag, and ``rows`` with each ``kind``'s
        ``first``, ``lowest``, ``highest`` and ``last`` rate, and its ``mean`` over the steps. It
        needs no other rank.
        """
        history = self._progress.history
        now = history[-1][1:] if history and self._rates.sharded else self._rates.read()
        return report(self._progress, self._labels(), now)

    def save_schedule(self, path: str | os.PathLike[str]) -> None:
        """Write the rates of every step so far as JSON, for :class:`RateSchedule` to replay."""
        history = self._progress.history
        if not history or history[0][0]:
            raise RuntimeError(
                "This tuner has no record of the rates from the first step on. Train with it from "
                "the start, and then save the schedule."
            )
        schedule.write(path, self._rates.names, history, self._progress.steps)

    def _restore_rates(self) -> None:
        """Give the model the rates that the tuner last gave it, if it has lost them."""
        self._rates.reshard()
        now, history = self._rates.read(), self._progress.history
        if history and not all(map(partial(math.isclose, abs_tol=1e-5), now, history[-1][1:])):
            self._rates.move(now, history[-1][1:])

    def state_dict(self) -> dict[str, Any]:
        """Return the tuner's progress, in plain numbers. The rates are in the model's own state."""
        self._fetch_losses()
        train = self._passes.train
        return self._progress.stored(
            self._passes.cycle.place, None if train is None else train.place
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a :meth:`state_dict`, in a tuner that was built as that one was."""
        found, place, train_place = progress.read(state, self._usual_every(), self._examples or 1)
        if found.score != self.score:
            raise ValueError(
                f'The state is of a tuner for "{found.score}", but this one is for "{self.score}". '
                f'Build it with score="{found.score}".'
            )
        if len(found.kinds) != len(self._rates.logits):
            raise ValueError(
                f"The state is for {len(found.kinds)} rates, but this tuner has "
                f"{len(self._rates.logits)}. Build it on the same model as the saved one."
            )
        if not found.first_pass:
            found.kinds = [kind_of(owners[0]) for owners in self._rates.owners]
        self._passes.cycle.seek(*place)
        if self._passes.train is not None and train_place:
            self._passes.train.seek(*train_place)
        if self._meter is not None:
            self._meter.close()
        self._progress, self._losses, self._meter, self._first = found, [], None, None
        self._measure_next_step()
