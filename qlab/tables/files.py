"""The one place that reads a table from a file."""

import bz2
import codecs
import csv
import gzip
import hashlib
import io
import json
import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from qlab._base.checks import require_memory
from qlab._base.progress import progress
from qlab.tables.cells import listing, squash
from qlab.tables.delimited import read_delimited
from qlab.tables.layout import unique_names
from qlab.tables.workbook import read_sheets

LARGEST_TABLE = 8 * 10**9  # bytes, unpacked
MEMORY_PER_BYTE = 3
BLOCK_BYTES = 2**18
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PACKED: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
SUFFIXES = (".csv", ".tsv", ".txt", ".zip", *_PARQUET, *_WORKBOOKS, *_PACKED)
_OTHER_FORMATS = (
    ".json",
    ".jsonl",
    ".geojson",
    ".xml",
    ".html",
    ".pdf",
    ".7z",
    ".rar",
    ".tar",
    ".pkl",
    ".shp",
)
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, csv.Error)


def read_rows(path: str | Path, *, text: bool = False, content: bytes | None = None) -> pd.DataFrame:
    """The records of a CSV (compressed too), workbook or Parquet file, under their header.

    Columns that are not plainly numbers stay text, and with `text` all do. `content` stands in for the bytes.
    `attrs["dropped"]` counts the rows that were no records.
    """
    path = Path(path).expanduser()
    if content is None and not path.is_file():
        raise FileNotFoundError(
            f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}."
        )
    with path.open("rb") if content is None else io.BytesIO(content) as stream:
        try:
            rows = _read(stream, path, path.stat().st_size if content is None else len(content), text)
        except _DAMAGE as error:
            raise ValueError(
                f"{path.name} is damaged, cut short or not what its name says: {error}"
            ) from error
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from None
    rows.attrs["dropped"] = total_dropped([rows])
    return rows.astype("str") if text else rows


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def total_dropped(tables: Iterable[pd.DataFrame]) -> dict[str, int]:
    return dict(sum((Counter(table.attrs.get("dropped", {})) for table in tables), Counter()))


def origin(tables: Iterable[pd.DataFrame]) -> str:
    """Data is real unless some of it was saved as generated."""
    return "generated" if any(table.attrs.get("origin") == "generated" for table in tables) else "real"


def stack(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Tables with the same columns, one under the other."""
    if len(tables) == 1:
        return tables[0]
    rows = pd.concat([table.set_axis(tables[0].columns, axis=1) for table in tables], ignore_index=True)
    rows.attrs = {**tables[0].attrs, "dropped": total_dropped(tables), "origin": origin(tables)}
    return rows


def _read(stream: IO[bytes], name: PurePath, size: int, text: bool) -> pd.DataFrame:
    suffix = name.suffix.lower()
    _check_size(size)
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"qlab reads tables from CSV, xlsx and Parquet files, not from {suffix} files.")
    if suffix in _PACKED:
        return _read(_PACKED[suffix](stream), name.with_suffix(""), size, text)
    if suffix == ".zip":
        return _read_zip(stream, text)
    if suffix in _PARQUET:
        return _read_parquet(stream)
    if suffix in _WORKBOOKS:
        return _read_workbook(stream)
    return read_delimited(_decode(stream), text)


def _check_size(size: int) -> None:
    if size > LARGEST_TABLE:
        raise ValueError(f"It holds more than {LARGEST_TABLE / 1e9:g} GB. Export fewer rows or columns.")
    require_memory(MEMORY_PER_BYTE * size, "Reading this table")


def _decode(stream: IO[bytes]) -> Iterator[str]:
    """A byte that is not UTF-8 stays visible as an escape, so an accent in an address stops nothing."""
    blocks = progress(iter(lambda: stream.read(BLOCK_BYTES), b""), "Reading blocks")
    for count, block in enumerate(codecs.iterdecode(blocks, "utf-8-sig", "backslashreplace"), 1):
        if count % 256 == 0:  # a compressed file shows its size only as it is unpacked
            _check_size(count * BLOCK_BYTES)
        yield block


def _read_parquet(stream: IO[bytes]) -> pd.DataFrame:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream)
    _check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
    rows = with_plain_columns(file.read().to_pandas())
    # pandas saves attrs with a table. Its old counts are not this reading's, but generated data stays so.
    saved = json.loads((file.schema_arrow.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    rows.attrs = {"origin": "generated"} if saved.get("origin") == "generated" else {}
    return rows


def with_plain_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Unique names of text, and a named or dated index as one more column."""
    is_data = any(name and name not in rows for name in rows.index.names) or rows.index.dtype.kind == "M"
    rows = rows.reset_index(drop=not is_data)
    return rows.set_axis(unique_names(rows.columns), axis=1)


def _read_zip(stream: IO[bytes], text: bool) -> pd.DataFrame:
    with zipfile.ZipFile(stream) as archive:
        members = [
            member
            for member in archive.infolist()
            if is_table(name := PurePath(member.filename)) and name.suffix.lower() != ".zip"
        ]
        members = [member for member in members if not member.filename.lower().endswith(".txt")] or members
        if any(member.flag_bits & 1 for member in members):
            raise ValueError("It has a password. Unpack it first.")
        _check_size(sum(member.file_size for member in members))
        try:
            tables = {
                m.filename: _read(archive.open(m), PurePath(m.filename), m.file_size, text) for m in members
            }
        except NotImplementedError as error:
            raise ValueError(f"{error}. Unpack it first.") from error
    return _main_table(tables)


def is_table(path: PurePath) -> bool:
    """Going by its name, and leaving out the hidden companions that macOS and Excel write."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith((".", "~$"))


def _read_workbook(stream: IO[bytes]) -> pd.DataFrame:
    if zipfile.is_zipfile(stream):
        _check_size(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
    stream.seek(0)
    return _main_table(read_sheets(stream))


def _main_table(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Sheets or members with the same columns are one table. Much smaller ones are notes, and counted."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, table in tables.items():
        groups.setdefault(tuple(map(squash, table.columns)), []).append(name)
    if not groups:
        raise ValueError("It holds no table.")
    sizes = {tuple(names): sum(tables[name].size for name in names) for names in groups.values()}
    main, *others = sorted(sizes, key=lambda names: -sizes[names])
    if others and 2 * sizes[others[0]] > sizes[main]:
        raise ValueError(
            f"It holds tables with different columns: {listing([main[0], others[0][0]])}. "
            "Save each one that you need as a file of its own."
        )
    rows = stack([tables[name] for name in main])
    left_out = {f"in {name!r}, which has other columns": len(tables[name]) for g in others for name in g}
    rows.attrs["dropped"] = {**rows.attrs.get("dropped", {}), **left_out}
    return rows
