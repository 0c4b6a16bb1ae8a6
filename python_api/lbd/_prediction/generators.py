"""Noticing random numbers that do not come from torch, which a tape would take for constants.

Their draws cannot be intercepted. So a search finds each generator that the model can reach, and
its state is compared before and after the run. The search may also reach code that could draw
unseen, such as an extension's. The run is then traced, and only the functions that ran count.
"""

import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from lbd._prediction.runs import Runs
from lbd._prediction.search import Code, search

# A run that calls one of these may have had code run on another thread, which is not traced.
_WAITS = {id(threading.Condition.wait.__code__), id(threading.Thread.start.__code__)}


class Generators:
    """Make this before a run, and do the run inside :meth:`watching`."""

    def __init__(self, runs: Runs) -> None:
        self._roots = *runs.modules, runs.args, runs.kwargs, runs.output
        self._found = search(self._roots)
        self._before = self._states()
        self._ran: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # By id: code is slow to hash.

    def _states(self) -> object:
        known = (x for x in self._found.generators if not isinstance(x, random.SystemRandom))
        states = np.random.get_state(), [x.__reduce__()[1:] for x in known]
        return random.getstate(), pickle.dumps(states)

    @contextmanager
    def watching(self) -> Iterator[None]:
        ran = self._ran

        def note(frame: FrameType, event: str, argument: object) -> None:
            if id(code := frame.f_code) not in ran:
                ran[id(code)] = code, frame.f_globals

        if not self._found.has_doubt or sys.gettrace():  # A debugger keeps its place.
            yield
            return
        sys.settrace(note)
        try:
            yield
        finally:
            if sys.gettrace() is note:
                sys.settrace(None)
            else:  # A breakpoint took over, so calls are missing.
                ran.clear()

    def may_have_drawn(self) -> bool:
        if self._states() != self._before:
            return True
        if not self._found.has_doubt:
            return False
        if not self._ran or not _WAITS.isdisjoint(self._ran):
            return True
        found = search(self._roots, (Code.of(*pair) for pair in self._ran.values()))
        return found.has_doubt or not found.generators <= self._found.generators
