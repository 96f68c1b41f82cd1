"""PE headers, unpacked with pefile's own structure layouts and under its field names.

`pefile.PE` itself is not built for each file: even with `fast_load` it costs more than hashing and drawing
a typical file, holds the GIL, and runs a full garbage collection for every file that it rejects.
"""

import struct
from typing import NamedTuple

import numpy as np
import pandas as pd
import pefile

from qlab.pe.skip import MALFORMED, NOT_PE, Skip


class Layout:
    """The integer fields of one of pefile's structures."""

    def __init__(self, definition: tuple[str, tuple[str, ...]]) -> None:
        fields = [field.split(",") for field in definition[1]]
        self.codes = {names[-1]: code for code, *names in fields if not code.endswith("s")}
        self.names = tuple(self.codes)
        self.struct = struct.Struct("<" + "".join(code.replace("s", "x") for code, *_ in fields))
        self.size = self.struct.size

    def pack(self, fields: dict[str, int]) -> bytes:
        return self.struct.pack(*[fields.get(name, 0) for name in self.names])


DOS = Layout(pefile.PE.__IMAGE_DOS_HEADER_format__)
FILE = Layout(pefile.PE.__IMAGE_FILE_HEADER_format__)
OPTIONAL_32 = Layout(pefile.PE.__IMAGE_OPTIONAL_HEADER_format__)
OPTIONAL_64 = Layout(pefile.PE.__IMAGE_OPTIONAL_HEADER64_format__)
SECTION = Layout(pefile.PE.__IMAGE_SECTION_HEADER_format__)
FIELDS = DOS.names + FILE.names + OPTIONAL_32.names

# The 55 feature columns of ClaMP_Raw, in its order. It leaves e_res and e_res2 empty.
CLAMP_COLUMNS = tuple(
    "CreationYear" if name == "TimeDateStamp" else name
    for name in (
        *(field.split(",")[1] for field in pefile.PE.__IMAGE_DOS_HEADER_format__[1]),
        *FILE.names,
        *OPTIONAL_32.names,
    )
    if name != "Reserved1"
)

_SHORTEST_OPTIONAL_HEADER = 69  # Windows loads a file that ends there, and so does pefile
_BASE_OF_DATA = OPTIONAL_32.names.index("BaseOfData")
_SECTION_ALIGNMENT = OPTIONAL_32.names.index("SectionAlignment")
_PAGE, _SECTOR = 4096, 512
_ARCHIVES = {b"PK\x03\x04": "zip", b"PK\x05\x06": "zip", b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}


class Headers(NamedTuple):
    values: tuple[int, ...]  # in the order of FIELDS
    section_names: list[bytes]
    section_spans: list[tuple[int, int]]  # start and end in the file, clipped to it
    truncated: bool


def archive_kind(start: bytes) -> str | None:
    return _ARCHIVES.get(start[:4])


def require_signature(start: bytes) -> None:
    """Refuse a file by its first four bytes, before the rest is read."""
    if not start.startswith(b"MZ"):
        kind = archive_kind(start)
        raise Skip(NOT_PE, f"a {kind} archive, which has to be read by itself" if kind else "no MZ signature")


def parse_headers(data: bytes) -> Headers:
    require_signature(data)
    if len(data) < DOS.size:
        raise Skip(MALFORMED, "the file ends inside the DOS header")
    dos = DOS.struct.unpack_from(data)
    signature = dos[-1]  # e_lfanew
    if data[signature : signature + 4] != b"PE\0\0":
        raise Skip(NOT_PE, "MZ without a PE signature: a DOS or 16-bit program, or cut short")
    start = signature + 4 + FILE.size
    if len(data) - start < _SHORTEST_OPTIONAL_HEADER:
        raise Skip(MALFORMED, "the file ends inside the PE header")
    file = FILE.struct.unpack_from(data, signature + 4)
    padded = data[start : start + OPTIONAL_64.size].ljust(OPTIONAL_64.size, b"\0")
    optional = OPTIONAL_32.struct.unpack_from(padded)
    if optional[0] == pefile.OPTIONAL_HEADER_MAGIC_PE_PLUS:
        wide = OPTIONAL_64.struct.unpack(padded)
        optional = (*wide[:_BASE_OF_DATA], 0, *wide[_BASE_OF_DATA:])
    _, sections, _, _, _, optional_size, _ = file
    found = _sections(data, start + optional_size, sections, optional[_SECTION_ALIGNMENT])
    return Headers(dos + file + optional, *found)


def _sections(
    data: bytes, table: int, count: int, alignment: int
) -> tuple[list[bytes], list[tuple[int, int]], bool]:
    names, spans, length = [], [], len(data)
    table_end = table + SECTION.size * min(count, pefile.MAX_SECTIONS)
    truncated = table_end > length
    for entry in range(table, min(table_end, length - SECTION.size + 1), SECTION.size):
        name, fields = data[entry : entry + 8].rstrip(b"\0"), SECTION.struct.unpack_from(data, entry)
        if not name and not any(fields):
            break
        address, size, start = fields[1:4]
        truncated |= size > 0 and start + size > length
        if alignment >= _PAGE or start != address:
            start -= start % _SECTOR  # as the loader does
        names.append(name)
        spans.append((min(start, length), min(start + size, length)))
    return names, spans, truncated


def header_frame(values: np.ndarray) -> pd.DataFrame:
    """Rows of FIELDS as a table on the same memory, with ClaMP's CreationYear (UTC) added."""
    columns = {}
    for name, column in zip(FIELDS, values.T, strict=True):
        # A driver's ImageBase can exceed int64.
        columns[name] = column if OPTIONAL_64.codes.get(name) == "Q" else column.view(np.int64)
        if name == "TimeDateStamp":
            years = column.astype("datetime64[s]").astype("datetime64[Y]")
            columns["CreationYear"] = years.astype(np.int64) + 1970
    return pd.DataFrame(columns, copy=False)
