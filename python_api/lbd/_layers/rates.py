"""A dropout layer's options, rates and prior, and how they are set, cast, loaded and shown."""

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lbd._common.modules import check_number, forgive_missing
from lbd._common.readback import Readback
from lbd._layers.fusion import check_activation
from lbd._layers.loading import StartsAfterMeta
from lbd._layers.stored import NAMES, PriorAndWidth
from lbd_kernels import torch_private

# A rate has collapsed when it is under this, and under a tenth of the rate last set.
_COLLAPSED = 0.01
collapse_checks = Readback()


def keep_logit_of(p: float) -> float:
    return math.log((1 - p) / p)


class Rates(StartsAfterMeta, PriorAndWidth):
    """A dropout layer without its forward pass."""

    keep_logit: nn.Parameter | None
    _channel_masks: ClassVar[bool]
    _rate_name = "keep_logit"
    _batch_dim: int | None = 0
    # How convert put it here: "module", "adapter", "call" or "inserted".
    _origin: str | None = None
    _p = 0.0
    _given: float | None = None  # The stock model's rate here, if that is known.
    _p_before_off = 0.0
    _held = False  # The user froze this very layer, and so needs no warning.
    _times_trained = 0  # How often it has left training mode.
    _activation: str | None = None
    _tuned = False
    _marker: Tensor | None = None  # An empty tensor that tracks a frozen layer's device.

    def __init__(
        self,
        p: float = 0.5,
        *,
        num_features: int | None = None,
        batch_dim: int | None = 0,
        learn: bool = True,
        prior: float | None = None,
        activation: str | None = None,
        inplace: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # The stock layer's __init__ would assign p too early.
        p = check_number("p", p)
        if num_features is not None and (
            not isinstance(num_features, numbers.Integral) or num_features < 1
        ):
            raise ValueError(
                f"num_features must be a positive integer, but got {num_features!r}. "
                "Leave it out for one shared rate."
            )
        self.num_features = None if num_features is None else int(num_features)
        self.batch_dim = batch_dim
        check_activation(activation)
        self._activation = activation
        self.inplace = inplace
        self._collapse_reported = False

        if not learn:
            if prior is not None:
                raise ValueError("A frozen rate has no prior. Drop prior=, or pass learn=True.")
            self.register_parameter("keep_logit", None)
            self._keep_prior(None)
            self._mark(torch.empty(0, device=device))
            self.p = p
            return

        self._prior = p if prior is None else check_number("prior", prior)
        for name, rate in (("A learnable p", p), ("prior", self._prior)):
            if not 0 < rate < 1:
                raise ValueError(
                    f"{name} must be strictly between 0 and 1, but got {rate}. Use a value such "
                    "as 0.1, or pass learn=False for a fixed rate, which may be 0 or 1."
                )
        logits = torch.empty(self.num_features or 1, dtype=torch.float32, device=device)
        self.keep_logit = nn.Parameter(logits)
        self._keep_prior(torch.empty_like(logits))
        self._p = p
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the rates back to ``p``, and the prior to the one that the layer was built with."""
        self._start(lambda tensor: True)

    def _start(self, is_blank: Callable[[Tensor], bool]) -> None:
        if self.keep_logit is None:
            return
        # Not by nn.init, which transformers and others turn off while they build a model.
        if is_blank(self.keep_logit):
            p = self._p or self._p_before_off or self._prior
            self.keep_logit.detach().fill_(keep_logit_of(p))
        if is_blank(self.prior_logit):
            self.prior_logit.fill_(keep_logit_of(self._prior))
        if (count := self._buffers["feature_count"]) is None or is_blank(count):
            self._buffers["feature_count"] = None
            self._set_width(self.num_features or 0)

    def _mark(self, marker: Tensor) -> None:
        # Loading weights would not move the marker, so it must not start on the meta device.
        self._marker = None if marker.is_meta else marker

    def _hand_to_tuner(self) -> None:
        """Note that a tuner moves the rate, though it turns ``requires_grad`` off."""
        self._tuned = True

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self._held = not requires_grad
        return super().requires_grad_(requires_grad)

    def _has_run(self) -> bool:
        """Whether the layer is known to have run. One with a rate per feature keeps no record."""
        return self.num_features is None and self._count_features() > 0

    def _rate_moves(self) -> bool:
        """Whether the rate is learned, by a tuner or by the training loss."""
        return self.keep_logit is not None and (self._tuned or self.keep_logit.requires_grad)

    @property
    def p(self) -> float:
        """The drop rate last set. Assigning it resets every rate.

        0 turns the layer off. Assigning the earlier value then turns it on with its learned rates.
        """
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        p = check_number("p", p)
        if self.keep_logit is None:
            if not 0 <= p <= 1:
                raise ValueError(f"p is the chance of dropping: it must be in [0, 1], not {p}.")
        elif not 0 <= p < 1:
            raise ValueError(
                f"A learnable p must be strictly between 0 and 1, or 0 to turn the layer off, "
                f"but got {p}. To drop everything, use a layer with learn=False."
            )
        elif p and (self._p or p != self._p_before_off):
            self.keep_logit.detach().fill_(keep_logit_of(p))
        if p == 0 and self._p:
            self._p_before_off = self._p
        self._p = p

    @property
    def batch_dim(self) -> int | None:
        """The dimension of the input that holds the examples, or None if none does."""
        return self._batch_dim

    @batch_dim.setter
    def batch_dim(self, dim: int | None) -> None:
        if dim is not None and (type(dim) is not int or (dim and self._channel_masks)):
            allowed = "0" if self._channel_masks else "an integer"
            raise ValueError(
                f"The batch_dim of a {type(self).__name__} must be {allowed} or None, but got "
                f"{dim!r}. Pass None if no dimension is the batch."
            )
        self._batch_dim = dim

    @property
    def activation(self) -> str | None:
        """What the layer applies before its mask, also in ``eval()``: "relu", "gelu" or None."""
        return self._activation

    @property
    def drop_prob(self) -> Tensor:
        """The current drop rates, shape ``(1,)`` or ``(num_features,)``, without a gradient."""
        if self.keep_logit is None:
            device = "cpu" if self._marker is None else self._marker.device
            return torch.full(
                (self.num_features or 1,), self._p, dtype=torch.float32, device=device
            )
        return torch.sigmoid(-self.keep_logit.detach()) * (self._p > 0)

    @staticmethod
    def _divergence(logit: Tensor, prior: Tensor) -> Tensor:
        """Return each feature's KL divergence from its prior."""
        # The Bregman divergence of softplus. It takes no log of a probability, so it stays finite.
        return torch.sigmoid(logit) * (logit - prior) + F.softplus(prior) - F.softplus(logit)

    def train(self, mode: bool = True) -> Any:
        was_training = self.training
        super().train(mode)
        collapse_checks.poll()
        if was_training and not mode and self._tuned:
            self._times_trained += 1
        readable = type(self.keep_logit) is nn.Parameter  # Not sharded, nor fake.
        if readable and was_training and not (mode or self._collapse_reported or self._tuned):
            collapse_checks.read(self.get_parameter("keep_logit"), self._report_collapse)
        return self

    def _report_collapse(self, keep_logit: Tensor) -> None:
        rate = torch.sigmoid(-keep_logit).mean().item()
        if rate < min(_COLLAPSED, self._p / 10) and not self._collapse_reported:
            self._collapse_reported = True
            warnings.warn(
                f"The drop rate of {self} has collapsed to {rate:.2g}, so the layer hardly "
                "regularises. Training loss pulls rates towards zero: fit them with lbd.RateTuner, "
                "add lbd.kl_divergence to the loss or give it more weight, lower the rates' "
                "learning rate, or fix the rate with learn=False.",
                stacklevel=1,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Follow the model to its device, but never to its dtype: a bfloat16 logit cannot move.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.dtype == torch.float32 or not tensor.is_floating_point():
                return moved
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device, torch.float32)

        if "keep_logit" in self._parameters and self.keep_logit is None:
            self._mark(move(torch.empty(0, device="cpu") if self._marker is None else self._marker))
        return super()._apply(move, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self._origin and self.keep_logit is not None:
            _, prefix, metadata, _, missing_keys, *_ = args
            keys = [prefix + name for name in ("keep_logit", *NAMES)]
            if forgive_missing(keys, missing_keys) and torch_private.is_assigning(metadata):
                self._leave_meta()

    def _leave_meta(self) -> None:
        """Leave the meta device when a plain checkpoint is loaded, which has no tensor for us."""
        if self._is_on_meta():
            self.to_empty(device="cpu")

    def extra_repr(self) -> str:
        parts = [f"p={self._p}"]
        if self.num_features is not None:
            parts.append(f"num_features={self.num_features}")
        if self._batch_dim != 0:
            parts.append(f"batch_dim={self._batch_dim}")
        if self._activation is not None:
            parts.append(f"activation={self._activation!r}")
        if self.keep_logit is None:
            parts.append("learn=False")
        elif self._prior != self._p:
            parts.append(f"prior={self._prior}")
        return ", ".join(parts)
