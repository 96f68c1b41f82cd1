"""Small tools for the names and the text of columns. Whole columns go through Arrow, for speed."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.checks import suggestion

SAMPLE_CELLS = 200
NO_VALUE = frozenset({"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n"})


def fold(text: object) -> str:
    """One spelling for text that differs only in case, width, spacing or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().replace("\0", "").split()).rstrip(".")


def words(name: object) -> list[str]:
    """The lower-case words of a name, without accents: `callDateTime` gives call, date and time."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", str(name)))
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", plain).lower())


def squash(name: object) -> str:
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


def spell(cell: object) -> str:
    """Workbooks hold every number as a float, but 7.0 was written as 7."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def as_text(column: pd.Series) -> pa.ChunkedArray:
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(spell, na_action="ignore").astype("str")
    return pa.chunked_array(pa.array(column)).cast(pa.large_string())


def sample(column: pd.Series) -> pd.Series:
    """A few filled cells from all over the column."""
    few = column.iloc[:: max(len(column) // SAMPLE_CELLS, 1)]
    few = few.dropna() if few.hasnans else few
    return few if len(few) >= min(len(column), 20) else column.dropna().iloc[:SAMPLE_CELLS]


def written(column: pd.Series) -> pd.Series:
    """A sample without the marks that stand for "no value"."""
    if column.dtype.kind != "O":
        return column
    kept = [fold(cell) not in NO_VALUE for cell in column.tolist()]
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


def cell_codes(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell (-1 for no value), and the commonest spelling of each code."""
    codes, spellings = pd.factorize(column if column.dtype != object else column.astype("str"))
    counts = np.bincount(codes + 1, minlength=len(spellings) + 1)[1:]
    texts = [spell(spelling).replace("\0", "").strip() for spelling in spellings.tolist()]
    merged = np.full(len(texts) + 1, -1)
    seen: dict[str, int] = {}
    names: list[str] = []
    for index in np.argsort(-counts, kind="stable").tolist():
        if (key := fold(texts[index])) not in NO_VALUE:
            if key not in seen:
                seen[key] = len(names)
                names.append(unicodedata.normalize("NFKC", texts[index]))
            merged[index] = seen[key]
    return merged[codes], names
