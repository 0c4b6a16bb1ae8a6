"""Giving a layer its starting values when it leaves the meta device without any."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from lbd._common.libraries import INITIALISED


class StartsAfterMeta(nn.Module):
    """A layer that initialises its own tensors after ``to_empty`` or ``from_pretrained``.

    Those leave junk in any tensor that no checkpoint fills. Other libraries then initialise only
    the layers that they know.
    """

    _rate_name: ClassVar[str]  # The parameter that lbd adds.

    def _start(self, is_blank: Callable[[Tensor], bool]) -> None:
        """Give their starting values to those of lbd's tensors that are blank."""
        raise NotImplementedError

    def _is_on_meta(self) -> bool:
        rate = self._parameters.get(self._rate_name)
        return rate is not None and rate.is_meta

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_on_meta = self._is_on_meta()
        super()._apply(fn, recurse)
        if was_on_meta and not self._is_on_meta():
            self._start(lambda tensor: True)
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == self._rate_name and self._is_on_meta():
            self._just_left_meta = True
        super().register_parameter(name, param)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        vars(self).pop("_just_left_meta", None)
        rate = self._parameters.get(self._rate_name)
        # With assign=True the rate has taken the file's dtype.
        if rate is not None and rate.element_size() < 4:
            self._parameters[self._rate_name] = nn.Parameter(rate.float(), rate.requires_grad)


def _mark_initialised(layer: StartsAfterMeta, value: bool) -> None:
    """transformers marks each tensor that it loads, and then every module in turn."""
    vars(layer)[INITIALISED] = value
    if vars(layer).pop("_just_left_meta", False):
        layer._start(lambda tensor: not getattr(tensor, INITIALISED, False))


setattr(
    StartsAfterMeta,
    INITIALISED,
    property(lambda layer: vars(layer).get(INITIALISED, False), _mark_initialised),
)
