"""A Sparsifier's stored state, in plain numbers.

It is ``{"format": 2, "steps": ..., "groups": ..., "checksum": ...}``. "groups" is None, or has the
"saliency" of each unit that may go, and the places of those that are "cut". Format 1 has no
checksum, and its release may have found other units in the same model.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lbd._common.files import checksum

FORMAT = 2


class State(NamedTuple):
    steps: int
    groups: dict[str, list[Any]] | None
    version: int = FORMAT

    def written(self) -> dict[str, Any]:
        own = {"format": self.version, "steps": self.steps, "groups": self.groups}
        return own | ({"checksum": checksum([self.steps, self.groups])} if self.version > 1 else {})


def read_state(saved: Mapping[str, Any]) -> State:
    if not isinstance(saved, Mapping) or saved.get("format") not in (1, 2) or "groups" not in saved:
        raise ValueError(
            f"This is not a Sparsifier's state of format {FORMAT} or earlier. Pass what its "
            "state_dict() returned, and upgrade lbd-kernels if a later version wrote it."
        )
    try:
        if (groups := saved["groups"]) is not None:
            scores, cut = [*map(float, groups["saliency"])], [*map(int, groups["cut"])]
            if not all(0 <= x < math.inf for x in scores) or {*cut} - {*range(len(scores))}:
                raise ValueError("a number is out of range")
            groups = {"saliency": scores, "cut": cut}
        state = State(int(saved["steps"]), groups, int(saved["format"]))
        if state.steps < 0:
            raise ValueError("its steps are negative")
        if state.written().get("checksum") != saved.get("checksum"):
            raise ValueError("its checksum is wrong")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"The Sparsifier's state is damaged ({error!r}). Pass all of its state_dict()."
        ) from error
    return state
