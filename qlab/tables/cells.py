"""The spelling of names, text and numbers. Whole columns go through Arrow, for speed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.checks import suggestion

SAMPLE_CELLS = 200
NO_VALUE = frozenset({"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n"})
FEW_VALUES = 20  # up to this many distinct numbers may be codes, such as ports, and not measurements
STRAY_SHARE = 0.1  # a column of numbers may have this share of words
_TRUTH = {"true": "1", "yes": "1", "sí": "1", "verdadero": "1", "false": "0", "no": "0", "falso": "0"}
FLAG_LETTERS = {"y": "1", "t": "1", "n": "0", "f": "0"}  # only in a column that is known to be a flag
_PLAIN = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_MAY_BE_NUMBER = re.compile(r"[\W_]*\d[\W\d_a-flx]*")  # a quick first test, which most text fails
_TWO_READINGS = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}$"  # 1,234 is about one or about a thousand
_WITH_MARK = {
    mark: rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d+)?([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}


def normalise(text: object) -> str:
    """One spelling for text that differs only in case, width, spacing or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().replace("\0", "").split()).rstrip(".")


def words(name: object) -> list[str]:
    """The lower-case words of a name, without accents: `callDateTime` gives call, date and time."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", str(name)))
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", plain).lower())


def squash(name: object) -> str:
    """A name without case, accents or spacing, for comparing it: `Call ID` gives callid."""
    return "".join(words(name))


def listing(names: Iterable[object], most: int = 12) -> str:
    quoted = [repr(str(name)[:60]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def find_column(rows: pd.DataFrame, wanted: str) -> str:
    """The column that the user means, whatever its case and spacing."""
    if wanted in rows.columns:
        return wanted
    if len(alike := [name for name in rows if squash(name) == squash(wanted)]) == 1:
        return alike[0]
    hint = suggestion(wanted, rows.columns, f"The columns are {listing(rows.columns, 40)}.")
    raise ValueError(f"There is no column {wanted!r}. {hint}")


def matching_columns(columns: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """The `columns` that have one of the `names`, in any spelling, each with that name."""
    given, wanted = list(columns), set(names)
    respelt = {squash(name): name for name in sorted(wanted.difference(given))}
    found = [(name, name if name in wanted else respelt.get(squash(name))) for name in given]
    counts = Counter(match for _, match in found if match is not None)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"The table has more than one column named {listing(repeated)}.")
    return {name: match for name, match in found if match is not None}


def cell_text(cell: object) -> str:
    """Workbooks hold every number as a float, but 7.0 was written as 7."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def as_text(column: pd.Series) -> pa.ChunkedArray:
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(cell_text, na_action="ignore").astype("str")
    return pa.chunked_array(pa.array(column)).cast(pa.large_string())


def sample(column: pd.Series) -> pd.Series:
    """A few filled cells from all over the column."""
    few = column.iloc[:: max(len(column) // SAMPLE_CELLS, 1)]
    few = few.dropna() if few.hasnans else few
    return few if len(few) >= min(len(column), 20) else column.dropna().iloc[:SAMPLE_CELLS]


def without_blanks(column: pd.Series) -> pd.Series:
    """A sample without the marks that stand for "no value"."""
    if column.dtype.kind != "O":
        return column
    kept = [normalise(cell) not in NO_VALUE for cell in column.tolist()]
    return column if all(kept) else column[kept]


def matches(text: pa.ChunkedArray | pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def extract(text: pa.ChunkedArray | pa.Array, pattern: str) -> dict[str, pa.ChunkedArray]:
    """Each named group as a column, which is null where the group or the whole pattern found nothing."""
    found = pc.extract_regex(text, pattern)
    groups = {field.name: pc.struct_field(found, field.name) for field in found.type}
    return {name: pc.if_else(pc.equal(group, ""), None, group) for name, group in groups.items()}


def floats(text: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Plainly written numbers, with NaN for nulls. Anything else raises ArrowInvalid."""
    return np.require(text.cast(pa.float64()), requirements="W")


def cell_key(cell: object) -> str | None:
    """One key for all spellings of a value, such as 80 and 80.0, or None for an empty cell."""
    text = normalise(cell_text(cell))
    number = _respell(text) if len(text) <= 15 else None  # longer ones are not exact as floats
    if number is not None:
        return f"{float(number.replace(',', '.')):.15g}"
    return None if text in NO_VALUE else text


def cell_keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell (-1 for no value), and the `cell_key` of each code.

    >>> cell_keys(pd.Series(["80", "TCP ", "80.0", "?", "tcp"]))
    (array([ 0,  1,  0, -1,  1]), ['80', 'tcp'])
    """
    codes, cells = pd.factorize(column.astype("str") if column.dtype == object else column)
    merged, keys = pd.factorize(pd.Series([*map(cell_key, cells.tolist()), None], dtype=object))
    return merged[codes], keys.tolist()


def cell_codes(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The codes of `cell_keys`, with the commonest spelling of each."""
    codes, keys = cell_keys(column)
    commonest = column.value_counts().index.tolist()
    spelling = {cell_key(cell): cell_text(cell) for cell in reversed(commonest)}
    return codes, [unicodedata.normalize("NFKC", spelling[key]).replace("\0", "").strip() for key in keys]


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


def has_two_readings(column: pd.Series) -> bool:
    """Whether it has a cell such as 1,234, which is about one or about a thousand."""
    return bool(matches(pc.utf8_trim_whitespace(as_text(column)), _TWO_READINGS % ".,").any())


def to_numbers(column: pd.Series, decimal: str | None = ".", *, grouped: bool = True) -> np.ndarray:
    """Floats, with NaN for a cell that is no number. True and yes are 1, and false and no are 0.

    `decimal` settles cells such as 1,234 where the column itself does not. Values that never reach a
    thousand, such as degrees, need no settling: pass `grouped=False`.
    """
    if column.dtype.kind in "biuf":
        return np.array(column, float)
    text = as_text(column)
    with suppress(pa.ArrowInvalid):
        floats(as_text(sample(column)))  # a cast that fails is slow, so a few cells go first
        if decimal == "." or not grouped or not pc.any(pc.match_substring(text, ".")).as_py():
            return floats(text)
    text = pc.utf8_trim_whitespace(text)
    plain = matches(text, _PLAIN)
    if len(odd := pc.unique(text.filter(~plain)).drop_null()):
        odd = odd.filter(~matches(odd, ":"))  # times are no numbers, and respelling each would be slow
        respelt = pa.array([_respell(normalise(cell)) for cell in odd.to_pylist()], text.type)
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
    """A normalised cell in a spelling that `_PLAIN` matches, or None if it is no number."""
    if not _MAY_BE_NUMBER.fullmatch(cell):
        return _TRUTH.get(cell)
    if re.match(_PLAIN, cell, re.ASCII):
        return cell
    cell = re.sub(r"(?<=\d)[ '’_](?=\d{3}(\D|$))", "", cell)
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


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column is numeric rather than categorical. The reader and the model's encoder both ask here.

    A numeric column may have a few stray words, or one word such as "none" among many distinct numbers. A
    column with words and only two distinct numbers is categorical.
    """
    if column.dtype.kind in "biufM":
        return column.dtype.kind != "M"
    counts = as_text(column).to_pandas().value_counts()
    if len(counts) > 5 * SAMPLE_CELLS:
        counts = as_text(sample(column)).to_pandas().value_counts()
    counts = counts.loc[without_blanks(counts.index.to_series())]
    is_word = np.isnan(to_numbers(counts.index.to_series(), grouped=False))
    numbers, others = counts[~is_word], counts[is_word]
    if others.empty or len(numbers) <= 2:
        return others.empty
    are_measurements = len(numbers) > min(FEW_VALUES, numbers.sum() / 3)
    return bool(others.sum() <= STRAY_SHARE * counts.sum() or (len(others) == 1 and are_measurements))
