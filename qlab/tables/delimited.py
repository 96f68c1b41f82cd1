"""Delimited text, and where a table starts and ends among the titles, units and totals around it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from qlab._base.advice import InputError
from qlab.tables.cells import NO_VALUE, matches

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
HEAD_ROWS = 120
LONGEST_CELL, MOST_LINES_IN_A_CELL = 2**24, 50
SKIPPED = "(skipped)"  # a column that says why a row is no record, in tables that have such rows
EMPTY, TOO_LONG, NOTE = "empty", "more cells than the header", "units, totals or repeated header"
_NUMBER_OR_DATE = re.compile(
    r"(?i)[-+−(\[$€£]*\.?\d[-+−\d\s.,:/()\]etz%]*([ap]m)?|0x[\da-f]+|point ?\(.*|-?inf(inity)?"
    r"|([a-z]{3,9}\.? \d\d?,? \d{4}|\d+[- ][a-z]{3,9}[- ]\d\d)[\d\s.,:apm]*"
)
_QUOTED_CELL = re.compile(rf'(?<![^{SEPARATORS} \r\n])"(?:[^"]++|"")*+"(?![^{SEPARATORS} \r\n])')
_TOTAL = r"(?i)((grand |sub)?total(s|es)?( general| rows| records)?|average|promedio):?"
_MAYBE_TOTAL = r"(?i)(suma?|mean):?"  # in a column of names, these may be names too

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


def _is_value(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return cell.lower() not in NO_VALUE and not _is_value(cell)


def _recurring_share(cells: np.ndarray) -> float:
    """The share of the first row's words that come again in their columns. Names and units do not."""
    first, below = cells[0], cells[1:]
    if len(first) > 1:
        below = below[(below != first).any(axis=1)]  # not the header of a second, joined file
    words = np.array([_is_word(cell) for cell in first])
    return float((below == first).any(axis=0)[words].sum() / max(words.sum(), 1))


def find_header(rows: Sequence[Sequence[str]], header: bool | None = None) -> tuple[list[str], int]:
    """The names, if any, and the row after them. A header has words where the records have numbers."""
    width = max(map(len, rows))
    cells = np.array([[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows], object)
    values, words = np.vectorize(_is_value)(cells), np.vectorize(_is_word)(cells)
    filled = (cells != "").sum(axis=1)
    if not filled.any():
        return [], 0

    # The later half of the rows shows what a record is like. Rows of one cell may be a long title.
    used = np.flatnonzero(filled)
    used = np.flatnonzero(filled >= min(filled[used[len(used) // 2 :]].max(), 2))
    body = used[len(used) // 2 :]
    numeric = values[body].sum(axis=0) >= np.maximum(words[body].sum(axis=0), 1)
    # For each row: its numbers and its words in the numeric columns, and its cells against a record's.
    numbers, strays = values[:, numeric].sum(axis=1), words[:, numeric].sum(axis=1)
    fullness = filled / np.median(filled[body])
    first_record = ((fullness >= 1) & (numbers > 0) & (strays <= np.median(strays[body]))).argmax()

    def rank(row: int) -> tuple[int, ...]:
        """The header has the most distinct names, the fewest empty rows below it, and no comment sign."""
        names = set(cells[row][words[row] & (cells[body] != "").any(axis=0)])
        return len(names), -sum(filled[row:first_record] == 0), not cells[row, 0].startswith("#"), -row

    def is_title(row: int) -> bool:
        return not numbers[row] and fullness[row] <= 0.5 and not _recurring_share(cells[row:])

    above_index = (cells[:, 0] == "") & values[body, 0].all() & words[:, 1:].all(axis=1)  # as pandas writes
    over_numbers = np.flatnonzero(((strays > numbers) | above_index) & (fullness >= 0.5)).tolist()
    named = [row for row in over_numbers if row < first_record and _recurring_share(cells[row:]) <= 0.5]
    top = max(named, key=rank) if named else next(dropwhile(is_title, range(len(cells))))
    if header is None and numeric.any():
        header = bool(named) or _is_numeric_header(cells[top:], bool(strays[top]))
    elif header is None:
        header = _recurring_share(cells[top:]) <= 0.5
    if header:
        return cells[top, : len(rows[top])].tolist(), top + 1
    return [], top if words[:top].any() else 0  # a title has words


def _is_numeric_header(cells: np.ndarray, word_over_numbers: bool) -> bool:
    """Whether the first row is a header such as pandas' `0,1,2`, `400,410,label` or `city,2019,2020`."""
    if {"label", "class", "target"} & (set(map(str.lower, cells[0])) - set(cells[1:].ravel())):
        return True
    numbers = [cell for cell in cells[0] if _is_value(cell)]
    if word_over_numbers and all(map(str.isdecimal, numbers)) and not _recurring_share(cells):
        return numbers == sorted(set(numbers), key=int)
    count = [str(number) for number in range(len(numbers) + 1)]
    if len(numbers) > 3:
        return numbers in (count[:-1], count[1:])
    return cells[0].tolist() == count[:-1] and bool(re.search("[.,]", "".join(cells.ravel())))


def _lines(data: Bytes) -> Iterable[str]:
    return io.TextIOWrapper(pa.BufferReader(data), "utf-8", newline="")


def _reader(lines: Iterable[str], separator: str, quote: str = '"') -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = map(str.strip, lines) if separator == " " else lines
    escape = "\\" if quote == "'" else None  # as in ARFF
    return csv.reader(lines, delimiter=separator, quotechar=quote, escapechar=escape, skipinitialspace=True)


def _find_separator(lines: list[str]) -> str:
    """The separator that splits the most lines, the header included, into equally many cells."""
    unquoted = _QUOTED_CELL.sub("cell", "".join(lines))  # what is in quotes separates nothing
    lines = [line.strip(" ") for line in re.split("[\r\n]", unquoted) if line.strip() and line[0] != "#"]

    def even_lines(separator: str) -> int:
        counts = Counter(len(re.findall(f"[{separator}] *", line)) for line in lines)
        return max((alike for separators, alike in counts.items() if separators), default=0)

    best = max(SEPARATORS, key=even_lines)
    if even_lines(best) >= min(2, len(lines)):
        return best
    return " " if even_lines(" ") == len(lines) else ","


def find_layout(data: Bytes, header: bool | None = None, ragged: bool = False) -> tuple[Layout, int]:
    """The layout of UTF-8 text, and the byte after its header."""
    lines = list(islice(_lines(data), HEAD_ROWS))
    if not "".join(lines).strip(f'{SEPARATORS}" \r\n'):
        raise ValueError("It is empty.")
    if bytes(data[:400]).count(0) > 40:
        raise InputError("It is not text, or is UTF-16 without its mark.", {"encoding": "utf-16-le"})
    separator = _find_separator(lines)
    reader = _reader(lines, separator)
    head, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    names, start = find_header(head, header)
    body = [row for row in head[start:] if any(row)]
    longer = [row for row in body if "".join(row[len(names) :]).strip()]
    if names and 2 * len(longer) > len(body):
        raise ValueError(
            f"The header has {len(names)} names but the rows have {len(longer[0])} cells, as in "
            f"{separator.join(longer[0])[:100]!r}. Name every column, and put cells that hold "
            f"{separator!r} in quotes."
        )
    widths = Counter(map(len, body))
    width = len(names) or max(widths, key=lambda width: width if ragged else widths[width])
    even = [row for row in body if len(row) == width]
    columns = ["\n".join(cells) + "\n" for cells in zip(*even, strict=True)]
    marks = set(re.findall(r"(?m)^-?\d+([.,])(?:\d\d?|\d{4,})$", "".join(columns)))  # not 1,234
    decimal = "." if separator == "," else marks.pop() if len(marks) == 1 else None
    fraction = rf"([{decimal}]\d+([eE][-+]?\d+)?)?" if decimal else ""
    number = rf"-?(0|[1-9]\d{{0,14}}){fraction}"  # not 007, nor a long id
    plain = re.compile(rf"(({number})?\n)+|(\d{{4}}-\d\d-\d\d[T ][\d:.]+\n)+")
    unnamed = numbered(width)
    if columns and not columns[-1].strip() and not ragged:  # each row ends in a separator
        unnamed[-1] = ""
    layout = Layout(
        separator=separator,
        quote='"',
        padded=separator == " " or list(head[start:]) != list(csv.reader(lines, delimiter=separator))[start:],
        decimal=decimal,
        names=names or unnamed,
        header=bool(names),
        ragged=ragged and not names,
        plain=[index for index, cells in enumerate(columns) if cells.strip() and plain.fullmatch(cells)],
    )
    return layout, len("".join(lines[: ends[start - 1]]).encode()) if start else 0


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


def parse(data: Bytes, layout: Layout, text: Callable[[str], bool]) -> tuple[pd.DataFrame, list[int]]:
    """The cells, and the indices of overlong rows. Columns for whose name `text` is true stay text."""
    quotes = {b'"', layout["quote"].encode()}
    padded_quotes = layout["padded"] and any(quote in piece for piece in pieces(data) for quote in quotes)
    if not padded_quotes and layout["separator"] != " ":
        with suppress(pa.ArrowInvalid):
            return _read_with_arrow(data, layout, text, block_size=2**20), []
    # Arrow takes no rows of uneven length and no space before a quote, so the csv module rewrites them.
    width, even, too_long = len(layout["names"]), io.StringIO(), []
    writer = csv.writer(even, delimiter=layout["separator"])
    rows = _reader(_lines(data), layout["separator"], layout["quote"])
    for place, row in enumerate(row for row in rows if width == 1 or row[1:] or "".join(row).strip()):
        if "".join(row[width:]).strip() and not layout["ragged"]:
            too_long.append(place)
        writer.writerow(row[:width] + [""] * (width - len(row)))
    return _read_with_arrow(even.getvalue().encode() or b"\n", layout, text, LONGEST_CELL), too_long


def _read_with_arrow(
    data: Bytes, layout: Layout, text: Callable[[str], bool], block_size: int
) -> pd.DataFrame:
    keys = numbered(len(layout["names"]))
    converted = {keys[index] for index in layout["plain"] if not text(layout["names"][index])}
    quoted = any(b'"' in piece for piece in pieces(data))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(block_size=block_size, column_names=keys),
        pyarrow.csv.ParseOptions(
            delimiter=layout["separator"], newlines_in_values=quoted, ignore_empty_lines=len(keys) > 1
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
    if quoted and np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) > len(table):
        _check_quotes(table, layout["separator"])
    rows = table.to_pandas(split_blocks=True, date_as_object=False)
    for key in rows.select_dtypes("str") if layout["padded"] else ():  # Arrow trims only numbers
        rows[key] = rows[key].str.lstrip().replace("", None)
    return rows


def _check_quotes(table: pa.Table, separator: str) -> None:
    """A quote that is never closed swallows the rows after it, and no parser complains."""
    whole_row = rf"\n([^\n]*{re.escape(separator)}){{{min(max(table.num_columns - 1, 1), 20)}}}[^\n]*\n"
    for column in table.columns:
        if column.type == pa.large_string() and (swallowed := matches(column, whole_row)).any():
            opening = column[int(swallowed.argmax())].as_py().splitlines()[0][:60]
            raise ValueError(f"The quote before {opening!r} is not closed, so it hides the rows after it.")


def numbered(width: int) -> list[str]:
    return [f"column {index + 1}" for index in range(width)]


def unique_names(names: Iterable[object]) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for index, given in enumerate(names):
        name = " ".join(str(given).split()) or f"Unnamed: {index}"
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return result


def mark_non_records(
    rows: pd.DataFrame, names: list[str], too_long: Iterable[int] = (), top: bool = True, end: bool = True
) -> pd.DataFrame:
    """Name the columns, and say in SKIPPED which rows are no records.

    `top` and `end` say whether this batch starts and ends the table, where units and totals may be.
    """
    rows.columns = unique_names(names)
    if unused := [key for key, name in zip(rows, names, strict=True) if not name and rows[key].isna().all()]:
        rows = rows.drop(columns=unused)
    if rows.empty:
        return rows
    skipped = dict.fromkeys(too_long, TOO_LONG)
    if all(dtype.kind == "O" for dtype in rows.dtypes):  # a repeated header makes every column text
        alike = rows[rows.iloc[:, -1] == rows.columns[-1]].iloc[:, 1:]  # the first may have a byte order mark
        if len(alike):
            skipped |= dict.fromkeys(alike.index[(alike.to_numpy() == [*alike]).all(axis=1)], NOTE)
    edges = [_units(rows.iloc[:20]) if top else [], _footer(rows.iloc[-20:]) if end else []]
    skipped |= {place: NOTE for places in edges for place in places}
    if rows.iloc[:, 0].hasnans:
        skipped |= dict.fromkeys(np.flatnonzero(rows.isna().all(axis=1)).tolist(), EMPTY)
    return rows.assign(**{SKIPPED: pd.Series(skipped, dtype="str")}) if skipped else rows


def _filled_rows(rows: pd.DataFrame) -> tuple[list[int], np.ndarray]:
    """The indices and the cells, as text, of the rows that are not empty."""
    cells = np.frompyfunc(lambda cell: "" if pd.isna(cell) else str(cell).strip(), 1, 1)(
        rows.to_numpy(object)
    )
    filled = (cells != "").any(axis=1)
    return rows.index[filled].tolist(), cells[filled]


def _units(rows: pd.DataFrame) -> list[int]:
    """The first rows, while they have only dashes, or no number but a word above a column of numbers."""
    places, cells = _filled_rows(rows)
    values = np.vectorize(_is_value, otypes=[bool])(cells)
    units = []
    for index, row in enumerate(cells[:-1]):
        is_units = not values[index].any() and any(map(_is_word, row[values.any(axis=0)]))
        if not (set(row) <= {"", "-"} or (is_units and not _recurring_share(cells[index:]))):
            break
        units.append(places[index])
    return units


def _footer(rows: pd.DataFrame) -> list[int]:
    """The last rows, while they are a total with only numbers after it, or a remark in the first cell."""
    places, cells = _filled_rows(rows)
    footer = []
    for index in range(len(cells) - 1, max(len(cells) - 6, 0), -1):
        caption, *others = [cell for cell in cells[index] if cell]
        stands_out = not all(cells[index]) or not any(map(_is_word, cells[:index, 0]))
        has_caption = re.fullmatch(_TOTAL, caption) or (stands_out and re.fullmatch(_MAYBE_TOTAL, caption))
        is_total = has_caption and not any(map(_is_word, others))
        is_remark = _is_word(cells[index, 0]) and not others and cells.shape[1] > 2
        if not (is_total or is_remark) or caption in cells[:index]:
            break
        footer.append(places[index])
    return footer
