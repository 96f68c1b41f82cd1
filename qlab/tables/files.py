"""The one place that reads a table from a file, whole or in batches."""

import bz2
import codecs
import csv
import gzip
import hashlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from qlab._base.advice import InputError
from qlab._base.checks import require_memory
from qlab._base.storage import UTF16_MARKS, decode
from qlab.tables import arff, delimited
from qlab.tables.cells import cell_text, listing, sample, squash
from qlab.tables.delimited import EMPTY, NOTE, SKIPPED, TOO_LONG, Bytes, Layout, numbered, unique_names
from qlab.tables.nested import FEWER_CELLS, flatten, one_type

LARGEST_TABLE = 8 * 10**9  # bytes, unpacked
MEMORY_PER_BYTE = 3
BATCH_BYTES = 2**22
JSON_RECORDS = 5000  # parsed at a time, since Python's objects take many times the memory of their text
NOTE_BYTES = 2**15  # a .txt or .json up to this size, beside a table in a zip, is taken for a read-me
_TEXT, _JSON = (".csv", ".tsv", ".txt", ".data"), (".jsonl", ".ndjson", ".json")
_PARQUET, _WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PACKED: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
SUFFIXES = (*_TEXT, *_JSON, *_PARQUET, *_WORKBOOKS, *_PACKED, ".arff", ".npz", ".zip")
_OTHER_FORMATS = (".geojson", ".xml", ".html", ".pdf", ".7z", ".rar", ".tar", ".tgz", ".pkl", ".shp", ".npy")
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, csv.Error)
# NSL-KDD's files have no header, and KDD Cup 1999's are the same without the last column.
_KDD_COLUMNS = """
    duration protocol_type service flag src_bytes dst_bytes land wrong_fragment urgent hot num_failed_logins
    logged_in num_compromised root_shell su_attempted num_root num_file_creations num_shells num_access_files
    num_outbound_cmds is_host_login is_guest_login count srv_count serror_rate srv_serror_rate rerror_rate
    srv_rerror_rate same_srv_rate diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count
    dst_host_same_srv_rate dst_host_diff_srv_rate dst_host_same_src_port_rate dst_host_srv_diff_host_rate
    dst_host_serror_rate dst_host_srv_serror_rate dst_host_rerror_rate dst_host_srv_rerror_rate
    class difficulty
"""
EMBER_HISTOGRAM = [f"histogram.{byte}" for byte in range(256)]


class _Options(NamedTuple):
    encoding: str | None
    header: bool | None
    text: Callable[[str], bool]
    layout: Layout | None = None
    ragged: bool = False
    batched: bool = False


def read_rows(
    path: str | Path,
    *,
    encoding: str | None = None,
    header: bool | None = None,
    text: bool | Callable[[str], bool] = False,
    content: bytes | None = None,
    layout: Layout | None = None,
    ragged: bool = False,
    skipped: Literal["drop", "keep", "raise"] = "drop",
) -> pd.DataFrame:
    """The records of a file under their header or, without one, as "column 1" and so on.

    Plain numbers and ISO times without an offset are converted, except in the columns for which `text` is
    true. `content` stands in for the file's bytes; with the `layout` of an earlier reading, it holds only
    rows. With `ragged`, the rows of a file without a header may differ in length. Rows that are no records
    (empty, too long, totals) are dropped and counted, or kept with a reason in SKIPPED, or raise an error.

    `attrs` holds name, origin, sha256, dropped, header and, for delimited text, decimal and layout.
    """
    path = _existing(path) if content is None else Path(path)
    options = _Options(encoding, header, text if callable(text) else lambda _: text, layout, ragged)
    with about_file(path.name), ThreadPoolExecutor(1) as pool:
        data = _file_bytes(path) if content is None else content
        digest = pool.submit(hashlib.sha256, data)
        rows = stack(list(_tables(pa.BufferReader(data), path, options)))
        if skipped == "raise" and SKIPPED in rows:
            place = rows[SKIPPED].first_valid_index()
            raise ValueError(f"Data row {place + 1} is no record ({rows[SKIPPED][place]}). Fix or remove it.")
    defaults = {"origin": "real", "header": True, "dropped": {}, "layout": None}
    rows.attrs = defaults | rows.attrs | {"name": path.name, "sha256": digest.result().hexdigest()}
    rows = rows if skipped == "keep" else drop_skipped(rows)
    if text is True and any(dtype != "str" for dtype in rows.dtypes):
        return rows.astype("str")
    return rows


def read_row_batches(
    path: str | Path,
    *,
    encoding: str | None = None,
    header: bool | None = None,
    text: Callable[[str], bool] = lambda name: False,
) -> Iterator[pd.DataFrame]:
    """`read_rows(skipped="keep")` in flat memory, except for workbooks, NPZ files and JSON arrays."""
    path = _existing(path)
    with path.open("rb") as stream, about_file(path.name):
        yield from _tables(stream, path, _Options(encoding, header, text, batched=True))


def drop_skipped(rows: pd.DataFrame) -> pd.DataFrame:
    """The records alone. Only rows with something in them are counted in `attrs["dropped"]`."""
    if SKIPPED not in rows:
        return rows
    records = rows[rows[SKIPPED].isna()].drop(columns=SKIPPED).reset_index(drop=True)
    reasons = Counter(rows[SKIPPED][rows[SKIPPED] != EMPTY].dropna())
    records.attrs["dropped"] = dict(Counter(rows.attrs.get("dropped")) + reasons)
    return records


def stack(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Tables with the same columns in any spelling, one under the other."""
    if len(tables) == 1:
        return tables[0]
    # JSON records may differ in their keys.
    width = len({squash(name) for name in set(chain.from_iterable(tables))})
    require_memory(8 * width * sum(map(len, tables)), "Joining the parts of this table", FEWER_CELLS)
    rows = pd.concat([_named_like(table, tables[0]) for table in tables], ignore_index=True)
    dropped = sum((Counter(table.attrs.get("dropped", {})) for table in tables), Counter[str]())
    generated = any(table.attrs.get("origin") == "generated" for table in tables)
    rows.attrs = {**tables[0].attrs, "dropped": dict(dropped), "origin": "generated" if generated else "real"}
    return rows


def is_table(path: PurePath) -> bool:
    """Whether its name is a table's, and not a read-me's or a hidden file's of macOS or Excel."""
    return path.suffix.lower() in SUFFIXES and not re.match(r"(?i)\.|~\$|read_?me|licen[cs]e", path.name)


def with_plain_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """The table with unique strings as column names. A named index, or one of times, becomes a column."""
    is_data = any(name and name not in rows for name in rows.index.names) or rows.index.dtype.kind == "M"
    rows = rows.reset_index(drop=not is_data)
    return rows.set_axis(unique_names(rows.columns), axis=1)


@contextmanager
def about_file(name: str) -> Iterator[None]:
    """Puts the file's name before what is wrong with it."""
    try:
        yield
    except InputError as error:
        raise error.about(name) from None
    except _DAMAGE as error:
        raise ValueError(f"{name} is damaged, cut short or not what its name says: {error}") from error
    except (ValueError, OverflowError, RecursionError) as error:  # JSON can be too large or deep for Python
        raise ValueError(f"{name}: {error}") from None


def _existing(path: str | Path) -> Path:
    if (path := Path(path).expanduser()).is_dir():
        raise FileNotFoundError(f"{path} is a folder, not a table.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    return path


def _file_bytes(path: Path) -> Any:
    """Arrow reuses its memory, and so reads a file five times as fast as `read_bytes`. It takes no pipe."""
    _check_size(path.stat().st_size)
    return pa.input_stream(path, compression=None).read_buffer() if path.is_file() else path.read_bytes()


def _check_size(size: int) -> None:
    if size > LARGEST_TABLE:
        raise ValueError(f"It holds more than {LARGEST_TABLE / 1e9:g} GB. {FEWER_CELLS}")
    require_memory(MEMORY_PER_BYTE * size, "Reading this table", FEWER_CELLS)


def _read_all(stream: IO[bytes]) -> Bytes:
    if isinstance(stream, pa.BufferReader):
        return memoryview(stream.read_buffer())
    blocks = []
    for block in iter(partial(stream.read, BATCH_BYTES), b""):
        blocks.append(block)
        _check_size(sum(map(len, blocks)))  # a compressed file shows its size only as it is unpacked
    return b"".join(blocks)


def _tables(stream: IO[bytes], name: PurePath, options: _Options) -> Iterator[pd.DataFrame]:
    suffix = name.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"qlab reads CSV, xlsx, Parquet, ARFF, NPZ and JSON Lines, not {suffix} files.")
    if suffix in _PACKED:
        return _tables(_PACKED[suffix](stream), name.with_suffix(""), options)
    if suffix == ".zip":
        return _main_table(_zip_tables(stream, options))
    if suffix in _WORKBOOKS:
        return _main_table(_sheets(_checked_archive(stream), options.header))
    if suffix == ".npz":
        return _arrays(_checked_archive(stream))
    if suffix in _PARQUET:
        return _parquet(stream, options.batched)
    blocks = _text_blocks(stream, options)
    if suffix in _JSON:
        return _json(map(bytes, blocks))
    return _arff(map(bytes, blocks), options) if suffix == ".arff" else _delimited(blocks, options)


def _checked_archive(stream: IO[bytes]) -> IO[bytes]:
    """Workbooks and NPZ files are zips inside, so their unpacked size is checked too."""
    if zipfile.is_zipfile(stream := io.BytesIO(_read_all(stream))):
        _check_size(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
    stream.seek(0)
    return stream


def _as_utf8(data: Bytes, encoding: str | None = None) -> Bytes:
    """The text as UTF-8, without a byte order mark and the NULs that a crash leaves before a line."""
    if not encoding and all(piece.isascii() and 0 not in piece for piece in delimited.pieces(data)):
        return data
    text = decode(bytes(data), "It", encoding)
    if "\0" in text:
        text = re.sub("(?m)^\0+", "", text)
    return text.encode()


def _text_blocks(stream: IO[bytes], options: _Options) -> Iterator[Bytes]:
    """The text as UTF-8, which Arrow reads, in blocks of whole rows."""
    try:
        codecs.lookup(options.encoding or "utf-8")
    except LookupError:
        raise ValueError(f"There is no encoding called {options.encoding!r}.") from None
    if not options.batched:
        yield _as_utf8(_read_all(stream), options.encoding)
        return
    start, pending = stream.read(BATCH_BYTES), b""
    blocks: Iterator[bytes] = chain([start], iter(partial(stream.read, BATCH_BYTES), b""))
    if options.encoding or start.startswith(UTF16_MARKS):  # UTF-16 cannot be cut at a byte
        blocks = (text.encode() for text in codecs.iterdecode(blocks, options.encoding or "utf-16"))
    for block in blocks:
        if end := delimited.whole_rows(pending):
            yield _as_utf8(pending[:end])
        pending = pending[end:] + block
        _check_size(len(pending))
    yield _as_utf8(pending)


def _delimited(blocks: Iterator[Bytes], options: _Options) -> Iterator[pd.DataFrame]:
    layout = options.layout
    for block, following in pairwise(chain(blocks, [b""])):
        start = 0
        if not layout:
            layout, start = delimited.find_layout(block, options.header, options.ragged)
        if len(layout["names"]) == 1 and not following:  # an empty line is an empty cell, except at the end
            block = bytes(block).rstrip()
        rows, too_long = delimited.parse(block[start:], layout, options.text)
        names, skipped = layout["names"], dict.fromkeys(too_long, TOO_LONG)
        if layout["header"]:
            rows, headers, order = delimited.follow_headers(rows, names)
            skipped |= dict.fromkeys(headers, NOTE)
            layout = delimited.reordered(layout, order)
        rows = delimited.mark_non_records(rows, names, skipped, top=start > 0, end=not following)
        rows = rows if layout["header"] else _with_kdd_names(rows)
        rows.attrs |= {"decimal": layout["decimal"], "header": layout["header"], "layout": layout}
        yield rows


def _with_kdd_names(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns of a file without a header, under their published names if it is one of the KDD files."""
    width = len(rows.columns.drop(SKIPPED, errors="ignore"))
    if not 41 <= width <= 43 or not sample(rows["column 2"]).isin(["tcp", "udp", "icmp"]).mean() > 0.9:
        return rows
    rows = rows.rename(columns=dict(zip(numbered(width), _KDD_COLUMNS.split(), strict=False)))
    rows.attrs["not_features"] = {"difficulty": "NSL-KDD's score of earlier models"}
    return rows


def _flat_records(records: pd.DataFrame) -> pd.DataFrame:
    """Records of JSON or Parquet as a table, with what is known of EMBER's."""
    rows = with_plain_columns(flatten(records))
    rows.attrs = {"nested": True}
    if {"sha256", "appeared", *EMBER_HISTOGRAM} <= set(rows.columns):
        rows.attrs |= {"unlabelled": -1, "not_features": {"avclass": "another form of the label"}}
    return rows


def _arff(blocks: Iterator[bytes], options: _Options) -> Iterator[pd.DataFrame]:
    layout, defaults, first = arff.read_header(next(blocks))
    as_csv = (arff.as_csv(block, defaults) for block in chain([first], blocks))
    return _delimited(as_csv, options._replace(layout=layout))


def _parquet(stream: IO[bytes], batched: bool) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**16)
    if batched and file.metadata.num_rows:
        parts = file.iter_batches(max(BATCH_BYTES // (4 * file.metadata.num_columns), 1))
    else:
        _check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        parts = [file.read()]
    # Of the attrs that pandas saved with the table, only the mark of generated data is still true.
    saved = json.loads((file.schema_arrow.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    for part in parts:
        records = part.to_pandas()
        records.attrs = {}
        rows = _flat_records(records)
        rows.attrs["origin"] = "generated" if saved.get("origin") == "generated" else "real"
        yield rows


def _arrays(stream: IO[bytes]) -> Iterator[pd.DataFrame]:
    """The matrix `X`, beside the labels `y` if there are any."""
    with np.lib.npyio.NpzFile(stream) as stored:  # which refuses pickled objects
        keys = {key.lower(): key for key in stored}
        if "x" not in keys or (X := stored[keys["x"]]).ndim != 2:
            raise ValueError(f"It needs a matrix X and labels y, but holds {listing(stored)}.")
        rows = pd.DataFrame(X, columns=numbered(X.shape[1]), copy=False)
        if "y" in keys:
            if (y := stored[keys["y"]]).size != len(X):
                raise ValueError(f"X has {len(X):,} rows, but y has the shape {y.shape}.")
            rows["label"] = y.ravel().astype(str) if y.dtype.kind == "S" else y.ravel()
    yield rows


def _json(blocks: Iterator[bytes]) -> Iterator[pd.DataFrame]:
    """JSON Lines, or one JSON array of records, which cannot be cut into batches."""
    block = next(blocks)
    if block.lstrip().startswith(b"["):
        texts: Iterator[list[bytes]] = iter([[b"".join([block, *blocks])]])
    else:
        lines = (line for part in chain([block], blocks) for line in part.splitlines() if line.strip())
        texts = iter(lambda: list(islice(lines, JSON_RECORDS)), [])
    for some in chain([next(texts, [])], texts):
        yield _flat_records(pd.DataFrame(_json_records(some)))


def _json_records(texts: list[bytes]) -> list[dict[str, Any]]:
    try:
        records = list(map(json.loads, texts))
    except json.JSONDecodeError as error:
        raise ValueError(f"JSON Lines has one object a line, but {error.doc[:60]!r} is none.") from None
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    if not any(records) or not all(isinstance(record, dict) for record in records):
        raise ValueError("It holds no JSON records. Save the table as JSON Lines or as CSV.")
    return records


def _sheets(stream: IO[bytes], header: bool | None) -> dict[str, Iterator[pd.DataFrame]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
    except CalamineError as error:
        raise OSError(error) from error
    return {name: _sheet(sheet.to_python(), header) for name, sheet in sheets.items() if sheet.height}


def _sheet(cells: list[list[Any]], header: bool | None) -> Iterator[pd.DataFrame]:
    head = [list(map(cell_text, row)) for row in cells[: delimited.HEAD_ROWS]]
    (names, start), keys = delimited.find_header(head, header), numbered(len(head[0]))
    body = pd.DataFrame(cells[start:], columns=keys, dtype=object)
    body, headers = body.mask(body == ""), list[int]()
    if names:
        body, headers, _ = delimited.follow_headers(body, names)
    rows = delimited.mark_non_records(body, names or keys, dict.fromkeys(headers, NOTE), top=bool(names))
    is_record = rows[SKIPPED].isna() if SKIPPED in rows else slice(None)
    rows = rows.assign(**{name: one_type(rows[name][is_record]) for name in rows if name != SKIPPED})
    rows.attrs = {"header": bool(names)}
    yield rows


def _zip_tables(stream: IO[bytes], options: _Options) -> dict[str, Iterator[pd.DataFrame]]:
    archive = zipfile.ZipFile(stream)
    members = _table_members(archive)
    _check_size(0 if options.batched else sum(member.file_size for member in members))
    try:
        return {m.filename: _tables(archive.open(m), PurePath(m.filename), options) for m in members}
    except RuntimeError as error:
        raise ValueError("It has a password or an unusual compression. Unpack it first.") from error


def _table_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Beside other tables, a small .txt or .json file is a note."""
    suffixes = {
        member: PurePath(member.filename).suffix.lower()
        for member in archive.infolist()
        if member.file_size and is_table(PurePath(member.filename))
    }
    tables = [member for member in suffixes if suffixes[member] != ".zip"]
    texts = [member for member in tables if suffixes[member] in (".txt", ".json")]
    if texts == tables:
        return tables
    return [member for member in tables if member not in texts or member.file_size > NOTE_BYTES]


def _main_table(parts: dict[str, Iterator[pd.DataFrame]]) -> Iterator[pd.DataFrame]:
    """Sheets or members with the same columns are one table. Much smaller ones are left out, and counted."""
    firsts = {name: next(batches) for name, batches in parts.items()}
    main = _main_parts(firsts)
    first = firsts[main[0]]
    others = {name: len(table) for name, table in firsts.items() if name not in main and len(table)}
    first.attrs["dropped"] = {f"in {name!r}, which has other columns": rows for name, rows in others.items()}
    for name in main:
        yield from (_named_like(table, first) for table in chain([firsts[name]], parts[name]))


def _main_parts(tables: dict[str, pd.DataFrame]) -> list[str]:
    """The names of the largest table and of those with its columns."""
    if not tables:
        raise ValueError("It holds no table.")
    columns = {name: set(map(squash, table)) - {squash(SKIPPED)} for name, table in tables.items()}
    largest = max(tables, key=lambda name: tables[name].size)
    main = [name for name in tables if columns[name] == columns[largest]]
    size = sum(tables[name].size for name in main)
    if rivals := [name for name, table in tables.items() if name not in main and 4 * table.size > size]:
        raise ValueError(
            f"It holds tables with different columns: {listing([largest, *rivals])}. "
            "Save each one that you need as a file of its own."
        )
    titles = " ".join(PurePath(name).name.lower() for name in main)
    if main[1:] and "train" in titles and "test" in titles:
        raise ValueError("It holds training and test data, which must not be joined. Save each by itself.")
    return main


def _named_like(table: pd.DataFrame, model: pd.DataFrame) -> pd.DataFrame:
    spelling = {squash(name): name for name in model if name not in table}
    return table.rename(columns=lambda name: name if name in model else spelling.get(squash(name), name))
