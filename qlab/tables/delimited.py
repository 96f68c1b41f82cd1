"""Split text into cells, whichever separator it uses."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from qlab.tables.cells import matches
from qlab.tables.layout import FOOT_ROWS, HEAD_ROWS, Header, find_header, tidy

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
BATCH_ROWS = 20_000
LONGEST_CELL = 2**24
_PLAIN_NUMBER = re.compile(r"(-?(0|[1-9]\d{0,14})(\.\d+)?)?")  # not 007, nor an id too long for a float


class _Head(NamedTuple):
    separator: str
    rows: list[list[str]]
    starts: list[int]  # the byte at which each row starts, and the one after the last row

    def usual_width(self, first_row: int) -> int:
        widths = Counter(len(row) for row in self.rows[first_row:] if len(row) > 1)
        return max(widths, key=lambda width: (widths[width], width), default=1)


def read_delimited(content: bytes, text: bool) -> pd.DataFrame:
    """The cells of UTF-8 `content`, with NaN for an empty one. Unless `text`, plain numbers are floats."""
    if content.count(0, 0, 400) > len(content[:400]) / 10:
        raise ValueError('It is not UTF-8 text. In Excel, save it as "CSV UTF-8" or as xlsx.')
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = list(islice(_lines(content), 4 * HEAD_ROWS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    heads = [_split_head(lines, separator) for separator in (declared[1] if declared else SEPARATORS)]
    head = max(heads, key=_merit)
    if head.usual_width(0) == 1 and len(set(map(len, map(str.split, lines[:HEAD_ROWS]))) - {0}) == 1:
        head = _split_head(lines, " ")
    if not any(cell.strip() for row in head.rows for cell in row):
        raise ValueError("It is empty.")
    header = find_header(head.rows)
    _check_width(head, header)
    width, start = max(head.usual_width(header.first_row), len(header.names)), head.starts[header.first_row]
    body = [row for row in head.rows[header.first_row :] if len(row) == width]
    point = _has_decimal_points(body, head.separator)
    numeric = _plain_columns(body) if point and not text else []
    table, too_long = _split_regular(content, start, head.separator, width, numeric), 0
    if table is None:
        table, too_long = _split_irregular(content, start, head.separator, width)
    if b'"' in content and content.count(b"\n", start) > len(table) + too_long:
        _check_quotes(table, head.separator)
    rows = tidy(table.to_pandas(), header)
    dropped = {**rows.attrs.get("dropped", {}), "more cells than the header": too_long}
    rows.attrs = {"dropped": dropped, "decimal": "." if point else None}
    return rows


def _lines(content: bytes, start: int = 0) -> Iterator[str]:
    stream = io.BytesIO(content)
    stream.seek(start)
    return io.TextIOWrapper(stream, "utf-8", newline="")


def _split_head(lines: list[str], separator: str) -> _Head:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, starts, line = [], [0], 0
    for row in islice(reader, HEAD_ROWS):
        rows.append(row)
        starts.append(starts[-1] + len("".join(lines[line : reader.line_num]).encode()))
        line = reader.line_num
    return _Head(separator, rows, starts)


def _merit(head: _Head) -> tuple[bool, bool, int]:
    """The true separator gives a header of names that hold no other, some numbers, and rows of one width."""
    last_rows = [row for row in head.rows if "".join(row).strip()][-FOOT_ROWS - 1 :]
    if not any(len(row) > 1 for row in last_rows):
        return False, False, 0
    header = find_header(head.rows)
    width = head.usual_width(header.first_row)
    names = [name for name in header.names if name and not set(name) & set(SEPARATORS)]
    named = header.named and len(names) > max(1, width / 2)
    return named, header.has_values, sum(len(row) == width for row in head.rows)


def _check_width(head: _Head, header: Header) -> None:
    body = [row for row in head.rows[header.first_row :] if any(row)]
    longer = [row for row in body if any(cell.strip() for cell in row[len(header.names) :])]
    if 2 * len(longer) > len(body):
        raise ValueError(
            f"The header has {len(header.names)} names but the rows have {len(longer[0])} cells, as in "
            f"{head.separator.join(longer[0])[:100]!r}. Name every column, and put cells that hold "
            f"{head.separator!r} in quotes."
        )


def _has_decimal_points(body: list[list[str]], separator: str) -> bool:
    if separator == ",":
        return True
    cells = "\n".join(cell for row in body for cell in row)
    return bool(re.search(r"(?m)^-?\d+\.(\d\d?|\d{4,})$", cells)) and not re.search(r"\d,\d", cells)


def _plain_columns(body: list[list[str]]) -> list[int]:
    """Columns that start with plain numbers, which are read much faster as floats than by way of text."""
    columns = enumerate(zip(*body, strict=True))
    return [index for index, cells in columns if any(cells) and all(map(_PLAIN_NUMBER.fullmatch, cells))]


def _split_regular(
    content: bytes, start: int, separator: str, width: int, numeric: list[int]
) -> pa.Table | None:
    """Arrow's parallel reader, or None for text that has ragged rows or spaces before its quotes."""
    quoted = b'"' in content
    if separator == " " or (quoted and content.find(f'{separator} "'.encode(), start, start + 2**16) >= 0):
        return None
    names = list(map(str, range(width)))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)[start:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**20),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string())
                | {str(i): pa.float64() for i in numeric},
                null_values=["", " "],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return _split_regular(content, start, separator, width, []) if numeric else None


def _split_irregular(content: bytes, start: int, separator: str, width: int) -> tuple[pa.Table, int]:
    """Short rows are padded. Long ones are left out and counted, since their cells may have shifted."""
    reader = csv.reader(_lines(content, start), delimiter=separator, skipinitialspace=True)
    schema = pa.schema((str(index), pa.large_string()) for index in range(width))
    batches, too_long = [], 0
    while batch := list(islice(reader, BATCH_ROWS)):
        fitting = [row + [""] * (width - len(row)) for row in batch if not "".join(row[width:]).strip()]
        too_long += len(batch) - len(fitting)
        columns = [[row[index] or None for row in fitting] for index in range(width)]
        batches.append(pa.record_batch(columns, schema=schema))
    return pa.Table.from_batches(batches, schema), too_long


def _check_quotes(table: pa.Table, separator: str) -> None:
    """A quote that is never closed swallows the rows after it, and no parser complains."""
    whole_row = rf"\n([^\n]*{re.escape(separator)}){{{min(max(table.num_columns - 1, 2), 20)}}}"
    for column in table.columns:
        if column.type == pa.large_string() and (swallowed := matches(column, whole_row)).any():
            opening = column[int(swallowed.argmax())].as_py().splitlines()[0][:60]
            raise ValueError(f"The quote before {opening!r} is not closed, so it hides the rows after it.")
