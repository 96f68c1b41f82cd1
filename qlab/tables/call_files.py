"""The files of a call log, and their rows."""

import codecs
import glob
import io
import mmap
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qlab._base.progress import progress
from qlab.tables.call_columns import stays_text
from qlab.tables.cells import squash
from qlab.tables.delimited import MOST_LINES_IN_A_CELL
from qlab.tables.files import is_table, read_rows, stack
from qlab.tables.legs import Reading

Paths = str | Path | Sequence[str | Path]
SMALL_BYTES = 2**20
TITLE_LINES = 20  # a header is looked for among these
_RECORDS = r"^cdr_|\.csv[._-][\d_-]+$"  # CUCM's files, and rotated ones such as Master.csv.1
_NEITHER_QUOTE_NOR_LINE_END = bytes(set(range(256)) - set(b'"\n'))
_CONTROLS = bytes([*range(1, 9), *range(14, 26)])
_NOT_CONTROLS = bytes(set(range(256)) - set(_CONTROLS))
_JUNK_LINE = re.compile(rb"(?m)^(?:[^\n%b]*+.){3}.*" % _CONTROLS)  # it has three control characters
_OPEN_CELL = re.compile(rb'(?:^|[,;\t|] ?)(")(?:[^"]|"")*+$')


class Chunk(NamedTuple):
    path: Path  # whose name tells the format
    file: int  # files are numbered from 1, as they turn up
    head: bytes  # the file's first lines, if they came before `data`
    data: bytes  # whole rows


def list_logs(paths: Paths) -> list[Path]:
    """The files that a path, folder or pattern names, or several of them. Each must name at least one."""
    files = []
    for each in [paths] if isinstance(paths, str | Path) else paths:
        if each == "":  # as a path, it would be the current folder
            raise ValueError("The path of the call log is empty.")
        place = Path(each).expanduser()
        found = [place] if place.is_file() else logs_at(place)
        if not found:
            raise FileNotFoundError(f"There is no CSV, xlsx or Parquet file at {place}.")
        files += found
    if not files:
        raise ValueError("The list of call logs is empty.")
    return list({file.resolve(): file for file in files}.values())


def logs_at(place: Path) -> list[Path]:
    """The call logs in a folder, or those that fit a pattern, which may name any kind of text file."""
    inside = place.iterdir() if place.is_dir() else map(Path, glob.glob(str(place)))  # noqa: PTH207
    files = sorted(file for file in inside if file.is_file())
    tables = [file for file in files if is_table(file) or re.search(_RECORDS, file.name)]
    if not (tables or place.is_dir()):
        return files
    # Beside other tables, text and JSON files are notes.
    return [file for file in tables if file.suffix.lower() not in (".txt", ".json")] or tables


def is_plain_text(path: Path, start: bytes) -> bool:
    """Whether a file that begins with `start` can be cut at its line ends."""
    packed = is_table(path) and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
    return not packed and not start.startswith((codecs.BOM_LE, codecs.BOM_BE))


def read_logs(paths: list[Path], reading: Reading) -> list[pd.DataFrame]:
    """The rows of finished files, each with its file's number as its index."""
    options: dict[str, Any] = {"text": partial(stays_text, reading.columns), "encoding": reading.encoding}
    tables, pieces = [], []
    for number, path in enumerate(progress(paths, "Reading files"), 1):
        if path.stat().st_size < SMALL_BYTES:
            pieces.append(Chunk(path, number, b"", path.read_bytes()))
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            if mapped.find(b'"', mapped.find(b"\n") + 1) >= 0:  # below the header
                rows = read_log_bytes(path, mapped[:], **options)
            else:
                rows = read_rows(path, ragged=True, **options)  # which needs no copy
        tables.append(_numbered(rows, np.full(len(rows), number, np.int32)))
    return [*tables, *read_together(pieces, partial(read_log_bytes, **options))]


def read_together(files: list[Chunk], read: Callable[[Path, bytes], pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The rows of whole files, each with its file's number as its index.

    Files that start with the same header are read as one, provided that each later line is a row. For CUCM's
    wide file a minute, that is ten times as fast.
    """
    waiting = deque(files)
    while waiting:
        first = waiting.popleft()
        rows = read(first.path, first.data)
        yield _numbered(rows, np.full(len(rows), first.file))
        if not (len(rows) and rows.attrs["header"] and is_plain_text(first.path, first.data)):
            continue
        header = b"".join(first.data.splitlines(keepends=True)[: -len(rows)])
        alike = []
        while header and waiting and waiting[0].data.startswith(header):
            alike.append(waiting.popleft())
        bodies = [file.data[len(header) :] for file in alike]
        counts = [len(body.splitlines()) for body in bodies]
        if not any(counts):
            continue
        rows = read(alike[0].path, b"\n".join([header.rstrip(), *filter(None, map(bytes.rstrip, bodies))]))
        if len(rows) == sum(counts):
            yield _numbered(rows, np.repeat([file.file for file in alike], counts))
        else:
            for file in alike:
                yield from read_together([file], read)


def _numbered(rows: pd.DataFrame, files: np.ndarray) -> pd.DataFrame:
    rows.index = files
    return rows


def stack_files(tables: list[pd.DataFrame]) -> tuple[pd.DataFrame, np.ndarray]:
    """Tables of one layout as one, and the number of each row's file."""
    return stack(tables).reset_index(drop=True), np.concatenate([table.index for table in tables])


def read_log_bytes(path: Path, content: bytes, **options: Any) -> pd.DataFrame:
    """The rows in a log's `content`, by `read_rows` with its `options`. An empty day's file has none."""
    if not content:
        return pd.DataFrame()
    if is_plain_text(path, content):
        # A crash can leave a block of another file. A stated encoding may be one that uses such bytes.
        if not options["encoding"] and content.translate(None, _NOT_CONTROLS):
            content = _JUNK_LINE.sub(b"?", content)
        content = _with_quotes_closed(content)
        # A header holds no time. Without this, a first row that lost its start could pass for one.
        if all(re.search(rb"\d:\d\d", line) for line in islice(io.BytesIO(content), TITLE_LINES)):
            options["header"] = False
    try:
        return read_rows(path, content=content, ragged=True, **options)
    except ValueError as error:
        if not str(error).endswith("It is empty."):  # which shows only once it is unpacked and decoded
            raise
        return pd.DataFrame()


def _with_quotes_closed(data: bytes) -> bytes:
    """A writer that died within a row leaves a quote open, which would swallow the rows after it."""
    if b'"' not in data.translate(None, _NEITHER_QUOTE_NOR_LINE_END).replace(b'""', b""):
        return data  # every line has its quotes in pairs
    lines = data.splitlines(keepends=True)
    odd = deque(index for index, line in enumerate(lines) if line.count(b'"') % 2)
    while odd:
        opening = odd.popleft()
        if not (cell := _OPEN_CELL.search(lines[opening])):  # a quote within a cell, as in 5" disk
            continue
        if odd and odd[0] - opening <= MOST_LINES_IN_A_CELL and _closes_a_cell(lines[odd[0]]):
            odd.popleft()
        else:
            lines[opening] = lines[opening][: cell.start(1)] + b"\n"
    return b"".join(lines)


def _closes_a_cell(line: bytes) -> bool:
    return bool(re.match(rb'(?:[^"]|"")*+"(?:[,;\t|]|\s*$)', line))


def by_layout(tables: Iterable[pd.DataFrame]) -> list[list[pd.DataFrame]]:
    """Tables of one layout are parsed together, since a short one may not show its order of day and month."""
    layouts: dict[tuple[object, ...], list[pd.DataFrame]] = {}
    for rows in filter(len, tables):
        dates = [dtype for dtype in rows.dtypes if dtype.kind == "M"]
        # Only the first column of times counts, since a short file may have no time of answer at all.
        layouts.setdefault((*map(squash, rows.columns), *dates[:1]), []).append(rows)
    return list(layouts.values())
