"""Training runs that resume: each keeps its result in a file of its own."""

import hashlib
import json
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bench import report


class Job(NamedTuple):
    name: str
    function: Callable[..., Any]  # Returns what JSON can hold.
    arguments: tuple[Any, ...]
    recipe: object  # This and the data are all that the result depends on.
    # Never a tensor's numpy() view: sending the tensor to a worker frees the memory under it.
    data: Sequence[NDArray[Any] | torch.Tensor]
    checkpoints: bool = False  # The function takes one more argument: a file to resume from.

    def file(self, folder: Path) -> Path:
        """Named for its data and recipe too, so that a change to either trains afresh."""
        digest = hashlib.sha256(repr(self.recipe).encode())
        for array in self.data:
            digest.update(np.asarray(array).tobytes())
        return folder / f"{self.name}-{digest.hexdigest()[:12]}.json"


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def _run(task: tuple[Job, Path]) -> None:
    job, file = task
    checkpoint = file.with_suffix(".pt")
    with one_thread():
        result = job.function(*job.arguments, *[checkpoint] * job.checkpoints)
    scratch = file.with_suffix(".part")  # An interrupted run leaves no result.
    scratch.write_text(json.dumps(result))
    scratch.replace(file)
    checkpoint.unlink(missing_ok=True)


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_text())
    except ValueError as error:
        raise report.BenchError(f"{file} is damaged. Delete it to repeat that run.") from error


def result(job: Job, folder: Path) -> Any:
    """Return a job's result. If it is not yet in ``folder``, it runs first."""
    if not (file := job.file(folder)).exists():
        _run((job, file))
    return _read(file)


def complete(jobs: Sequence[Job], folder: Path, processes: int) -> list[Any]:
    """Return each job's result. Those not yet in ``folder`` run first, on one thread each."""
    report.make_folder(folder)
    files = [job.file(folder) for job in jobs]
    pending = [(job, file) for job, file in zip(jobs, files, strict=True) if not file.exists()]
    if pending:
        with ExitStack() as stack:
            each: Any = map
            if processes > 1:
                pool = multiprocessing.get_context("spawn").Pool(processes)
                each = stack.enter_context(pool).imap_unordered
            done = len(jobs) - len(pending)
            finished = each(_run, pending)
            for _ in tqdm(finished, folder.name, len(jobs), initial=done, unit="run", disable=None):
                pass
    return [_read(file) for file in files]
