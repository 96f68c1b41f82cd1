"""Columns that say which row it is, rather than what it is like."""

import re

import pandas as pd

from qlab.tables.cells import holds_numbers, sample, squash, to_numbers, words
from qlab.tables.labels import has_label_name

ROWS_AN_ID = 4  # an id may repeat this often on average, as where numbered tables were joined
_MAYBE_IDENTIFIER = r"id|idx|index|indice|uid|row"  # also a CAN message's type, a measure or a user
_IDENTIFIER = (
    rf"{_MAYBE_IDENTIFIER}|unnamed\d*|level0|row(id|no|num|number|names?)|[ug]uid|file(name|path)"
    r"|(file|sample|flow|record)(id|no|number)|(file|sample)?(md5|sha(1|256|512)?|hash)(hash|sum)?"
)
_ADDRESS = r"(src|source|dst|dest|destination)?ip(v4|v6)?(src|dst)?(addr|address)?|id(orig|resp)h"
_NAMING_WORD = r"\w*name|nombre|url|uri|link|domain|host|file|archivo|path|sample|e?mail|subject"


def has_identifier_name(name: object) -> bool:
    return bool(re.fullmatch(_IDENTIFIER, squash(name)))


def is_identifier(column: pd.Series) -> bool:
    """By its name, except for cells such as an `index` of 0.7, an `id` of few values or an `ip` of "v6"."""
    name = squash(column.name)
    if re.fullmatch(_ADDRESS, name):
        return column.dtype.kind == "O" and sample(column).astype("str").str.contains("[.:].*[.:]").any()
    if not has_identifier_name(name):
        return False
    if re.fullmatch(_MAYBE_IDENTIFIER, name) and column.nunique() < column.count() / ROWS_AN_ID:
        return False
    return not (holds_numbers(column) and (to_numbers(column, grouped=False) % 1 > 0).any())


def names_rows(column: pd.Series, is_feature: bool) -> bool:
    """Whether it helps to find a scored row again: an id, a name or URL, or text that seldom repeats."""
    if is_identifier(column):
        return True
    if not is_feature and words(column.name)[-1:] == ["id"]:
        return True
    if column.dtype.kind not in "OM" or has_label_name(column.name):
        return False
    if re.fullmatch(_NAMING_WORD, "".join(words(column.name)[-1:])):
        return True
    return not is_feature and column.nunique() > column.count() / 2
