"""The results of races, kept on disk so that a seed gives the same masks in every process.

There is one JSON file for each kind of card and set of versions. It is a cache: one that cannot be
read counts as empty, and its races are run again.
"""

import functools
import hashlib
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from lbd_kernels._runtime.cache import cache_folder

TORCH = "torch"  # The name of torch's own entrant.


class Result(NamedTuple):
    winner: str
    seconds: Mapping[str, float] = {}  # Of each entrant that was timed.
    faults: Mapping[str, str] = {}  # Why each of the others was not.
    untimed: str = ""  # Why there was no race.

    @property
    def best_of_ours(self) -> str | None:
        ours = [name for name in self.seconds if name != TORCH]
        return min(ours, key=self.seconds.__getitem__, default=None)

    def __str__(self) -> str:
        if self.untimed:
            return f"no race, because {self.untimed}"
        text, best = "torch won" if self.winner == TORCH else "lbd won", self.best_of_ours
        if best and TORCH in self.seconds:
            text += f", and lbd took {self.seconds[best] / self.seconds[TORCH]:.2f} of torch's time"
        return "; ".join([text, *(f"{name} failed: {why}" for name, why in self.faults.items())])


def card_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@functools.cache
def _versions() -> str:
    """lbd's own is a hash of its sources, which also tells one checkout from another."""
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return f"{torch.__version__} {triton} {hashlib.sha256(sources).hexdigest()}"


def path_for(device: torch.device) -> Path:
    digest = hashlib.sha256(f"{card_of(device)} {_versions()}".encode()).hexdigest()
    return cache_folder() / f"{digest[:16]}-races.json"


def load(device: torch.device) -> dict[str, Result]:
    """Return the results for this kind of card, by the names of their contests."""
    try:
        table = json.loads(path_for(device).read_bytes())
        return {name: Result(**fields) for name, fields in table.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def lock_for(device: torch.device) -> filelock.BaseFileLock:
    path = path_for(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_suffix(".lock"))


def keep(device: torch.device, name: str, result: Result) -> Result:
    """Store a result, unless another process was quicker. Return the one that stands."""
    with lock_for(device):
        table, path = load(device), path_for(device)
        table.setdefault(name, result)
        text = json.dumps({name: own._asdict() for name, own in table.items()}, indent=1)
        path.with_suffix(".part").write_text(text, encoding="utf-8")
        path.with_suffix(".part").replace(path)
    return table[name]
