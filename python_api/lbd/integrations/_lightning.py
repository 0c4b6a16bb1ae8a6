"""Lightning's hooks. They import nothing, so they serve lightning and pytorch_lightning alike."""

from typing import Any

from torch import nn

from lbd._optim import param_groups
from lbd._sharding import is_fsdp
from lbd.integrations._fsdp import keep_float32
from lbd.integrations._steps import rate_logs


class LightningMixin:
    """Logs a ``LightningModule``'s drop rates, and clips their gradients apart from the weights'.

    Put it before ``LightningModule`` among the bases. Call :func:`lbd.arm_loss` in
    ``training_step``, and :func:`lbd.param_groups` in ``configure_optimizers``.
    """

    def on_fit_start(self: Any) -> None:
        if is_fsdp(self):
            keep_float32(self)
        super().on_fit_start()  # type: ignore[misc]

    def on_train_batch_end(self: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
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
