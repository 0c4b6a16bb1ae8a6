"""Lightning's hooks. They import nothing, so they serve lightning and pytorch_lightning alike."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.sharding import is_fsdp
from lbd._common.stalls import check_frozen
from lbd._objective.optim import param_groups
from lbd._sparsifying.sparsifier import Sparsifier
from lbd._tuning.schedule import RateSchedule
from lbd._tuning.tuner import RateTuner
from lbd.integrations._fsdp import keep_float32
from lbd.integrations._steps import rate_logs

_KEY, _SPARSIFIER_KEY = "lbd_rate_tuner", "lbd_sparsifier"


def _forget_scores(trainer: Any) -> None:
    """Reset the best scores of checkpointing and early stopping.

    A model that is not yet at its size must not win against the smaller ones that follow.
    """

    def worst(callback: Any) -> Tensor:
        return torch.tensor(math.inf if callback.mode == "min" else -math.inf)

    for stopper in trainer.early_stopping_callbacks:
        stopper.wait_count, stopper.best_score = 0, worst(stopper)
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "monitor", None) and getattr(saver, "best_model_score", None) is not None:
            # The files stay listed, so that later ones replace them.
            score = worst(saver).to(saver.best_model_score.device)
            saver.best_k_models = dict.fromkeys(saver.best_k_models, score)
            saver.kth_value, saver.best_model_score, saver.best_model_path = score, None, ""


class LightningMixin:
    """Logs a ``LightningModule``'s drop rates, and clips their gradients apart from the weights'.

    Put it before ``LightningModule`` among the bases. Call :func:`lbd.arm_loss` in
    ``training_step``, and :func:`lbd.param_groups` in ``configure_optimizers``. To fit the rates on
    held-out data instead, override :meth:`configure_rate_tuner`, and train on the mean NLL.
    To shrink variational layers to a size, override :meth:`configure_sparsifier`.
    """

    _rate_tuner: RateTuner | RateSchedule | None = None
    _rate_tuner_losses: tuple[Tensor, ...] = ()  # What has gone into backward since the last step.
    _rate_tuner_state: dict[str, Any] | None = None  # From a checkpoint.
    _rate_tuner_hook: Any = None
    _rate_tuner_is_due = False
    _sparsifier_state: dict[str, Any] | None = None
    _sparsifier_hook: Any = None  # Not None while self.sparsifier is at work.
    _sparsifier_is_due = False

    def configure_rate_tuner(self) -> RateTuner | RateSchedule | None:
        """Return a :class:`lbd.RateTuner` or :class:`lbd.RateSchedule`, as training starts.

        It is stepped with the first optimiser, in the trainer's precision, and kept in checkpoints.
        A tuner without ``train`` gets the mean loss of that step's batches. With manual
        optimisation it gets the sum of those that went into backward.
        """
        return None

    def configure_sparsifier(self) -> Sparsifier | None:
        """Return a :class:`lbd.Sparsifier`, as training starts.

        It is stepped with the first optimiser, and kept in checkpoints. Add
        ``self.sparsifier.penalty()`` to the loss. ``ModelCheckpoint`` and ``EarlyStopping`` compare
        only the scores from its last cut on.
        """
        return None

    def _start_sparsifying(self: Any) -> None:
        self.sparsifier = self.configure_sparsifier()
        if self.sparsifier is not None:
            if self._sparsifier_state is not None and self.trainer.ckpt_path is not None:
                self.sparsifier.load_state_dict(self._sparsifier_state)
            optimizer = self.trainer.optimizers[0]
            self._sparsifier_hook = optimizer.register_step_post_hook(self._step_sparsifier)

    def _step_sparsifier(self: Any, *_: Any) -> None:
        self._sparsifier_is_due = False
        if not self.sparsifier.at_size:
            _forget_scores(self.trainer)
        self.sparsifier.step()

    def on_train_start(self: Any) -> None:
        self._end_tuning()
        if type(self).configure_sparsifier is not LightningMixin.configure_sparsifier:
            self._start_sparsifying()
        self._rate_tuner_is_due, self._rate_tuner_losses = False, ()
        tuner = self._rate_tuner = self.configure_rate_tuner()
        if tuner is not None:
            if self._rate_tuner_state is not None and self.trainer.ckpt_path is not None:
                tuner.load_state_dict(self._rate_tuner_state)

            # Callbacks save checkpoints before on_train_batch_end, which would be a step late.
            optimizer = self.trainer.optimizers[0]
            self._rate_tuner_hook = optimizer.register_step_post_hook(self._step_tuner)
        check_frozen(self)
        super().on_train_start()  # type: ignore[misc]

    def on_before_backward(self: Any, loss: Tensor) -> None:
        if getattr(self._rate_tuner, "score", None) == "eval":
            own, scaler = (
                loss.detach().float(),
                getattr(self.trainer.precision_plugin, "scaler", None),
            )
            if scaler is not None:  # In float16 the hook gets the scaled loss.
                own = own / scaler.scale(own.new_ones(()))
            self._rate_tuner_losses += (own,)
        super().on_before_backward(loss)  # type: ignore[misc]

    def _step_tuner(self: Any, *_: Any) -> None:
        parts, self._rate_tuner_losses, self._rate_tuner_is_due = self._rate_tuner_losses, (), False
        loss = sum(parts) if parts else math.nan  # A step may skip its batches.
        if parts and self.automatic_optimization:
            # Lightning divides each loss by a full window's length, also in a shorter window.
            loss = loss * self.trainer.accumulate_grad_batches / len(parts)
        with self.trainer.precision_plugin.forward_context():
            self._rate_tuner.step(loss)

    def _catch_up(self) -> None:
        """After a float16 overflow, Lightning counts a step that the optimiser did not take."""
        if self._rate_tuner_is_due and self._rate_tuner is not None:
            self._step_tuner()
        if self._sparsifier_is_due:
            self._step_sparsifier()

    def on_before_optimizer_step(self: Any, optimizer: Any) -> None:
        if self._rate_tuner is not None and optimizer is self.trainer.optimizers[0]:
            self._rate_tuner_is_due = True
        if self._sparsifier_hook is not None and optimizer is self.trainer.optimizers[0]:
            self._sparsifier_is_due = True
        super().on_before_optimizer_step(optimizer)  # type: ignore[misc]

    def _end_tuning(self: Any) -> None:
        """Let go of the tuner and the Sparsifier, which a copy or a pickle could not take."""
        if self._sparsifier_hook is not None:
            self._sparsifier_state = self.sparsifier.state_dict()
            self._sparsifier_hook.remove()
            self.sparsifier = self._sparsifier_hook = None
        if self._rate_tuner is not None:
            self._rate_tuner_state = self._rate_tuner.state_dict()
            self._rate_tuner_hook.remove()
            self._rate_tuner = self._rate_tuner_hook = None

    def on_train_end(self: Any) -> None:
        self._end_tuning()
        super().on_train_end()  # type: ignore[misc]

    def on_save_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        self._catch_up()
        state = self._rate_tuner.state_dict() if self._rate_tuner else self._rate_tuner_state
        if state is not None:
            checkpoint[_KEY] = state
        state = self.sparsifier.state_dict() if self._sparsifier_hook else self._sparsifier_state
        if state is not None:
            checkpoint[_SPARSIFIER_KEY] = state
        super().on_save_checkpoint(checkpoint)  # type: ignore[misc]

    def on_load_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        self._end_tuning()
        self._rate_tuner_state = checkpoint.get(_KEY)
        self._sparsifier_state = checkpoint.get(_SPARSIFIER_KEY)
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]

    def on_fit_start(self: Any) -> None:
        if is_fsdp(self):
            keep_float32(self)
        super().on_fit_start()  # type: ignore[misc]

    def on_train_batch_end(self: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._catch_up()
        every = self.trainer.log_every_n_steps
        if every and self.global_step % every == 0:  # Reading the rates waits for a GPU.
            self.log_dict(rate_logs(self), on_step=True, on_epoch=False)
        super().on_train_batch_end(outputs, batch, batch_idx)  # type: ignore[misc]

    def configure_gradient_clipping(
        self: Any,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not gradient_clip_val or gradient_clip_algorithm == "value":
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        if getattr(self.trainer.precision_plugin, "scaler", None) and optimizer.defaults.get(
            "fused"
        ):
            raise RuntimeError(
                "A fused optimiser unscales float16 gradients itself, after they would be clipped. "
                "Pass fused=False, or use bfloat16."
            )
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for group in param_groups(self):
            if parameters := [parameter for parameter in group["params"] if parameter in own]:
                nn.utils.clip_grad_norm_(parameters, gradient_clip_val)
