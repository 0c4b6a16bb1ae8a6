"""A learnable dropout's prior and width: in its checkpoint, but not among the model's buffers.

DDP sends every buffer to every rank in each forward pass, and these two never need it. So the layer
keeps them itself, and leaves their places in its table of buffers empty. Tools that write straight
into that table, such as ``functional_call`` and ``from_pretrained``, still find the places, and
what they put there is used.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lbd._formats import upgrades

NAMES = ("prior_logit", "feature_count")


class PriorAndWidth(nn.Module):
    _prior_logit: Tensor | None  # None for a frozen rate, which has neither.
    # The most features that the layer has masked. It is in a list so that nn.DataParallel's shallow
    # copies share it.
    _width: list[int]

    def _keep_prior(self, prior_logit: Tensor | None) -> None:
        self._prior_logit, self._width = prior_logit, [0]
        if prior_logit is not None:
            self._buffers.update(dict.fromkeys(NAMES))

    @property
    def prior_logit(self) -> Tensor:
        """The logit of each rate's prior."""
        given = self._buffers.get("prior_logit")
        prior = self._prior_logit if given is None else given
        if prior is None:
            raise AttributeError("prior_logit")
        return prior

    @property
    def feature_count(self) -> Tensor:
        """How many features the KL term counts: the most that the layer has masked."""
        given, device = self._buffers.get("feature_count"), self.prior_logit.device
        if given is not None and not self._width[0]:
            return given
        return torch.full((), self._width[0], dtype=torch.int64, device=device)

    def _count_features(self) -> int:
        given = self._buffers.get("feature_count")
        return self._width[0] or (0 if given is None or given.is_meta else int(given))

    def _set_width(self, width: int) -> None:
        self._width[0] = int(width)

    def _empty_places(self) -> None:
        """Adopt any tensors that a tool has written into ``_buffers``, and clear those entries."""
        if self._buffers.get("prior_logit") is not None:
            self._prior_logit, self._buffers["prior_logit"] = self.prior_logit.float(), None
        if self._width[0] and self._prior_logit is not None:
            self._buffers["feature_count"] = None

    def _stored(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in NAMES if name in self._buffers}

    def named_buffers(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[Any]:
        """List them for tools that ask each layer, such as FSDP and distributed checkpoints."""
        listed = dict(super().named_buffers(prefix, *args, **kwargs))
        own = {f"{prefix}.{k}" if prefix else k: tensor for k, tensor in self._stored().items()}
        yield from (listed | own).items()

    def train(self, mode: bool = True) -> Any:
        self._empty_places()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._empty_places()
        if self._prior_logit is not None:
            self._prior_logit = fn(self._prior_logit)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._stored().items():
            destination.pop(prefix + name, None)
            destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._buffers.update(self._stored())
        try:
            super()._load_from_state_dict(*args, **kwargs)
        finally:
            if (count := self._buffers.get("feature_count")) is not None:
                self._buffers["feature_count"] = None
                if not count.is_meta:
                    self._set_width(int(count))
            self._empty_places()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrades.layer(state))
        self._empty_places()
