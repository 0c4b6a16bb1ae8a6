"""MovieLens ratings (Harper and Konstan 2015), and the split into held-out users."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bench.report import BenchError

SOURCE = (
    "A ratings file has a user, an item, a rating and perhaps a time on each line. Get MovieLens "
    "from https://grouplens.org/datasets/movielens/, unpack it, and pass its u.data, ratings.dat "
    "or ratings.csv as --data."
)
_NAMES = ("u.data", "ratings.dat", "ratings.csv", "*.inter")
_HEADINGS = ("user", "item|movie", "rating")
_COMMAS = str.maketrans("\t;", ",,")
_LIKED, _FEWEST = 4, 5  # A rating of 4 counts, and so does a user with five of those.
Matrix = Any  # A sparse row of items for each user.


def find(data: Path) -> Path:
    if data.is_file():
        return data
    for place in ("", "ml-*/", "movielens/"):
        files = sorted(path for name in _NAMES for path in data.glob(place + name))
        if len(files) > 1:
            raise BenchError(f"There are {' and '.join(map(str, files))}. Pass one as --data.")
        if files:
            return files[0]
    raise BenchError(f"There is no u.data, ratings.dat or ratings.csv in {data}. {SOURCE}")


def _columns(path: Path, header: str) -> list[int]:
    names = header.lower().split(",")
    found = [[i for i, name in enumerate(names) if re.search(h, name)] for h in _HEADINGS]
    if not all(found):
        raise BenchError(
            f"{path} starts with {header[:80]!r}, which is neither a rating nor a header that "
            f"names a user, an item and a rating. {SOURCE}"
        )
    return [places[0] for places in found]


def _table(path: Path, lines: Iterator[str]) -> tuple[NDArray[np.float64], list[int]]:
    first, columns = next(lines, None), [0, 1, 2]
    if first is not None and re.search("[a-df-z]", first, re.IGNORECASE):
        columns, first = _columns(path, first), next(lines, None)
    if first is None:
        raise BenchError(f"{path} has no ratings. {SOURCE}")
    rows = chain([first], lines)
    return np.loadtxt(rows, delimiter=",", comments=None, quotechar='"', ndmin=2), columns


def read(path: Path) -> NDArray[np.float64]:
    """Return a row of user, item and rating for each line. Any usual sign may divide it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = (line.replace("::", ",").translate(_COMMAS).rstrip(", \n") for line in file)
            table, columns = _table(path, filter(None, lines))
    except (OSError, ValueError) as error:
        cause = str(error).partition("; use")[0]  # NumPy goes on to advise its caller.
        raise BenchError(f"{path} is cut short or is not ratings: {cause}. {SOURCE}") from error
    if table.shape[1] <= max(columns) or not np.isfinite(table).all():
        raise BenchError(f"{path} lacks a user, an item or a rating. {SOURCE}")
    times = table[:, -1]
    if table.shape[1] == 4 and len(table) > 1 and 1e8 < times[:-1].min() > 4 * times[-1]:
        raise BenchError(f"{path} is cut short, in the middle of a time. {SOURCE}")
    ratings = table[:, columns]
    if len(strange := ratings[(ratings[:, 2] < 0) | (ratings[:, 2] > 5), 2]):
        raise BenchError(f"{path} has a rating of {strange[0]:g}, but 5 is the most. {SOURCE}")
    return ratings


def interactions(ratings: NDArray[np.float64]) -> Matrix:
    """Return who liked what. Users and items are in the order of their numbers."""
    liked = ratings[ratings[:, 2] >= _LIKED]
    (users, rows), (items, columns) = (np.unique(liked[:, i], return_inverse=True) for i in (0, 1))
    ones = np.ones(len(liked), np.float32)
    matrix = sparse.csr_array((ones, (rows, columns)), (len(users), len(items))).sign()
    return matrix[np.diff(matrix.indptr) >= _FEWEST]


class HeldOut(NamedTuple):
    given: Matrix
    hidden: Matrix


class Fold(NamedTuple):
    train: Matrix
    validation: HeldOut
    test: HeldOut


def _hide_a_fifth(matrix: Matrix, rng: np.random.Generator) -> HeldOut:
    hidden = matrix.copy()
    for start, end in zip(hidden.indptr, hidden.indptr[1:], strict=False):
        hidden.data[start:end] = rng.permutation(end - start) < (end - start) // 5
    hidden.eliminate_zeros()
    scored = np.diff(hidden.indptr) > 0
    return HeldOut((matrix - hidden)[scored], hidden[scored])


def folds(matrix: Matrix, count: int, most_held_out: int) -> list[Fold]:
    """Split the users. Folds share their validation users, and no two share a test user.

    Each has only the items that its training users liked.
    """
    users = matrix.shape[0]
    size = min(most_held_out, users // max(9, count + 2))
    rng = np.random.default_rng(0)
    order, result = rng.permutation(users), []
    for i in range(1, count + 1):
        held_out = order[:size], order[i * size : (i + 1) * size]
        train = matrix[np.setdiff1d(order, np.concatenate(held_out))]
        items = np.unique(train.indices)
        parts = [_hide_a_fifth(matrix[rows][:, items], rng) for rows in held_out]
        if not all(part.hidden.nnz for part in parts):
            raise BenchError(
                f"Only {users} users gave {_FEWEST} ratings of {_LIKED} or more, which is too few "
                f"to hold some out. {SOURCE}"
            )
        result.append(Fold(train[:, items], *parts))
    return result
