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
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple

import pandas as pd
import pyarrow as pa

from qlab._base.advice import InputError
from qlab._base.checks import require_memory
from qlab._base.storage import decode
from qlab.tables import delimited, formats
from qlab.tables.cells import listing, squash
from qlab.tables.delimited import EMPTY, SKIPPED, Layout

LARGEST_TABLE = 8 * 10**9  # bytes, unpacked
MEMORY_PER_BYTE = 3
BATCH_BYTES = 2**22
_PARQUET, _JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PACKED: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".data",
    ".arff",
    ".npz",
    ".zip",
    *_JSON,
    *_PARQUET,
    *_WORKBOOKS,
    *_PACKED,
)
_OTHER_FORMATS = (".geojson", ".xml", ".html", ".pdf", ".7z", ".rar", ".tar", ".tgz", ".pkl", ".shp", ".npy")
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, csv.Error)


class _Options(NamedTuple):
    encoding: str | None
    header: bool | None
    batched: bool = False
    text: Callable[[str], bool] = lambda name: False
    layout: Layout | None = None
    ragged: bool = False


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
    path = Path(path).expanduser()
    options = _Options(encoding, header, False, text if callable(text) else lambda _: text, layout, ragged)
    stream = _open(path) if content is None else io.BytesIO(content)
    with stream, about_file(path.name), ThreadPoolExecutor(1) as pool:
        _check_size(path.stat().st_size if content is None else len(content))
        digest = pool.submit(hashlib.sha256, data := stream.read())
        rows = stack(list(_tables(io.BytesIO(data), path, options)))
        if skipped == "raise" and SKIPPED in rows:
            place = rows[SKIPPED].first_valid_index()
            raise ValueError(
                f"Data row {place + 1} is no record ({rows[SKIPPED][place]}). Correct or remove it."
            )
    defaults = {"origin": "real", "header": True, "dropped": {}, "layout": None}
    rows.attrs = defaults | rows.attrs | {"name": path.name, "sha256": digest.result().hexdigest()}
    rows = rows if skipped == "keep" else drop_skipped(rows)
    return rows.astype("str") if text is True else rows


def read_row_batches(
    path: str | Path, *, encoding: str | None = None, header: bool | None = None
) -> Iterator[pd.DataFrame]:
    """`read_rows(skipped="keep")` in flat memory, except for workbooks and NPZ files."""
    path = Path(path).expanduser()
    with _open(path) as stream, about_file(path.name):
        yield from _tables(stream, path, _Options(encoding, header, batched=True))


def drop_skipped(rows: pd.DataFrame) -> pd.DataFrame:
    """The records alone. Only rows with something in them are counted in `attrs["dropped"]`."""
    if SKIPPED not in rows:
        return rows
    records = rows[rows[SKIPPED].isna()].drop(columns=SKIPPED).reset_index(drop=True)
    reasons = Counter(rows[SKIPPED][rows[SKIPPED] != EMPTY].dropna())
    records.attrs["dropped"] = dict(Counter(rows.attrs["dropped"]) + reasons)
    return records


def stack(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Tables with the same columns in any spelling, one under the other."""
    if len(tables) == 1:
        return tables[0]
    rows = pd.concat([_named_like(table, tables[0]) for table in tables], ignore_index=True)
    dropped = sum((Counter(table.attrs.get("dropped", {})) for table in tables), Counter[str]())
    generated = any(table.attrs.get("origin") == "generated" for table in tables)
    rows.attrs = {**tables[0].attrs, "dropped": dict(dropped), "origin": "generated" if generated else "real"}
    return rows


def is_table(path: PurePath) -> bool:
    """Going by its name, and leaving out read-mes and the hidden companions that macOS and Excel write."""
    return path.suffix.lower() in SUFFIXES and not re.match(r"(?i)\.|~\$|read_?me|licen[cs]e", path.name)


def with_plain_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Unique names of text, and a named or dated index as one more column."""
    is_data = any(name and name not in rows for name in rows.index.names) or rows.index.dtype.kind == "M"
    rows = rows.reset_index(drop=not is_data)
    return rows.set_axis(delimited.unique_names(rows.columns), axis=1)


@contextmanager
def about_file(name: str) -> Iterator[None]:
    """Puts the file's name before what is wrong with it."""
    try:
        yield
    except InputError as error:
        raise error.about(name) from None
    except _DAMAGE as error:
        raise ValueError(f"{name} is damaged, cut short or not what its name says: {error}") from error
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _open(path: Path) -> IO[bytes]:
    if path.is_dir() or not path.exists():
        raise FileNotFoundError(
            f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}."
        )
    return path.open("rb")


def _check_size(size: int) -> None:
    if size > LARGEST_TABLE:
        raise ValueError(f"It holds more than {LARGEST_TABLE / 1e9:g} GB. Export fewer rows or columns.")
    require_memory(MEMORY_PER_BYTE * size, "Reading this table")


def _whole(stream: IO[bytes]) -> bytes:
    if isinstance(stream, io.BytesIO):
        return stream.getvalue()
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
        return _main_table(_members(stream, options))
    if suffix in _WORKBOOKS:
        return _main_table(formats.sheets(_archive(stream), options.header))
    if suffix == ".npz":
        return iter([formats.arrays(_archive(stream))])
    if suffix in _PARQUET:
        return _parquet(stream, options.batched)
    blocks = _text_blocks(stream, options)
    return map(formats.records, blocks) if suffix in _JSON else _delimited(blocks, options, suffix == ".arff")


def _archive(stream: IO[bytes]) -> IO[bytes]:
    """A file that is a zip inside, and whose unpacked size is within the limit."""
    if zipfile.is_zipfile(stream := io.BytesIO(_whole(stream))):
        _check_size(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
    stream.seek(0)
    return stream


def _text_blocks(stream: IO[bytes], options: _Options) -> Iterator[bytes]:
    """The text as UTF-8, which Arrow reads, in blocks of whole rows."""

    def as_utf8(data: bytes, encoding: str | None) -> bytes:
        return data if data.isascii() and not encoding else decode(data, "It", encoding).encode()

    try:
        codecs.lookup(options.encoding or "utf-8")
    except LookupError:
        raise ValueError(f"There is no encoding called {options.encoding!r}.") from None
    if not options.batched:
        yield as_utf8(_whole(stream), options.encoding)
        return
    block, pending = stream.read(BATCH_BYTES), b""
    # Rows are cut at bytes, so UTF-16 cannot wait until they are whole.
    encoding = options.encoding or ("utf-16" if block[:2] in (codecs.BOM_LE, codecs.BOM_BE) else None)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    while True:
        pending += decoder.decode(block).removeprefix("\ufeff").encode() if decoder else block
        if not (block := stream.read(BATCH_BYTES)):
            yield as_utf8(pending, None)
            return
        _check_size(len(pending))
        if end := delimited.whole_rows(pending):
            yield as_utf8(pending[:end], None)
            pending = pending[end:]


def _delimited(blocks: Iterator[bytes], options: _Options, is_arff: bool) -> Iterator[pd.DataFrame]:
    if is_arff:
        layout, blocks = formats.arff(blocks)
    else:
        layout = options.layout
    for block in blocks:
        start = units = 0
        if not layout:
            layout, start, units = delimited.find_layout(block, options.header, options.ragged)
        rows = delimited.parse(block, layout, options.text, start, units)
        yield rows if layout["header"] else formats.with_known_names(rows)


def _parquet(stream: IO[bytes], batched: bool) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**16)
    if batched and file.metadata.num_rows:
        parts = file.iter_batches(max(BATCH_BYTES // (4 * file.metadata.num_columns), 1))
    else:
        _check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        parts = [file.read()]
    # pandas saves attrs with a table. Its old counts are not this reading's, but generated data stays so.
    saved = json.loads((file.schema_arrow.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    for part in parts:
        rows = with_plain_columns(part.to_pandas())
        rows.attrs = {"origin": "generated"} if saved.get("origin") == "generated" else {}
        yield rows


def _members(stream: IO[bytes], options: _Options) -> dict[str, Iterator[pd.DataFrame]]:
    archive = zipfile.ZipFile(stream)
    names = {member: PurePath(member.filename) for member in archive.infolist()}
    members = [member for member, name in names.items() if is_table(name) and name.suffix.lower() != ".zip"]
    members = [m for m in members if names[m].suffix.lower() not in (".txt", ".json")] or members  # notes
    if any(member.flag_bits & 1 for member in members):
        raise ValueError("It has a password. Unpack it first.")
    _check_size(0 if options.batched else sum(member.file_size for member in members))
    try:
        return {member.filename: _tables(archive.open(member), names[member], options) for member in members}
    except NotImplementedError as error:
        raise ValueError(f"{error}. Unpack it first.") from error


def _main_table(parts: dict[str, Iterator[pd.DataFrame]]) -> Iterator[pd.DataFrame]:
    """Sheets or members with the same columns are one table. Much smaller ones are notes, and counted."""
    firsts = {name: next(batches) for name, batches in parts.items()}
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, table in firsts.items():
        groups.setdefault(tuple(squash(column) for column in table if column != SKIPPED), []).append(name)
    if not groups:
        raise ValueError("It holds no table.")
    sizes = {tuple(names): sum(firsts[name].size for name in names) for names in groups.values()}
    main, *others = sorted(sizes, key=lambda names: -sizes[names])
    if others and 2 * sizes[others[0]] > sizes[main]:
        raise ValueError(
            f"It holds tables with different columns: {listing([main[0], others[0][0]])}. "
            "Save each one that you need as a file of its own."
        )
    first = firsts[main[0]]
    first.attrs["dropped"] = {
        f"in {n!r}, which has other columns": len(firsts[n]) for n in chain(*others) if len(firsts[n])
    }
    for name in main:
        yield from (_named_like(table, first) for table in chain([firsts[name]], parts[name]))


def _named_like(table: pd.DataFrame, model: pd.DataFrame) -> pd.DataFrame:
    spelling = {squash(name): name for name in model if name not in table}
    return table.rename(columns=lambda name: name if name in model else spelling.get(squash(name), name))
