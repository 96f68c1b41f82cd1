"""A table of any length, read a few megabytes at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from qlab.tables.cells import decimal_mark, listing, matching_columns, squash
from qlab.tables.delimited import SKIPPED
from qlab.tables.files import about_file, read_row_batches
from qlab.tables.identifiers import has_identifier_name, is_identifier, names_rows
from qlab.tables.typed import ColumnType, absent_parts, typed_columns


def read_batches(
    path: str | Path,
    columns: Sequence[str] | Mapping[str, ColumnType] | None = None,
    *,
    encoding: str | None = None,
    header: bool | None = None,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Read a table, with or without labels, in batches whose memory does not grow with the file.

    Parameters
    ----------
    path : str or Path
        A file in any format that `read_table` takes.
    columns : sequence of str or mapping, optional
        The features to read, which the file may spell otherwise. The default is all but the identifiers.
        Each batch's cells decide a column's type, unless this is a fitted `ColumnEncoder`'s `types_`.
    encoding : str, optional
        The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    header : bool, optional
        Whether the first row holds names, where that is not evident.

    Yields
    ------
    about : pandas.DataFrame
        Every row of the batch: its `row` number from 1, the columns that name it, and why it is `skipped`.
    X : pandas.DataFrame
        The features of the rows that are not skipped, under the same index. `X.attrs["unreadable"]` counts
        the cells of each column that could not be read as its type.
    """
    types = columns if isinstance(columns, Mapping) else {}
    categories = {squash(name) for name, expected in types.items() if expected.kind == "text"}

    def stays_text(name: str) -> bool:
        return squash(name) in categories or has_identifier_name(name)

    start = 0
    for rows in read_row_batches(path, encoding=encoding, header=header, text=stays_text):
        decimal, is_nested = decimal_mark(rows), rows.attrs.get("nested")
        rows.attrs = {}  # pandas would copy them for each column that is looked at
        rows.index = pd.RangeIndex(start, start + len(rows))
        skipped = rows.pop(SKIPPED).fillna("") if SKIPPED in rows else pd.Series("", rows.index)
        with about_file(Path(path).name):
            if not start:  # JSON may leave a key out of a later batch
                features = _features(rows, columns)
                naming = [name for name, column in rows.items() if names_rows(column, name in features)]
                features |= absent_parts(features.values(), types) if is_nested else {}
            found = rows.reindex(columns=list(features)).rename(columns=features)
            X, unreadable = typed_columns(found[skipped == ""], decimal, types)
        X.attrs = {"unreadable": unreadable}
        names = rows.reindex(columns=naming).convert_dtypes()
        names = names.rename(columns={"row": "row (input)", "skipped": "skipped (input)"})
        names.insert(0, "row", rows.index + 1)
        yield names.assign(skipped=skipped), X
        start += len(rows)


def _features(rows: pd.DataFrame, wanted: Sequence[str] | Mapping[str, ColumnType] | None) -> dict[str, str]:
    """The file's name of each feature, with the name that it is wanted under."""
    if wanted is None:
        wanted = [name for name, column in rows.items() if not is_identifier(column)]
    if not (features := matching_columns(rows, wanted)):
        raise ValueError(f"It has none of the columns that are needed, only {listing(rows)}.")
    return features
