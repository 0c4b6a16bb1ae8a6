"""Training runs that resume: each keeps its result in a file of its own."""

import hashlib
import json
import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bench import report


class Job(NamedTuple):
    name: str
    function: Callable[..., Any]  # Returns what JSON can hold.
    arguments: tuple[Any, ...]
    recipe: object  # These two are all that the result depends on.
    data: Sequence[NDArray[Any]]

    def file(self, folder: Path) -> Path:
        """Named for its data and recipe too, so that a change to either trains afresh."""
        digest = hashlib.sha256(repr(self.recipe).encode())
        for array in self.data:
            digest.update(array.tobytes())
        return folder / f"{self.name}-{digest.hexdigest()[:12]}.json"


def _run(task: tuple[Job, Path]) -> None:
    job, file = task
    torch.set_num_threads(1)
    with threadpool_limits(1):
        result = job.function(*job.arguments)
    scratch = file.with_suffix(".part")  # An interrupted run leaves no result.
    scratch.write_text(json.dumps(result))
    scratch.replace(file)


def complete(jobs: Sequence[Job], folder: Path, processes: int) -> list[Any]:
    """Return each job's result. Those not yet in ``folder`` run first, on one thread each."""
    report.make_folder(folder)
    files = [job.file(folder) for job in jobs]
    pending = [(job, file) for job, file in zip(jobs, files, strict=True) if not file.exists()]
    if pending:
        with multiprocessing.get_context("spawn").Pool(processes) as pool:
            done = len(jobs) - len(pending)
            finished = pool.imap_unordered(_run, pending)
            for _ in tqdm(finished, folder.name, len(jobs), initial=done, unit="run"):
                pass
    return [json.loads(file.read_text()) for file in files]
