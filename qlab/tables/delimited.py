"""Delimited text, and where a table starts and ends among the titles, units and totals around it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice, takewhile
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

Bytes = bytes | memoryview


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
    units: int = 0  # rows of units, or empty ones, between it and the first record


class _Head:
    """The first rows of a file. Each cell is a value (a number or a date), a word, or empty."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        width = max(map(len, rows))
        padded = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]
        self.cells = cells = np.array(padded, object)
        flat = pd.Series(cells.ravel(), dtype="str")
        self.values = matches(pa.array(flat), _VALUE).reshape(cells.shape)
        self.words = ~self.values & ~flat.str.lower().isin(NO_VALUE).to_numpy().reshape(cells.shape)
        self.filled = (cells != "").sum(axis=1)

        # The later half of the rows shows what a record is like. Rows of one cell may be a long title.
        used = np.flatnonzero(self.filled)
        used = np.flatnonzero(self.filled >= min(self.filled[used[len(used) // 2 :]].max(), 2))
        body = used[len(used) // 2 :][-20:]
        self.used_columns = (cells[body] != "").any(axis=0)
        self.value_columns = self.values[body].sum(axis=0) >= np.maximum(self.words[body].sum(axis=0), 1)
        self.fullness = self.filled / np.median(self.filled[body])
        self.own_values = self.values[:, self.value_columns].sum(axis=1)
        self.stray_words = self.words[:, self.value_columns].sum(axis=1)
        self.is_record = self.own_values >= np.maximum(self.stray_words, 1)

    def first_record(self) -> int:
        """A row such as "Exported on, 2022-01-01" holds a value too, but has a gap or a word too many."""
        choices = [self.is_record & (self.stray_words == 0), self.is_record, self.filled > 0]
        return int(np.argwhere((self.fullness >= 1) & choices)[0, 1])

    def recurring(self, row: int) -> float:
        """The share of a row's words that come again in their columns, as categories do and names do not."""
        cells, words, below = self.cells[row], self.words[row], self.cells[row + 1 :]
        if len(cells) > 1:
            below = below[(below != cells).any(axis=1)]  # not the header of a second, joined file
        return float((below == cells).any(axis=0)[words].sum() / max(words.sum(), 1))

    def may_be_names(self, row: int) -> bool:
        has_words = self.fullness[row] >= 0.5 and self.words[row].any() and not self.is_record[row]
        return bool(has_words and self.recurring(row) <= 0.5)

    def merit(self, row: int, first_record: int) -> tuple[int, ...]:
        """Group names and units repeat themselves, and an empty row cuts a title off from the table."""
        names = set(self.cells[row][self.words[row] & self.used_columns])
        gaps, is_comment = sum(self.filled[row:first_record] == 0), self.cells[row, 0].startswith("#")
        return len(names), -gaps, not is_comment, -row

    def is_units_or_empty(self, row: int) -> bool:
        if set(self.cells[row]) <= {"", "-"}:
            return True
        return bool(self.stray_words[row] and not self.values[row].any() and not self.recurring(row))

    def names_its_columns(self, row: int) -> bool:
        """For a first row much like the others: all words, or numbers such as 0, 1, 2 or 400, 410."""
        cells = self.cells[row:]
        if not self.value_columns.any():
            return self.recurring(row) <= 0.5
        if any(fold(cell) in _NAMES and cell not in cells[1:] for cell in cells[0]):
            return True
        numbers = cells[0, self.value_columns & self.values[row]].tolist()
        if not all(map(str.isdecimal, numbers)) or numbers != sorted(set(numbers), key=int):
            return False
        if self.stray_words[row]:
            return not self.recurring(row)
        count = [str(number) for number in range(len(numbers) + 1)]
        if len(numbers) > 3:
            return numbers in (count[:-1], count[1:])
        over_fractions = self.value_columns.all() and re.search("[.,]", "".join(cells.ravel()))
        return bool(over_fractions and numbers == count[:-1])  # as pandas numbers them


def find_header(rows: Sequence[Sequence[str]], header: bool | None = None) -> Header:
    """The header is the row with the most names above the numbers and dates of the body."""
    head = _Head(rows)
    first = head.first_record()
    above = list(filter(head.may_be_names, range(first)))
    if head.value_columns.any() and above and header is not False:
        top = max(above, key=lambda row: head.merit(row, first))
        units = list(takewhile(head.is_units_or_empty, range(top + 1, first)))
        return Header([cell.strip() for cell in rows[top]], top + 1, len(units))
    as_long = np.array(list(map(len, rows))) >= len(rows[first])
    top = int((as_long & ((head.own_values > 0) | (head.fullness >= 0.5))).argmax())
    if head.names_its_columns(top) if header is None else header:
        return Header([cell.strip() for cell in rows[top]], top + 1)
    return Header([], top if head.words[:top].any() else 0)  # a title has words


def find_layout(data: Bytes, header: bool | None = None, ragged: bool = False) -> tuple[Layout, int, int]:
    """The layout of UTF-8 text, the byte after its header, and how many rows of units follow that."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = list(islice(io.TextIOWrapper(pa.BufferReader(data), "utf-8", newline=""), HEAD_ROWS))
    if not "".join(lines).strip(f'{SEPARATORS}" \r\n'):
        raise ValueError("It is empty.")
    if bytes(data[:400]).count(0) > 40:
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
    if width > 1:  # a blank line is then no row
        units = sum(len(row) > 1 or bool("".join(row).strip()) for row in head[start : start + units])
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


def pieces(data: Bytes) -> Iterator[bytes]:
    """Copies that fit in the processor's cache, for the methods that only `bytes` has."""
    return (bytes(data[start : start + 2**17]) for start in range(0, len(data), 2**17))


def parse(data: Bytes, layout: Layout, text: Callable[[str], bool], units: int, is_end: bool) -> pd.DataFrame:
    """The rows after the header. Columns that are not plain, or for which `text` is true, stay text."""
    separator, quote, names = layout["separator"].encode(), layout["quote"].encode(), layout["names"]
    quoted = any(quote in piece for piece in pieces(data))
    if separator == b" ":
        data = b"\n".join(b" ".join(line.split()) for line in bytes(data).splitlines())
    elif quoted and layout["padded"]:
        data = re.sub(re.escape(separator) + b" +" + quote, separator + quote, data)
    if len(names) == 1 and is_end:  # an empty line is an empty cell, except at the end of the file
        data = bytes(data).rstrip()
    table, long_rows = _split(pa.py_buffer(data), layout, quoted, text)
    if quoted and np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) > len(table):
        _check_quotes(table, layout["separator"])
    rows = table.to_pandas(split_blocks=True, date_as_object=False)
    if layout["padded"]:
        rows = rows.apply(
            lambda column: column.str.lstrip().replace("", None) if column.dtype == "str" else column
        )
    skipped = dict.fromkeys(range(units), NOTE) | dict.fromkeys(long_rows, TOO_LONG)
    rows = mark_non_records(rows, names, skipped, is_end)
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


def mark_non_records(
    rows: pd.DataFrame, names: list[str], skipped: dict[int, str], is_end: bool = True
) -> pd.DataFrame:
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
    if is_end:
        skipped |= dict.fromkeys(_footer(rows, skipped), NOTE)
    return rows.assign(**{SKIPPED: pd.Series(skipped, dtype="str")}) if skipped else rows


def _footer(rows: pd.DataFrame, skipped: dict[int, str]) -> list[int]:
    """The places of the notes and totals under the last record."""
    places = list(islice((place for place in reversed(range(len(rows))) if skipped.get(place) != EMPTY), 20))
    tail = rows.iloc[min(places, default=0) :]  # taking rows from the whole table would join its chunks
    cells, footer = tail.iloc[[place - len(rows) for place in places]].to_numpy(object), []  # bottom up
    for index, place in enumerate(places[:-1][:FOOT_ROWS]):
        if not _is_note_or_total(cells[index], cells[index + 1 :]):
            break
        footer.append(place)
    return footer


def _is_note_or_total(row: np.ndarray, above: np.ndarray) -> bool:
    """Either starts with a word that its column does not repeat, and has no other word."""
    column, *others = np.flatnonzero(~pd.isna(row))
    caption = fold(row[column])
    if not _is_word(caption) or row[column] in above[:, column].tolist() or any(map(_is_word, row[others])):
        return False
    if not others and len(row) > 2:
        return bool(column == 0 or " " in caption)
    # In a full row and a column of names, "sum" or "mean" is one more name.
    stands_out = len(others) + 1 < len(row) or not any(map(_is_word, above[:, column]))
    return bool(re.fullmatch(_TOTAL, caption)) and ("total" in caption or stands_out)


def _is_word(cell: object) -> bool:
    return (
        isinstance(cell, str)
        and fold(cell) not in NO_VALUE
        and not matches(pa.array([fold(cell)]), _VALUE)[0]
    )
