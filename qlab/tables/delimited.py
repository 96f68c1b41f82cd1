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
from qlab.tables.layout import HEAD_ROWS, Header, find_header, tidy

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
BATCH_ROWS = 20_000
LONGEST_CELL = 2**24


class _Head(NamedTuple):
    separator: str
    rows: list[list[str]]
    starts: list[int]  # the byte at which each row starts, and the one after the last row

    @property
    def usual_width(self) -> int:
        widths = Counter(len(row) for row in self.rows if len(row) > 1)
        return max(widths, key=lambda width: (widths[width], width), default=1)

    @property
    def regular_rows(self) -> int:
        width = self.usual_width
        return sum(len(row) == width for row in self.rows) if width > 1 else 0


def read_delimited(content: bytes) -> pd.DataFrame:
    """Every cell of UTF-8 `content` as text, with NaN for an empty one."""
    if content.count(0, 0, 400) > len(content[:400]) / 10:
        raise ValueError('It is not UTF-8 text. In Excel, save it as "CSV UTF-8" or as xlsx.')
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = list(islice(_lines(content), 4 * HEAD_ROWS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    heads = [_split_head(lines, separator) for separator in (declared[1] if declared else SEPARATORS)]
    head = max(heads, key=_merit)
    if not any(cell.strip() for row in head.rows for cell in row):
        raise ValueError("It is empty.")
    header = find_header(head.rows)
    _check_width(head, header)
    width, start = max(head.usual_width, len(header.names)), head.starts[header.first_row]
    table, too_long = _split_regular(content, start, head.separator, width), 0
    if table is None:
        table, too_long = _split_irregular(content, start, head.separator, width)
    if b'"' in content and content.count(b"\n", start) > len(table) + too_long:
        _check_quotes(table, head.separator)
    rows = tidy(table.to_pandas(), header)
    dropped = {**rows.attrs.get("dropped", {}), "more cells than the header": too_long}
    rows.attrs = {"dropped": dropped, "separator": head.separator}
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


def _merit(head: _Head) -> tuple[bool, int]:
    """The true separator splits most rows, and it splits the header into names that hold no other."""
    split = [row for row in head.rows if len(row) > 1]
    if 2 * len(split) < sum(map(any, head.rows)) - 10 or not any(map(any, split)):
        return False, 0
    header = find_header(head.rows)
    names = [name for name in header.names if name and not set(name) & set(SEPARATORS)]
    return header.named and len(names) > max(1, head.usual_width / 2), head.regular_rows


def _check_width(head: _Head, header: Header) -> None:
    body = [row for row in head.rows[header.first_row :] if any(row)]
    longer = [row for row in body if any(cell.strip() for cell in row[len(header.names) :])]
    if 2 * len(longer) > len(body):
        raise ValueError(
            f"The header has {len(header.names)} names but the rows have {len(longer[0])} cells, as in "
            f"{head.separator.join(longer[0])[:100]!r}. Name every column, and put cells that hold "
            f"{head.separator!r} in quotes."
        )


def _split_regular(content: bytes, start: int, separator: str, width: int) -> pa.Table | None:
    """Arrow's parallel reader, or None for text that has ragged rows or spaces before its quotes."""
    quoted = b'"' in content
    if quoted and content.find(f'{separator} "'.encode(), start, start + 2**16) >= 0:
        return None
    names = list(map(str, range(width)))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)[start:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**22),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=["", " "],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None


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
        if (swallowed := matches(column, whole_row)).any():
            opening = column[int(swallowed.argmax())].as_py().splitlines()[0][:60]
            raise ValueError(f"The quote before {opening!r} is not closed, so it hides the rows after it.")
