"""Going round batches a few examples at a time, in an order that can be resumed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lbd._common.libraries import is_prepared_loader
from lbd._tuning.ranks import rank
from lbd_kernels import torch_private

_WHOLE = "Pass examples=None, and nll gets each batch unchanged, once for each mask."
_END = object()
_USED = 2**31  # The offset in a batch that was taken whole.


def _map(function: Callable[[Any], Any], batch: Any, size: int | None = None) -> Any:
    """Apply ``function`` to each tensor, and each list of ``size`` numbers or strings."""
    if isinstance(batch, Tensor):
        return function(batch) if batch.dim() else batch
    if isinstance(batch, Mapping):
        items = {key: _map(function, value, size) for key, value in batch.items()}
        try:
            return type(batch)(items)  # type: ignore[call-arg]
        except TypeError:
            return items
    if isinstance(batch, list | tuple):
        if len(batch) == size and all(isinstance(item, str | int | float) for item in batch):
            return function(batch)
        values = [_map(function, item, size) for item in batch]
        return getattr(type(batch), "_make", type(batch))(values)
    if batch is None or isinstance(batch, str | int | float):
        return batch
    raise TypeError(
        "RateTuner can repeat tensors, and tuples, lists and dicts of them, but a held-out batch "
        f"has a {type(batch).__name__}. {_WHOLE}"
    )


def cloned(batch: Any) -> Any:
    return _map(torch.clone, batch)


def _size_of(batch: Any) -> int:
    sizes: set[int] = set()
    _map(lambda tensor: sizes.add(len(tensor)), batch)
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "The tensors of a held-out batch must all have its examples along dimension 0, but "
            f"their sizes there are {sorted(sizes)}. {_WHOLE}"
        )
    return sizes.pop()


def _repeated(batch: Any, start: int, stop: int, times: int) -> Any:
    """Return these examples, and then the same again."""

    def repeat(values: Any) -> Any:
        if isinstance(values, Tensor) and values.layout != torch.strided:
            rows = torch.arange(start, stop, device=values.device).repeat(times)
            part = values.to_sparse_coo().index_select(0, rows).coalesce()
            return part.to_sparse(layout=values.layout)
        part = values[start:stop]
        return torch.cat([part] * times) if isinstance(part, Tensor) else part * times

    return _map(repeat, batch, _size_of(batch))


class _Shuffled:
    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return map(self._batches.__getitem__, torch.randperm(len(self._batches)).tolist())


class Cycle:
    """Repeats a loader under its own generator, so that a saved position can be resumed."""

    def __init__(
        self, batches: Iterable[Any], seed: int, *, whole: bool, name: str = "held_out"
    ) -> None:
        if not isinstance(batches, Iterable) or isinstance(batches, Iterator | Mapping | str):
            raise TypeError(
                f"{name} must be batches that can be read again and again, but got a "
                f"{type(batches).__name__}. Pass a DataLoader, or a list of batches."
            )
        if isinstance(batches, Tensor | torch.utils.data.TensorDataset) or (
            isinstance(batches, tuple)
            and all(isinstance(item, Tensor) for item in batches)
            and len({(item.shape[1:], item.dtype) for item in batches}) > 1
        ):
            raise TypeError(
                f"{name} must be batches, but got the examples themselves. Pass a DataLoader, or "
                "a list such as [(inputs, targets)]."
            )
        if name == "train" and isinstance(batches, list):  # It may be sorted, by class or length.
            batches = _Shuffled(batches)
        elif is_prepared_loader(batches):
            if name == "train":
                raise TypeError(
                    "train is a loader that accelerate has prepared, and reading it would disturb "
                    "the training loop's own place in it. Pass the DataLoader from before that."
                )
        elif isinstance(batches, torch.utils.data.DataLoader):
            batches = torch_private.with_workers_of_its_own(batches)
        self._batches, self._name = batches, name
        self.seek(seed, 0, 0, 0)
        if not whole:
            _size_of(self.batch)  # Refuse it now, and not in training.

    @property
    def place(self) -> list[int]:
        return [self._seed, self._lap, self._index, self._offset]

    def seek(self, seed: int, lap: int, index: int, offset: int) -> None:
        self._seed, self._lap, self._index = seed, lap, -1
        self._iterator: Iterator[Any] | None = None
        self._rng = torch.Generator().manual_seed(hash((seed, lap, rank())) % 2**63).get_state()
        self._advance()
        while self._lap == lap and self._index < index:
            self._advance()
        self._offset = offset if self._lap == lap else 0

    def _advance(self) -> None:
        outer = torch.get_rng_state()
        try:
            torch.set_rng_state(self._rng)
            if self._iterator is None:
                self._iterator = iter(self._batches)
            batch = next(self._iterator, _END)
        finally:
            self._rng = torch.get_rng_state()
            torch.set_rng_state(outer)
        if batch is not _END:
            self.batch, self._index, self._offset = batch, self._index + 1, 0
        elif self._index < 0:
            raise ValueError(
                f"{self._name} has no batches. Pass a loader with some examples; with "
                "drop_last=True it needs a whole batch of them."
            )
        else:
            self.seek(self._seed, self._lap + 1, 0, 0)

    def whole(self) -> Any:
        if self._offset:
            self._advance()
        self._offset = _USED
        return self.batch

    def _dense_size(self) -> int | None:
        """Return the size along dimension 0, if the batch is dense tensors that all share it."""
        forms: set[tuple[int, torch.layout]] = set()
        try:
            _map(lambda tensor: forms.add((len(tensor), tensor.layout)), self.batch)
        except (TypeError, RuntimeError):
            return None
        return forms.pop()[0] if [layout for _, layout in forms] == [torch.strided] else None

    def can_cut(self, examples: int) -> bool:
        return self._dense_size() == examples

    def part(self, examples: int | None) -> Any:
        """Return the next examples of one batch, or all of one that cannot be cut.

        Under FSDP2, ranks must make as many passes, so it never spans two batches.
        """
        if examples is None or not self._dense_size():
            return self.whole()
        return next(self.take(examples, 1))[0]

    def take(self, examples: int, times: int) -> Iterator[tuple[Any, int]]:
        """Yield the next examples, at most a batch at a time: repeated, and with their number."""
        while examples:
            if self._offset >= _size_of(self.batch):
                self._advance()
            start, count = self._offset, min(examples, _size_of(self.batch) - self._offset)
            self._offset, examples = start + count, examples - count
            yield _repeated(self.batch, start, start + count, times), count
