"""MNIST (LeCun, Cortes and Burges), from its four IDX files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.report import BenchError

SOURCE = (
    "MNIST is four IDX files, gzipped or not, such as train-images-idx3-ubyte.gz. Get them from "
    "https://github.com/cvdfoundation/mnist, and pass their folder as --data."
)
_FOLDERS = ("", "mnist", "MNIST", "raw", "MNIST/raw")  # torchvision uses the last.


class Split(NamedTuple):
    train_x: NDArray[Any]  # (rows, pixels)
    train_y: NDArray[Any]
    test_x: NDArray[Any]
    test_y: NDArray[Any]


def _read(data: Path, stem: str, row: tuple[int, ...]) -> NDArray[np.uint8]:
    rank = 1 + len(row)
    names = [f"{stem}{dash}idx{rank}-ubyte{end}" for dash in "-." for end in (".gz", "")]
    paths = (data / folder / name for folder in _FOLDERS for name in names)
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise BenchError(f"There is no {names[0]} in {data} or its mnist folder. {SOURCE}")
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # Browsers unpack some downloads, and keep the name.
            content = gzip.decompress(content)
        magic, *shape = np.frombuffer(content, ">u4", 1 + rank).tolist()
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise BenchError(f"{path} is cut short or damaged ({error}). {SOURCE}") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
    if magic != 0x800 + rank or tuple(shape[1:]) != row or not shape[0]:
        raise BenchError(f"{path} does not hold MNIST's {stem.split('-')[1]}. {SOURCE}")
    if len(values) != math.prod(shape):
        raise BenchError(
            f"{path} has {len(values):,} values, but its header says {math.prod(shape):,}. {SOURCE}"
        )
    return values.reshape(shape[0], -1)


def load(data: Path) -> Split:
    arrays: list[NDArray[Any]] = []
    for part in ("train", "t10k"):
        images, labels = _read(data, f"{part}-images", (28, 28)), _read(data, f"{part}-labels", ())
        if len(images) != len(labels) or labels.max() > 9:
            raise BenchError(
                f"The {part} files in {data} have {len(images):,} images, and {len(labels):,} "
                f"labels up to {labels.max()}. Each image needs one digit. {SOURCE}"
            )
        arrays += [images, labels[:, 0].astype(np.int64)]
    return Split(*arrays)
