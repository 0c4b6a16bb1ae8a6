"""Recognising dropout that a module writes out by hand, whatever it calls that."""

from typing import Any

from torch import Tensor

from lbd._prediction.operations import tensors_of

_UNIFORM = {"rand", "rand_like", "uniform"}
_THRESHOLDS = {"gt", "ge", "lt", "le", "floor"}
_CASTS = {"to", "type_as", "expand_as", "view_as"}  # They read no values of their second tensor.


class OwnMasks:
    """Follows Bernoulli draws, and uniform ones past a threshold, to where they zero activations.

    A single number, such as LayerDrop's, is no mask. Nor are SpecAugment's random ranges.
    """

    def __init__(self) -> None:
        self.applied = self.other_draws = 0
        self._drawn: dict[int, tuple[Tensor, bool]] = {}  # By id, with whether it is binary yet.

    def note(self, name: str, arguments: tuple[Any, ...], result: Any, draws: bool) -> None:
        if not (draws or self._drawn) or not isinstance(result, Tensor):
            return
        name = name.strip("_")
        if draws:
            if result.dim() and (name == "bernoulli" or name in _UNIFORM):
                self._drawn[id(result)] = result, name == "bernoulli"
            else:
                self.other_draws += 1
            return
        arrays = [x for x in tensors_of(arguments[:1] if name in _CASTS else arguments) if x.dim()]
        binary = [self._drawn[id(x)][1] for x in arrays if id(x) in self._drawn]
        if binary and len(binary) == len(arrays):
            self._drawn[id(result)] = result, any(binary) or name in _THRESHOLDS
        elif any(binary) and result.is_floating_point():
            has_zero = any(type(x) in (int, float) and x == 0 for x in arguments)
            self.applied += name == "mul" or (has_zero and name in ("masked_fill", "where"))
