"""``RateSchedule``: replaying the rates of a tuned run, with no held-out data."""

import bisect
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lbd._common.files import (
    check_arguments,
    check_checksum,
    read_at_most,
    with_checksum,
    write_whole,
)
from lbd._common.modules import check_count
from lbd._tuning.rates import TunedRates
from lbd._tuning.rule import logit_of, rate_of

_FORMAT = 1
_Path = str | os.PathLike[str]


def write(
    path: _Path, names: Sequence[str], history: Sequence[Sequence[float]], steps: int
) -> None:
    """Each layer has a drop rate for each entry of "from_step", which holds until the next."""
    rates = {n: [rate_of(point[1 + i]) for point in history] for i, n in enumerate(names)}
    starts = [int(point[0]) for point in history]
    document = {"format": _FORMAT, "steps": steps, "from_step": starts, "rates": rates}
    write_whole(path, json.dumps(with_checksum(document)).encode())


def _read(path: _Path) -> tuple[int, list[int], dict[str, list[float]]]:
    with open(path, "rb") as file:
        try:
            saved = json.loads(read_at_most(file, 2**26))
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is {saved['format']}, and this version reads 1")
            check_checksum(saved)
            steps, starts = int(saved["steps"]), [*map(int, saved["from_step"])]
            logits = {name: [*map(logit_of, rates)] for name, rates in saved["rates"].items()}
            if steps < 1 or starts[0] < 0 or starts != sorted(starts):
                raise ValueError("its steps are out of order")
            if any(len(x) != len(starts) or not math.isfinite(sum(x)) for x in logits.values()):
                raise ValueError("a rate is missing")
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or did not come from a tuner's save_schedule ({error!r:.200})."
                " Save it again, and upgrade lbd-kernels if a later version wrote it."
            ) from error
    return steps, starts, logits


class RateSchedule:
    """Gives a model the rates that a :class:`RateTuner` gave it, step by step.

    It needs no held-out data, so a last run can train on all of the data. Call :meth:`step` where
    the tuner's was called. As under the tuner, the training loss does not move the rates.

    Args:
        model: The model, converted as it was for the tuner.
        path: A file from :meth:`RateTuner.save_schedule`.
        total_steps: Stretch the schedule over this many steps. By default it keeps its length.
            After its end the rates stay.
    """

    def __init__(self, model: nn.Module, path: _Path, *, total_steps: int | None = None) -> None:
        check_arguments("RateSchedule", model, path)
        self._length, self._starts, saved = _read(path)
        self._total = (
            self._length if total_steps is None else check_count("total_steps", total_steps)
        )
        self._rates = TunedRates(model)
        if odd := sorted(saved.keys() ^ set(self._rates.names)):
            raise ValueError(
                f"{path} is for other dropout layers than this model's learnable ones: "
                f"{odd[0]!r} is in only one of them. Convert the model as for the tuner."
            )
        self._points = [*zip(*(saved[name] for name in self._rates.names), strict=True)]
        self._rates.take_over()
        self._place = -1
        self._go_to(0)

    def _go_to(self, steps: int) -> None:
        self._steps = steps
        place = max(bisect.bisect(self._starts, steps * self._length / self._total) - 1, 0)
        if place != self._place:
            self._rates.reshard()
            self._rates.move(self._rates.read(), self._points[place])
            self._place = place

    def step(self, loss: object = None) -> None:
        """Count an optimiser step. It takes a loss so that a tuner's loop runs unchanged."""
        self._rates.block.undo()
        self._go_to(self._steps + 1)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the schedule has got."""
        return {"format": _FORMAT, "schedule_steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a :meth:`state_dict`."""
        steps = state.get("schedule_steps") if isinstance(state, Mapping) else None
        if not isinstance(steps, int) or steps < 0 or state.get("format") != _FORMAT:
            raise ValueError("This is not a RateSchedule's state. Pass what state_dict() returned.")
        self._place = -1
        self._go_to(steps)
