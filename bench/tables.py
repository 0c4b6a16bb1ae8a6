"""Tables of numbers, as people and spreadsheets save them."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DIVIDERS = re.compile(r"""::|[\s,;|"']+""")
_BLANKS = r"\s+"
_COMMENT = re.compile(r'\s*"?#(?!N/A|[A-Z]+(/0)?[!?]|#+[,;])')  # Not a spreadsheet's #REF! or ###.
# A number with a unit, a currency, or odd signs or separators. Or a mark for a missing one.
_NEARLY_A_NUMBER = re.compile(
    r"([a-z]{3} )?\W*\d[\d.,'_\s]*([ed][-+]?\d+)?\D{0,6}|[-?.]|#?n/?a|nan|null|none", re.IGNORECASE
)


class Table(NamedTuple):
    header: list[str] | None  # In lower case.
    values: np.ndarray


def _words(line: str) -> list[str]:
    return [word for word in _DIVIDERS.split(line) if word]


def _first_row(lines: list[str]) -> int:
    """Return the place of the first line of numbers. Those above it are titles and a header."""
    for i, line in enumerate(lines):
        numbers = [bool(_NUMBER.fullmatch(word)) for word in _words(line)]
        is_damaged = sum(numbers) >= max(len(numbers) - 1, 2)  # It must not pass as a title.
        if is_damaged or (numbers and all(numbers)):
            return i
    raise ValueError("it has no line of numbers")


def _is_row(line: str, row: str, separator: str) -> bool:
    """Whether a line has numbers wherever this row has. Names of several words may hide that."""
    own, theirs = (
        [bool(_NUMBER.fullmatch(cell.strip(' "'))) for cell in _cells(text, separator)]
        for text in (line, row)
    )
    return own == theirs and any(own)


def _cells(line: str, separator: str) -> list[str]:
    if separator != _BLANKS:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return line.split("\t") if "\t" in line else line.split()


def _check_left_out(cells: pd.DataFrame, filled: np.ndarray) -> None:
    """Only a column of names may be left out, or an empty one at the edge of the table."""
    used = np.flatnonzero(filled)
    for place in np.flatnonzero(~filled):
        column = [cell.strip() for cell in cells.iloc[:, place].dropna() if cell.strip()]
        near = [cell for cell in column if _NEARLY_A_NUMBER.fullmatch(cell)]
        if 2 * len(near) > len(column):
            raise ValueError(f"its column {place + 1} has {near[0]!r}. Save it as plain numbers")
        if not column and len(used) and used[0] < place < used[-1]:
            raise ValueError(f"its column {place + 1} is empty. Fill it in, or delete it")


def _separator(row: str) -> str:
    row = row.strip()
    if found := next((sign for sign in ";|" if sign in row), None):
        return found
    return "," if "," in row and not re.search(r"[^,\s]\s+[^,\s]", row) else _BLANKS


def _decimal(body: str, separator: str) -> str:
    if (separator == "," and not re.search(r'"[-+]?\d*,\d', body)) or "," not in body:
        return "."
    if "." in body or not re.search(r"(,(\d{1,2}|\d{4,})|\b0,\d+)(?!\d)|,\d+[eE]", body):
        example: Any = re.search(r"[\d.]*,[\d.,]*", body)
        raise ValueError(
            f"the comma in {example[0]} may mark decimals or thousands. Save it with decimal points"
        )
    return ","


def read(path: Path) -> Table:
    """Return a table with no cell missing. It raises OSError or ValueError, with the cause."""
    lines = path.read_text(encoding="utf-8-sig").replace("::", "|").splitlines()
    lines = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    first = _first_row(lines)
    separator = _separator(lines[first])
    while first and _is_row(lines[first - 1], lines[first], separator):
        first -= 1
    body = "\n".join(lines[first:])
    options = {"sep": separator, "header": None, "skipinitialspace": True}
    frame = pd.read_csv(io.StringIO(body), decimal=_decimal(body, separator), **options)
    frame = frame.dropna(how="all")
    filled = frame.apply(pd.to_numeric, errors="coerce").notna().any().to_numpy()
    cells = pd.read_csv(io.StringIO(body), dtype=str, keep_default_na=False, **options)
    _check_left_out(cells, filled)
    values = frame.loc[:, filled].to_numpy(np.float64)
    if len(gaps := np.flatnonzero(~np.isfinite(values).all(1))):
        raise ValueError(f"its row {gaps[0] + 1} of numbers has a value missing")
    above = [line for line in lines[:first] if _words(line)]
    if not above:
        return Table(None, values)
    if separator == _BLANKS and "\t" in above[-1]:
        options["sep"] = "\t"
    names = pd.read_csv(io.StringIO(above[-1]), dtype=str, keep_default_na=False, **options).iloc[0]
    header = [name.strip().lower() for name, used in zip(names, filled, strict=False) if used]
    return Table(header if sum(map(bool, header)) >= values.shape[1] - 1 > 0 else None, values)
