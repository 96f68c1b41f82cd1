"""Workbooks, NPZ, JSON Lines and ARFF as rows, and the names of columns that a well-known file leaves out."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np
import pandas as pd

from qlab.tables.cells import listing, sample, spell
from qlab.tables.delimited import (
    HEAD_ROWS,
    NOTE,
    SKIPPED,
    Layout,
    find_header,
    mark_non_records,
    unique_names,
)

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
_ATTRIBUTE = r"""(?im)^\s*@attribute\s+(?:'(.+?)'|"(.+?)"|([^\s{]+))\s*(.*)"""


def sheets(stream: IO[bytes], header: bool | None) -> dict[str, Iterator[pd.DataFrame]]:
    """The table on each sheet. Columns of numbers or of dates keep that type, and all others become text."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        grids = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in book.sheet_names
        }
    except CalamineError as error:
        raise OSError(error) from error
    tables = {}
    for sheet, cells in grids.items():
        head = [list(map(spell, row)) for row in cells[:HEAD_ROWS]]
        if any(cell.strip() for row in head for cell in row):
            names, start, units = find_header(head, header)
            numbered = _numbered(len(head[0]))
            body = pd.DataFrame(cells[start:], columns=numbered, dtype=object)
            rows = mark_non_records(
                body.mask(body == ""), names or numbered, dict.fromkeys(range(units), NOTE)
            )
            is_record = rows[SKIPPED].isna() if SKIPPED in rows else slice(None)
            rows = rows.assign(**{name: _typed(rows[name][is_record]) for name in rows if name != SKIPPED})
            rows.attrs = {"header": bool(names)}
            tables[sheet] = iter([rows])
    return tables


def _typed(column: pd.Series) -> pd.Series:
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "integer", "mixed-integer-float"):
        return column.astype(float)
    if kind in ("date", "datetime"):  # midnight comes as a bare date
        return pd.to_datetime(column)
    return column.map(spell, na_action="ignore").astype("str")


def _numbered(width: int) -> list[str]:
    return [f"column {index + 1}" for index in range(width)]


def arrays(stream: IO[bytes]) -> pd.DataFrame:
    """The matrix `X`, under `feature_names` if there are any, beside the labels `y` if there are any."""
    with np.lib.npyio.NpzFile(stream) as stored:  # which refuses pickled objects
        keys = {key.lower(): key for key in stored}
        if "x" not in keys or (X := stored[keys["x"]]).ndim != 2:
            raise ValueError(f"It needs a matrix X and labels y, but holds {listing(stored)}.")
        names = stored["feature_names"].astype(str) if "feature_names" in stored else _numbered(X.shape[1])
        rows = pd.DataFrame(X, columns=unique_names(names), copy=False)
        if "y" in keys:
            if (y := stored[keys["y"]]).size != len(X):
                raise ValueError(f"X has {len(X):,} rows, but y has the shape {y.shape}.")
            rows["label"] = y.ravel().astype(str) if y.dtype.kind == "S" else y.ravel()
    return rows


def records(block: bytes) -> pd.DataFrame:
    """JSON Lines of flat records, or one JSON array of them."""
    found = []
    for line in filter(bytes.strip, [block] if block.lstrip().startswith(b"[") else block.splitlines()):
        try:
            found.append(json.loads(line))
        except ValueError as error:
            raise ValueError(
                f"JSON Lines has one object a line, but {line[:60].decode(errors='ignore')!r} is none."
            ) from error
    found = found[0] if len(found) == 1 and isinstance(found[0], list) else found
    if not any(found) or not all(isinstance(record, dict) for record in found):
        raise ValueError("It holds no JSON records. Save the table as JSON Lines or as CSV.")
    rows = pd.DataFrame(found)
    for name in rows.columns[rows.dtypes == np.dtype(object)]:
        if any(isinstance(cell, dict | list) for cell in rows[name]):
            raise ValueError(f"The records must be flat, but {name!r} holds a list or an object.")
        rows[name] = rows[name].map(spell, na_action="ignore").astype("str")
    return rows.set_axis(unique_names(rows.columns), axis=1)


def arff(blocks: Iterator[bytes]) -> tuple[Layout, Iterator[bytes]]:
    """An ARFF file's rows as CSV, for Arrow. SciPy's and liac-arff's readers both refuse NSL-KDD's."""
    head, *data = re.split(rb"(?im)^\s*@data\b.*", next(blocks), maxsplit=1)
    attributes = re.findall(_ATTRIBUTE, head.decode())
    if not data or not attributes:
        raise ValueError("An ARFF file has @attribute lines and then @data, but this one does not.")
    kinds = [kind for *_, kind in attributes]
    # A sparse row leaves out zeros, and each nominal attribute's first value.
    zeros = [re.split("[,}]", kind[1:])[0].strip().encode() if kind[:1] == "{" else b"0" for kind in kinds]

    def dense(row: re.Match[bytes]) -> bytes:
        cells = re.findall(rb"""(\d+)\s+('[^']*'|"[^"]*"|[^,]*)""", row[1])
        return b",".join((dict(enumerate(zeros)) | {int(index): cell for index, cell in cells}).values())

    def as_csv(block: bytes) -> bytes:
        block = re.sub(rb"(?m)^%.*", b"", block) if b"%" in block else block
        return re.sub(rb"(?m)^\{(.*)\}", dense, block) if b"{" in block else block

    layout = Layout(
        separator=",",
        quote='"' if re.search(rb'(?m)(^|,) *"', data[0]) else "'",
        padded=True,
        decimal=".",
        names=["".join(spellings) for *spellings, _ in attributes],
        header=True,
        ragged=False,
        plain=[index for index, kind in enumerate(kinds) if re.match("(?i)numeric|real|integer", kind)],
    )
    return layout, map(as_csv, chain(data, blocks))


def with_known_names(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns of a file without a header, under their published names if it is one of the KDD files."""
    width = len(rows.columns.drop(SKIPPED, errors="ignore"))
    if not 41 <= width <= 43 or not sample(rows["column 2"]).isin(["tcp", "udp", "icmp"]).mean() > 0.9:
        return rows
    rows = rows.rename(columns=dict(zip(_numbered(width), _KDD_COLUMNS.split(), strict=False)))
    rows.attrs["not_features"] = {"difficulty": "NSL-KDD's score of earlier models"} if width == 43 else {}
    return rows
