"""Delimited text, and where a table starts and ends among the titles, units and totals around it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from qlab._base.advice import InputError
from qlab.tables.cells import NO_VALUE, fold, matches

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
HEAD_ROWS, FOOT_ROWS = 120, 5
LONGEST_CELL, MOST_LINES_IN_A_CELL = 2**24, 50
SKIPPED = "(skipped)"  # a column that says why a row is no record, in tables that have such rows
EMPTY, TOO_LONG, NOTE = "empty", "more cells than the header", "units, totals or repeated header"
_VALUE = (
    r"(?i)^([-+−(\[$€£]*\.?\pN[-+−\pN\s\pZ.,:/()\]etz%]*([ap]m)?|0x[\da-f]+|point ?\(.*|-?inf(inity)?"
    r"|([a-z]{3,9}\.? \d\d?,? \d{4}|\d+[- ][a-z]{3,9}[- ]\d\d)[\d\s.,:apm]*)$"
)
_NAMES = ("label", "class", "target", "id", "name", "y")
_TOTAL = r"((grand |sub)?total(s|es)?( general| rows| records)?|suma?|average|mean|promedio):?"


class Layout(TypedDict):
    """What the first lines show, which is all that parsing the later ones needs."""

    separator: str
    quote: str
    padded: bool  # spaces follow the separators
    decimal: str | None
    names: list[str]
    header: bool
    ragged: bool  # rows may be longer than `names`
    plain: list[int]  # columns of plain numbers or ISO times, which Arrow converts as it splits


class Header(NamedTuple):
    names: list[str]  # as written; none in a file without a header
    start: int  # the row after it
    units: int = 0  # rows between it and the first record


def find_header(head: Sequence[Sequence[str]], header: bool | None = None) -> Header:
    """The header is the row with the most names above the numbers and dates of the body."""
    width = max(map(len, head))
    cells = np.array([[cell.strip() for cell in row] + [""] * (width - len(row)) for row in head], object)
    flat = pd.Series(cells.ravel(), dtype="str")
    values = matches(pa.array(flat), _VALUE).reshape(cells.shape)
    words = ~values & ~flat.str.lower().isin(NO_VALUE).to_numpy().reshape(cells.shape)
    filled = (cells != "").sum(axis=1)
    used = np.flatnonzero(filled)
    used = np.flatnonzero(filled >= min(filled[used[len(used) // 2 :]].max(), 2))
    body = used[len(used) // 2 :][-20:]
    valued = values[body].sum(axis=0) >= np.maximum(words[body].sum(axis=0), 1)  # the columns of values
    in_use = (cells[body] != "").any(axis=0)
    fullness = filled / np.median(filled[body])
    own_values, stray_words = values[:, valued].sum(axis=1), words[:, valued].sum(axis=1)
    is_record = own_values >= np.maximum(stray_words, 1)

    def recurring(row: int) -> float:
        """The share of a row's words that come again in their columns, as categories do and names do not."""
        below = cells[row + 1 :][(cells[row + 1 :] != cells[row]).any(axis=1) | (width == 1)]
        return float((below == cells[row]).any(axis=0)[words[row]].sum() / max(words[row].sum(), 1))

    def merit(row: int) -> tuple[int, ...]:
        """Group names and units repeat themselves, and an empty row cuts a title off from the table."""
        gaps, is_comment = sum(filled[row:first] == 0), cells[row, 0].startswith("#")
        return len(set(cells[row][words[row] & in_use])), -gaps, not is_comment, -row

    # "Exported on, 2022-01-01" holds a value too, but it is not as full as a record, or has a word too many.
    choices = (fullness >= 1) & [is_record & (stray_words == 0), is_record, filled > 0]
    first = int(np.argwhere(choices)[0, 1])
    above = [row for row in range(first) if fullness[row] >= 0.5 and not is_record[row]]
    above = [row for row in above if words[row].any() and recurring(row) <= 0.5]
    if valued.any() and above and header is not False:
        top = max(above, key=merit)
        end = next(row for row in range(top + 1, first + 1) if values[row].any() or recurring(row))
        return Header(list(cells[top][: len(head[top])]), top + 1, end - top - 1)
    as_long = np.array(list(map(len, head))) >= len(head[first])
    top = int((as_long & ((own_values > 0) | (fullness >= 0.5))).argmax())
    if header is None and valued.any():
        header = bool(stray_words[top] and not recurring(top)) or _are_names(cells[top:], valued)
    elif header is None:
        header = recurring(top) <= 0.5
    return Header(list(cells[top][: len(head[top])]), top + 1) if header else Header([], top)


def _are_names(cells: np.ndarray, valued: np.ndarray) -> bool:
    """Whether a first row of numbers names the columns, as 0, 1, 2 and 400, 410, label do."""
    if any(fold(cell) in _NAMES and cell not in cells[1:] for cell in cells[0]):
        return True
    numbers = [cell for cell in cells[0, valued] if cell]
    counting = numbers in ([str(start + n) for n in range(len(numbers))] for start in (0, 1))
    over_fractions = valued.all() and not "".join(cells.ravel()).isdigit()
    return bool(counting and (len(numbers) > 3 or over_fractions))


def find_layout(data: bytes, header: bool | None = None, ragged: bool = False) -> tuple[Layout, int, int]:
    """The layout of UTF-8 text, the byte after its header, and how many rows of units follow that."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = list(islice(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), HEAD_ROWS))
    if not "".join(lines).strip(f'{SEPARATORS}" \r\n'):
        raise ValueError("It is empty.")
    if data.count(0, 0, 400) > 40:
        raise InputError("It is not text, or is UTF-16 without its mark.", {"encoding": "utf-16-le"})
    separator = _find_separator(lines)
    spaced = [" ".join(line.split()) for line in lines] if separator == " " else lines
    reader = csv.reader(spaced, delimiter=separator, skipinitialspace=True)
    head, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    names, start, units = find_header(head, header)
    body = [row for row in head[start + units :] if any(row)]
    widths = Counter(len(row) for row in body if len(row) > 1)
    ragged = ragged and not names
    width = max(len(names), max(widths, key=lambda width: width if ragged else widths[width], default=1))
    longer = [row for row in body if "".join(row[len(names) :]).strip()]
    if names and 2 * len(longer) > len(body):
        raise ValueError(
            f"The header has {len(names)} names but the rows have {len(longer[0])} cells, as in "
            f"{separator.join(longer[0])[:100]!r}. Name every column, and put cells that hold "
            f"{separator!r} in quotes."
        )
    even = [row for row in body if len(row) == width]
    columns = ["\n".join(cells) + "\n" for cells in zip(*even, strict=True)]
    marks = set(re.findall(r"(?m)^-?\d+([.,])(?:\d\d?|\d{4,})$", "".join(columns)))  # not 1,234
    decimal = "." if separator == "," else marks.pop() if len(marks) == 1 else None
    fraction = rf"([{decimal}]\d+([eE][-+]?\d+)?)?" if decimal else ""
    number = rf"-?(0|[1-9]\d{{0,14}}){fraction}"  # not 007, nor a long id
    plain = re.compile(rf"(({number})?\n)+|(\d{{4}}-\d\d-\d\d[T ][\d:.]+\n)+")
    numbered = [f"column {index + 1}" for index in range(width)]
    if columns and not columns[-1].strip() and not ragged:  # each row ends in a separator
        numbered[-1] = ""
    layout = Layout(
        separator=separator,
        quote='"',
        padded=separator != " " and list(head) != list(csv.reader(lines, delimiter=separator)),
        decimal=decimal,
        names=[*names, *[""] * (width - len(names))] if names else numbered,
        header=bool(names),
        ragged=ragged,
        plain=[index for index, cells in enumerate(columns) if cells.strip() and plain.fullmatch(cells)],
    )
    return layout, len("".join(lines[: ends[start - 1] if start else 0]).encode()), units


def _find_separator(lines: list[str]) -> str:
    """The true separator splits the longest run of lines, since it splits the header too."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        return declared[1]
    lines = [line for line in lines if line.strip()]
    lines = lines[next((max(i - 1, 0) for i, line in enumerate(lines) if not line.startswith("#")), 0) :]

    def longest_run(separator: str) -> int:
        widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        body = widths[len(widths) // 2 :]
        split = [max(body) > 1 and width >= max(2, np.median(body) / 2) for width in widths]
        return max(sum(run) for _, run in groupby(split))

    runs = {separator: longest_run(separator) for separator in SEPARATORS}
    if max(runs.values()) < min(2, len(lines)):
        return " " if len({len(line.split()) for line in lines}) == 1 and lines[0].split()[1:] else ","
    return max(runs, key=runs.__getitem__)


def whole_rows(data: bytes) -> int:
    """How many of the bytes end on a complete row, rather than within one or within a quoted cell."""
    last = end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
    quotes = data.count(b'"', 0, end)
    for _ in range(MOST_LINES_IN_A_CELL):
        if quotes % 2 == 0:
            return end
        before = data.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - data.count(b'"', before, end), before
    return last  # the quote is a stray one, as in 5" disk


def parse(
    data: bytes, layout: Layout, text: Callable[[str], bool], start: int = 0, units: int = 0
) -> pd.DataFrame:
    """The rows from byte `start` on. Columns that are not plain, or for which `text` is true, stay text."""
    separator, quote, names = layout["separator"].encode(), layout["quote"].encode(), layout["names"]
    quoted = data.find(quote, start) >= 0
    if separator == b" ":
        data, start = b"\n".join(b" ".join(line.split()) for line in data[start:].splitlines()), 0
    elif quoted and layout["padded"]:
        data, start = re.sub(re.escape(separator) + b" +" + quote, separator + quote, data[start:]), 0
    if len(names) == 1:  # an empty line is then an empty cell, except at the end
        data, start = data[start:].rstrip(), 0
    table, long_rows = _split(pa.py_buffer(data)[start:], layout, quoted, text)
    if quoted and np.count_nonzero(np.frombuffer(data, np.uint8)[start:] == ord("\n")) > len(table):
        _check_quotes(table, layout["separator"])
    rows = table.to_pandas(split_blocks=True, date_as_object=False)
    if layout["padded"]:
        rows = rows.apply(
            lambda column: column.str.lstrip().replace("", None) if column.dtype == "str" else column
        )
    rows = mark_non_records(
        rows, names, dict.fromkeys(range(units), NOTE) | dict.fromkeys(long_rows, TOO_LONG)
    )
    rows.attrs = {"decimal": layout["decimal"], "header": layout["header"], "layout": layout}
    return rows


def _split(
    content: pa.Buffer, layout: Layout, quoted: bool, text: Callable[[str], bool]
) -> tuple[pa.Table, list[int]]:
    """The cells, and the places of rows with too many. Short rows are padded."""
    keys = [str(index) for index in range(len(layout["names"]))]
    schema = pa.schema((key, pa.large_string()) for key in keys)
    uneven: dict[int, list[str]] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        cells = next(csv.reader([row.text], delimiter=layout["separator"], quotechar=layout["quote"]))
        uneven[row.number - 1] = cells if row.text.strip() else []
        return "skip"

    def read(converted: set[str], handler: Callable[..., str] | None) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # Only a single thread knows the numbers of rows. A row must fit in a block.
            pyarrow.csv.ReadOptions(
                use_threads=not handler, block_size=LONGEST_CELL if handler else 2**20, column_names=keys
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout["separator"],
                quote_char=layout["quote"],
                escape_char=layout["quote"] == "'" and "\\",
                newlines_in_values=quoted,
                ignore_empty_lines=len(keys) > 1,
                invalid_row_handler=handler,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types={key: pa.large_string() for key in keys if key not in converted},
                null_values=["", " "],
                true_values=[],
                false_values=[],
                decimal_point=layout["decimal"] or ".",
                strings_can_be_null=True,
            ),
        )

    if not content.size:
        return schema.empty_table(), []
    with suppress(pa.ArrowInvalid):
        return read({keys[index] for index in layout["plain"] if not text(layout["names"][index])}, None), []
    table = read(set(), set_aside)
    even = np.delete(np.arange(len(table) + len(uneven)), list(uneven))
    uneven = {place: cells for place, cells in uneven.items() if cells}
    padded = [
        {key: cell or None for key, cell in zip(keys, cells, strict=False)} for cells in uneven.values()
    ]
    order = np.argsort(np.concatenate([even, list(uneven)]), kind="stable")
    long = [len(table) + i for i, cells in enumerate(uneven.values()) if "".join(cells[len(keys) :]).strip()]
    table = pa.concat_tables([table, pa.Table.from_pylist(padded, schema)]).take(order)
    return table, [] if layout["ragged"] else np.flatnonzero(np.isin(order, long)).tolist()


def _check_quotes(table: pa.Table, separator: str) -> None:
    """A quote that is never closed swallows the rows after it, and no parser complains."""
    whole_row = rf"\n([^\n]*{re.escape(separator)}){{{min(max(table.num_columns - 1, 1), 20)}}}[^\n]*\n"
    for column in table.columns:
        if column.type == pa.large_string() and (swallowed := matches(column, whole_row)).any():
            opening = column[int(swallowed.argmax())].as_py().splitlines()[0][:60]
            raise ValueError(f"The quote before {opening!r} is not closed, so it hides the rows after it.")


def unique_names(names: Sequence[object]) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for index, given in enumerate(names):
        name = " ".join(str(given).split()) or f"Unnamed: {index}"
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return result


def mark_non_records(rows: pd.DataFrame, names: list[str], skipped: dict[int, str]) -> pd.DataFrame:
    """Name the columns, and add to the reasons in `skipped`, which become the column SKIPPED."""
    rows.columns = unique_names(names)
    rows = rows.drop(
        columns=[key for key, name in zip(rows, names, strict=True) if not name and rows[key].isna().all()]
    )
    if rows.empty:
        return rows
    if all(dtype.kind == "O" for dtype in rows.dtypes):
        alike = rows[rows.iloc[:, -1] == rows.columns[-1]].iloc[:, 1:]  # the first may have a byte order mark
        skipped |= dict.fromkeys(alike.index[(alike == alike.columns).all(axis=1)], NOTE)
    if rows.iloc[:, 0].hasnans:
        skipped |= dict.fromkeys(np.flatnonzero(rows.isna().all(axis=1)).tolist(), EMPTY)
    places = list(islice((place for place in reversed(range(len(rows))) if skipped.get(place) != EMPTY), 20))
    last_rows = rows.iloc[places].to_numpy(object)
    for index, place in enumerate(places[:-1][:FOOT_ROWS]):
        if not _is_footer(last_rows[index], last_rows[index + 1 :]):
            break
        skipped[place] = NOTE
    return rows.assign(**{SKIPPED: pd.Series(skipped, dtype="str")}) if skipped else rows


def _is_footer(row: np.ndarray, above: np.ndarray) -> bool:
    """A lone note, or a row that starts with a "Total" that its column does not repeat."""
    filled = np.flatnonzero(~pd.isna(row))
    first = row[filled[0]]
    if len(filled) == 1 and len(row) > 2:
        return not matches(pa.array([fold(first)]), _VALUE)[0]
    return bool(re.fullmatch(_TOTAL, fold(first))) and first not in above[:, filled[0]].tolist()
