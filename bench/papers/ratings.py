"""MovieLens ratings (Harper and Konstan 2015), and the split into held-out users."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bench import tables
from bench.report import BenchError

SOURCE = (
    "A ratings file has a user, an item, a rating and perhaps a time on each line. Get MovieLens "
    "from https://grouplens.org/datasets/movielens/, unpack it, and pass its u.data, ratings.dat "
    "or ratings.csv as --data."
)
_NAMES = ("u.data", "ratings.dat", "ratings.csv", "*.inter")
_HEADINGS = ("user", "item|movie", "rating")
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


def _columns(path: Path, table: tables.Table) -> list[int]:
    if table.header is None:
        if table.values.shape[1] not in (3, 4):
            raise BenchError(
                f"{path} has {table.values.shape[1]} columns, and no header to show which are the "
                f"user, the item and the rating. {SOURCE}"
            )
        return [0, 1, 2]
    found = [[i for i, name in enumerate(table.header) if re.search(h, name)] for h in _HEADINGS]
    if not all(found):
        raise BenchError(
            f"{path} has the header {table.header}, which does not name a user, an item and a "
            f"rating. {SOURCE}"
        )
    return [places[0] for places in found]


def read(path: Path) -> NDArray[np.float64]:
    """Return a row of user, item and rating for each line."""
    try:
        whole = tables.read(path)
    except (OSError, ValueError) as error:
        raise BenchError(
            f"{path} is cut short or is not ratings: {str(error).strip()}. {SOURCE}"
        ) from error
    table, columns = whole.values, _columns(path, whole)
    times = table[:, -1]
    if table.shape[1] == 4 and len(table) > 1 and 1e8 < times[:-1].min() > 4 * times[-1]:
        raise BenchError(f"{path} is cut short, in the middle of a time. {SOURCE}")
    if table.shape[1] == 4 and whole.header is None and times.max() < 1e8:
        raise BenchError(f"{path} has a fourth column that is no time. Give it a header. {SOURCE}")
    ratings = table[:, columns]
    if len(strange := ratings[(ratings[:, 2] < 0) | (ratings[:, 2] > 5), 2]):
        raise BenchError(f"{path} has a rating of {strange[0]:g}, but 5 is the most. {SOURCE}")
    if (ratings[:, :2] % 1).any():
        raise BenchError(f"{path} has a user or an item that is not a whole number. {SOURCE}")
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
