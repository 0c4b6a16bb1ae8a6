"""The Hugging Face trainers, for converted models. They need transformers and accelerate."""

import os
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor, nn

import lbd
from lbd._common.modules import all_modules, check_number
from lbd._common.stalls import check_frozen
from lbd._formats.conversions import FILE
from lbd._layers.attention import AttentionDropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import VariationalLayer, variational_layers
from lbd._objective.arm import UNBIASED, check_every
from lbd._objective.kl import partial_kl
from lbd.integrations import _example_losses
from lbd.integrations._fsdp import keep_float32
from lbd.integrations._steps import learnable_layers, rate_logs
from lbd.integrations._trainer_objective import Objective
from lbd.integrations._trainer_private import HookedTrainer, transformers
from lbd.integrations._trainer_sparsifying import Sparsifying
from lbd.integrations._trainer_tuning import RateTunerCallback, Replay, refuse_unsupported

__all__ = ["RateTunerCallback", "Seq2SeqTrainer", "Trainer"]


class Trainer(HookedTrainer):
    """A ``transformers.Trainer`` that also trains the rates of a model from :func:`lbd.convert`.

    It adds the KL term, keeps weight decay off the rates, clips them apart from the weights and
    logs them. Beside each saved model it writes ``lbd.pt``, for :func:`lbd.load_conversion`. The
    weights get the gradient that the stock trainer would give them under the same masks. All of
    that holds for a subclass with its own ``compute_loss``.

    It takes the stock trainer's arguments, and these:

    Args:
        rate_lr: The rates' learning rate, which follows the same schedule as the weights'.
        estimator: One of :func:`lbd.arm_loss`'s, or ``"one-pass"``, which is biased.
        every: Make the estimator's extra pass on only one optimiser step in this many.
        per_example: Judge each mask by its own example's loss, where the first batch shows that
            to be right. Otherwise the batch's loss serves, which is noisier.
        kl_weight: The KL term's factor in the loss. The default is one over the number of training
            examples; for a mean over tokens, one over their number is the variational objective.
        kl_warm_up: The share of the steps over which variational layers' KL rises to that weight.
        keep: The share of the variational layers' weights to end with. A :class:`lbd.Sparsifier`
            then gives their KL its weight, and is kept in checkpoints.
        sparsifier_options: Other keywords for that Sparsifier.
        held_out: A dataset that is not trained on. A :class:`RateTunerCallback` then fits the
            drop rates on it, in place of the training loss.
        tuner_options: Keywords for that callback. It tunes for ``eval()``, unless these have
            ``score="average"`` or an option that only that has.
        rate_schedule: A file from a tuner's ``save_schedule``, to replay over this run's steps in
            place of ``held_out``.
    """

    def __init__(
        self,
        *args: Any,
        rate_lr: float = 0.01,
        estimator: str = "arm",
        every: int = 1,
        per_example: bool = True,
        kl_weight: float | None = None,
        kl_warm_up: float = 0.15,
        keep: float | None = None,
        sparsifier_options: Mapping[str, Any] | None = None,
        held_out: Any = None,
        tuner_options: Mapping[str, Any] | None = None,
        rate_schedule: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if estimator not in (*UNBIASED, "one-pass"):
            raise ValueError(
                f'Unknown estimator {estimator!r}. Pass "arm", "disarm", "flip" or "one-pass".'
            )
        check_every(every)
        if every > 1 and estimator == "one-pass":
            raise ValueError('"one-pass" has no extra pass. Leave out every, or pass "flip".')
        factors = {"rate_lr": rate_lr, "kl_weight": kl_weight or 0, "kl_warm_up": kl_warm_up}
        for name, value in factors.items():
            if not check_number(name, value) >= 0:
                raise ValueError(f"{name} must not be negative, but got {value}. Leave it out.")
        if keep is None and sparsifier_options:
            raise ValueError("sparsifier_options has no Sparsifier to go to. Pass keep too.")
        if held_out is None and tuner_options:
            raise ValueError("tuner_options has no tuner to go to. Pass held_out too.")
        if held_out is not None and rate_schedule is not None:
            raise ValueError("held_out and rate_schedule would both set the rates. Pass only one.")
        if (held_out is not None or rate_schedule is not None) and (estimator, every) != ("arm", 1):
            raise ValueError(
                "With held_out or rate_schedule, the training loss does not move the drop rates. "
                "Leave out estimator and every; the tuner's own every goes in tuner_options."
            )
        super().__init__(*args, **kwargs)
        self.rate_lr, self.estimator, self.every = rate_lr, estimator, every
        self.per_example, self.kl_weight, self.kl_warm_up = per_example, kl_weight, kl_warm_up
        self._noise = _example_losses.GaussianNoise()
        self._reading: _example_losses.Reading | None = None
        if not any(
            isinstance(m, BernoulliDropout | VariationalLayer) for m in all_modules(self.model)
        ):
            raise ValueError(
                f"This {type(self.model).__name__} has no lbd layer. "
                'Call lbd.convert(model, "learnable") before building the trainer.'
            )
        check_frozen(self.model)
        refuse_unsupported(self)
        helpers: list[Any] = []
        if held_out is not None:
            nll = self.held_out_nll if self._overrides("held_out_nll") else None
            helpers.append(
                RateTunerCallback(self, held_out, **{"nll": nll, **(tuner_options or {})})
            )
            self._noise = helpers[0]._noise
        elif rate_schedule is not None:
            helpers.append(Replay(self, rate_schedule))
        self._sparsifying = None
        if keep is not None:
            self._sparsifying = Sparsifying(self, {"keep": keep, **(sparsifier_options or {})})
            helpers.append(self._sparsifying)
        # Ours go first, so that other callbacks see the results of their steps.
        self.callback_handler.callbacks[:0] = helpers

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Trainer, name)

    def _rate_setter(self) -> RateTunerCallback | Replay | None:
        callbacks = self.callback_handler.callbacks
        return next((c for c in callbacks if isinstance(c, RateTunerCallback | Replay)), None)

    @property
    def tuner(self) -> lbd.RateTuner | None:
        """The tuner of the latest run with ``held_out``, for its report and its schedule."""
        return getattr(self._rate_setter(), "tuner", None)

    def _rates(self) -> list[nn.Parameter]:
        return [p for p in lbd.param_groups(self.model)[1]["params"] if p.requires_grad]

    def example_losses(self, outputs: Any, inputs: dict[str, Any]) -> Tensor:
        """Return each example's loss, shape ``(batch,)``, up to a factor that they share.

        It serves the usual heads for classification, regression, tokens, language modelling and
        extractive answers, if it gives the trainer's own loss on the first batch. Override it to
        make ARM less noisy under another loss.
        """
        reading = self._reading or _example_losses.reading_of(
            _example_losses.own_loss(outputs), outputs, inputs
        )
        if reading is None:
            raise ValueError(
                f"lbd cannot tell each example's loss from this {type(self.model).__name__}'s "
                "outputs. Compute it in your example_losses, without calling this one."
            )
        return _example_losses.shares(reading(outputs, inputs, self.args.label_smoothing_factor))

    def held_out_nll(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Run the model, and return the negative log-likelihood of each label, the batch first.

        If no usual head gives the model's own loss, it returns that scalar. A regression's noise is
        Gaussian, with the variance of its recent errors. The tuner uses this for ``"average"``.
        An override also takes the place of ``compute_loss`` for ``"eval"``.
        """
        return _example_losses.prediction_nlls(model(**inputs), inputs, self._noise)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        own = vars(self).get("compute_loss")
        self.compute_loss: Any = Objective(self, self.compute_loss)
        try:
            return super().train(*args, **kwargs)
        finally:
            del self.compute_loss
            if own is not None:
                self.compute_loss = own

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_fsdp_enabled:
            keep_float32(self.model)
        return super().training_step(model, *args, **kwargs)

    def _uses_arm(self) -> bool:
        if self._rate_setter() is not None or self.estimator not in UNBIASED:
            return False
        # Attention's rates always get the one-pass gradient.
        layers = learnable_layers(self.model).values()
        return any(
            m.p and m.get_parameter("keep_logit").requires_grad
            for m in layers
            if not isinstance(m, AttentionDropout)
        )

    def _has_penalty(self) -> bool:
        return self._sparsifying is not None or bool(self._kl_weight())

    def _penalty(self) -> Tensor | float:
        weight, total = self._kl_weight(), 0.0
        if weight:
            total = weight * partial_kl(self.model, of_weights=False)  # type: ignore[assignment]
        if self._sparsifying is not None:
            return total + self._sparsifying.sparsifier.penalty()
        if not weight:
            return total
        steps = self.kl_warm_up * self.state.max_steps
        warmth = min(self.state.global_step / steps, 1) if steps else 1
        return total + warmth * weight * partial_kl(self.model, of_weights=True)

    def _kl_weight(self) -> float:
        of_rates = self._rate_setter() is None and learnable_layers(self.model)
        if not of_rates and (self._sparsifying is not None or not variational_layers(self.model)):
            return 0.0
        if self.kl_weight is not None or not self._rates():
            return self.kl_weight or 0.0
        if not isinstance(self.train_dataset, Sized):
            raise ValueError(
                "The training set has no length, which the KL term needs. "
                "Pass kl_weight, as one over the number of examples."
            )
        return 1 / len(self.train_dataset)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer is not None
        if self._rate_setter() is not None:  # The tuner froze them, but checkpoints list them.
            for layer in learnable_layers(self.model).values():
                layer.requires_grad_(layer._rate_moves())
        optimizer = super().create_optimizer(*args, **kwargs)
        if not given and (rates := self._rates()):
            own = set(rates)
            for group in optimizer.param_groups:
                group["params"] = [p for p in group["params"] if p not in own]
            optimizer.add_param_group({"params": rates, "lr": self.rate_lr, "weight_decay": 0.0})
        return optimizer

    def _clip_apart(self) -> Any:
        # The stock clip also unscales float16 gradients, which can be done only once.
        weights, rates = (group["params"] for group in lbd.param_groups(self.model))
        self.accelerator.unscale_gradients()
        if rates:
            nn.utils.clip_grad_norm_(rates, self.args.max_grad_norm)
        return nn.utils.clip_grad_norm_(weights, self.args.max_grad_norm)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | (rate_logs(self.model) if "loss" in logs else {}), *args, **kwargs)

    def _after_saving_model(self, folder: str) -> None:
        if not self.is_fsdp_enabled:
            lbd.save_conversion(self.model, os.path.join(folder, FILE))

    def _after_loading_model(self, folder: str | None) -> None:
        # An adapter's checkpoint does not hold the rates.
        if folder and os.path.isfile(path := os.path.join(folder, FILE)):
            lbd.load_conversion(self.model, path)

    def _after_saving_optimizer(self, folder: str) -> None:
        if self._sparsifying is not None and self.args.should_save:
            self._sparsifying.save(folder)

    def _after_loading_optimizer(self, folder: str | None) -> None:
        if self._sparsifying is not None:
            self._sparsifying.resume_from = folder


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A ``transformers.Seq2SeqTrainer`` with the additions and arguments of :class:`Trainer`."""
