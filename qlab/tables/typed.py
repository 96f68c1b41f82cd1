"""A column's type: found from its cells in a training table, and then imposed on every later one."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.progress import progress
from qlab.tables.cells import (
    FLAG_LETTERS,
    NO_VALUE,
    STRAY_SHARE,
    cell_keys,
    has_two_readings,
    holds_numbers,
    listing,
    squash,
    to_numbers,
)
from qlab.tables.times import holds_dates, read_times

FEW_STRAYS = 2  # so many unreadable cells are an accident, however short the table


class ColumnType(NamedTuple):
    """What training showed of a column, which settles how its cells are read in a later table."""

    kind: Literal["number", "date", "text"]
    low: float = -np.inf
    high: float = np.inf
    whole: bool = False  # its numbers had no fractions
    often_empty: bool = False  # then one word, such as "none", may stand for the empty cells


def numeric_facts(numbers: np.ndarray) -> tuple[np.ndarray, ...]:
    """`low`, `high`, `whole` and `often_empty` of `ColumnType` for each column of a matrix."""
    finite = np.isfinite(numbers)
    low = numbers.min(axis=0, where=finite, initial=np.inf)
    high = numbers.max(axis=0, where=finite, initial=-np.inf)
    some = numbers[:: len(numbers) // 500 + 1]
    whole = ~(np.floor(some) < some).any(axis=0)
    return low, high, whole, finite.mean(axis=0) < 1 - STRAY_SHARE


def types_of(X: pd.DataFrame) -> dict[str, ColumnType]:
    """The types of a table that `typed_columns` gave."""
    numbers = X.select_dtypes(["number", "bool"], exclude="timedelta")
    facts = zip(*numeric_facts(numbers.to_numpy(float, na_value=np.nan)), strict=True)
    numeric = {name: ColumnType("number", *fact) for name, fact in zip(numbers, facts, strict=True)}
    others = {"M": ColumnType("date"), "m": ColumnType("number")}
    kinds = {name: others.get(dtype.kind, ColumnType("text")) for name, dtype in X.dtypes.items()}
    return kinds | numeric


def absent_parts(found: Iterable[str], types: Mapping[str, ColumnType]) -> dict[str, str]:
    """Parts of objects or lists, such as `ports.7`, that training often lacked and these records all lack."""
    absent = types.keys() - found
    return {name: name for name in sorted(absent) if "." in name and types[name].often_empty}


def typed_columns(
    rows: pd.DataFrame, decimal: str | None, types: Mapping[str, ColumnType]
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Numbers and dates out of their spellings, and how many cells of each column could not be read.

    A column that is not in `types` gets the type that its own cells show.
    """
    infinite = np.isinf(rows.select_dtypes("floating")).any()
    ready = {"number": "iufm", "date": "M", "text": "", None: "iufmM"}  # dtypes that need no conversion
    kinds = {name: expected.kind for name, expected in types.items()}
    untyped = [name for name, dtype in rows.dtypes.items() if dtype.kind not in ready[kinds.get(name)]]
    X, unreadable = rows.copy(deep=False), {}
    for name in progress([*dict.fromkeys([*untyped, *infinite.index[infinite]])], "Reading columns"):
        column = rows[name]
        X[name] = read_as(column, types[name], decimal) if name in types else _by_its_cells(column, decimal)
        if X[name].dtype.kind != "O" and (lost := unreadable_cells(column, X[name])):
            unreadable[name] = len(lost)
    return X, unreadable


def read_as(column: pd.Series, expected: ColumnType, decimal: str | None = ".") -> pd.Series:
    """The column as that type. A few cells that do not fit become empty, and many are an error."""
    if expected.kind == "text":
        return _stripped(column)
    read = _dates(column) if expected.kind == "date" else _numbers(column, expected, decimal)
    values = pd.Series(read, column.index)
    strays = [cell for cell in unreadable_cells(column, values) if not re.fullmatch("[-+]?inf(inity)?", cell)]
    is_marker = expected.often_empty and len(set(strays)) == 1
    if len(strays) > max(values.count(), FEW_STRAYS) and not is_marker:
        raise ValueError(
            f"Column {column.name!r} held {expected.kind}s in training, but here {len(strays):,} of its "
            f"cells hold {listing(dict.fromkeys(strays), 3)}. Correct them, or leave them empty."
        )
    return values


def unreadable_cells(column: pd.Series, values: pd.Series) -> list[str]:
    """The cells that held something, and are empty in `values`."""
    lost = column[values.isna().to_numpy() & column.notna().to_numpy()]
    if lost.empty:
        return []
    codes, keys = cell_keys(lost)
    return [keys[code] for code in codes if code >= 0]


def is_date(column: pd.Series) -> bool:
    if column.dtype.kind not in "OM":
        return False
    return holds_dates(column) and "version" not in squash(column.name)  # such as 5.1.20


def _by_its_cells(column: pd.Series, decimal: str | None) -> pd.Series | np.ndarray:
    if holds_numbers(column):
        return _finite(to_numbers(column, decimal))
    if is_date(column):
        with suppress(ValueError):  # dates that do not show their order of day and month stay as written
            return read_times(column)
    return _stripped(column)


def _numbers(column: pd.Series, expected: ColumnType, decimal: str | None) -> np.ndarray:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind == "O" and 0 <= expected.low <= expected.high <= 1:
        column = column.astype("str").str.strip().str.lower().replace(FLAG_LETTERS)
    if column.dtype.kind == "O" and has_two_readings(column):
        point, comma = (_likeness(to_numbers(column, mark), expected) for mark in ".,")
        if point != comma:
            decimal = "." if point > comma else ","
    return _finite(to_numbers(column, decimal))


def _likeness(numbers: np.ndarray, expected: ColumnType) -> tuple[int, int]:
    """How well a reading fits training: by being whole where that was, and then by lying in its range."""
    whole = int(np.sum(np.floor(numbers) == numbers)) if expected.whole else 0
    return whole, int(np.sum((expected.low <= numbers) & (numbers <= expected.high)))


def _dates(column: pd.Series) -> np.ndarray:
    try:
        return read_times(column)
    except InputError as error:  # its advice is an option of call logs
        raise ValueError(f"{error.problem} Save dates as year-month-day.") from None


def _finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(numbers), np.nan, numbers)


def _stripped(column: pd.Series) -> pd.Series:
    text = column.astype("str").str.strip()
    return text.mask(text.str.lower().isin(NO_VALUE))
