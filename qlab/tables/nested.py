"""Records with objects and lists in them, as JSON and Parquet have, laid out in flat columns."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.checks import require_memory
from qlab.tables.cells import cell_text

MOST_COLUMNS = 100_000
FEWER_CELLS = "Export fewer rows or columns."
_LISTS = (list, np.ndarray)


def flatten(rows: pd.DataFrame) -> pd.DataFrame:
    """A column for each key of an object and each place in a list of numbers. Other lists give their length.

    >>> flatten(pd.DataFrame([{"file": {"size": 9, "bytes": [4, 5]}, "exports": ["run"]}])).to_dict("records")
    [{'file.size': 9.0, 'file.bytes.0': 4.0, 'file.bytes.1': 5.0, 'exports.count': 1.0}]
    """
    if np.dtype(object) not in rows.dtypes.tolist():
        return rows
    names, columns = [], []
    for name, column in rows.items():
        is_nested = column.dtype == object
        parts = _columns(name, dict(enumerate(column)), len(rows)) if is_nested else [(name, column)]
        for part, cells in parts:
            names.append(part)
            columns.append(cells)
            if len(names) > MOST_COLUMNS:
                raise ValueError(f"With {name!r} laid out flat, it has more than {MOST_COLUMNS:,} columns.")
    return pd.DataFrame(dict(enumerate(columns)), rows.index, copy=False).set_axis(names, axis=1)


def one_type(column: pd.Series) -> pd.Series:
    """Columns of numbers or of dates keep that type, and all others become text."""
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "integer", "mixed-integer-float", "decimal"):
        return column.astype(float)
    if kind in ("date", "datetime"):  # midnight comes as a bare date
        return pd.to_datetime(column)
    return column.map(cell_text, na_action="ignore").astype("str")


def _columns(name: str, cells: dict[int, Any], rows: int) -> Iterator[tuple[str, Any]]:
    """Each cell, given by its row, goes by its own kind. So a key with only some lists loses nothing."""
    objects = {row: cell for row, cell in cells.items() if isinstance(cell, dict)}
    lists = {row: cell for row, cell in cells.items() if isinstance(cell, _LISTS)}
    plain = {row: cell for row, cell in cells.items() if row not in objects and row not in lists}
    if len(values := pd.Series(plain, dtype=object).dropna()) or not (objects or lists):
        yield name, one_type(values).reindex(range(rows)).array
    if objects:
        yield from _object_columns(name, objects, rows)
    if lists:
        yield from _list_columns(name, lists, rows)


def _object_columns(name: str, objects: dict[int, dict], rows: int) -> Iterator[tuple[str, Any]]:
    values = (value for cell in objects.values() for value in cell.values())
    if all(isinstance(value, _LISTS) and not _is_numbers(value) for value in values):
        # An index of names, such as the functions from each DLL. Its keys differ from record to record.
        yield _counts(name, {row: sum(map(len, cell.values())) for row, cell in objects.items()}, rows)
        return
    by_key: dict[str, dict[int, Any]] = defaultdict(dict)
    for row, cell in objects.items():
        for key, value in cell.items():
            by_key[key][row] = value
    require_memory(8 * len(by_key) * rows, f"A column for each key of {name!r}", FEWER_CELLS)
    for key, cells in by_key.items():
        yield from _columns(f"{name}.{key}", cells, rows)


def _list_columns(name: str, lists: dict[int, Any], rows: int) -> Iterator[tuple[str, Any]]:
    lengths = {row: len(cell) for row, cell in lists.items()}
    if not any(lengths.values()) or not all(_is_numbers(cell) for cell in lists.values() if len(cell)):
        yield _counts(name, lengths, rows)
        return
    width = max(lengths.values())
    require_memory(8 * width * rows, f"A column for each place in the lists of {name!r}", FEWER_CELLS)
    places = np.full((width, rows), np.nan)
    for row, cell in lists.items():
        places[: len(cell), row] = np.asarray(cell, float)
    yield from ((f"{name}.{place}", column) for place, column in enumerate(places))


def _counts(name: str, counts: dict[int, int], rows: int) -> tuple[str, np.ndarray]:
    return f"{name}.count", np.array([counts.get(row) for row in range(rows)], float)


def _is_numbers(cell: Any) -> bool:
    if isinstance(cell, np.ndarray):
        return len(cell) > 0 and cell.dtype.kind in "biuf"
    return len(cell) > 0 and set(map(type, cell)) <= {int, float, bool, type(None)}
