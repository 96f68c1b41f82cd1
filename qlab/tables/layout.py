"""Where a table starts and ends among the titles, units, totals and notes that surround it."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab.tables.cells import NO_VALUE, fold

HEAD_ROWS = 120
FOOT_ROWS = 5
_VALUE = re.compile(
    r"[-+−(\[$€£]*\.?\d[-+−\d\s.,:/()\]etz%]*([ap]m)?|0x[\da-f]+|point ?\(.*"
    r"|([a-z]{3,9}\.? \d\d?,? \d{4}|\d+[- ][a-z]{3,9}[- ]\d\d)[\d\s.,:apm]*",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"((grand |sub)?total(s|es)?( general| rows| records)?|suma?|average|mean|promedio):?")


class Header(NamedTuple):
    names: list[str]  # as written; empty where a column has none
    first_row: int  # of the data
    notes: int  # rows between the two, such as units
    has_values: bool  # whether any column holds numbers or dates
    named: bool = True  # False for a file without a header


def find_header(head: Sequence[Sequence[str]]) -> Header:
    """The header is the row with the most names above the numbers and dates of the body."""
    width = max(map(len, head))
    rows = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in head]
    filled = [width - row.count("") for row in rows]
    used = [index for index, count in enumerate(filled) if count >= min(max(filled), 2)]
    body = used[len(used) // 2 :][-20:]
    kinds = [[_is_value(rows[index][column]) for index in body] for column in range(width)]
    valued = [column for column, kind in enumerate(kinds) if kind.count(True) >= max(kind.count(False), 1)]
    usual = median(filled[index] for index in body)

    def holds_values(index: int, only: bool = False) -> bool:
        kind = [_is_value(rows[index][column]) for column in valued]
        return True in kind and kind.count(False) <= (0 if only else kind.count(True))

    # "Exported on, 2022-01-01" holds a value too, but it is not as full as a record, or has a word too many.
    full = [index for index in used if filled[index] >= usual]
    first = next((index for only in (True, False) for index in full if holds_values(index, only)), full[0])
    above = [index for index in used if index < first and 2 * filled[index] >= usual]
    if not valued or not (options := [index for index in above if not holds_values(index)]):
        top = above[0] if valued and above else first
        if valued and _is_data(rows[top], [rows[index] for index in used if index > top], valued):
            return Header([f"column {index + 1}" for index in range(len(head[first]))], top, 0, True, False)
        if not valued and above and filled[above[-1]] > 2:  # some columns of text have no name
            top = above[-1]
        return Header(rows[top][: len(head[top])], top + 1, 0, bool(valued))

    def merit(index: int) -> tuple[int, int, int]:
        """Group names and units repeat themselves, and an empty row cuts a title off from the table."""
        names = {cell for cell in rows[index] if _is_value(cell) is False}
        return len(names), -filled[index:first].count(0), -index

    header = max(options, key=merit)
    start = header + 1
    while start < first and not any(map(_is_value, rows[start])):
        start += 1
    return Header(rows[header][: len(head[header])], start, sum(map(any, rows[header + 1 : start])), True)


def _is_value(cell: str) -> bool | None:
    """Whether a cell is a number, date or point rather than a word. None for an empty one."""
    return None if cell.lower() in NO_VALUE else bool(_VALUE.fullmatch(cell))


def _is_data(row: list[str], below: list[list[str]], valued: list[int]) -> bool:
    """Whether a first row of mostly numbers is data, as opposed to names such as 0, 1, 2, label."""
    numbers = [row[index] for index in valued]
    if any(_is_value(cell) is False for cell in numbers):
        return False
    if len(numbers) > 2 and all(map(str.isdigit, numbers)) and set(np.diff(list(map(int, numbers)))) == {1}:
        return False
    for index in set(range(len(row))) - set(valued):
        others = [other[index] for other in below]
        if row[index] and row[index] not in others and 2 * len(set(others)) <= len(others):
            return False
    return True


def unique_names(names: Sequence[object]) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for index, given in enumerate(names):
        name = " ".join(str(given).split()) or f"Unnamed: {index}"
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return result


def tidy(body: pd.DataFrame, header: Header) -> pd.DataFrame:
    """Name the columns, and leave out what is no record. Only rows with something in them are counted."""
    names = [*header.names, *[""] * (body.shape[1] - len(header.names))]
    body.columns = unique_names(names)
    body = body.loc[:, [bool(name) or body.iloc[:, i].notna().any() for i, name in enumerate(names)]]
    if body.empty:
        return body
    if body.iloc[:, 0].hasnans:
        body = body.dropna(how="all")
    echoes = [(body[name] == name).to_numpy() for name in body.columns[body.columns.isin(names)][:2]]
    repeated = np.logical_and.reduce(echoes) if echoes else np.zeros(len(body), bool)
    if repeated.any():
        body = body[~repeated]
    last_rows = body.tail(4 * FOOT_ROWS).to_numpy(object)
    footer = 0
    while footer < min(FOOT_ROWS, len(last_rows) - 1) and _ends_in_footer(
        last_rows[: len(last_rows) - footer]
    ):
        footer += 1
    body = body.iloc[: len(body) - footer].reset_index(drop=True)
    body.attrs["dropped"] = {"units, totals or repeated header": header.notes + int(repeated.sum()) + footer}
    return body


def _ends_in_footer(rows: np.ndarray) -> bool:
    """Whether the last row is a lone note, or starts with a "Total" that its column does not repeat."""
    filled = np.flatnonzero(~pd.isna(rows[-1]))
    if not len(filled):
        return True
    first = rows[-1, filled[0]]
    if len(filled) == 1 and rows.shape[1] > 2:
        return not _is_value(fold(first))
    return bool(_TOTAL.fullmatch(fold(first))) and first not in rows[:-1, filled[0]].tolist()
