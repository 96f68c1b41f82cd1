"""Numbers as they are written: decimal commas, grouped thousands, hexadecimal, odd minus signs."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab.tables.cells import as_text, floats, fold, matches, sample

_PLAIN = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_TWO_READINGS = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}$"  # 1,234 is about one or about a thousand
_WITH_MARK = {
    mark: rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d+)?([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}


def _evident_mark(text: pa.ChunkedArray) -> str | None:
    """The decimal mark of most of the cells that can be read only one way."""
    point, comma = (matches(text, pattern) for pattern in _WITH_MARK.values())
    lead = int(point.sum()) - int(comma.sum())
    return None if lead == 0 else "." if lead > 0 else ","


def decimal_mark(rows: pd.DataFrame) -> str | None:
    """The table's decimal mark, or None where nothing shows it."""
    if shown := rows.attrs.get("decimal"):
        return shown
    few = rows.iloc[:: max(len(rows) // 50, 1)].select_dtypes("str").to_numpy(object).ravel()
    return _evident_mark(pc.utf8_trim_whitespace(as_text(pd.Series(few, dtype="str"))))


def to_numbers(column: pd.Series, decimal: str | None = ".", *, grouped: bool = True) -> np.ndarray:
    """Floats, with NaN for a cell that is no number.

    `decimal` settles cells such as 1,234 where the column itself does not. Values that never reach a
    thousand, such as degrees, need no settling: pass `grouped=False`.
    """
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan, copy=True)
    text = as_text(column)
    with suppress(pa.ArrowInvalid):
        floats(as_text(sample(column)))  # a cast that fails is slow, so a few cells go first
        if decimal == "." or not grouped or not pc.any(pc.match_substring(text, ".")).as_py():
            return floats(text)
    text = pc.utf8_trim_whitespace(text)
    plain = matches(text, _PLAIN)
    if len(odd := pc.unique(text.filter(~plain)).drop_null()):
        odd = odd.filter(~matches(odd, ":"))  # times are no numbers, and respelling each would be slow
        respelt = pa.array([_respell(cell) for cell in odd.to_pylist()], text.type)
        text = pc.if_else(plain, text, respelt.take(pc.index_in(text, odd)))
    values = floats(pc.replace_substring(text, ",", "."))
    for mark in ".," if grouped else "":
        if (unsure := matches(text, _TWO_READINGS % mark)).any():
            settled = _evident_mark(pc.utf8_trim_whitespace(as_text(column))) or decimal
            if settled is None and (mark == "," or unsure.sum() < np.isfinite(values).sum()):
                raise ValueError(
                    f"In column {column.name!r}, {column.iloc[int(unsure.argmax())]!r} may have a decimal "
                    "mark or a thousands separator. Save the numbers without thousands separators and "
                    "with decimal points, or as xlsx."
                )
            if settled not in (None, mark):
                values[unsure] = np.round(values[unsure] * 1000)
    return values


def _respell(cell: str) -> str | None:
    """The cell in a spelling that `_PLAIN` matches, or None if it is no number."""
    cell = re.sub(r"(?<=\d)[ '’_](?=\d{3}(\D|$))", "", fold(cell))
    cell = re.sub("[−–‐]", "-", cell).strip("'$€£% ")
    if re.fullmatch(r"-?0x[\da-f]{1,32}l?", cell):
        return str(int(cell.rstrip("l"), 16))
    cell = re.sub(r"^\((.+)\)$|^(.+)-$|^- ?[$€£]?(.+)$", r"-\1\2\3", cell)
    if re.match(_PLAIN, cell, re.ASCII):
        return cell
    for mark, pattern in _WITH_MARK.items():
        if re.search(r"\d[.,]\d", cell) and re.match(pattern, cell, re.ASCII):
            return cell.replace("," if mark == "." else ".", "")
    return None


def number_share(column: pd.Series) -> float:
    """The share of a few filled cells that are numbers."""
    return float(np.mean(~np.isnan(to_numbers(column, grouped=False)))) if len(column) else 0.0
