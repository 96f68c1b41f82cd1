"""Delimited text, and where a table starts and ends among the titles, units and totals around it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from qlab._base.advice import InputError
from qlab.tables.cells import NO_VALUE, listing, matches, normalise

SEPARATORS = "\t;|,"  # a comma loses a tie, since it is also a decimal mark
HEAD_ROWS = 120
LONGEST_CELL, MOST_LINES_IN_A_CELL = 2**24, 50
SKIPPED = "(skipped)"  # a column that says why a row is no record, in tables that have such rows
EMPTY, TOO_LONG, NOTE = "empty", "more cells than the header", "units, totals or repeated header"
_NUMBER_OR_DATE = re.compile(
    r"(?i)[-+−(\[$€£]*\.?\d[-+−\d\s.,:/()\]etz%]*([ap]m)?|0x[\da-f]+|point ?\(.*|-?inf(inity)?"
    r"|([a-z]{3,9}\.? \d\d?,? \d{4}|\d+[- ][a-z]{3,9}[- ]\d\d)[\d\s.,:apm]*"
)
_QUOTED_CELL = re.compile(rf'(?<![^{SEPARATORS} \r\n])"[^"]*(?:""[^"]*)*"(?![^{SEPARATORS} \r\n])')
# Between tabs, a quoted cell may hold tabs or line breaks. One that would hold both has swallowed a row.
_QUOTED_BETWEEN_TABS = rb'"(?:[^"\t]*(?:""[^"\t]*)*|[^"\r\n]*(?:""[^"\r\n]*)*)"(?![^\t\r\n])'
_SOUND_OR_STRAY = re.compile(  # sound text is taken in long runs, for speed
    rb'(?:[^"]+|(?<=[^\t\r\n])"|%b){1,1000}|(?P<stray>"[^\t\r\n]*)' % _QUOTED_BETWEEN_TABS
)
_TOTAL = r"(?i)((grand |sub)?total(s|es)?( general| rows| records)?|average|promedio):?"
_MAYBE_TOTAL = r"(?i)(suma?|mean):?"  # in a column of names, these may be names too

Bytes = bytes | memoryview


class Layout(TypedDict):
    """What the first lines show, which is all that parsing the later ones needs."""

    separator: str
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
    words = np.array([_is_word(cell) for cell in first])
    recurs = (below == first) & words
    if len(first) > 1:  # the header of a second, joined file is no record
        names = sorted(map(_header_key, first))
        for row in np.flatnonzero(recurs.any(axis=1)):
            if _header_key(below[row, -1]) in names and sorted(map(_header_key, below[row])) == names:
                recurs[row] = False
    return float(recurs.any(axis=0).sum() / max(words.sum(), 1))


class _Head:
    """A table's first rows, of which the later half shows what a record is like."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = cells
        self.values = np.vectorize(_is_value)(cells)
        self.words = ~self.values
        self.words[self.words] = [cell.lower() not in NO_VALUE for cell in cells[self.words]]
        self.filled = (cells != "").sum(axis=1)
        used = np.flatnonzero(self.filled)
        fewest = min(self.filled[used[len(used) // 2 :]].max(), 2)  # rows of one cell may be a long title
        used = np.flatnonzero(self.filled >= fewest)
        self.body = body = used[len(used) // 2 :]
        self.numeric = self.values[body].sum(axis=0) >= np.maximum(self.words[body].sum(axis=0), 1)
        # For each row: its numbers and its words in the numeric columns, and its cells against a record's.
        self.numbers = self.values[:, self.numeric].sum(axis=1)
        self.strays = self.words[:, self.numeric].sum(axis=1)
        self.fullness = self.filled / np.median(self.filled[body])
        is_record = (self.fullness >= 1) & (self.numbers > 0) & (self.strays <= np.median(self.strays[body]))
        self.first_record = is_record.argmax()

    def rows_of_names(self) -> list[int]:
        """The rows above the records that have words over their numbers, or over the index of pandas."""
        has_index = self.values[self.body, 0].all()
        above_index = has_index & (self.cells[:, 0] == "") & self.words[:, 1:].all(axis=1)
        over_numbers = ((self.strays > self.numbers) | above_index) & (self.fullness >= 0.5)
        rows = np.flatnonzero(over_numbers[: self.first_record]).tolist()
        return [row for row in rows if _recurring_share(self.cells[row:]) <= 0.5]

    def rank(self, row: int) -> tuple[int, ...]:
        """The header has the most distinct names, the fewest empty rows below it, and no comment sign."""
        names = set(self.cells[row][self.words[row] & (self.cells[self.body] != "").any(axis=0)])
        empty_rows = sum(self.filled[row : self.first_record] == 0)
        return len(names), -empty_rows, not self.cells[row, 0].startswith("#"), -row

    def is_title(self, row: int) -> bool:
        return not self.numbers[row] and self.fullness[row] <= 0.5 and not _recurring_share(self.cells[row:])


def find_header(rows: Sequence[Sequence[str]], header: bool | None = None) -> tuple[list[str], int]:
    """The names, if any, and the row after them. A header has words where the records have numbers."""
    width = max(map(len, rows))
    cells = np.array([[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows], object)
    if not (cells != "").any():
        return [], 0
    head = _Head(cells)
    named = head.rows_of_names()
    top = max(named, key=head.rank) if named else next(dropwhile(head.is_title, range(len(cells))))
    if header is None and head.numeric.any():
        header = bool(named) or _is_numeric_header(cells[top:], bool(head.strays[top]))
    elif header is None:
        header = _recurring_share(cells[top:]) <= 0.5
    if header:
        return cells[top, : len(rows[top])].tolist(), top + 1
    has_title = head.words[:top].any()
    return [], top if has_title else 0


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


def _reader(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = map(str.strip, lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_separator(lines: list[str]) -> str:
    """The separator that splits the most lines, the header included, into equally many cells."""
    unquoted = _QUOTED_CELL.sub("cell", "".join(lines))  # what is in quotes separates nothing
    lines = [line.strip(" ") for line in re.split("[\r\n]", unquoted) if line.strip() and line[0] != "#"]

    def even_lines(separator: str) -> int:
        counts = Counter(len(re.findall(f"[{separator}] *", line)) for line in lines)
        return max((alike for separators, alike in counts.items() if separators), default=0)

    best = max(SEPARATORS, key=even_lines)
    too_many_for_decimals = unquoted.count(",") > 4 * (unquoted.count(";") + len(lines))
    if best == ";" and too_many_for_decimals and even_lines(",") == even_lines(";"):
        return ","  # as in Asterisk's records, with a semicolon in each channel's name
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
    readable = list(_lines(_without_stray_quotes("".join(lines).encode(), separator)))
    reader = _reader(readable, separator)
    head, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    names, start = find_header(head, header)
    body = [row for row in head[start:] if any(row)]
    _require_names_for_all(names, body, separator)
    width = len(names) or _usual_width(body, ragged)
    columns = _column_texts(body, width)
    decimal = "." if separator == "," else _decimal_mark(columns)
    with_spaces = list(csv.reader(readable, delimiter=separator))
    layout = Layout(
        separator=separator,
        padded=separator == " " or list(head[start:]) != with_spaces[start:],
        decimal=decimal,
        names=names or _numbered_names(width, columns, ragged),
        header=bool(names),
        ragged=ragged and not names,
        plain=_plain_columns(columns, decimal),
    )
    above = lines[: ends[start - 1]] if start else []
    return layout, len("".join(above).encode())


def _require_names_for_all(names: list[str], body: list[list[str]], separator: str) -> None:
    longer = [row for row in body if "".join(row[len(names) :]).strip()]
    if names and 2 * len(longer) > len(body):
        raise ValueError(
            f"The header has {len(names)} names but the rows have {len(longer[0])} cells, as in "
            f"{separator.join(longer[0])[:100]!r}. Name every column, and put cells that hold "
            f"{separator!r} in quotes."
        )


def _usual_width(body: list[list[str]], ragged: bool) -> int:
    widths = Counter(map(len, body))
    return max(widths) if ragged else widths.most_common(1)[0][0]


def _column_texts(body: list[list[str]], width: int) -> list[str]:
    """Each column as one text with a line for each cell, so that one pattern can judge all of it."""
    even = [row for row in body if len(row) == width]
    return ["\n".join(cells) + "\n" for cells in zip(*even, strict=True)]


def _decimal_mark(columns: list[str]) -> str | None:
    marks = set(re.findall(r"(?m)^-?\d+([.,])(?:\d\d?|\d{4,})$", "".join(columns)))  # not 1,234
    return marks.pop() if len(marks) == 1 else None


def _plain_columns(columns: list[str], decimal: str | None) -> list[int]:
    fraction = rf"([{decimal}]\d+([eE][-+]?\d+)?)?" if decimal else ""
    number = rf"-?(0|[1-9]\d{{0,14}}){fraction}"  # not 007, nor a long id
    plain = re.compile(rf"(({number})?\n)+|(\d{{4}}-\d\d-\d\d[T ][\d:.]+\n)+")
    return [index for index, cells in enumerate(columns) if cells.strip() and plain.fullmatch(cells)]


def _numbered_names(width: int, columns: list[str], ragged: bool) -> list[str]:
    ends_in_separator = columns and not columns[-1].strip() and not ragged
    return [*numbered(width - 1), ""] if ends_in_separator else numbered(width)


def _without_stray_quotes(data: Bytes, separator: str) -> Bytes:
    """Tab-separated text is often written with no quoting, so a quote that encloses no cell is a letter."""
    if separator != "\t" or not _has_quotes(data):
        return data

    def quoted(cell: re.Match[bytes]) -> bytes:
        return b'"%b"' % cell["stray"].replace(b'"', b'""') if cell["stray"] else cell[0]

    return _SOUND_OR_STRAY.sub(quoted, data)


def _has_quotes(data: Bytes) -> bool:
    return any(b'"' in piece for piece in pieces(data))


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
    data = _without_stray_quotes(data, layout["separator"])
    padded_quotes = layout["padded"] and _has_quotes(data)
    if not padded_quotes and layout["separator"] != " ":
        with suppress(pa.ArrowInvalid):
            return _read_with_arrow(data, layout, text, block_size=2**20), []
    # Arrow takes no rows of uneven length and no space before a quote, so the csv module rewrites them.
    width, even, too_long = len(layout["names"]), io.StringIO(), []
    writer = csv.writer(even, delimiter=layout["separator"])
    rows = _reader(_lines(data), layout["separator"])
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
    quoted = _has_quotes(data)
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
    rows = table.to_pandas(split_blocks=len(table) > len(keys), date_as_object=False)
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


def follow_headers(rows: pd.DataFrame, names: list[str]) -> tuple[pd.DataFrame, list[int], list[int]]:
    """Joined exports repeat their header, and may change the order of the columns with it.

    Returns the rows with all their cells in the order of `names`, the places of the later headers, and where
    each of the columns stands after the last one.
    """
    keys, order = unique_names(map(_header_key, names)), list(range(len(names)))
    headers = _later_headers(rows, keys)
    parts, start = [], 0
    for place, cells in headers.items():
        if set(cells) != set(keys):
            raise ValueError(
                f"A second header in it differs from the first by {listing(sorted(set(cells) ^ set(keys)))}. "
                "Save each of the joined tables as a file of its own."
            )
        if (new_order := pd.Index(cells).get_indexer(keys).tolist()) != order:
            parts.append(rows.iloc[start:place, order].set_axis(rows.columns, axis=1))
            start, order = place, new_order
    if parts:
        rows = pd.concat([*parts, rows.iloc[start:, order].set_axis(rows.columns, axis=1)])
    return rows, list(headers), order


def _header_key(cell: object) -> str:
    return "" if pd.isna(cell) else normalise(cell).strip('\ufeff"')


def _later_headers(rows: pd.DataFrame, keys: list[str]) -> dict[int, list[str]]:
    """The rows that hold most of the names and no number, by their place."""
    named = [place for place, key in enumerate(keys) if not key.startswith("Unnamed: ")]
    first_two = [rows.iloc[:, place] for place in named[:2]]
    if not named or any(column.dtype.kind != "O" for column in first_two):  # a header makes them text
        return {}
    known, headers = set(keys), {}
    suspects = [column.astype("str").str.strip().str.lower().isin(known) for column in first_two]
    places = np.flatnonzero(np.logical_or.reduce(suspects))
    if not len(places):
        return {}
    for place, row in zip(places.tolist(), rows.iloc[places].to_numpy(object), strict=True):
        cells = unique_names(map(_header_key, row))
        has_names = 2 * len(known.intersection(cells)) > len(keys)
        has_numbers = any(map(_is_value, set(cells) - known))
        if cells == keys or (has_names and not has_numbers and not _are_letters(rows, keys)):
            headers[place] = cells
    return headers


def _are_letters(rows: pd.DataFrame, keys: list[str]) -> bool:
    """Whether names and cells are all single letters, so that a record may well look like a header."""
    cells = map(_header_key, rows.iloc[:20].to_numpy(object).ravel())
    return all(len(cell) <= 1 and not cell.isdecimal() for cell in chain(keys, cells))


def mark_non_records(
    rows: pd.DataFrame, names: list[str], known: dict[int, str], top: bool = True, end: bool = True
) -> pd.DataFrame:
    """Name the columns, and say in SKIPPED which rows are no records, beside those that are `known`.

    `top` and `end` say whether this batch starts and ends the table, where units and totals may be.
    """
    rows.columns = unique_names(names)
    if unused := [key for key, name in zip(rows, names, strict=True) if not name and rows[key].isna().all()]:
        rows = rows.drop(columns=unused)
    if rows.empty:
        return rows
    skipped = dict(known)
    if top:
        skipped |= dict.fromkeys(_units(rows.iloc[:20]), NOTE)
    if end:
        skipped |= dict.fromkeys(_footer(rows.iloc[-20:]), NOTE)
    if rows.iloc[:, 0].hasnans:
        skipped |= dict.fromkeys(np.flatnonzero(rows.isna().all(axis=1)).tolist(), EMPTY)
    if not skipped:
        return rows
    return pd.concat([rows, pd.Series(skipped, dtype="str", name=SKIPPED).reindex(rows.index)], axis=1)


def reordered(layout: Layout, order: list[int]) -> Layout:
    """The layout of the rows after a header that has each column at its place in `order`."""
    names = [layout["names"][index] for index in np.argsort(order)]
    return layout | {"names": names, "plain": sorted(order[index] for index in layout["plain"])}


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
