"""CIFAR-10 (Krizhevsky 2009), from either kind of official batch file, or from folders of PNGs."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.papers import images
from bench.papers.mnist import Split
from bench.report import BenchError

SOURCE = (
    "CIFAR-10 is data_batch_1 to data_batch_5 and test_batch, with or without .bin, or else "
    "train/<class>/*.png and test/<class>/*.png. Get it from "
    "https://www.cs.toronto.edu/~kriz/cifar.html, unpack it, and pass its folder as --data."
)
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_FOLDERS = ("", "cifar10", "cifar-10", "CIFAR-10-dataset")
_INNER = ("", "cifar-10-batches-py", "cifar-10-batches-bin")
_BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
_VALUES = 3 * 32 * 32
_Part = tuple[NDArray[np.uint8], NDArray[Any]]


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function to call. A batch needs only these."""

    def find_class(self, module: str, name: str) -> Any:
        array = module.split(".")[0] == "numpy" and name in (
            *("ndarray", "dtype", "_reconstruct", "_frombuffer"),
        )
        if not array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def _batch(path: Path) -> _Part:
    if not path.is_file():
        raise BenchError(f"{path} is missing. {SOURCE}")
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + _VALUES)
            x, y = records[:, 1:], records[:, 0]
        else:
            with path.open("rb") as file:
                content = _ArraysOnly(file, encoding="latin1").load()
            fields = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            x, y = np.asarray(fields["data"]), np.asarray(fields["labels"])
    except Exception as error:  # Unpickling a damaged file can raise nearly anything.
        raise BenchError(f"{path} is cut short or is not a batch ({error!r}). {SOURCE}") from error
    fits = x.dtype == np.uint8 and y.ndim == 1 and x.shape == (len(y), _VALUES)
    if not fits or not len(y) or not np.isin(y, range(10)).all():
        raise BenchError(f"{path} does not hold 32 x 32 images with labels 0 to 9. {SOURCE}")
    return x.reshape(-1, 3, 32, 32), y


def _check_equal(counts: dict[Path, int]) -> None:
    least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if not counts[most]:
        raise BenchError(f"There are no images in {most}. {SOURCE}")
    if counts[least] < counts[most]:
        raise BenchError(
            f"{least} has {counts[least]:,} images, but {most.name} has {counts[most]:,}, so some "
            f"are missing. {SOURCE}"
        )


def _join(parts: list[_Part]) -> _Part:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])


def _from_batches(folder: Path, suffix: str) -> list[_Part]:
    parts = {path: _batch(path) for path in (folder / (name + suffix) for name in _BATCHES)}
    _check_equal({path: len(y) for path, (_, y) in parts.items()})
    *train, test = parts.values()
    return [_join(train), test]


def _picture(path: Path) -> NDArray[np.uint8]:
    pixels = images.read(path, SOURCE)
    if pixels.shape != (32, 32, 3):
        raise BenchError(f"{path} is {len(pixels)} x {pixels.shape[1]}, not 32 x 32. {SOURCE}")
    return pixels.transpose(2, 0, 1)


def _from_pictures(folder: Path) -> _Part:
    files = {folder / name: images.pngs(folder / name) for name in CLASSES}
    _check_equal({path: len(own) for path, own in files.items()})
    x = np.stack([_picture(path) for own in files.values() for path in own])
    return x, np.arange(10).repeat(len(x) // 10)


def _shuffled(x: NDArray[np.uint8], y: NDArray[Any]) -> _Part:
    """Shuffle from an order that only the pixels decide, so that every layout gives one result."""
    rows = np.ascontiguousarray(x).reshape(len(x), -1).view(f"S{_VALUES}")[:, 0]
    order = np.random.default_rng(0).permutation(np.lexsort((y, rows)))
    return x[order], y[order].astype(np.int64)


def _parts(data: Path) -> list[_Part]:
    for folder in (data / outer / inner for outer in _FOLDERS for inner in _INNER):
        for suffix in ("", ".bin"):
            if any((folder / (name + suffix)).exists() for name in _BATCHES):
                return _from_batches(folder, suffix)
        if any((folder / part / CLASSES[0]).is_dir() for part in ("train", "test")):
            return [_from_pictures(folder / part) for part in ("train", "test")]
    raise BenchError(f"There is no CIFAR-10 in {data} or its cifar10 folder. {SOURCE}")


def load(data: Path) -> Split:
    """Return bytes shaped (images, 3, 32, 32), and labels, in a random but fixed order."""
    train, test = _parts(data)
    return Split(*_shuffled(*train), *_shuffled(*test))
