"""ARFF, Weka's format, rewritten as CSV. SciPy's and liac-arff's readers both refuse NSL-KDD's files."""

import re

from qlab.tables.delimited import Layout

_QUOTED = rb"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = rb"(?im)^\s*@attribute\s+(%b|[^\s{]+)\s*(.*)" % _QUOTED
_BEFORE_COMMENT = re.compile(rb"(?:(?<![^\s,{])(?:%b)|[^%%])*" % _QUOTED)
_WEIGHT = re.compile(rb"(?<=[^\s,])[\s,]*\{[\d.eE+-]+\}$")
_CELL = re.compile(rb" *(%b|[^,\t]*?) *(?:\s*,\s*|\t+)" % _QUOTED)
_WORD = re.compile(rb"%b|\S+" % _QUOTED)
_SPARSE_CELL = re.compile(rb"(\d+)\s+(%b|[^,]*)" % _QUOTED)


def read_header(text: bytes) -> tuple[Layout, list[bytes], bytes]:
    """The layout of the rows as CSV, the cells that a sparse row may leave out, and the text after @data."""
    head, *data = re.split(rb"(?im)^\s*@data\b.*", text, maxsplit=1)
    attributes = re.findall(_ATTRIBUTE, head)
    if not data or not attributes:
        raise ValueError("An ARFF file has @attribute lines and then @data, but this one does not.")
    layout = Layout(
        separator=",",
        padded=True,
        decimal=".",
        names=[_unquoted(name).decode() for name, _ in attributes],
        header=True,
        ragged=False,
        plain=[index for index, (_, kind) in enumerate(attributes) if re.match(rb"(?i)num|real|int", kind)],
    )
    return layout, [_default(kind) for _, kind in attributes], data[0]


def as_csv(rows: bytes, defaults: list[bytes]) -> bytes:
    """Dense or sparse rows as CSV, without their comments and weights."""
    lines = rows.splitlines()
    for place, line in enumerate(lines):
        is_csv = b"," in line and len(line.translate(None, b"%{'\"\t")) == len(line)
        if not is_csv:
            lines[place] = b",".join(map(_as_csv_cell, _cells(line, defaults)))
    return b"\n".join([*lines, b""])


def _default(kind: bytes) -> bytes:
    """A sparse row leaves out zeros, and the first value of each nominal attribute."""
    if not kind.startswith(b"{"):
        return b"0"
    return _CELL.findall(kind[1:].replace(b"}", b",") + b",")[0]


def _cells(line: bytes, defaults: list[bytes]) -> list[bytes]:
    row = _WEIGHT.sub(b"", _BEFORE_COMMENT.findall(line)[0].strip())
    if row.startswith(b"{"):
        given = {int(index): cell for index, cell in _SPARSE_CELL.findall(row[1:].removesuffix(b"}"))}
        return list((dict(enumerate(defaults)) | given).values())
    words = _WORD.findall(row)
    has_comma = any(b"," in word and not re.fullmatch(_QUOTED, word) for word in words)
    if len(words) == len(defaults) and not has_comma:  # spaces may separate too
        return words
    return _CELL.findall(row + b",")


def _unquoted(cell: bytes) -> bytes:
    cell = cell.strip()
    return re.sub(rb"\\(['\"\\%])", rb"\1", cell[1:-1]) if re.fullmatch(_QUOTED, cell) else cell


def _as_csv_cell(cell: bytes) -> bytes:
    cell = _unquoted(cell)
    return b'"%b"' % cell.replace(b'"', b'""') if re.search(b'[,"]', cell) else cell
