"""Split text into cells, whichever separator it uses."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from qlab._base.progress import progress
from qlab.tables.cells import matches
from qlab.tables.layout import FOOT_ROWS, HEAD_ROWS, Header, find_header, tidy

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
BATCH_ROWS = 20_000
LONGEST_CELL = 2**24
PIECE_BYTES = 2**21


class _Head(NamedTuple):
    separator: str
    rows: list[list[str]]
    starts: list[int]  # the byte at which each row starts, and the one after the last row

    def usual_width(self, first_row: int) -> int:
        widths = Counter(len(row) for row in self.rows[first_row:] if len(row) > 1)
        return max(widths, key=lambda width: (widths[width], width), default=1)


def read_delimited(blocks: Iterable[str], text: bool) -> pd.DataFrame:
    """The cells in `blocks`, with NaN for an empty one. Unless `text`, plain numbers are floats."""
    sink, quoted = pa.BufferOutputStream(), False
    for block in blocks:
        sink.write(block.encode())
        quoted = quoted or '"' in block
    content = sink.getvalue()
    if (opening := content[:400].to_pybytes()).count(0) > len(opening) / 10:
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
    width = max(head.usual_width(header.first_row), len(header.names))
    content = content[head.starts[header.first_row] :]
    body = [row for row in head.rows[header.first_row :] if len(row) == width]
    decimal = _decimal_mark(body, head.separator)
    numeric = _plain_columns(body, decimal) if decimal and not text else []
    split = partial(_split_regular, separator=head.separator, quoted=quoted, width=width)
    table, too_long = split(content, numeric=numeric, decimal=decimal or "."), 0
    if table is None:
        parts = []
        for piece in progress(list(_pieces(content)), "Reading irregular text"):
            if (part := split(piece, numeric=[], decimal=".")) is None:
                part, left_out = _split_irregular(piece, head.separator, width)
                too_long += left_out
            parts.append(part)
        table = pa.concat_tables(parts)
    if quoted and np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")) > len(table) + too_long:
        _check_quotes(table, head.separator)
    rows = tidy(table.to_pandas(), header)
    dropped = {**rows.attrs.get("dropped", {}), "more cells than the header": too_long}
    rows.attrs = {"dropped": dropped, "decimal": decimal}
    return rows


def _lines(content: pa.Buffer) -> Iterator[str]:
    return io.TextIOWrapper(pa.BufferReader(content), "utf-8", newline="")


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
    others = set(SEPARATORS) - {","}  # a name may well hold a comma
    names = [name for name in header.names if name and not set(name) & others]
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


def _decimal_mark(body: list[list[str]], separator: str) -> str | None:
    """The mark that the first rows show beyond doubt, if they show just one."""
    if separator == ",":
        return "."
    cells = "\n".join(map("\n".join, body))
    marks = set(re.findall(r"(?m)^-?\d+([.,])(?:\d\d?|\d{4,})$", cells))
    return marks.pop() if len(marks) == 1 else None


def _plain_columns(body: list[list[str]], decimal: str) -> list[int]:
    """Columns that start with plain numbers, which are read much faster as floats than by way of text."""
    plain = re.compile(rf"(?:(?:-?(?:0|[1-9]\d{{0,14}})(?:[{decimal}]\d+)?)?\n)+")  # not 007, nor a long id
    columns = enumerate(zip(*body, strict=True))
    return [index for index, cells in columns if any(cells) and plain.fullmatch("\n".join(cells) + "\n")]


def _pieces(content: pa.Buffer) -> Iterator[pa.Buffer]:
    """The text in runs of whole rows, so that one ragged row slows down only its own run."""
    data, start, size = np.frombuffer(content, np.uint8), 0, PIECE_BYTES
    while start + size < len(data):
        window = data[start : start + size]
        line_ends, quotes = np.flatnonzero(window == ord("\n")), np.flatnonzero(window == ord('"'))
        row_ends = line_ends[np.searchsorted(quotes, line_ends) % 2 == 0]
        if len(row_ends):
            end = start + int(row_ends[-1]) + 1
            yield content[start:end]
            start = end
        size = PIECE_BYTES if len(row_ends) else 2 * size
    yield content[start:]


def _split_regular(
    content: pa.Buffer, separator: str, quoted: bool, width: int, numeric: list[int], decimal: str
) -> pa.Table | None:
    """Arrow's parallel reader, or None at a ragged row, a space before a quote or a word among numbers."""
    if separator == " " or f'{separator} "'.encode() in content[: 2**16].to_pybytes():
        return None
    names = list(map(str, range(width)))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**20),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string())
                | {str(i): pa.float64() for i in numeric},
                null_values=["", " "],
                strings_can_be_null=True,
                check_utf8=False,
                decimal_point=decimal,
            ),
        )
    except pa.ArrowInvalid:
        return None


def _split_irregular(content: pa.Buffer, separator: str, width: int) -> tuple[pa.Table, int]:
    """Short rows are padded. Long ones are left out and counted, since their cells may have shifted."""
    reader = csv.reader(_lines(content), delimiter=separator, skipinitialspace=True)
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
