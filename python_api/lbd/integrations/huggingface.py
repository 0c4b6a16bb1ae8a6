"""The Hugging Face trainers, for converted models. They need transformers and accelerate."""

import os
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

import lbd
from lbd._common.modules import all_modules, check_number
from lbd._common.readback import Readback
from lbd._common.stalls import warn_if_frozen
from lbd._formats.conversions import FILE
from lbd._layers.attention import AttentionDropout
from lbd._layers.bernoulli import BernoulliDropout
from lbd._layers.variational import VariationalLayer, variational_layers
from lbd._objective.arm import UNBIASED, check_every
from lbd._objective.kl import partial_kl
from lbd.integrations import _example_losses
from lbd.integrations._fsdp import keep_float32
from lbd.integrations._steps import learnable_layers, rate_logs
from lbd.integrations._trainer_private import HookedTrainer, transformers
from lbd.integrations._trainer_sparsifying import Sparsifying
from lbd.integrations._trainer_tuning import Replay, Tuning

__all__ = ["Seq2SeqTrainer", "Trainer"]


def _refuse_if(out_of_proportion: Tensor) -> None:
    if out_of_proportion:
        raise ValueError(
            "The model's loss is not in proportion to the sum of the examples' losses, so the "
            f"rates would get a wrong gradient. {_example_losses.CURE}"
        )


class Trainer(HookedTrainer):
    """A ``transformers.Trainer`` that also trains the rates of a model from :func:`lbd.convert`.

    It adds the KL term, keeps weight decay off the rates, clips them apart from the weights and
    logs them. Beside each saved model it writes ``lbd.pt``, for :func:`lbd.load_conversion`. The
    weights get the gradient that the stock trainer would give them under the same masks.

    It takes the stock trainer's arguments, and these:

    Args:
        rate_lr: The rates' learning rate, which follows the same schedule as the weights'.
        estimator: One of :func:`lbd.arm_loss`'s, or ``"one-pass"``, which is biased.
        every: Make the estimator's extra pass on only one optimiser step in this many.
        per_example: Judge each mask by its own example's loss. Pass False if examples interact.
        kl_weight: The KL term's factor in the loss. The default is one over the number of training
            examples; for a mean over tokens, one over their number is the variational objective.
        kl_warm_up: The share of the steps over which variational layers' KL rises to that weight.
        keep: The share of the variational layers' weights to end with. A :class:`lbd.Sparsifier`
            then gives their KL its weight, and is kept in checkpoints.
        sparsifier_options: Other keywords for that Sparsifier.
        held_out: A dataset that is not trained on. A :class:`lbd.RateTuner` then fits the drop
            rates on it, in place of the training loss, and is kept in checkpoints.
        tuner_options: Keywords for that tuner. It tunes for ``eval()``, unless these have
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
        self._batch_share = 0.0  # Of the optimiser step's loss.
        self._noise = _example_losses.GaussianNoise()
        self._proportion_checks, self._proportion_held = Readback(), False
        if not any(
            isinstance(m, BernoulliDropout | VariationalLayer) for m in all_modules(self.model)
        ):
            raise ValueError(
                f"This {type(self.model).__name__} has no lbd layer. "
                'Call lbd.convert(model, "learnable") before building the trainer.'
            )
        warn_if_frozen(self.model)
        old_fsdp = self.is_fsdp_enabled and not self.accelerator.is_fsdp2
        if self.is_deepspeed_enabled or old_fsdp or self.args.n_gpu > 1:
            raise ValueError(
                "lbd does not train under DeepSpeed or FSDP1, nor on several GPUs in one process. "
                "Start one process for each GPU with torchrun, or show this one a single GPU."
            )
        self._tuning: Tuning | Replay | None = None
        if held_out is not None:
            self._tuning = Tuning(self, held_out, tuner_options or {})
        elif rate_schedule is not None:
            self._tuning = Replay(self, rate_schedule)
        self._sparsifying = None
        if keep is not None:
            self._sparsifying = Sparsifying(self, {"keep": keep, **(sparsifier_options or {})})
        self._helpers = [own for own in (self._tuning, self._sparsifying) if own is not None]
        self.callback_handler.callbacks[:0] = self._helpers  # Others then see their steps.

    @property
    def tuner(self) -> lbd.RateTuner | None:
        """The tuner of the latest run with ``held_out``, for its report and its schedule."""
        return None if self._tuning is None else self._tuning.tuner

    def _rates(self) -> list[nn.Parameter]:
        return [p for p in lbd.param_groups(self.model)[1]["params"] if p.requires_grad]

    def example_losses(self, outputs: Any, inputs: dict[str, Any]) -> Tensor:
        """Return each example's loss, shape ``(batch,)``, up to a factor that they share.

        It knows the usual heads for classification, regression, tokens, language modelling and
        extractive answers. Override it for another. A result that is not in proportion to the
        model's loss is an error.
        """
        smoothing = self.args.label_smoothing_factor
        return _example_losses.example_losses(self.model, outputs, inputs, smoothing)

    def held_out_nll(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Run the model, and return the tuner's ``nll``: that of each label, with the batch first.

        It knows the heads that :meth:`example_losses` does. A regression's noise is Gaussian, with
        the variance of its recent held-out errors.
        """
        return _example_losses.prediction_nlls(self.model, model(**inputs), inputs, self._noise)

    def _arm_loss(self, model: nn.Module, inputs: dict[str, Any], **kwargs: Any) -> tuple[Any, Any]:
        compute, passes = super().compute_loss, list[tuple[Tensor, Any, Tensor]]()
        step = self.state.global_step
        per_example = self.per_example and step % self.every == 0

        def closure() -> Tensor:
            loss, outputs = compute(model, dict(inputs), return_outputs=True, **kwargs)
            shares = loss.detach()
            if per_example:
                with torch.no_grad():
                    shares = self.example_losses(outputs, inputs).float()
            passes.append((loss, outputs if torch.is_grad_enabled() else None, shares))
            if not per_example:
                return loss
            # The value is each example's share, for the second pass. The gradient is that of the
            # model's own loss.
            return len(shares) * factor() * shares + (loss - loss.detach())

        def factor() -> Tensor:
            loss, _, shares = passes[0]
            return (loss.detach() / shares.sum()).nan_to_num(0, 0, 0)

        result = lbd.arm_loss(model, closure, estimator=self.estimator, every=self.every, step=step)
        if per_example:
            (_, _, first), (last, _, second) = passes[0], passes[-1]
            error = (factor() * second.sum() - last).abs()
            gaps = (factor() * (first - second)).abs().sum()
            wrong = error > gaps / 50 + 16 * torch.finfo(last.dtype).eps * last.abs()
            # Only the first step waits for a GPU. A later one that is wrong raises a little after.
            self._proportion_checks.poll()
            self._proportion_checks.read(wrong, _refuse_if, wait=not self._proportion_held)
            self._proportion_held = True
        loss, outputs, _ = next(run for run in passes if run[1] is not None)
        return result + (loss - result).detach(), outputs

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.update(zip(["num_items_in_batch"], args, strict=False))
        if self.is_fsdp_enabled:
            keep_float32(self.model)
        if not (model.training and torch.is_grad_enabled()):
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        # Attention's rates always get the one-pass gradient.
        layers = (
            m for m in learnable_layers(self.model).values() if not isinstance(m, AttentionDropout)
        )
        if (
            self._tuning is None
            and self.estimator in UNBIASED
            and any(m.p and m.get_parameter("keep_logit").requires_grad for m in layers)
        ):
            loss, outputs = self._arm_loss(model, inputs, **kwargs)
        else:
            tuning = self._tuning if isinstance(self._tuning, Tuning) else None
            if tuning is not None:
                tuning.before_forward(inputs, type(self).held_out_nll is Trainer.held_out_nll)
            loss, outputs = super().compute_loss(model, dict(inputs), True, **kwargs)
            if tuning is not None:
                tuning.after_forward(inputs, outputs)
        if self._batch_share:
            loss = loss + self._batch_share * self._penalty()
        return (loss, outputs) if return_outputs else loss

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
        of_rates = self._tuning is None and learnable_layers(self.model)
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

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        # The stock step divides the loss among the accumulated batches, unless that is done.
        done = getattr(self, "loss_is_scaled_for_ga", None)
        if done is None:
            counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            done = counted or self.compute_loss_func is not None
        batches = self.current_gradient_accumulation_steps if done else 1
        self._batch_share = 1 / batches
        return super().training_step(model, inputs, num_items_in_batch)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer is not None
        if self._tuning is not None:  # An earlier tuner froze them, but checkpoints list them.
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
        for helper in self._helpers if self.args.should_save else ():
            helper.save(folder)

    def _after_loading_optimizer(self, folder: str | None) -> None:
        for helper in self._helpers:
            helper.resume_from = folder


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A ``transformers.Seq2SeqTrainer`` with the additions and arguments of :class:`Trainer`."""
